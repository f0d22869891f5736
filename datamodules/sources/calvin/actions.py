"""CALVIN's conventions, which its archives and its simulator share."""

from typing import Literal, TypeAlias

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from datamodules.conventions import ActionSpace, Conventions

ActionFrame: TypeAlias = Literal["world", "tool"]
Poses: TypeAlias = Float[np.ndarray, "*step 6"]
"""x, y, z and fixed-axis Euler angles, or a change of them."""

UNIT = np.array([0.02] * 3 + [0.05] * 3)
"""The metres and radians that a relative action of 1 stands for."""
CAMERAS = {"primary": "static", "wrist": "gripper"}


def calvin_conventions(frame: ActionFrame, scenes: str, *, scripted: bool = False) -> Conventions:
    return Conventions(
        name="calvin",
        robot="Franka in CALVIN",
        control_hz=30,
        action=ActionSpace(frame=frame),
        action_limits=(*UNIT, 1.0),
        cameras=dict.fromkeys(CAMERAS, (1.0,)),
        state_size=15,
        scenes=tuple(sorted(set(scenes))),
        scripted=scripted or None,
    )


def wrap(angles: np.ndarray, period: float = 2 * np.pi) -> np.ndarray:
    return (angles + period / 2) % period - period / 2


def difference(start: Poses, end: Poses) -> Poses:
    """The world-frame action from one pose to another. Roll sits near pi, so the angles must be wrapped."""
    return np.concatenate([end[..., :3] - start[..., :3], wrap(end[..., 3:] - start[..., 3:])], -1)


def to_tool_frame(pose: Poses, motion: Poses) -> Poses:
    back = _rotation(pose).inv()
    return np.concatenate(
        [back.apply(np.array(motion[..., :3])), (back * _rotation(pose + motion)).as_euler("xyz")], -1
    )


def to_world_frame(pose: Poses, motion: Poses) -> Poses:
    turn = _rotation(pose)
    end = [pose[..., :3] + turn.apply(np.array(motion[..., :3])), (turn * _rotation(motion)).as_euler("xyz")]
    return difference(pose, np.concatenate(end, -1))


def _rotation(pose: Poses) -> Rotation:
    return Rotation.from_euler("xyz", np.array(pose[..., 3:]))
