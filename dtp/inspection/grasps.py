"""How far off the hand was each time that the fingers closed, as the policy's camera sees it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dtp.evaluation.trace import Camera, Trace
from dtp.inspection.diagnosis import closings


class Grasp(NamedTuple):
    step: int
    held: bool
    """Whether the fingers then held the target, before they opened again."""
    error_mm: float
    along_mm: float
    """Along the camera's line of sight, and positive beyond the target. One picture shows this poorly."""
    across_mm: float
    """In the two directions that the picture does show."""
    yaw_degrees: float


def grasps(trace: Trace, camera: Camera) -> Iterator[Grasp]:
    target, is_open = trace.things[trace.target], np.append(trace.actions[:, -1] > 0.5, True)
    if target.grip_yaw is None:
        return
    for step in closings(trace):
        # The hand after this step, and the target before the fingers have pushed it.
        error, sight = 1000 * (trace.hand[step + 1] - target.position[step]), target.position[step] - camera.position
        distance, along = float(np.linalg.norm(error)), float(error @ sight / np.linalg.norm(sight))
        turn = (
            trace.yaw[step + 1] - target.grip_yaw[step] + target.symmetry / 2
        ) % target.symmetry - target.symmetry / 2
        held = bool(target.held[step + 1 : step + 1 + np.argmax(is_open[step:])].any())
        yield Grasp(step, held, distance, along, max(0, distance**2 - along**2) ** 0.5, float(np.degrees(turn)))
