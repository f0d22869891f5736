"""Matplotlib figures that show themselves in a notebook, without pyplot's global state."""

import io
from typing import TYPE_CHECKING

from datamodules.errors import import_extra

if not TYPE_CHECKING:
    import_extra("matplotlib", "notebooks")
import matplotlib.figure


class Figure(matplotlib.figure.Figure):
    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), dpi=90, layout="constrained")

    def _repr_png_(self) -> bytes:
        stream = io.BytesIO()
        self.savefig(stream, format="png")
        return stream.getvalue()
