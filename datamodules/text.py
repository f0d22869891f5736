"""Progress, numbers and tables as the commands print them."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate
from tqdm import tqdm


class _Lines:
    """Turns each redrawing of a bar into a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def progress(items: Iterable[object] | None, title: str, total: int, *, unit: str, done: int = 0) -> Any:
    """A bar with a time estimate. In a log file it is a line every half minute."""
    logged = {"file": _Lines(), "mininterval": 30, "maxinterval": 60, "delay": 30, "ascii": True, "position": 0}
    style: dict[str, Any] = {} if sys.stderr.isatty() else logged
    return tqdm(items, title, total, leave=False, unit=unit, initial=done, **style)


def byte_count(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Names on the left, numbers on the right."""
    cells = [
        [f"{cell:,}" if isinstance(cell, int) else f"{cell:.4g}" if isinstance(cell, float) else cell for cell in row]
        for row in rows
    ]
    return tabulate(cells, header, disable_numparse=True, colalign=["left"] + ["right"] * (len(header) - 1))
