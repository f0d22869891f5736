"""How far off the hand was each time that the fingers closed, as the policy's camera sees it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dtp.evaluation.trace import Camera, Trace
from dtp.inspection.diagnosis import FLICKER_SECONDS, closings


class Grasp(NamedTuple):
    step: int
    held: bool
    """Whether the fingers then kept hold of the target for more than a moment."""
    error_mm: float
    along_mm: float
    """Along the camera's line of sight, and positive beyond the target. One picture shows this poorly."""
    across_mm: float
    """In the two directions that the picture does show."""
    yaw_degrees: float


def grasps(trace: Trace, camera: Camera) -> Iterator[Grasp]:
    target = trace.things[trace.target]
    if target.grip_yaw is None:
        return
    for step in closings(trace):
        # The hand after this step, and the target before the fingers have pushed it.
        error, sight = 1000 * (trace.hand[step + 1] - target.position[step]), target.position[step] - camera.position
        distance, along = float(np.linalg.norm(error)), float(error @ sight / np.linalg.norm(sight))
        turn = (
            trace.yaw[step + 1] - target.grip_yaw[step] + target.symmetry / 2
        ) % target.symmetry - target.symmetry / 2
        after = target.held[step + 1 : step + 1 + round(0.6 * trace.control_hz)]
        held = bool(after.sum() > 1.5 * FLICKER_SECONDS * trace.control_hz or (target.held[-1] and after[-1]))
        yield Grasp(step, held, distance, along, max(0, distance**2 - along**2) ** 0.5, float(np.degrees(turn)))
