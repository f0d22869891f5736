"""Simulators in processes of their own, restarted when they crash."""

import logging
import os
import signal
import traceback
from collections import Counter, deque
from collections.abc import Generator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import cloudpickle
import numpy as np
from loky.backend import get_context

from datamodules.errors import InputError
from datamodules.executor import ONE_THREAD, die_with_parent
from dtp.evaluation.benchmark import Benchmark
from dtp.evaluation.checked import CheckedSimulator
from dtp.evaluation.rollout import Needs, Request, Rollout, roll_out

log = logging.getLogger(__name__)


class Reply(NamedTuple):
    requests: dict[int, Request]
    """By row of the batch. A row that has run out of episodes asks for nothing."""
    finished: list[Rollout]


class Worker:
    """One process, with a simulator for each of some rows. Each row plays its own queue of episodes."""

    def __init__(self, benchmark: Benchmark, seed: int, needs: Needs | None, queues: Mapping[int, list[int]]) -> None:
        self._job = cloudpickle.dumps((benchmark, seed, needs))
        self._queues = {row: list(queue) for row, queue in queues.items()}
        self._crashes = Counter[int | None]()
        self._start()

    def send(self, chunks: Mapping[int, np.ndarray | None]) -> None:
        with suppress(ConnectionError):  # `receive` deals with it.
            self._pipe.send({row: chunk for row, chunk in chunks.items() if row in self._queues})

    def receive(self) -> Reply:
        """After a crash, the process's unfinished episodes start again. They come out the same, being seeded."""
        episode = None
        while True:
            try:
                message = self._pipe.recv()
            except (EOFError, OSError):
                self._process.join()
                message = f"its process ended with code {self._process.exitcode}"
            if isinstance(message, int):
                episode = message
                continue
            if isinstance(message, Reply):
                done = {rollout.episode for rollout in message.finished}
                if done:
                    self._queues = {row: [n for n in queue if n not in done] for row, queue in self._queues.items()}
                return message
            if isinstance(message, InputError):
                raise message
            self._restart(episode, message)
            episode = None

    def close(self) -> None:
        self._pipe.close()
        self._process.join(2)  # Time to release a display or a device.
        if self._process.is_alive():
            os.kill(self._process.pid, signal.SIGKILL)
            self._process.join()

    def _start(self) -> None:
        context = get_context("loky")
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, self._job, self._queues, os.getpid())
        self._process = context.Process(target=_serve, args=arguments, env=ONE_THREAD)
        self._process.start()
        theirs.close()

    def _restart(self, episode: int | None, cause: str) -> None:
        self.close()
        self._crashes[episode] += 1
        where = "outside any episode" if episode is None else f"in episode {episode}"
        if self._crashes[episode] > 1:
            raise InputError(
                f"The simulator crashed twice {where}, so the evaluation stopped. This is not counted against the "
                f"policy, and the finished episodes are kept. The cause: {cause}"
            )
        log.warning("The simulator crashed %s, and is being restarted: %s", where, cause.splitlines()[-1])
        self._start()


def _serve(pipe: Connection, job: bytes, queues: Mapping[int, list[int]], parent: int) -> None:
    die_with_parent(parent)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM):  # The parent decides when to stop.
        signal.signal(number, signal.SIG_IGN)
    try:
        benchmark, seed, needs = cloudpickle.loads(job)
        _play(pipe, benchmark, seed, needs, {row: deque(queue) for row, queue in queues.items() if queue})
    except Exception as error:
        with suppress(OSError):  # The parent may have gone.
            pipe.send(error if isinstance(error, InputError) else traceback.format_exc().strip())


def _play(
    pipe: Connection, benchmark: Benchmark, seed: int, needs: Needs | None, queues: dict[int, deque[int]]
) -> None:
    simulators = {row: CheckedSimulator(benchmark) for row in queues}
    playing: dict[int, Generator[Request, np.ndarray | None, Rollout]] = {}
    chunks: dict[int, np.ndarray | None] = dict.fromkeys(queues)
    while True:
        reply = Reply({}, [])
        for row, chunk in chunks.items():
            while queues[row] and row not in reply.requests:
                pipe.send(queues[row][0])  # So that the parent can name the episode if this process dies.
                if row not in playing:
                    playing[row], chunk = roll_out(simulators[row], seed, queues[row][0], needs), None
                try:
                    reply.requests[row] = playing[row].send(chunk)
                except StopIteration as end:
                    reply.finished.append(end.value)
                    del playing[row]
                    queues[row].popleft()
        pipe.send(reply)
        chunks = pipe.recv()
