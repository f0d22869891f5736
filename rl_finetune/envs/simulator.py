"""The physics of one object in the bin: putting it down, letting it settle, and poking it."""

import logging

import mujoco
import numpy as np
from jaxtyping import Float

from rl_finetune.envs.body import Body, Pose, rotation_of
from rl_finetune.envs.scene import FLOOR_CENTRE, INSIDE, TIP_BELOW_HAND, build_scene

log = logging.getLogger(__name__)

HOME = np.array([0.45, 0.0, 0.4]) - TIP_BELOW_HAND
PERIOD_STEPS = 250
SETTLING_SECONDS = 2.0
METRES_PER_PERIOD = 0.03
DROP_HEIGHT = 0.13
START_RANGE = np.array([0.135, 0.18])

_MAX_METRES_OFF, _MAX_RADIANS_OFF = 0.02, np.radians(5)
_REST_STEPS = 50
_REST_TOLERANCE = np.array([2e-5] * 3 + [2e-4] * 4)
_HAND, _OBJECT = slice(0, 6), slice(6, 13)

mujoco.set_mju_user_warning(log.warning)  # Otherwise MuJoCo writes a file into the working folder.


def has_diverged(data: mujoco.MjData) -> bool:
    """Since the last reset. MuJoCo answers a blow-up by restarting from its initial state, so the state cannot tell."""
    return bool(data.warning.number.any())


class Simulator:
    def __init__(self, body: Body, size: float) -> None:
        self.body, self.size = body, size
        self.vertices = body.vertices * size
        self.model = build_scene(body, size)
        self.data = mujoco.MjData(self.model)

    @property
    def pose(self) -> Pose:
        return self.data.qpos[_OBJECT].copy()

    @property
    def diverged(self) -> bool:
        """Since `place`."""
        return has_diverged(self.data)

    @property
    def touches_only_the_floor(self) -> bool:
        return set(self.data.contact.geom.ravel()) == {self.model.geom("floor").id, self.model.geom("object").id}

    def place(self, pose: Pose) -> None:
        """Forgets all that happened before."""
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[_OBJECT] = pose
        self._teleport(HOME)

    def anywhere(self, pose: Pose, reach: Float[np.ndarray, "2"], random: np.random.Generator) -> Pose:
        """`pose`, moved to within `reach` of the floor's centre, but not into a wall."""
        outline = self.vertices @ rotation_of(pose)[:2].T
        lowest, highest = -INSIDE[:2] / 2 - outline.min(0), INSIDE[:2] / 2 - outline.max(0)
        return np.concatenate([FLOOR_CENTRE[:2] + random.uniform(-reach, reach).clip(lowest, highest), pose[2:]])

    def in_the_air(self, random: np.random.Generator, reach: Float[np.ndarray, "2"] = START_RANGE) -> Pose:
        quaternion = random.normal(size=4)
        height = FLOOR_CENTRE[2] + max(DROP_HEIGHT, np.linalg.norm(self.vertices, axis=1).max())
        return self.anywhere(np.array([0, 0, height, *quaternion / np.linalg.norm(quaternion)]), reach, random)

    def settle(self, seconds: float = SETTLING_SECONDS) -> bool:
        """Returns whether the object came to rest, and stops as soon as it has."""
        for _ in range(round(seconds / self.model.opt.timestep / _REST_STEPS)):
            before = self.pose
            self._step(_REST_STEPS)
            if (np.abs(self.pose - before) < _REST_TOLERANCE).all():
                return True
        return False

    def poke(
        self, point: Float[np.ndarray, "3"], normal: Float[np.ndarray, "3"], motion: Float[np.ndarray, "3"]
    ) -> bool:
        """Approaches along the normal, moves, goes home and waits. Returns whether the hand reached the point."""
        reached = self._approach(point, normal)
        for _ in range(3 if reached else 0):
            self._move_towards(self._tip + METRES_PER_PERIOD * motion)
        self._teleport(HOME)
        self.settle()
        return reached

    def _approach(self, point: Float[np.ndarray, "3"], normal: Float[np.ndarray, "3"]) -> bool:
        before, outside = self.pose, point + 0.04 * normal
        self._teleport(outside)
        self._step(1)
        after = self.pose
        turned = 2 * np.arccos(min(1.0, abs(before[3:] @ after[3:])))
        if not (self._is_at(outside) and _is_small(after[:3] - before[:3], turned)):
            return False
        self._move_towards(point + 0.02 * normal)
        self._move_towards(point)
        return self._is_at(point)

    @property
    def _tip(self) -> Float[np.ndarray, "3"]:
        return self.data.site("tip").xpos

    def _is_at(self, target: Float[np.ndarray, "3"]) -> bool:
        return _is_small(self._tip - target, np.abs(self.data.qpos[3:6]).max())

    def _teleport(self, tip: Float[np.ndarray, "3"]) -> None:
        self.data.qpos[_HAND] = [*tip + TIP_BELOW_HAND, 0, 0, 0]
        self.data.qvel[_HAND] = 0
        self.data.ctrl[:3] = tip

    def _move_towards(self, tip: Float[np.ndarray, "3"]) -> None:
        self.data.ctrl[:3] = tip
        self._step(PERIOD_STEPS)

    def _step(self, steps: int) -> None:
        mujoco.mj_step(self.model, self.data, steps)
        mujoco.mj_kinematics(self.model, self.data)  # A step leaves the sites and geoms where it found them.


def _is_small(shift: Float[np.ndarray, "3"], radians: float) -> bool:
    return bool(np.linalg.norm(shift) <= _MAX_METRES_OFF and radians <= _MAX_RADIANS_OFF)
