"""What the runner needs of a benchmark. Implement these two classes to evaluate in a simulator of your own."""

import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from datamodules.conventions import Conventions
from datamodules.errors import require_positive
from datamodules.images import Frame
from dtp.evaluation.child import HANG_SECONDS
from dtp.evaluation.trace import Camera, Trace


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    """Scores are broken down by this."""
    instruction: str
    max_steps: int
    details: Mapping[str, Any] = field(default_factory=dict)
    """Plain data that goes into the results."""

    def __post_init__(self) -> None:
        require_positive(self, "max_steps")


class Simulator(ABC):
    """One world. Given the same episode and actions it must reach the same states, whatever it ran before."""

    @abstractmethod
    def reset(self, seed: int, episode: int) -> Sequence[Task]:
        """Sets up an episode, and returns its tasks. They are tried in order until one fails."""

    def begin(self, task: Task) -> None:  # noqa: B027 (optional)
        """Called before each task's first step."""

    @abstractmethod
    def step(self, action: Float[np.ndarray, " action"]) -> bool:
        """Runs one control step, without rendering. Returns whether the current task is solved."""

    @abstractmethod
    def render(self, camera: str, size: int) -> Frame:
        """`size` is the side that the policy wants. A camera of fixed resolution may ignore it."""

    @abstractmethod
    def world_state(self) -> Float[np.ndarray, " state"]:
        """What is recorded at every step. The policy never sees it."""

    def depth(self, camera: str, size: int) -> Float[np.ndarray, "height width"]:
        """Optional, for the benchmark's `depth_cameras`: metres along the axis, for each pixel of `render`'s frame."""
        raise NotImplementedError

    def picture(self, camera: str, size: int) -> Frame:
        """Optional: a nicer frame than `render`'s, for people to look at."""
        return self.render(camera, size)

    def robot_state(self) -> Float[np.ndarray, " state"]:
        return np.zeros(0)

    def expert_action(self) -> Float[np.ndarray, " action"]:
        """Optional: a scripted expert, for `--policy scripted` and `dtp collect`."""
        raise NotImplementedError

    def hand_path(self, actions: Float[np.ndarray, "step action"]) -> Float[np.ndarray, "step+1 3"]:
        """Optional: where these actions would send the hand from here, if nothing were in the way."""
        raise NotImplementedError

    def disturb(self, action: np.ndarray, noise: float, random: np.random.Generator) -> np.ndarray:
        """Optional: the expert's action with noise, so that demonstrations also show how to recover."""
        return action


class Benchmark(ABC):
    """A small, picklable description that makes simulators.

    If it is a dataclass, results record its fields, apart from those with `compare=False`, such as paths.
    """

    conventions: Conventions
    """The cameras that can be rendered, and the meaning of actions and states."""
    depth_cameras: tuple[str, ...] = ()
    """Those whose depth can be rendered too."""
    episodes = 200
    """How many to run by default."""
    max_episodes: int | None = None
    chain_length = 1
    """Tasks in an episode. Above 1, the results also give how many were solved in a row."""
    keeps_history = False
    """Whether the policy goes on from one task to the next without a reset."""
    policy_options: Mapping[str, int] = {}
    """Options of `Policy.load` that the protocol fixes."""
    is_heavy = False
    """Whether a simulator takes so much memory that each worker has just one."""
    hang_seconds: float = HANG_SECONDS
    """In evaluation, a simulator that takes longer to start or for one step has crashed. 0 is no limit."""
    camera: Camera | None = None
    """The first camera, if it is fixed: for the grasp errors, and for drawing actions over its picture."""
    image_size = 48
    episodes_per_shard = 100
    """With `image_size`, the defaults of `dtp collect`."""

    @abstractmethod
    def simulator(self) -> Simulator: ...

    def fitted_to(self, conventions: Conventions) -> Self:
        """Optional: this benchmark for a policy with these conventions, if it can take several."""
        return self

    def probe(self) -> dict[str, Any]:
        """Optional: checks the installation before any work. What it returns goes into the results."""
        return {}

    def departures(self, version: str, episodes: Sequence[int]) -> list[str]:
        """Optional: how results of this version and these episodes depart from the benchmark's official protocol."""
        return []

    def trace(self, task: Mapping[str, Any], states: np.ndarray, actions: np.ndarray) -> Trace | None:
        """Optional: one recorded task, for diagnosis. `task` is as in `episodes.jsonl`."""
        return None

    def version(self) -> str:
        """Results and shards of another version are not continued. By default, a hash of this class's source file."""
        source = Path(getattr(inspect.getmodule(self), "__file__", None) or "")
        return (
            f"{source.name} {hashlib.sha256(source.read_bytes()).hexdigest()[:12]}" if source.is_file() else "unknown"
        )
