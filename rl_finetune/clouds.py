"""What is done to point clouds, whether they come from the simulator or from real cameras."""

from typing import TypeAlias

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree

Points: TypeAlias = Float[np.ndarray, "point 3"]

OBJECT_VOXEL, BACKGROUND_VOXEL = 0.005, 0.02
SUCCESS_DISTANCE = 0.03
"""The mean length of the goal flow below which the object is at its goal."""


def voxels(points: Points, side: float) -> tuple[Int[np.ndarray, " voxel"], Int[np.ndarray, " point"]]:
    """Each voxel's first point, and each point's voxel."""
    # The grid starts half a voxel out, as Open3D's does, so that a flat face does not straddle two layers.
    cells = ((points - points.min(0)) / side + 0.5).astype(np.int64)
    _, first, owners = np.unique(cells @ [1 << 40, 1 << 20, 1], return_index=True, return_inverse=True)
    return first, owners


def mean_by_voxel(values: Points, owners: Int[np.ndarray, " point"]) -> Points:
    return np.stack([np.bincount(owners, column) for column in values.T], 1) / np.bincount(owners)[:, None]


def thin(points: Points, side: float) -> Points:
    return mean_by_voxel(points, voxels(points, side)[1])


def choose(available: int, wanted: int, random: np.random.Generator) -> Int[np.ndarray, " wanted"]:
    """Without replacement. If there are too few, all of them and then repeats."""
    chosen = random.choice(available, min(available, wanted), replace=False)
    return np.concatenate([chosen, random.integers(available, size=wanted - len(chosen))])


def estimate_normals(tree: KDTree, at: Points, neighbours: int) -> Points:
    """Of either sign: the direction in which the nearest points spread least."""
    around = tree.data[tree.query(at, min(neighbours, tree.n))[1]]
    around -= around.mean(1, keepdims=True)
    return np.linalg.eigh(around.mT @ around)[1][..., 0]
