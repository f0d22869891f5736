"""A rigid object, as every source of objects describes it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.transform import Rotation

from rl_finetune.clouds import Points

Pose: TypeAlias = Float[np.ndarray, "7"]
"""A position in metres, then a quaternion (w, x, y, z)."""

BENCHMARK_LENGTH = 0.1
"""The longest side, in metres, of HACMan's objects and the generated ones at size 1."""
BENCHMARK_SIZES = (0.8, 0.9, 1.0, 1.1, 1.2)


@dataclass(frozen=True, kw_only=True, eq=False)
class Body:
    name: str
    vertices: Points
    """In metres at size 1, about the centre of their bounding box."""
    faces: Int[np.ndarray, "face 3"]
    sizes: tuple[float, ...] = BENCHMARK_SIZES
    """The factors by which episodes scale it."""
    mass: float | None = None
    """Kilograms at size 1. By default it follows from the benchmark's density."""
    friction: float = 0.5
    """Of sliding on the bin."""
    stable_poses: Mapping[float, Float[np.ndarray, "pose 7"]] | None = field(default=None, repr=False)
    """For each size. Without them, they are found by dropping."""

    @cached_property
    def digest(self) -> str:
        """Of all but the stable poses, whose last digits depend on the CPU that found them."""
        arrays = [self.vertices, self.faces, self.sizes, [self.mass or 0, self.friction]]
        return hashlib.sha256(b"".join(np.array(array, np.float32).tobytes() for array in arrays)).hexdigest()[:16]


def rotation_of(pose: Pose) -> Float[np.ndarray, "3 3"]:
    return Rotation.from_quat(pose[3:], scalar_first=True).as_matrix()


def transform(points: Points, pose: Pose) -> Points:
    return points @ rotation_of(pose).T + pose[:3]


def goal_flow(points: Points, pose: Pose, goal: Pose) -> Points:
    """How each point of an object at `pose` must move for the object to be at `goal`."""
    return transform((points - pose[:3]) @ rotation_of(pose), goal) - points
