"""From a source's frames to the JPEGs that shards store. Nearly all of a conversion's time is spent here."""

from collections.abc import Iterable, Mapping

import numpy as np
import simplejpeg

from datamodules import images
from datamodules.conventions import Resize
from datamodules.episode import EncodedImages

AT_ONCE = 8
"""Frames resized in one call: enough to hide the call's cost, and few enough to stay in the cache."""


class UnusableFrame(ValueError):
    def __init__(self, step: int, cause: ValueError) -> None:
        super().__init__(str(cause))
        self.step = step


class StoredImages(EncodedImages):
    """JPEGs that a source has just made at the stored size, so as never to hold an episode at full size."""


def stored_frames(
    source: Mapping[str, images.Frames], view: str, image_size: int, resize: Resize, quality: int
) -> list[bytes]:
    if isinstance(source, StoredImages):
        return list(source.encoded[view])
    if isinstance(source, EncodedImages):
        return shrink_and_encode(source.encoded[view], image_size, resize, quality, bgr=source.bgr)
    return shrink_and_encode(source[view], image_size, resize, quality)


def shrink_and_encode(
    frames: Iterable[bytes | np.ndarray], image_size: int, resize: Resize, quality: int, *, bgr: bool = False
) -> list[bytes]:
    """JPEGs that already fit are checked, and kept as they are."""
    stored: list[bytes] = []
    waiting: list[np.ndarray] = []

    def flush() -> None:
        import torch  # Late, so that planning a conversion does not import it.

        shrunk = images.rescale(torch.from_numpy(np.stack(waiting)), shape).numpy()
        stored.extend(images.encode(each, bgr=bgr, quality=quality) for each in shrunk)
        waiting.clear()

    for step, given in enumerate(frames):
        try:
            frame = given if isinstance(given, bytes) else np.asarray(given)
            if step == 0:
                size = _size(frame)
                shape = images.stored_shape(*size, image_size, resize)
            pixels = _pixels(frame, size, shape)
            if shape != size:
                waiting.append(pixels)
            elif isinstance(frame, bytes) and images.is_jpeg(frame) and not bgr:
                stored.append(frame)
            else:
                stored.append(images.encode(pixels, bgr=bgr, quality=quality))
            if len(waiting) == AT_ONCE:
                flush()
        except ValueError as error:
            raise UnusableFrame(step, error) from None
    try:
        if waiting:
            flush()
    except ValueError as error:
        raise UnusableFrame(step, error) from None
    return stored


def _size(frame: bytes | np.ndarray) -> tuple[int, int]:
    if isinstance(frame, bytes):
        return images.encoded_size(frame)
    if frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
        raise ValueError(f"expected uint8 (height, width, 3), got {frame.dtype} {frame.shape}")
    return frame.shape[:2]


def _pixels(frame: bytes | np.ndarray, size: tuple[int, int], shape: tuple[int, int]) -> np.ndarray:
    """A frame of `size`, in the form from which it is quickest to reach `shape`."""
    if isinstance(frame, bytes) and images.is_jpeg(frame) and _size(frame) == size:
        # torch resizes four channels nearly three times as fast as three, and the decoder halves a frame for free.
        halve = all(length % 2 == 0 and length >= 2 * target for length, target in zip(size, shape, strict=True))
        smallest = {"min_height": size[0] // 2, "min_width": size[1] // 2} if halve else {}
        return np.asarray(simplejpeg.decode_jpeg(frame, "RGBX", **smallest))
    pixels = images.decode(frame) if isinstance(frame, bytes) else frame
    if pixels.dtype != np.uint8 or pixels.shape != (*size, 3):
        raise ValueError(f"expected uint8 {(*size, 3)}, got {pixels.dtype} {pixels.shape}")
    return pixels
