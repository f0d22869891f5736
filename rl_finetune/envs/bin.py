"""HACMan's bin task: poke an object until it is at the goal pose."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datamodules.errors import InputError
from rl_finetune.clouds import SUCCESS_DISTANCE, choose
from rl_finetune.envs.body import Body, Pose, goal_flow
from rl_finetune.envs.cameras import see_background, see_object
from rl_finetune.envs.config import TaskConfig
from rl_finetune.envs.objects import load_objects
from rl_finetune.envs.poking import Cloud, Poke, PokingEnv
from rl_finetune.envs.scene import FLOOR_CENTRE
from rl_finetune.envs.simulator import METRES_PER_PERIOD, START_RANGE, Simulator

VALUE_RANGE = (-20.0, 0.0)

_GOAL_RANGES = {"6d": (0.146, 0.18), "translation": (0.117, 0.144), "upright": (0.117, 0.144)}
_ATTEMPTS = 10


class BinEnv(PokingEnv):
    """`bodies` come from `load_objects`; by default they are the generated shapes.

    A step's `info` has `is_success`, `reached` (false if the poke was aborted) and `diverged`. A step that diverged
    truncates the episode and repeats the last observation: it is no transition, and must not be learned from.
    """

    simulator: Simulator
    goal: Pose
    metres_per_motion = 3 * METRES_PER_PERIOD

    def __init__(self, config: TaskConfig | None = None, bodies: Sequence[Body] | None = None) -> None:
        super().__init__(config or TaskConfig())
        self._bodies = bodies or load_objects(self.config)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Cloud, dict[str, Any]]:
        super().reset(seed=seed)
        body = self._bodies[int(self.np_random.integers(len(self._bodies)))]
        self.simulator = Simulator(body, float(self.np_random.choice(body.sizes)))
        self._start(dropped=self.config.start == "dropped")
        self.goal, self._steps = self._draw_goal(), 0
        return self._observe(), {"object": body.name, "size": self.simulator.size}

    def step(self, action: Poke) -> tuple[Cloud, float, bool, bool, dict[str, Any]]:
        point, motion = self._checked(action)
        reached = self.simulator.poke(self._points[point], self.normals[point], motion)
        self._steps += 1
        diverged = self.simulator.diverged
        if not diverged and not self._look():
            self._start(dropped=True)
        cloud = self._last if diverged else self._observe()
        distance = self._distance(cloud)
        success = not diverged and distance < SUCCESS_DISTANCE
        truncated = diverged or (not success and self._steps >= self.episode_steps)
        return cloud, -distance, success, truncated, {"is_success": success, "reached": reached, "diverged": diverged}

    def _unchanging(self) -> list[object]:
        return [*super()._unchanging(), self._bodies, self.simulator.body, self.simulator.model]

    def _start(self, *, dropped: bool) -> None:
        simulator, random = self.simulator, self.np_random
        for _ in range(_ATTEMPTS):
            pose = simulator.in_the_air(random) if dropped else simulator.anywhere(self._stable(), START_RANGE, random)
            simulator.place(pose)
            simulator.settle()
            if not simulator.diverged and self._look():
                return
        raise InputError(f"{simulator.body.name} diverged or was out of sight in {_ATTEMPTS} starts in a row.")

    def _stable(self) -> Pose:
        assert self.simulator.body.stable_poses is not None, "load_objects finds them"
        return self.np_random.choice(self.simulator.body.stable_poses[self.simulator.size])

    def _draw_goal(self) -> Pose:
        if self.config.goal == "upright":
            half_yaw, height = self.np_random.uniform(0, np.pi), FLOOR_CENTRE[2] - self.simulator.vertices[:, 2].min()
            pose = np.array([0, 0, height, np.cos(half_yaw), 0, 0, np.sin(half_yaw)])
        else:
            pose = self._stable() if self.config.goal == "6d" else self.simulator.pose
        return self.simulator.anywhere(pose, np.array(_GOAL_RANGES[self.config.goal]), self.np_random)

    def _look(self) -> bool:
        """Finds the points that can be poked next. Returns whether the object is in sight."""
        seen = see_object(self.simulator, self.config.object_points)
        if seen is not None:
            chosen = choose(len(seen[0]), self.config.object_points, self.np_random)
            self._points, self.normals = seen[0][chosen], seen[1][chosen]
        return seen is not None

    def _observe(self) -> Cloud:
        flow = goal_flow(self._points, self.simulator.pose, self.goal)
        self._last = self._cloud(self._points, flow, see_background(self.simulator, self.config.background_points))
        return self._last
