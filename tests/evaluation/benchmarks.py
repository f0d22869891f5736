"""Benchmarks as a user would write them, some with planted faults."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dtp.evaluation import Benchmark, Simulator, Task
from dtp.evaluation.tabletop import Tabletop, TabletopSimulator


@dataclass(frozen=True, kw_only=True)
class Crashing(Tabletop):
    """Crashes in the third step of episode 3, the first `times` times."""

    folder: str
    times: int
    hard: bool

    def simulator(self):
        return CrashingSimulator(self)


class CrashingSimulator(TabletopSimulator):
    def reset(self, seed, episode):
        self.episode, self.steps = episode, 0
        return super().reset(seed, episode)

    def step(self, action):
        self.steps += 1
        crashes = list(Path(self._benchmark.folder).glob("crash-*"))
        if (self.episode, self.steps) == (3, 3) and len(crashes) < self._benchmark.times:
            Path(self._benchmark.folder, f"crash-{len(crashes)}").touch()
            if self._benchmark.hard:
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("the solver exploded")
        return super().step(action)


class Lottery(Benchmark):
    """Two tasks in a row, each won by a late digit of the action."""

    conventions = Tabletop.conventions
    chain_length = 2

    def simulator(self):
        return LotterySimulator()


class LotterySimulator(Simulator):
    def reset(self, seed, episode):
        self.steps = self.renders = 0
        return [Task(name=name, instruction=f"<b>{name}</b>", max_steps=7) for name in ("first", "second")]

    def step(self, action):
        self.steps += 1
        return self.steps % 7 == 0 and int(abs(action[0]) * 1e7) % 4 > 0

    def render(self, camera, size):
        self.renders += camera == "primary"
        return np.full((size, size, 3), 10 * self.steps, np.uint8)

    def picture(self, camera, size):
        return np.full((size, size, 3), 10 * self.steps, np.uint8)

    def world_state(self):
        return np.array([self.steps], float)

    def robot_state(self):
        return np.zeros(8)


@dataclass
class Mistaken(Benchmark):
    """The tabletop, with one method that gives a wrong answer."""

    method: str
    answer: object
    conventions = Tabletop.conventions

    def simulator(self):
        simulator = Tabletop().simulator()
        setattr(simulator, self.method, lambda *_: self.answer)
        return simulator


class Heavy(Tabletop):
    is_heavy = True
