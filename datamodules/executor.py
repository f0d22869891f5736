"""Runs one function over many pieces of work: here, on a process pool, or on Ray."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from typing import TypeVar

import loky

from datamodules.errors import InputError, import_extra, require_at_least

Piece = TypeVar("Piece")
Result = TypeVar("Result")

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def available_cores() -> int:
    return int(loky.cpu_count())


def die_with_parent(parent: int | None = None) -> None:
    """Ends this process once its parent is gone, so that `kill -9` leaves no worker behind."""
    parent = parent or os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@dataclass(frozen=True, kw_only=True)
class Executor:
    workers: int | None = None
    """Pieces in progress at once. By default, one for each core of the machine or the cluster."""
    ray: str | None = None
    """The address of a Ray cluster whose nodes have dtp installed."""

    def __post_init__(self) -> None:
        require_at_least(1, workers=self.workers)

    def map(self, function: Callable[[Piece], Result], pieces: Sequence[Piece], gpus: int = 0) -> Iterator[Result]:
        """Yields the results as they finish, in any order. The first exception stops the rest.

        On Ray, each piece reserves so many `gpus`.
        """
        if self.ray is not None and pieces:
            return self._on_ray(function, pieces, gpus)
        workers = min(self.workers or available_cores(), len(pieces))
        return _on_pool(function, pieces, workers) if workers > 1 else map(function, pieces)

    def _on_ray(self, function: Callable[[Piece], Result], pieces: Sequence[Piece], gpus: int) -> Iterator[Result]:
        ray = import_extra("ray", "ray")
        try:
            connection = ray.init(address=self.ray, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"No Ray cluster answers at {self.ray}: {error}") from None
        with connection:
            task = ray.remote(num_gpus=gpus)(lambda piece: function(piece))
            waiting = list(reversed(pieces))
            running: list[object] = []
            while waiting or running:
                while waiting and len(running) < (self.workers or len(pieces)):
                    running.append(task.remote(waiting.pop()))
                (finished,), running = ray.wait(running)
                try:
                    yield ray.get(finished)
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from None


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process. The parent decides when to stop.
    die_with_parent(parent)


def _on_pool(function: Callable[[Piece], Result], pieces: Sequence[Piece], workers: int) -> Iterator[Result]:
    pool = loky.ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),), env=ONE_THREAD)
    try:
        for future in as_completed([pool.submit(function, piece) for piece in pieces]):
            yield future.result()
    except loky.BrokenProcessPool:
        raise InputError(
            "A worker process died: it crashed, or ran out of memory. "
            "The same command continues; fewer --workers need less memory."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)
