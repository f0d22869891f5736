"""From calibrated depth images to the object's cloud and the background's, by the bin's known geometry."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from datamodules.errors import InputError
from rl_finetune.clouds import BACKGROUND_VOXEL, OBJECT_VOXEL, Points, mean_by_voxel, thin, voxels
from rl_finetune.real.registration import FEWEST_POINTS

FURTHEST = 20.0
"""Metres. A depth image that is mostly beyond this is in millimetres."""
_GAP = 0.012
"""Points this close are of one object."""


@dataclass(frozen=True)
class DepthImage:
    depth: ArrayLike
    """(height, width), in metres along the camera's axis. Zeros, NaNs and infinities mean no reading."""
    intrinsics: ArrayLike
    """The 3 x 3 camera matrix, in pixels, as OpenCV gives it."""
    pose: ArrayLike
    """The 4 x 4 transform from the camera's frame (x right, y down, z ahead) to the robot's, in metres."""

    def points(self) -> tuple[Points, np.ndarray]:
        """In the robot's frame, and the camera's place."""
        depth, matrix, pose = (np.asarray(each, float) for each in (self.depth, self.intrinsics, self.pose))
        if (depth.ndim, matrix.shape, pose.shape) != (2, (3, 3), (4, 4)):
            raise InputError(
                "A depth image takes a depth of (height, width), intrinsics of (3, 3) and a pose of (4, 4), "
                f"got {depth.shape}, {matrix.shape} and {pose.shape}."
            )
        if not (np.allclose(pose[:3, :3] @ pose[:3, :3].T, np.eye(3), atol=0.01) and min(matrix.diagonal()) > 0):
            raise InputError("A camera's pose must be a rotation and a shift, and its focal lengths above 0.")
        rows, columns = np.nonzero(np.isfinite(depth) & (depth > 0))
        along = depth[rows, columns]
        for name, size in [("depth", np.median(along) if len(along) else 0), ("pose", np.abs(pose[:3, 3]).max())]:
            if not size < FURTHEST:
                raise InputError(f"A camera's {name} has values of {size:.0f}. It must be in metres, not millimetres.")
        rays = np.column_stack([columns, rows, np.ones(len(rows))]) @ (pose[:3, :3] @ np.linalg.inv(matrix)).T
        return rays * along[:, None] + pose[:3, 3], pose[:3, 3]


@dataclass(frozen=True, kw_only=True)
class Bin:
    """In the robot's frame, with its sides along the axes. The defaults are HACMan's."""

    floor_centre: tuple[float, float, float] = (0.5, 0.0, 0.065)
    inside: tuple[float, float] = (0.45, 0.54)
    margin: float = 0.007
    """Whatever is this close to the floor or a wall is taken for the bin. Set it above the cameras' error."""
    headroom: float = 0.207
    """Whatever is higher above the floor is ignored. The gripper must wait up there."""

    def __post_init__(self) -> None:
        if not (min(*self.inside, self.margin, self.headroom) > 0 and max(*self.inside, self.margin) < FURTHEST / 4):
            raise InputError(f"A Bin's sizes must be above 0, and in metres, not millimetres. Got {self}.")


class Scene(NamedTuple):
    points: Points
    """The object's."""
    towards_cameras: Points
    """For each of them, the mean direction to the cameras that saw it."""
    background: Points


def perceive(images: Sequence[DepthImage], bin: Bin = Bin()) -> Scene:
    """The object is the largest group of points that is in the bin and clear of its floor and walls."""
    if not (isinstance(images, Sequence) and images and all(isinstance(image, DepthImage) for image in images)):
        raise InputError("Give a list with a DepthImage for each camera.")
    views = [image.points() for image in images]
    points = np.concatenate([own for own, _ in views])
    cameras = np.repeat([place for _, place in views], [len(own) for own, _ in views], axis=0)
    x, y, height = (points - bin.floor_centre).T
    to_wall = np.minimum(bin.inside[0] / 2 - np.abs(x), bin.inside[1] / 2 - np.abs(y))
    cropped = (to_wall > -0.01) & (height > -0.1) & (height < bin.headroom)
    if not cropped.any():
        raise InputError(
            f"None of the {len(points):,} valid depth readings is in the bin. Check the cameras' poses and the Bin."
        )
    inside = cropped & (np.minimum(to_wall, height) > bin.margin)
    own = np.flatnonzero(inside)
    if len(own):
        owners = voxels(points[own], OBJECT_VOXEL)[1]
        centres = mean_by_voxel(points[own], owners)
        kept = _largest_group(centres)
    if not len(own) or kept.sum() < FEWEST_POINTS or inside.sum() == cropped.sum():
        raise InputError(
            "The object's cloud is empty: nothing stands clear of the bin's floor and walls, or no floor is seen."
        )
    is_flat = np.quantile(centres[kept, 2], 0.9) < bin.floor_centre[2] + bin.margin + OBJECT_VOXEL
    if is_flat or (np.ptp(centres[kept, :2], axis=0) > 0.7 * np.array(bin.inside)).all():
        raise InputError(
            "What stands clear of the floor is flat or fills the bin, so it is the floor itself or noise. "
            "Check the Bin's floor_centre and margin, and that the object is there."
        )
    towards = mean_by_voxel(cameras[own] - points[own], owners)
    return Scene(centres[kept], towards[kept], thin(points[cropped & ~inside], BACKGROUND_VOXEL))


def _largest_group(points: Points) -> np.ndarray:
    pairs = KDTree(points).query_pairs(_GAP, output_type="ndarray")
    graph = coo_array((np.ones(len(pairs)), (pairs[:, 0], pairs[:, 1])), shape=(len(points),) * 2)
    groups = connected_components(graph, directed=False)[1]
    return groups == np.bincount(groups).argmax()
