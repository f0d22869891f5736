"""The one thread that runs the network. Whatever requests are waiting when it comes free form its next batch."""

import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from dtp.policy.policy import Memory, Policy

GPU_SIZES = (1, 4, 16)
"""With the largest allowed. Each size is a CUDA graph of its own, so batches are padded to the next of these."""


class _Job(NamedTuple):
    rows: Sequence[Memory | None]
    chunks: Future[np.ndarray]


class Batcher:
    def __init__(self, policy: Policy, max_batch: int) -> None:
        self._policy, self.max_batch = policy, max_batch
        self._fixed = [*(n for n in GPU_SIZES if n < max_batch), max_batch] if policy.device.type == "cuda" else []
        self._jobs: queue.SimpleQueue[tuple[_Job, bool] | None] = queue.SimpleQueue()
        self.batches = self.requests = 0
        """So far. Their ratio is the mean batch size."""
        self._thread = threading.Thread(target=self._work, name="dtp-inference", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return self._jobs.qsize()

    def submit(self, memory: Memory) -> Future[np.ndarray]:
        """The result has one row."""
        return self._put([memory], shared=True)

    def submit_batch(self, rows: Sequence[Memory | None]) -> Future[np.ndarray]:
        """Exactly these rows, so that even the rounding is that of `Policy.plan` on them."""
        return self._put(rows, shared=False)

    def warm_up(self) -> None:
        """Compiles and records now what the first requests would otherwise wait for."""
        policy, side = self._policy, self._policy.window.image_size
        images = dict.fromkeys(policy.window.cameras, np.zeros((side, side, 3), np.uint8))
        depths = dict.fromkeys(policy.window.depth, np.ones((side, side), np.float32))
        for size in self._fixed or [1]:
            memory = policy.begin(0)
            policy.observe(memory, images, "warm up", np.zeros(policy.conventions.state_size), depths)
            self.submit_batch([memory, *[None] * (size - 1)]).result()
        self.batches = self.requests = 0

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _put(self, rows: Sequence[Memory | None], *, shared: bool) -> Future[np.ndarray]:
        job = _Job(rows, Future())
        self._jobs.put((job, shared))
        return job.chunks

    def _work(self) -> None:
        while True:
            waiting = [self._jobs.get()]
            while len(waiting) < self.max_batch and not self._jobs.empty():
                waiting.append(self._jobs.get())
            wanted = [each for each in waiting if each and each[0].chunks.set_running_or_notify_cancel()]
            if together := [job for job, shared in wanted if shared]:
                self._run(together, next((size for size in self._fixed if size >= len(together)), 0))
            for job in (job for job, shared in wanted if not shared):
                self._run([job], 0)
            if None in waiting:
                return

    def _run(self, jobs: list[_Job], size: int) -> None:
        """If a batch fails, each of its requests is tried alone, so that only the one at fault fails."""
        rows = [row for job in jobs for row in job.rows]
        noises = [(row.noise.bit_generator, row.noise.bit_generator.state) for row in rows if row is not None]
        try:
            chunks = self._policy.plan(rows + [None] * (size - len(rows)))
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].chunks.set_exception(error)
                return
            for generator, state in noises:
                generator.state = state
            for job in jobs:
                self._run([job], 0)
            return
        self.batches, self.requests = self.batches + 1, self.requests + len(jobs)
        for number, job in enumerate(jobs):
            job.chunks.set_result(chunks[number : number + len(job.rows)])
