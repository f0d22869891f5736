"""The two protocols' msgpack encodings. Nothing that arrives is trusted: every fault in it is an `InputError`."""

import math
import re
import struct
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import simplejpeg

from datamodules.errors import InputError, import_extra
from datamodules.images import Frame, decode, is_jpeg

msgpack = import_extra("msgpack", "serve")

MAX_MESSAGE_BYTES = 64 * 2**20
MAX_PIXELS = 4096 * 4096
"""Of a compressed picture, which can be a thousand times its message."""
MAX_VALUES = 100_000
"""In a message's lists and maps, where one byte can become a Python object. An array counts as a few."""
HARNESS_VERSION = 1

_LARGEST = float(np.finfo(np.float32).max)
_NUMBER_TYPE = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248])")
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


@dataclass(frozen=True)
class Compressed:
    """A PNG or a JPEG whose size has been checked. It is decoded only if the policy reads it."""

    data: bytes
    shape: tuple[int, int, int]

    def decode(self) -> Frame:
        try:
            return decode(self.data)
        except ValueError:
            raise InputError("A picture is not a whole PNG or JPEG.") from None


class Envelope(NamedTuple):
    """A message of the harness."""

    type: str
    payload: dict[str, Any]
    seq: int


def pack_openpi(message: dict[str, Any]) -> bytes:
    return msgpack.packb(message, default=lambda array: {key.encode(): value for key, value in _fields(array).items()})


def pack_harness(kind: str, payload: dict[str, Any], seq: int) -> bytes:
    """Pictures go as plain arrays, which the harness also reads."""
    return msgpack.packb({"type": kind, "payload": payload, "seq": seq, "timestamp": time.time()}, default=_fields)


def unpack(data: bytes | str) -> dict[str, Any]:
    """A message of either protocol. Arrays are read-only."""
    if isinstance(data, str):
        raise InputError("A message must be a binary frame of msgpack, got text.")
    if len(data) > MAX_MESSAGE_BYTES:
        raise InputError(f"The message has {len(data):,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}.")
    values = 0

    def count(container: Any) -> Any:
        nonlocal values
        if (values := values + len(container) + 1) > MAX_VALUES:
            raise InputError(f"The message has over {MAX_VALUES:,} values. Send pictures as NumPy arrays, not lists.")
        return container

    try:
        message = msgpack.unpackb(
            data,
            object_hook=lambda fields: _revive(count(fields)),
            list_hook=count,
            ext_hook=_refuse_extension,
            max_array_len=MAX_VALUES // 10,
            max_map_len=MAX_VALUES // 100,
        )
    except InputError:
        raise
    except (ValueError, OverflowError, msgpack.UnpackException) as error:
        raise InputError(f"The message is not valid msgpack: {str(error) or type(error).__name__}") from None
    if not isinstance(message, dict):
        raise InputError(f"The message must be a map, got {type(message).__name__}.")
    return message


def open_envelope(message: dict[str, Any]) -> Envelope:
    kinds = {"type": str, "payload": dict, "seq": int, "timestamp": (int, float)}
    for key, kind in kinds.items():
        if not isinstance(message.get(key), kind):  # type: ignore[arg-type]
            raise InputError(f"The message's {key!r} is missing or of the wrong type. It needs: {', '.join(kinds)}.")
    return Envelope(message["type"], message["payload"], message["seq"])


def numbers(value: object, what: str) -> np.ndarray:
    """An array, a number or nested lists of numbers, as finite floats."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} must be an array of numbers, got {type(value).__name__}.")
    if not (np.abs(array := array.astype(np.float64)) <= _LARGEST).all():
        raise InputError(f"{what} is not finite.")
    return array


def _fields(array: np.ndarray) -> dict[str, Any]:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return {"__ndarray__": True, "data": data, "dtype": array.dtype.str, "shape": array.shape}


def _refuse_extension(code: int, data: bytes) -> None:
    raise InputError(f"The message holds msgpack extension {code}, which neither protocol uses.")


def _revive(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        return _array(fields.get(b"data"), fields.get(b"dtype"), fields.get(b"shape"))
    if b"__npgeneric__" in fields:
        return fields.get(b"data")
    if "__image__" in fields and isinstance(form := fields.get("format"), str) and form in ("png", "jpeg"):
        return _compressed(fields.get("data"))
    if "__ndarray__" in fields or "__image__" in fields:
        return _array(fields.get("data"), fields.get("dtype"), fields.get("shape"))
    if b"nd" in fields:
        raise InputError("An array is in the format of the msgpack-numpy package. Use openpi's or the harness's own.")
    return fields


def _array(data: object, dtype: object, shape: object) -> np.ndarray | str:
    if not (isinstance(shape, list) and len(shape) <= 8 and all(type(n) is int and 0 <= n < 2**31 for n in shape)):
        raise InputError("An array's shape must be a list of up to 8 sizes.")
    if not (isinstance(data, bytes) and isinstance(dtype, str)):
        raise InputError("An array needs its data as bytes, and its dtype as a string.")
    if not shape and re.fullmatch(r"<U\d+", dtype):  # What `np.asarray` makes of a prompt.
        return data.decode("utf-32-le").rstrip("\0")
    if not _NUMBER_TYPE.fullmatch(dtype):
        raise InputError(f"An array must hold booleans, integers or floats, got dtype {dtype!r:.40}.")
    if len(data) != (expected := math.prod(shape) * np.dtype(dtype).itemsize):
        raise InputError(f"An array of {dtype} and shape {tuple(shape)} needs {expected} bytes, got {len(data)}.")
    return np.frombuffer(data, dtype).reshape(shape)


def _compressed(data: object) -> Compressed:
    """The size is read from the picture's own header, whatever the message claims."""
    if isinstance(data, bytes) and data.startswith(_PNG_START) and len(data) > 24:
        width, height = struct.unpack_from(">II", data, len(_PNG_START))
    elif isinstance(data, bytes) and is_jpeg(data):
        try:
            height, width = map(int, simplejpeg.decode_jpeg_header(data)[:2])
        except (ValueError, KeyError):
            raise InputError("A picture's JPEG header is damaged.") from None
    else:
        raise InputError("A compressed picture must be a PNG or a JPEG.")
    if height * width > MAX_PIXELS:
        raise InputError(f"A picture is {width} x {height}, and the limit is {MAX_PIXELS:,} pixels.")
    return Compressed(data, (height, width, 3))
