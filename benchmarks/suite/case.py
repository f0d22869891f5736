"""A case is one command or call, at two sizes, beside a baseline. Each side runs in a process of its own."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import psutil

from benchmarks.common import use_one_core


class Timed(NamedTuple):
    """For work that times itself, or does fewer units than it was asked for."""

    units: float
    seconds: float | None = None


Work: TypeAlias = Callable[[], object]
Side: TypeAlias = Callable[[Path, int], Work]
"""Sets up, untimed, from the inputs and the size. The current folder is empty, and is for its outputs."""


class Missing(Exception):
    """A peer or a simulator is not on this machine."""


def checkout(variable: str) -> Path:
    if variable not in os.environ:
        raise Missing(f"needs {variable}")
    return Path(os.environ[variable])


@dataclass(frozen=True)
class Case:
    name: str
    unit: str
    sizes: Sequence[int]
    inputs: Callable[[Path, int], object] | None
    """Fills a folder. Cases with the same function and size share it."""
    ours: Side
    baseline_name: str
    baseline: Side
    one_core: bool = False


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak of the resident memory of the process and its children, libraries included."""


def isolated(function: Callable[..., Any], *arguments: object) -> Any:
    """In a fork of a process that has done the imports, which `start-up` times on their own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def measure(side: Side, inputs: Path, size: int, one_core: bool, packages: Sequence[str]) -> Cost:
    multiprocessing.set_start_method("fork", force=True)  # For the loader's workers, as in a process of its own.
    sys.path += packages
    if one_core:
        use_one_core()
    with tempfile.TemporaryDirectory() as out, contextlib.chdir(out), contextlib.redirect_stdout(sys.stderr):
        work, finished, peaks = side(inputs, size), threading.Event(), list[int]()
        watcher = threading.Thread(target=_watch, args=(finished, peaks), daemon=True)
        watcher.start()
        start = time.perf_counter()
        done = work()
        seconds = time.perf_counter() - start
        finished.set()
        watcher.join()
    for child in psutil.Process().children(recursive=True):  # Idle workers would hold up this process's exit.
        with contextlib.suppress(psutil.Error):
            child.kill()
    if isinstance(done, Timed):
        seconds = (done.seconds or seconds) * size / done.units
    return Cost(seconds, max(peaks) / 1e6)


def _watch(finished: threading.Event, peaks: list[int]) -> None:
    own, is_last = psutil.Process(), False
    while not is_last:
        is_last, total = finished.wait(0.1), 0
        for process in [own, *own.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        peaks.append(total)
