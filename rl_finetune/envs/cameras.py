"""The bin's three depth cameras, as rays. They need no GL, and only as many pixels are cast as the cloud needs."""

import functools
import math
from typing import NamedTuple

import mujoco
import numpy as np
from jaxtyping import Bool, Float

from rl_finetune.clouds import BACKGROUND_VOXEL, OBJECT_VOXEL, Points, mean_by_voxel, thin, voxels
from rl_finetune.envs.body import rotation_of, transform
from rl_finetune.envs.scene import HIDDEN_GROUP
from rl_finetune.envs.simulator import Simulator
from rl_finetune.real.perception import DepthImage

PIXELS = 256
CROP = np.array([[0.265, -0.28, -0.035], [0.735, 0.28, 0.272]])
FEWEST_OBJECT_PIXELS = 11

_VISIBLE_GROUPS = (np.arange(6) != HIDDEN_GROUP).astype(np.uint8)
_RAYS_PER_POINT = 1.5
"""For each camera. The three then find about one and a half voxels for each point that is drawn."""


class Hits(NamedTuple):
    points: Points
    normals: Points
    on_object: Bool[np.ndarray, " point"]


class Camera:
    """Looks along its own -z, as in MuJoCo."""

    def __init__(self, position: list[float], quaternion: list[float], degrees: float) -> None:
        self._position, self._rotation = np.array(position), rotation_of(np.array(position + quaternion))
        self._focal_pixels = PIXELS / 2 / math.tan(math.radians(degrees) / 2)

    def cast(self, simulator: Simulator, rays: int, at: Points | None = None) -> Hits:
        """About `rays` pixels, spread over the whole picture or the part that shows `at`. Keeps hits in the crop."""
        directions = self._whole_picture(rays) if at is None else self._directions(self._frame(at), rays)
        count = len(directions)
        geoms, distances, normals = np.empty(count, np.int32), np.empty(count), np.empty((count, 3))
        mujoco.mj_multiRay(
            simulator.model,
            simulator.data,
            self._position,
            directions.ravel(),
            _VISIBLE_GROUPS,
            flg_static=True,
            bodyexclude=-1,
            geomid=geoms,
            dist=distances,
            normal=normals.ravel(),
            nray=count,
            cutoff=mujoco.mjMAXVAL,
        )
        points = self._position + distances[:, None] * directions
        normals[(normals * directions).sum(1) > 0] *= -1  # A mesh's faces may be wound either way.
        kept = (geoms >= 0) & ((points >= CROP[0]) & (points <= CROP[1])).all(1)
        return Hits(points[kept], normals[kept], geoms[kept] == simulator.model.geom("object").id)

    def depth_image(self, simulator: Simulator) -> DepthImage:
        """What a real camera here would give, to try the real-robot procedure on. It is blank outside the crop."""
        pose, centre = np.eye(4), (PIXELS - 1) / 2
        pose[:3, :3], pose[:3, 3] = self._rotation * [1, -1, -1], self._position
        matrix = np.array([[self._focal_pixels, 0, centre], [0, self._focal_pixels, centre], [0, 0, 1]])
        seen = (self.cast(simulator, PIXELS**2).points - self._position) @ pose[:3, :3] @ matrix.T
        columns, rows = np.rint(seen[:, :2] / seen[:, 2:]).astype(int).T
        depth = np.full((PIXELS, PIXELS), np.nan)
        depth[rows, columns] = seen[:, 2]
        return DepthImage(depth, matrix, pose)

    def _frame(self, points: Points) -> Float[np.ndarray, "corner 2"]:
        local = (points - self._position) @ self._rotation
        pixels = PIXELS / 2 + self._focal_pixels * local[:, :2] / np.maximum(-local[:, 2:], 1e-3)
        return np.clip([pixels.min(0), pixels.max(0)], 0, PIXELS - 1)

    @functools.cache  # noqa: B019 (the three cameras live as long as the module)
    def _whole_picture(self, rays: int) -> Points:
        return self._directions(np.array([[0, 0], [PIXELS - 1, PIXELS - 1]]), rays)

    def _directions(self, frame: Float[np.ndarray, "corner 2"], rays: int) -> Points:
        low, high = frame
        stride = max(1.0, math.sqrt((high - low).prod() / rays))
        columns, rows = (np.floor(np.arange(low[axis], high[axis] + 1e-9, stride)) + 0.5 for axis in range(2))
        x, y = np.meshgrid(columns - PIXELS / 2, rows - PIXELS / 2)
        local = np.stack([x.ravel(), y.ravel(), np.full(x.size, -self._focal_pixels)], 1)
        return local / np.linalg.norm(local, axis=1, keepdims=True) @ self._rotation.T


CAMERAS = (
    Camera([1.0, 0.0, 0.715], [0.653, 0.271, 0.271, 0.653], 45),
    Camera([0.2, -0.4, 0.365], [0.8365163, 0.4829629, -0.1294095, -0.2241439], 60),
    Camera([0.2, 0.4, 0.365], [0.2241439, 0.1294095, -0.4829629, -0.8365163], 60),
)


def see_object(simulator: Simulator, wanted: int) -> tuple[Points, Points] | None:
    """The voxels of the object and their outward normals, or nothing if it is out of sight."""
    hits = _merged(simulator, wanted, transform(simulator.vertices, simulator.pose))
    points, normals = hits.points[hits.on_object], hits.normals[hits.on_object]
    if len(points) < FEWEST_OBJECT_PIXELS:
        return None
    first, owners = voxels(points, OBJECT_VOXEL)
    # The two sides of a thin wall may cancel. The first hit then decides.
    normals = mean_by_voxel(normals, owners) + 1e-3 * normals[first]
    return mean_by_voxel(points, owners), normals / np.linalg.norm(normals, axis=1, keepdims=True)


def see_background(simulator: Simulator, wanted: int) -> Points:
    hits = _merged(simulator, wanted, None)
    points = hits.points[~hits.on_object]
    return thin(points, BACKGROUND_VOXEL)


def _merged(simulator: Simulator, wanted: int, at: Points | None) -> Hits:
    views = [camera.cast(simulator, max(200, round(_RAYS_PER_POINT * wanted)), at) for camera in CAMERAS]
    return Hits(*map(np.concatenate, zip(*views, strict=True)))
