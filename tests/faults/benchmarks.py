"""Benchmarks that cost next to nothing, so that a command's time goes on its files."""

import ctypes
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dtp.evaluation import Benchmark, Simulator, Task
from dtp.evaluation.tabletop import Tabletop


class Counting(Benchmark):
    """Four steps, whose sum is the state. Every third episode fails."""

    conventions = Tabletop.conventions
    episodes_per_shard, image_size = 3, 16

    def simulator(self):
        return CountingSimulator()


class CountingSimulator(Simulator):
    def reset(self, seed, episode):
        self.episode, self.steps, self.total = episode, 0, 0.0
        return [Task(name="count", instruction="count to four", max_steps=4)]

    def step(self, action):
        self.steps, self.total = self.steps + 1, self.total + action.sum()
        return self.steps == 4 and self.episode % 3 > 0

    def render(self, camera, size):
        return np.full((size, size, 3), 10 * self.steps + self.episode % 100, np.uint8)

    def world_state(self):
        return np.array([self.steps, self.total])

    def robot_state(self):
        return np.full(8, self.total)

    def expert_action(self):
        return np.full(len(Counting.conventions.action.names), (self.episode + self.steps) % 7 / 7)


@dataclass
class Hanging(Counting):
    """Hangs in episode 1 the first `times` times. Episode 2 as a whole takes longer than a step may."""

    folder: str
    times: int
    hang_seconds = 2

    def simulator(self):
        return HangingSimulator(self)


class HangingSimulator(CountingSimulator):
    def __init__(self, benchmark):
        self.benchmark = benchmark

    def step(self, action):
        hangs = list(Path(self.benchmark.folder).glob("hang-*"))
        if self.episode == 1 and len(hangs) < self.benchmark.times:
            Path(self.benchmark.folder, f"hang-{len(hangs)}").touch()
            ctypes.PyDLL(None).sleep(100)  # In C, and holding the interpreter's lock, as a stuck driver does.
        time.sleep(0.6 * (self.episode == 2))
        return super().step(action)
