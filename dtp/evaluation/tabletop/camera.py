"""Pictures without GL: one ray for each pixel, shaded by the normal of what it hits."""

import functools

import mujoco
import numpy as np
from jaxtyping import Float

from datamodules.images import Frame
from dtp.evaluation.tabletop.world import World

FAR = 2.0
"""Metres. The depth of a ray that hits nothing."""
_LIGHT = np.array([-0.3, -0.4, 0.866], np.float32)
_SKY = (0.8, 0.85, 0.9)


@functools.lru_cache(16)
def _rays(fovy: float, size: int) -> np.ndarray:
    """Unit directions in the camera's frame, which looks down -z with y up."""
    line = np.tan(np.radians(fovy) / 2) * ((2 * np.arange(size) + 1) / size - 1)
    rays = np.stack(np.broadcast_arrays(line, -line[:, None], -1.0), -1).reshape(-1, 3)
    return rays / np.linalg.norm(rays, axis=1, keepdims=True)


def _cast(world: World, origin: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each ray's geom (-1 for none), distance and surface normal."""
    count = len(directions)
    geoms, distances, normals = np.empty(count, np.int32), np.empty(count), np.empty(3 * count)
    mujoco.mj_multiRay(
        world.model, world.data, origin, directions.ravel(), None, True, -1, geoms, distances, normals, count, 100.0
    )
    return geoms, distances, normals.reshape(-1, 3)


def _aim(world: World, camera: str, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The camera's position, and its rays in the world's frame and in its own."""
    mujoco.mj_camlight(world.model, world.data)
    index = world.model.camera(camera).id
    rays = _rays(world.model.cam_fovy[index], size)
    return world.data.cam_xpos[index], rays @ world.data.cam_xmat[index].reshape(3, 3).T, rays


def render_colour(world: World, camera: str, size: int, *, shadows: bool = False) -> Frame:
    origin, directions, _ = _aim(world, camera, size)
    geoms, distances, normals = _cast(world, origin, directions)
    direct = (normals.astype(np.float32) @ _LIGHT).clip(0)
    if shadows:
        lamp = 2 * _LIGHT.astype(float)
        paths = origin + distances[:, None] * directions - lamp
        lengths = np.linalg.norm(paths, axis=1)
        direct[_cast(world, lamp, paths / lengths[:, None])[1] < lengths - 1e-3] *= 0.35
    colours = np.vstack([world.model.geom_rgba[:, :3], _SKY]).astype(np.float32)
    light = np.where(geoms < 0, 1, 0.5 + 0.55 * direct)
    return (255 * colours.take(geoms, 0) * light[:, None]).clip(max=255).astype(np.uint8).reshape(size, size, 3)


def render_depth(world: World, camera: str, size: int) -> Float[np.ndarray, "size size"]:
    origin, directions, rays = _aim(world, camera, size)
    geoms, distances, _ = _cast(world, origin, directions)
    return np.where(geoms < 0, FAR, (distances * -rays[:, 2]).clip(max=FAR)).astype(np.float32).reshape(size, size)
