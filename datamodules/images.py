"""Decoding, encoding, and the one resize that conversion, training and acting share."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, TypeAlias

import imagecodecs
import numpy as np
import simplejpeg
from jaxtyping import Float, UInt8

from datamodules.conventions import Resize

if TYPE_CHECKING:
    from torch import Tensor

Frame: TypeAlias = UInt8[np.ndarray, "height width 3"]
Frames: TypeAlias = UInt8[np.ndarray, "step height width 3"]

JPEG_QUALITY = 95
MAX_DEPTH = 65.535
"""Metres. Depth is stored in whole millimetres, in 16 bits."""
MAX_PIXELS = 2**26
"""Twice an 8K frame. A decoder takes the memory for whatever a header claims."""


def is_jpeg(data: bytes) -> bool:
    return data[:2] == b"\xff\xd8"


def encoded_size(data: bytes) -> tuple[int, int]:
    """Height and width, from the header alone."""
    if is_jpeg(data):
        height, width = simplejpeg.decode_jpeg_header(data)[:2]
    elif data[12:16] == b"IHDR" and len(data) >= 24:
        width, height = struct.unpack_from(">II", data, 16)
    else:
        raise ValueError("not a whole JPEG or PNG image")
    if height * width > MAX_PIXELS:
        raise ValueError(f"it is {width} x {height}, and the limit is {MAX_PIXELS:,} pixels")
    return height, width


def decode(data: bytes) -> Frame:
    """Raises ValueError if the bytes are not a whole image."""
    encoded_size(data)
    if is_jpeg(data):
        return np.asarray(simplejpeg.decode_jpeg(data, "RGB"))
    try:
        pixels = np.atleast_3d(imagecodecs.png_decode(data))
    except (ValueError, imagecodecs.PngError) as error:
        raise ValueError("not a whole JPEG or PNG image") from error
    return pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]


def encode(frame: Frame, *, bgr: bool = False, quality: int = JPEG_QUALITY) -> bytes:
    # In a small frame an object is a few pixels wide, and halving the colour resolution would smear it.
    subsampling = "444" if max(frame.shape[:2]) <= 128 else "420"
    channels = ("BGRX" if bgr else "RGBX")[: frame.shape[2]]
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(frame), quality, channels, subsampling))


def depth_readings(depth: Float[np.ndarray, "*frame height width"]) -> Float[np.ndarray, "*frame height width"]:
    """With zero for no reading, which a sensor or a simulator's far plane may also give as NaN or a huge number."""
    finite = np.where(np.isfinite(depth), depth, 0).astype(np.float32)
    far = finite > MAX_DEPTH
    if finite.min() < 0 or far.sum() > 0.9 * np.count_nonzero(finite):
        raise ValueError(f"must be in metres, from 0 to {MAX_DEPTH}, got {finite.min():g} to {finite.max():g}")
    return np.where(far, 0, finite)


def _millimetres(depth: Float[np.ndarray, "height width"], shape: tuple[int, int]) -> np.ndarray:
    """Resizes by taking the nearest pixel: an average across an edge would be a point in mid-air."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(depth.shape, shape, strict=True)
    )
    return np.rint(1000 * depth[np.ix_(rows, columns)])


def encode_depth(depth: Float[np.ndarray, "height width"], shape: tuple[int, int]) -> bytes:
    return bytes(imagecodecs.png_encode(_millimetres(depth_readings(depth), shape).astype(np.uint16), level=3))


def decode_depth(data: bytes) -> Float[np.ndarray, "height width"]:
    return imagecodecs.png_decode(data) / np.float32(1000)


def fitted_shape(height: int, width: int, size: int, resize: Resize) -> tuple[int, int]:
    """The part of a `size` x `size` input that a frame covers."""
    if resize == "stretch":
        return size, size
    scale = size / max(height, width)
    return max(1, round(height * scale)), max(1, round(width * scale))


def stored_shape(height: int, width: int, size: int, resize: Resize) -> tuple[int, int]:
    """A frame's shape in the shards: shrunk to fit `size`, never enlarged, and without the black border."""
    fitted = fitted_shape(height, width, size, resize)
    return min(height, fitted[0]), min(width, fitted[1])


def rescale(
    frames: UInt8[Tensor, "frame height width 3"], shape: tuple[int, int]
) -> UInt8[Tensor, "frame new_height new_width 3"]:
    """Antialiased bilinear resizing."""
    from torch.nn.functional import interpolate  # Late, so that reading shards does not import torch.

    if frames.shape[1:3] == shape:
        return frames
    planes = frames.permute(0, 3, 1, 2)
    if frames.is_cpu:
        planes = interpolate(planes, shape, mode="bilinear", antialias=True)
    else:
        planes = interpolate(planes.float(), shape, mode="bilinear", antialias=True).round().byte()
    return planes.permute(0, 2, 3, 1)


def make_square(
    frames: UInt8[Tensor, "frame height width 3"], size: int, resize: Resize
) -> UInt8[Tensor, "frame size size 3"]:
    height, width = fitted_shape(frames.shape[1], frames.shape[2], size, resize)
    frames = rescale(frames, (height, width))
    if height == width:
        return frames
    top, left = (size - height) // 2, (size - width) // 2
    square = frames.new_zeros(len(frames), size, size, 3)
    square[:, top : top + height, left : left + width] = frames
    return square


def square_depth(depth: Float[np.ndarray, "height width"], size: int, resize: Resize) -> Float[np.ndarray, "size size"]:
    """In line with `make_square`'s pixels, and to the millimetre, as shards store it. Zero stands for no reading."""
    height, width = fitted_shape(depth.shape[0], depth.shape[1], size, resize)
    top, left, square = (size - height) // 2, (size - width) // 2, np.zeros((size, size), np.float32)
    square[top : top + height, left : left + width] = _millimetres(depth, (height, width)) / np.float32(1000)
    return square
