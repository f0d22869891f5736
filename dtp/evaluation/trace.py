"""One task of a recorded episode in terms that all benchmarks share. Diagnosis reads this, and no simulator."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float


@dataclass(frozen=True)
class Camera:
    """A fixed pinhole camera with a square picture."""

    position: tuple[float, float, float]
    looks_at: tuple[float, float, float]
    up: tuple[float, float, float]
    fov_degrees: float

    def project(self, points: Float[np.ndarray, "*point 3"]) -> Float[np.ndarray, "*point 2"]:
        """As shares of the picture's side, from its top left corner."""
        forward = np.subtract(self.looks_at, self.position)
        right = np.cross(forward, self.up)
        axes = np.array([right, np.cross(forward, right), forward])
        local = (points - self.position) @ (axes / np.linalg.norm(axes, axis=1, keepdims=True)).T
        return 0.5 + local[..., :2] / local[..., 2:] / (2 * np.tan(np.radians(self.fov_degrees) / 2))


@dataclass(frozen=True, kw_only=True, eq=False)
class Thing:
    """Something that the robot can handle: a block, a drawer's handle, a button."""

    position: Float[np.ndarray, "state 3"]
    touched: Bool[np.ndarray, " state"]
    held: Bool[np.ndarray, " state"]
    grip_yaw: Float[np.ndarray, " state"] | None = None
    """The hand's yaw that grips it squarely."""
    symmetry: float = np.pi
    """The turn after which it can be gripped in the same way."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """Arrays run over the task's states: its start, and the one after each step. Lengths are in metres."""

    hand: Float[np.ndarray, "state 3"]
    yaw: Float[np.ndarray, " state"]
    actions: Float[np.ndarray, "step action"]
    """The first three numbers are a displacement, and the last is the gripper's opening."""
    things: Mapping[str, Thing]
    target: str
    """The thing that the task is about."""
    progress: Float[np.ndarray, " state"]
    """0 at the start, 1 where the task should count as solved, and negative for the opposite of what was asked."""
    reach: float
    """Within this of a thing, the hand has arrived at it."""
    control_hz: float
    must_carry: bool = False
    """Whether the target has to be picked up."""
    destination: str | None = None
    """Where it must then be put, such as `the plate`."""
    obstacle: str | None = None
    """What makes the task impossible from its start."""
    mishap: tuple[int, str] | None = None
    """A step at which the policy itself made it impossible, and a sentence on how."""
    refusal: str = "it does not count"
    """Why full progress might still not be a success."""
