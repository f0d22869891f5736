"""Checks what a caller hands to a policy, and names what is wrong."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from datamodules.errors import InputError
from datamodules.images import depth_readings
from dtp.model.tokens import token_ids

MAX_SIDE = 8192


def check_frames(images: Mapping[str, ArrayLike], cameras: Sequence[str], *, batched: bool) -> list[np.ndarray]:
    """The frames of `cameras`, in that order. Other cameras are ignored."""
    if not isinstance(images, Mapping):
        raise InputError(
            f"images must map cameras to frames, as in {{{cameras[0]!r}: frame}}, got {type(images).__name__}."
        )
    frames = []
    for camera in cameras:
        if camera not in images:
            given = ", ".join(map(repr, images)) or "none"
            raise InputError(f"Camera {camera!r} is missing. The policy reads {list(cameras)}, and got {given}.")
        frame = np.asarray(images[camera])
        if frame.dtype != np.uint8:
            raise InputError(f"Camera {camera!r} must be uint8 RGB from 0 to 255, got {frame.dtype}.")
        if frame.ndim != 3 + batched or frame.shape[-1] != 3 or not frame.size or max(frame.shape[-3:]) > MAX_SIDE:
            expected = "(batch, height, width, 3)" if batched else "(height, width, 3)"
            raise InputError(
                f"Camera {camera!r} must have shape {expected}, at most {MAX_SIDE} a side, got {frame.shape}."
            )
        frames.append(frame)
    return frames


def check_depths(
    depths: Mapping[str, ArrayLike] | None, frames: Mapping[str, np.ndarray], cameras: Sequence[str]
) -> list[np.ndarray]:
    """The depths of `cameras`, in that order, with zero wherever the sensor had no reading."""
    checked = []
    for camera in cameras:
        if not isinstance(depths, Mapping) or camera not in depths:
            raise InputError(f"This policy reads the depth of {camera!r}. Pass depths={{{camera!r}: metres}}.")
        depth, shape = np.asarray(depths[camera]), frames[camera].shape[:-1]
        if depth.dtype.kind != "f" or depth.shape != shape:
            raise InputError(
                f"The depth of {camera!r} must be floats in metres, one for each pixel of its frame {shape}, "
                f"got {depth.dtype} {depth.shape}."
            )
        try:
            checked.append(depth_readings(depth))
        except ValueError as error:
            raise InputError(f"The depth of {camera!r} {error}.") from None
    return checked


def check_instruction(instruction: object) -> str:
    if not isinstance(instruction, str):
        raise InputError(f"The instruction must be a string, got {type(instruction).__name__}.")
    token_ids(instruction)
    return instruction


def check_state(state: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    if state is None:
        raise InputError(f"This policy reads the robot's state. Pass state= with shape {shape}.")
    values = np.asarray(state, np.float32)
    if values.shape != shape:
        raise InputError(f"The state must have shape {shape}, got {values.shape}.")
    if not np.isfinite(values).all():
        raise InputError(f"The state is not finite: {values}.")
    return values
