"""One interface to every task, for collection and evaluation: packed observations in, a point and a motion out."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from jaxtyping import Float
from mujoco import MjData

from datamodules.errors import InputError
from datamodules.storage import Location
from rl_finetune.envs.bin import VALUE_RANGE, BinEnv
from rl_finetune.envs.body import Body
from rl_finetune.envs.config import TaskConfig
from rl_finetune.envs.objects import load_objects
from rl_finetune.envs.poking import POKES
from rl_finetune.envs.simple import SimpleEnv
from rl_finetune.envs.simulator import has_diverged
from rl_finetune.networks.config import EncoderConfig
from rl_finetune.observations import CloudFormat, Format, Records, StateFormat


class Task:
    """Reads and checks all that the environments need, once."""

    observed: Format

    def __init__(self, config: TaskConfig, encoder: EncoderConfig, objects: Location | None = None) -> None:
        is_bin = config.name == "bin"
        if not is_bin and (objects or config.object or config.split):
            raise InputError(f"Only the bin task has objects and splits, and this task is {config.name}.")
        self.config, self.value_range = config, VALUE_RANGE if is_bin else None
        if config.has_clouds:
            self.observed = CloudFormat(config.object_points, config.background_points, encoder)
            self.motion_size, self.episode_steps = 3, config.episode_steps or POKES
        else:
            self._inspect_gymnasium_task()
        self.bodies: Sequence[Body] = load_objects(config, objects) if is_bin else []

    def __str__(self) -> str:
        which = self.bodies[0].name if len(self.bodies) == 1 else f"{len(self.bodies)} objects"
        return f"the bin ({which}, {self.config.goal} goals)" if self.bodies else self.config.name

    @property
    def digests(self) -> dict[str, str]:
        return {body.name: body.digest for body in self.bodies}

    def make(self) -> gymnasium.Env:
        if self.config.has_clouds:
            return BinEnv(self.config, self.bodies) if self.bodies else SimpleEnv(self.config)
        try:
            return gymnasium.make(self.config.name, self.config.episode_steps, disable_env_checker=True)
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(
                f"{self.config.name} is not bin or simple, and Gymnasium cannot make it: {error}"
            ) from None

    def _inspect_gymnasium_task(self) -> None:
        with self.make() as env:
            seen, chosen = env.observation_space, env.action_space
            limit = env.spec.max_episode_steps if env.spec else None
        if not (isinstance(seen, Box) and isinstance(chosen, Box) and chosen.is_bounded()):
            raise InputError(
                f"{self.config.name} observes {seen} and takes {chosen}. Both must be boxes, and the actions bounded."
            )
        if limit is None:
            raise InputError(f"{self.config.name} has no time limit. Give it one with --task.episode_steps.")
        self.observed = StateFormat(int(np.prod(seen.shape)))
        self.motion_size, self.episode_steps = int(np.prod(chosen.shape)), limit


class Outcome(NamedTuple):
    """Of an episode."""

    success: bool | None
    """At its last step, if the task says."""
    total_reward: float
    steps: int
    diverged: bool
    object: str | None


class Step(NamedTuple):
    observation: Records | None
    """None if the episode terminated or diverged."""
    reward: float
    outcome: Outcome | None
    """If the episode is over."""


class Player:
    """One environment and its episode in progress. Any thread may drive it, one at a time."""

    def __init__(self, task: Task) -> None:
        self._task, self.env = task, task.make()

    def begin(self, seed: int) -> Records:
        observation, info = self.env.reset(seed=seed)
        self._object, self._total, self._steps = info.get("object"), 0.0, 0
        return self._task.observed.pack(observation)

    def step(self, point: int, motion: Float[np.ndarray, " motion"]) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(self._action(point, motion))
        numbers = observation["points"] if self._task.config.has_clouds else observation
        finite = math.isfinite(reward) and np.isfinite(numbers).all()
        physics = getattr(self.env.unwrapped, "data", None)  # Where Gymnasium's MuJoCo tasks keep theirs.
        diverged = bool(info.get("diverged") or not finite or (isinstance(physics, MjData) and has_diverged(physics)))
        self._total, self._steps = self._total + (0.0 if diverged else float(reward)), self._steps + 1
        outcome = None
        if terminated or truncated or diverged:
            success = info.get("is_success", info.get("success"))
            success = None if success is None else bool(success) and not diverged
            outcome = Outcome(success, self._total, self._steps, diverged, self._object)
        return Step(None if terminated or diverged else self._task.observed.pack(observation), float(reward), outcome)

    def _action(self, point: int, motion: Float[np.ndarray, " motion"]) -> Any:
        if not isinstance(box := self.env.action_space, Box):
            return {"point": point, "motion": motion}
        return (box.low + (motion.reshape(box.shape) + 1) / 2 * (box.high - box.low)).astype(box.dtype)
