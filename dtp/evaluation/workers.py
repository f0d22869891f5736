"""Simulators in processes of their own, restarted when they crash or hang."""

import functools
import logging
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import TypeAlias

import numpy as np

from datamodules.errors import InputError
from dtp.evaluation.benchmark import Benchmark
from dtp.evaluation.checked import CheckedSimulator
from dtp.evaluation.child import Child, Crash, keep_alive
from dtp.evaluation.rollout import Needs, Request, Rollout, roll_out

log = logging.getLogger(__name__)

Reply: TypeAlias = dict[int, Request | Rollout]
"""By episode."""


class Worker:
    """One process, which plays up to `capacity` episodes at once."""

    def __init__(self, benchmark: Benchmark, seed: int, needs: Needs | None, capacity: int) -> None:
        make = functools.partial(_Player, benchmark, seed, needs)
        self._start = functools.partial(Child, make, seconds=benchmark.hang_seconds)
        self._child, self._crashes = self._start(), Counter[int | None]()
        self.capacity, self.playing, self.is_busy = capacity, set[int](), False

    @property
    def pipe(self) -> Connection:
        return self._child.pipe

    def send(self, chunks: Mapping[int, np.ndarray | None]) -> None:
        """Continues each of these episodes with its chunk, or starts it if that is None."""
        self.playing |= chunks.keys()
        self._child.send("advance", chunks)
        self.is_busy, self._current = True, next(iter(chunks))

    def receive(self) -> Reply:
        """After a crash, the process's unfinished episodes start again. They come out the same, being seeded."""
        while True:
            try:
                message = self._child.receive()
            except Crash as crash:
                self._restart(str(crash))
                continue
            if isinstance(message, int):
                self._current = message
                continue
            self.is_busy = False
            self.playing -= {episode for episode, answer in message.items() if isinstance(answer, Rollout)}
            return message

    def close(self) -> None:
        self._child.close()

    def _restart(self, cause: str) -> None:
        self.close()
        episode = self._current
        self._crashes[episode] += 1
        if self._crashes[episode] > 1:
            raise InputError(
                f"The simulator crashed twice in episode {episode}, so the evaluation stopped. This is not counted "
                f"against the policy, and the finished episodes are kept. The cause: {cause}"
            )
        log.warning("The simulator crashed in episode %d, and is being restarted: %s", episode, cause.splitlines()[-1])
        self._child = self._start()
        self.send(dict.fromkeys(sorted(self.playing)))


class _Watched(CheckedSimulator):
    """Each step is progress, since the expert plays a whole episode before it answers."""

    def __init__(self, benchmark: Benchmark) -> None:
        super().__init__(benchmark)
        self._seconds = benchmark.hang_seconds

    def step(self, action: np.ndarray) -> bool:
        keep_alive(self._seconds)
        return super().step(action)


class _Player:
    def __init__(self, benchmark: Benchmark, seed: int, needs: Needs | None) -> None:
        self._benchmark, self._seed, self._needs = benchmark, seed, needs
        self._idle: list[CheckedSimulator] = []
        self._playing: dict[int, tuple[CheckedSimulator, Generator[Request, np.ndarray | None, Rollout]]] = {}

    def advance(self, chunks: Mapping[int, np.ndarray | None]) -> Iterator[int | Reply]:
        reply: Reply = {}
        for episode, chunk in chunks.items():
            if reply:
                yield episode  # So that the parent can name the episode if this process dies. It knows the first.
            if chunk is None:
                simulator = self._idle.pop() if self._idle else _Watched(self._benchmark)
                self._playing[episode] = simulator, roll_out(simulator, self._seed, episode, self._needs)
            try:
                reply[episode] = self._playing[episode][1].send(chunk)
            except StopIteration as end:
                reply[episode] = end.value
                self._idle.append(self._playing.pop(episode)[0])
        yield reply
