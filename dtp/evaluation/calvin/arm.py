"""The expert's motions. Each is a generator of world-frame actions that reads the latest state as it goes."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from datamodules.sources.calvin.actions import difference
from dtp.evaluation.calvin.scenes import Snapshot

Motion: TypeAlias = Iterator[np.ndarray]

AHEAD = np.pi / 2
"""The yaw at which the fingers close along x."""
FAST, SLOW = 0.014, 0.008
"""Metres a step."""
TURN = 0.05
"""Radians a step: the most that CALVIN's actions hold."""
GAIN = 0.45
"""The share of the way that one step covers near the goal. Slowing down is what lets a learner stop there too."""


class Arm:
    now: Snapshot

    def __init__(self) -> None:
        self.gripper = 1.0

    @property
    def position(self) -> np.ndarray:
        return self.now.hand[:3].copy()

    @property
    def yaw(self) -> float:
        return float(self.now.target[5])

    @property
    def pitch(self) -> float:
        return float(self.now.target[4])

    def move(
        self,
        position: Sequence[float] | np.ndarray,
        yaw: float | None = None,
        pitch: float | None = None,
        *,
        speed: float = FAST,
        within: float = 0.02,
    ) -> Motion:
        """In a straight line, until the hand is `within` that of the goal or has been stopped short of it."""
        goal = self._pose(position, yaw, pitch)
        waited = 0
        while waited < 4 and self._distance(self.now.hand, goal) > within:
            waited += self._distance(self.now.target, goal) < 0.006
            yield self._towards(goal, speed)

    def set_gripper(self, opening: float, steps: int) -> Motion:
        """Holds the pose meanwhile."""
        self.gripper, goal = opening, self.now.target.copy()
        for _ in range(steps):
            yield self._towards(goal, SLOW)

    def _pose(self, position: Sequence[float] | np.ndarray, yaw: float | None, pitch: float | None) -> np.ndarray:
        return np.array([*position, np.pi, self.pitch if pitch is None else pitch, self.yaw if yaw is None else yaw])

    def _distance(self, pose: np.ndarray, goal: np.ndarray) -> float:
        """A tenth of a radian counts as a centimetre."""
        error = difference(pose, goal)
        return max(float(np.linalg.norm(error[:3])), 0.1 * float(np.abs(error[3:]).max()))

    def _towards(self, goal: np.ndarray, speed: float) -> np.ndarray:
        step = GAIN * difference(self.now.target, goal)
        step[5] = GAIN * (goal[5] - self.yaw)  # Not wrapped: the shorter way round can end at the wrist's limit.
        step[:3] /= max(1, np.linalg.norm(step[:3]) / speed)
        return np.append(np.concatenate([step[:3], step[3:].clip(-TURN, TURN)]), self.gripper)
