"""The tabletop behind the runner's interface."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import mujoco
import numpy as np
from jaxtyping import Float
from PIL import Image

from datamodules.conventions import Conventions
from datamodules.errors import InputError, unknown
from datamodules.images import Frame
from dtp.evaluation.benchmark import Benchmark, Simulator, Task
from dtp.evaluation.tabletop.camera import render_colour, render_depth
from dtp.evaluation.tabletop.expert import expert_action
from dtp.evaluation.tabletop.tasks import MAX_STEPS, WORDINGS, Judge, set_up
from dtp.evaluation.tabletop.trace import tabletop_trace
from dtp.evaluation.tabletop.world import COLOURS, CONTROL_HZ, MAX_MOTION, World
from dtp.evaluation.trace import Camera, Trace

_NOISE = MAX_MOTION * [1, 1, 0.5, 0.1, 0.1, 1]


@dataclass(frozen=True, kw_only=True)
class Tabletop(Benchmark):
    tasks: tuple[str, ...] = tuple(WORDINGS)
    """Episodes take these in turn."""
    misleading: bool = False
    """Names another block in the instruction, but judges the original task. A policy that listens should fail."""

    conventions = Conventions(
        name="tabletop",
        robot="tabletop gripper",
        control_hz=CONTROL_HZ,
        cameras={"primary": (1.0,), "wrist": (1.0,)},
        state_size=8,
    )

    depth_cameras = ("primary", "wrist")
    camera = Camera((0, -0.27, 0.42), (0, 0.273, -0.42), (0, 0, 1), 50)

    def __post_init__(self) -> None:
        if not self.tasks:
            raise InputError("tasks must name at least one task.")
        for task in self.tasks:
            if task not in WORDINGS:
                raise unknown("task", task, WORDINGS)

    def simulator(self) -> "TabletopSimulator":
        return TabletopSimulator(self)

    def trace(self, task: Mapping[str, Any], states: np.ndarray, actions: np.ndarray) -> Trace:
        return tabletop_trace(task["details"], states, actions)

    def version(self) -> str:
        return f"tabletop 1, MuJoCo {mujoco.__version__}"


class TabletopSimulator(Simulator):
    def __init__(self, benchmark: Tabletop) -> None:
        self._benchmark = benchmark
        self.world = World()

    def reset(self, seed: int, episode: int) -> Sequence[Task]:
        random, kinds = np.random.default_rng([seed, episode]), self._benchmark.tasks
        goal = set_up(self.world, kinds[episode % len(kinds)], random)
        self._judge, self._told = Judge(self.world, goal), goal
        if self._benchmark.misleading:
            self._told = replace(
                goal, colour=[colour for colour in COLOURS if colour != goal.colour][random.integers(2)]
            )
        return [Task(name=goal.kind, instruction=self._told.instruction, max_steps=MAX_STEPS, details=asdict(goal))]

    def step(self, action: Float[np.ndarray, " 7"]) -> bool:
        self.world.step(action)
        return self._judge.solved()

    def render(self, camera: str, size: int) -> Frame:
        return render_colour(self.world, camera, size)

    def picture(self, camera: str, size: int) -> Frame:
        large = render_colour(self.world, camera, 3 * size // 2, shadows=True)
        return np.asarray(Image.fromarray(large).resize((size, size), Image.Resampling.LANCZOS))

    def depth(self, camera: str, size: int) -> Float[np.ndarray, "size size"]:
        return render_depth(self.world, camera, size)

    def robot_state(self) -> Float[np.ndarray, " 8"]:
        """The hand's x, y, z, roll and pitch, the cosine and sine of its yaw, and its opening."""
        hand = self.world.hand
        return np.array([*hand[:5], np.cos(hand[5]), np.sin(hand[5]), self.world.opening])

    def world_state(self) -> Float[np.ndarray, " 31"]:
        """Each block's position and quaternion (w first), the hand's pose, its two fingers, and the plate's x and y."""
        positions = self.world.data.qpos
        return np.concatenate([positions[:21], self.world.hand, positions[-2:], self.world.plate])

    def expert_action(self) -> Float[np.ndarray, " 7"]:
        return expert_action(self.world, self._told)

    def hand_path(self, actions: np.ndarray) -> np.ndarray:
        return np.vstack([self.world.hand[:3], actions[:, :3].clip(-MAX_MOTION[:3], MAX_MOTION[:3])]).cumsum(0)

    def disturb(self, action: np.ndarray, noise: float, random: np.random.Generator) -> np.ndarray:
        return action + np.append(noise * _NOISE * random.standard_normal(6), 0)
