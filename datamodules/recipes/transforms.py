"""The few transforms that recipes name. Each maps (step, column) to (step, column).

Euler angles are roll, pitch and yaw about the fixed x, y and z axes. Quaternions are x, y, z, w.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

Columns: TypeAlias = Float[np.ndarray, "step column"]

# Modified Denavit-Hartenberg parameters of the Franka Panda, to its flange: alpha, a, d.
_PANDA = [
    (0, 0, 0.333),
    (-90, 0, 0),
    (90, 0, 0.316),
    (90, 0.0825, 0),
    (-90, -0.0825, 0.384),
    (90, 0, 0),
    (90, 0.088, 0.107),
]


def latch(commands: Columns) -> Columns:
    """Turns "close" (above 0.1), "open" (below -0.1) and "stay" commands into an opening."""
    # In float32, as recorded: a stored 0.1 is just above 0.1 in float64.
    given = np.flatnonzero(np.abs(commands[:, 0].astype(np.float32)) > 0.1)
    if not len(given):
        return np.ones_like(commands)
    opening = (commands[given] < 0).astype(float)
    # Before the first command the gripper was in the opposite state.
    states = np.concatenate([1 - opening[:1], opening])
    return states[np.searchsorted(given, np.arange(len(commands)), side="right")]


def binarise(opening: Columns) -> Columns:
    """A half-open gripper takes the state that it is heading for, or the last value if it never gets there."""
    recorded = opening[:, 0].astype(np.float32)
    decided = np.flatnonzero((recorded > 0.95) | (recorded < 0.05))
    states = np.concatenate([opening[decided] > 0.5, opening[-1:]])
    return states[np.searchsorted(decided, np.arange(len(opening)))]


def wrap(angles: Columns) -> Columns:
    return angles - 2 * np.pi * np.round(angles / (2 * np.pi))


def quaternion_to_euler(quaternions: Columns) -> Columns:
    return np.asarray(Rotation.from_quat(quaternions).as_euler("xyz"))


def panda_pose(joints: Columns) -> Columns:
    """The flange's position and Euler angles, from the seven joint angles."""
    position, rotation = np.zeros((len(joints), 3)), Rotation.identity(len(joints))
    for angles, (alpha, a, d) in zip(joints.T, _PANDA, strict=True):
        rotation = rotation * Rotation.from_euler("x", alpha, degrees=True)
        position += rotation.apply([a, 0, d])
        rotation = rotation * Rotation.from_rotvec(np.outer(angles, [0, 0, 1]))
    return np.hstack([position, rotation.as_euler("xyz")])


def difference(values: Columns, span: int) -> Columns:
    return values[span:] - values[:-span]


def pose_change(poses: Columns, span: int) -> Columns:
    """The motion from each position and Euler angles to those `span` steps on, in the base frame."""
    rotations = Rotation.from_euler("xyz", poses[:, 3:])
    turn = rotations[span:] * rotations[:-span].inv()
    return np.hstack([difference(poses[:, :3], span), turn.as_euler("xyz")])


STEPWISE: dict[str, Callable[[Columns], Columns]] = {
    "binarise": binarise,
    "clip": lambda values: values.clip(0, 1),
    "invert": lambda values: 1 - values,
    "latch": latch,
    "panda_pose": panda_pose,
    "quaternion_to_euler": quaternion_to_euler,
    "wrap": wrap,
}
SPANNING: dict[str, Callable[[Columns, int], Columns]] = {"difference": difference, "pose_change": pose_change}
WIDTHS = {"binarise": 1, "latch": 1, "panda_pose": 7, "pose_change": 6, "quaternion_to_euler": 4}
"""The number of columns that a transform takes, where it matters."""
