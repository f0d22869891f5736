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


def _cast(world: World, camera: str, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pixel's geom (-1 for none), depth along the camera's axis, and surface normal."""
    model, data = world.model, world.data
    mujoco.mj_camlight(model, data)
    index = model.camera(camera).id
    rays = _rays(model.cam_fovy[index], size)
    directions = rays @ data.cam_xmat[index].reshape(3, 3).T
    geoms, distances, normals = np.empty(len(rays), np.int32), np.empty(len(rays)), np.empty(rays.size)
    origin = data.cam_xpos[index]
    mujoco.mj_multiRay(model, data, origin, directions.ravel(), None, True, -1, geoms, distances, normals, len(rays), 100.0)
    return geoms, np.where(geoms < 0, FAR, (distances * -rays[:, 2]).clip(max=FAR)), normals.reshape(-1, 3)


def render_colour(world: World, camera: str, size: int) -> Frame:
    geoms, _, normals = _cast(world, camera, size)
    colours = np.vstack([world.model.geom_rgba[:, :3], _SKY]).astype(np.float32)
    light = np.where(geoms < 0, 1, 0.5 + 0.55 * (normals.astype(np.float32) @ _LIGHT).clip(0))
    return (255 * colours.take(geoms, 0) * light[:, None]).clip(max=255).astype(np.uint8).reshape(size, size, 3)


def render_depth(world: World, camera: str, size: int) -> Float[np.ndarray, "size size"]:
    return _cast(world, camera, size)[1].astype(np.float32).reshape(size, size)
