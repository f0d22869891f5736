"""The goal flow from two clouds of one object: a global search over rotations, and then ICP.

HACMan's authors match FPFH features by RANSAC. A can or a box has no distinctive features, so here ICP starts from
hundreds of rotations at once instead, which is cheap when nearest neighbours are read from a grid.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from datamodules.errors import InputError
from rl_finetune.clouds import OBJECT_VOXEL, Points, estimate_normals, thin

FEWEST_POINTS = 10
LARGEST_OBJECT = 2.0
"""Metres."""
INLIER_DISTANCE = 0.006
TIE = 0.04
"""Fits this close in fitness are the object's symmetries, and the one that turns it least is taken."""

_CELLS = 44
_FINALISTS = 20

Rotations = Float[np.ndarray, "start 3 3"]
Shifts = Float[np.ndarray, "start 1 3"]


class GoalFlow(NamedTuple):
    flow: Points
    """How each of the object's points must move."""
    transform: Float[np.ndarray, "4 4"]
    fitness: float
    """The share of points that then lie within 6 mm of the other cloud: the lower of the two clouds' shares."""


def estimate_goal_flow(object_points: ArrayLike, goal_points: ArrayLike) -> GoalFlow:
    """Both clouds are in metres, in one frame whose z is up. Points that are not finite are ignored."""
    points = np.asarray(object_points, float)
    source, target = _usable(points, "object"), _usable(np.asarray(goal_points, float), "goal")
    origin, end = source.mean(0), target.mean(0)
    source, goal = source - origin, _Surface(target - end)

    rotations = _starts()
    shifts = np.zeros((len(rotations), 1, 3))
    for count, scales, kept in [
        (48, [0.03, 0.02, 0.015, 0.01, 0.01], 4 * _FINALISTS),
        (96, [0.01] * 2 + [0.006] * 3, _FINALISTS),
    ]:
        rotations, shifts, costs = goal.align(source[:count], rotations, shifts, scales)
        # The first start is no turn at all. It always stays, so that an object which only has to slide is not turned.
        best = np.argsort(np.append(-np.inf, costs[1:]), kind="stable")[:kept]
        rotations, shifts = rotations[best], shifts[best]
    rotations, shifts, _ = goal.align(source[:300], rotations, shifts, [0.005] * 4)

    own = KDTree(source)
    forward = _share_near(goal.tree, source[:250] @ rotations.mT + shifts)
    fitness = np.minimum(forward, _share_near(own, (goal.points[:250] - shifts) @ rotations))
    chosen = int(np.argmax(np.where(fitness >= fitness.max() - TIE, np.trace(rotations, axis1=1, axis2=2), -np.inf)))
    transform = np.eye(4)
    transform[:3, :3], transform[:3, 3] = rotations[chosen], shifts[chosen, 0] + end - rotations[chosen] @ origin
    return GoalFlow(points @ transform[:3, :3].T + transform[:3, 3] - points, transform, float(fitness[chosen]))


class _Surface:
    """The goal's cloud, with its normals and a grid that gives the nearest point to any place around it."""

    def __init__(self, points: Points) -> None:
        self.points, self.tree = points, KDTree(points)
        self._normals = estimate_normals(self.tree, points, 14)
        self._cell = float(1.5 * np.ptp(points, axis=0).max() / _CELLS)
        self._corner = (points.min(0) + points.max(0) - self._cell * _CELLS) / 2
        owners = np.full(_CELLS**3, -1)
        owners[self._cells(points)] = np.arange(len(points))
        owners = owners.reshape((_CELLS,) * 3)
        nearest = distance_transform_edt(owners < 0, return_distances=False, return_indices=True)
        self._nearest = owners[tuple(nearest)].ravel()

    def align(
        self, source: Points, rotations: Rotations, shifts: Shifts, scales: list[float]
    ) -> tuple[Rotations, Shifts, Float[np.ndarray, " start"]]:
        """A step of point-to-plane ICP for each scale, from every start at once. Points further off count little."""
        for scale in scales:
            moved = source @ rotations.mT + shifts
            gaps, normals = self._match(moved)
            weights = 1 / (1 + np.einsum("spc,spc->sp", gaps, gaps) / scale**2) ** 2
            rows = np.concatenate([np.cross(moved, normals), normals], 2)
            weighted = (rows * weights[..., None]).mT
            # The damping holds still what the planes do not decide, such as a can's turn about its axis.
            damping = np.diag([1e-5] * 3 + [1e-2] * 3) * weights.sum(1)[:, None, None]
            pull = weighted @ np.einsum("spc,spc->sp", gaps, normals)[..., None]
            step = np.linalg.solve(weighted @ rows + damping, pull)[..., 0]
            turn = Rotation.from_rotvec(step[:, :3]).as_matrix()
            rotations, shifts = turn @ rotations, shifts @ turn.mT + step[:, None, 3:]
        gaps, _ = self._match(source @ rotations.mT + shifts)
        return rotations, shifts, np.einsum("spc,spc->sp", gaps, gaps).clip(max=(2 * INLIER_DISTANCE) ** 2).mean(1)

    def _match(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        nearest = self._nearest.take(self._cells(places))
        return self.points.take(nearest, 0) - places, self._normals.take(nearest, 0)

    def _cells(self, places: np.ndarray) -> np.ndarray:
        cells = np.floor((places - self._corner) / self._cell).clip(0, _CELLS - 1)
        return (cells @ [_CELLS**2, _CELLS, 1]).astype(np.intp)


@functools.cache
def _starts() -> Rotations:
    """An object on a floor is nearly always turned about z, after at most a tilt of a quarter or a half turn."""
    hours = np.arange(12) * np.pi / 6
    tilts = np.vstack(
        [np.zeros(3), [np.pi, 0, 0], np.pi / 2 * np.column_stack([np.cos(hours), np.sin(hours), 0 * hours])]
    )
    yaws = Rotation.from_rotvec(np.outer(hours, [0, 0, 1])).as_matrix()
    likely = np.einsum("yab,tbc->tyac", yaws, Rotation.from_rotvec(tilts).as_matrix()).reshape(-1, 3, 3)
    return np.concatenate([likely, Rotation.random(120, rng=0).as_matrix()])


def _usable(points: np.ndarray, name: str) -> Points:
    """Thinned, and shuffled so that its first points are a fair sample."""
    if points.size and (points.ndim != 2 or points.shape[1] != 3):
        raise InputError(f"The {name}'s cloud must have shape (points, 3), got {points.shape}.")
    finite = points.reshape(-1, 3)[np.isfinite(points.reshape(-1, 3)).all(1)]
    if len(finite) < FEWEST_POINTS:
        raise InputError(f"The {name}'s cloud is empty: it has {len(finite)} finite points, and needs {FEWEST_POINTS}.")
    if (size := np.ptp(finite, axis=0).max()) > LARGEST_OBJECT:
        raise InputError(f"The {name}'s cloud is {size:.0f} across. It must be in metres, not millimetres.")
    thinned = thin(finite, max(OBJECT_VOXEL, size / 40))
    if len(thinned) < FEWEST_POINTS:
        raise InputError(f"The {name}'s cloud is only {1000 * size:.1f} mm across. It must be in metres.")
    return thinned[np.random.default_rng(0).permutation(len(thinned))]


def _share_near(tree: KDTree, places: np.ndarray) -> Float[np.ndarray, " start"]:
    return np.isfinite(tree.query(places, distance_upper_bound=INLIER_DISTANCE)[0]).mean(1)
