"""Progress, numbers and tables as the commands print them."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tabulate import tabulate
from tqdm import tqdm


Item = TypeVar("Item")


def progress(items: Iterable[Item] | None, title: str, total: int, *, unit: str, done: int = 0) -> "tqdm[Item]":
    """A bar with a time estimate. In a log file it is redrawn only twice a minute."""
    pause = 0.2 if sys.stderr.isatty() else 30
    return tqdm(items, title, total, leave=False, unit=unit, initial=done, mininterval=pause, maxinterval=60, delay=pause)


def byte_count(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Names on the left, numbers on the right."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else f"{cell:.4g}" if isinstance(cell, float) else cell for cell in row] for row in rows]
    return tabulate(cells, header, disable_numparse=True, colalign=["left"] + ["right"] * (len(header) - 1))
