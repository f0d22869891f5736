"""The evaluation loop: simulators in parallel processes, served in batches by one policy."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, Any

import numpy as np

from datamodules.executor import available_cores
from datamodules.order import mix
from dtp.evaluation.benchmark import Benchmark
from dtp.evaluation.rollout import Needs, Request, Rollout
from dtp.evaluation.workers import Worker
from dtp.serving.remote import RemotePolicy

if TYPE_CHECKING:
    from dtp.policy.policy import Policy

BATCH_SIZE = 32
HEAVY_WORKERS = 16
"""The most simulators of a heavy benchmark that are started by default."""


def default_batch_size(benchmark: Benchmark, policy: Policy | RemotePolicy | None, episodes: int) -> int:
    """With one simulator a worker, most rows of a batch are empty. That is free on a GPU, and waste on a CPU."""
    if benchmark.is_heavy:
        return min(episodes, HEAVY_WORKERS) if policy and str(policy.device) != "cpu" else 1
    return min(episodes, BATCH_SIZE)


def play(
    benchmark: Benchmark,
    policy: Policy | RemotePolicy | None,
    episodes: Sequence[int],
    *,
    seed: int,
    batch_size: int,
    workers: int | None,
) -> Generator[Rollout, None, None]:
    """Yields the episodes as they finish.

    Episode n always takes row n % batch_size of a full batch, so even its rounding is the same whichever other
    episodes are running, in however many processes.
    """
    needs = Needs(policy.window, policy.execute) if policy else None
    alone = benchmark.is_heavy or policy is None
    cores = min(available_cores(), HEAVY_WORKERS) if benchmark.is_heavy else available_cores()
    count = min(workers or cores, len(episodes))
    in_flight = count if alone else min(batch_size, len(episodes))
    waiting, planner = _Waiting(episodes, batch_size), policy and Planner(policy, benchmark, seed, batch_size)
    requests: dict[int, Request] = {}
    with ExitStack() as stack:
        capacities = [len(range(n, in_flight, count)) for n in range(min(count, in_flight))]
        pool = [stack.enter_context(closing(Worker(benchmark, seed, needs, each))) for each in capacities]
        while True:
            for worker in pool:
                if not worker.is_busy and (new := waiting.take(worker.capacity - len(worker.playing), share=alone)):
                    worker.send(dict.fromkeys(new))
            # A full batch costs the same as a part of one, so light simulators are waited for. A heavy one may be
            # rendering or reloading, and the others do not wait for it.
            if planner and requests and (alone or not any(worker.is_busy for worker in pool)):
                chunks, requests = planner.answer(requests), {}
                for worker in pool:
                    if own := {episode: chunk for episode, chunk in chunks.items() if episode in worker.playing}:
                        worker.send(own)
            if not (busy := {worker.pipe: worker for worker in pool if worker.is_busy}):
                return
            for pipe in wait(busy):
                for episode, answer in busy[pipe].receive().items():  # type: ignore[index]
                    if isinstance(answer, Request):
                        requests[episode] = answer
                        continue
                    requests.pop(episode, None)
                    waiting.release(episode)
                    if planner:
                        planner.forget(episode)
                    yield answer


class _Waiting:
    """The episodes that have yet to start, handed out so that those in flight are on different rows."""

    def __init__(self, episodes: Sequence[int], rows: int) -> None:
        self._rows, self._in_use, self._queues = rows, Counter[int](), dict[int, deque[int]]()
        for episode in episodes:
            self._queues.setdefault(episode % rows, deque()).append(episode)

    def take(self, count: int, *, share: bool) -> list[int]:
        """With `share`, a row may be used twice rather than leave a worker idle."""
        taken: list[int] = []
        while len(taken) < count:
            heads = [(self._in_use[row], queue[0]) for row, queue in self._queues.items() if queue]
            if not heads or (min(heads)[0] and not share):
                break
            row = min(heads)[1] % self._rows
            self._in_use[row] += 1
            taken.append(self._queues[row].popleft())
        return taken

    def release(self, episode: int) -> None:
        self._in_use[episode % self._rows] -= 1


class Planner:
    """Answers requests for chunks, keeping the policy's memory of each episode."""

    def __init__(self, policy: Policy | RemotePolicy, benchmark: Benchmark, seed: int, batch_size: int) -> None:
        self._policy, self._keeps_history, self._seed, self._rows = policy, benchmark.keeps_history, seed, batch_size
        self.memories: dict[int, Any] = {}
        """Each is what the policy's `begin` returned."""

    def forget(self, episode: int) -> None:
        memory = self.memories.pop(episode, None)
        if memory is not None and isinstance(self._policy, RemotePolicy):
            self._policy.end(memory)

    def observe(self, request: Request) -> Any:
        if request.is_first and not (self._keeps_history and request.task):
            self.forget(request.episode)
            self.memories[request.episode] = self._policy.begin(noise_seed(self._seed, request.episode, request.task))
        for images, state, depths in request.observations:
            self._policy.observe(self.memories[request.episode], images, request.instruction, state, depths)
        return self.memories[request.episode]

    def resume(self, episode: int, steps: Sequence[int]) -> None:
        """Takes over an episode whose tasks have had so many steps, with the noise where it would be by now."""
        assert not isinstance(self._policy, RemotePolicy)
        first = 0 if self._keeps_history else len(steps) - 1
        memory = self.memories[episode] = self._policy.begin(noise_seed(self._seed, episode, first))
        for _ in range(sum(-(-count // self._policy.execute) for count in steps[first:])):
            self._policy.draw_noise(memory)

    def answer(self, requests: Mapping[int, Request]) -> dict[int, np.ndarray]:
        left = {episode: self.observe(request) for episode, request in requests.items()}
        chunks: dict[int, np.ndarray] = {}
        while left:
            batch = {episode % self._rows: episode for episode in left}
            planned = self._policy.plan([left.pop(batch[row]) if row in batch else None for row in range(self._rows)])
            chunks |= {episode: planned[row] for row, episode in batch.items()}
        return chunks


def noise_seed(seed: int, episode: int, task: int = 0) -> int:
    """The seed of the policy's noise for one task, as `Policy.reset` takes it."""
    return mix(seed, episode, task)
