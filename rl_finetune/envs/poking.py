"""What the bin and SimpleEnv share: their spaces, their observation and their reward."""

import copy
from typing import Any, Self, TypedDict

import gymnasium
import numpy as np
from gymnasium import spaces
from jaxtyping import Float, Int

from rl_finetune.clouds import Points, choose
from rl_finetune.envs.config import TaskConfig

POKES = 10


class Cloud(TypedDict):
    """The object's points, then the background's. The mask and the flow are zero on the background."""

    points: Points
    mask: Int[np.ndarray, " point"]
    flow: Points


class Poke(TypedDict):
    point: int
    motion: Float[np.ndarray, "3"]


class PokingEnv(gymnasium.Env[Cloud, Poke]):
    """The action is one of the object's points, and a motion from there. The reward is minus the mean flow length."""

    normals: Points
    """Outward, at the object's points."""
    metres_per_motion: float
    """How far a motion of 1 takes the hand."""

    def __init__(self, config: TaskConfig) -> None:
        self.config = config
        self.episode_steps = config.episode_steps or POKES
        count = config.object_points + config.background_points
        vectors = spaces.Box(-np.inf, np.inf, (count, 3), np.float32)
        observed: Any = spaces.Dict(points=vectors, mask=spaces.MultiBinary(count), flow=vectors)
        chosen: Any = spaces.Dict(point=spaces.Discrete(config.object_points), motion=spaces.Box(-1, 1, (3,)))
        self.observation_space, self.action_space = observed, chosen

    def branch(self) -> Self:
        """A copy that goes its own way from here."""
        return copy.deepcopy(self, {id(each): each for each in self._unchanging()})

    def _unchanging(self) -> list[object]:
        return [self.config, self.observation_space, self.action_space]

    def _cloud(self, points: Points, flow: Points, background: Points) -> Cloud:
        background = background[choose(len(background), self.config.background_points, self.np_random)]
        return Cloud(
            points=np.concatenate([points, background], dtype=np.float32),
            mask=np.repeat(np.int8([1, 0]), [len(points), len(background)]),  # type: ignore[arg-type]
            flow=np.concatenate([flow, np.zeros_like(background)], dtype=np.float32),
        )

    def _distance(self, cloud: Cloud) -> float:
        return float(np.linalg.norm(cloud["flow"][: self.config.object_points], axis=1).mean())

    def _checked(self, action: Poke) -> tuple[int, Float[np.ndarray, "3"]]:
        point, motion = int(action["point"]), np.asarray(action["motion"], np.float64)
        if not (0 <= point < self.config.object_points and motion.shape == (3,) and np.isfinite(motion).all()):
            raise ValueError(f"A poke is a point below {self.config.object_points} and 3 finite numbers, got {action}.")
        return point, motion.clip(-1, 1)
