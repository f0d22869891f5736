"""The TFRecord framing: length, its checksum, payload, its checksum."""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

from crc32c import crc32c

MAX_RECORD_BYTES = 2**31
"""A protocol buffer cannot be larger."""
READ_BYTES = 2**26


class DamagedRecord(ValueError):
    pass


def masked_checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def read_records(stream: BinaryIO) -> Iterator[bytes | DamagedRecord]:
    """Yields each payload. A corrupt one is yielded as an error; damage that hides the next record is raised."""
    while header := stream.read(12):
        if len(header) < 12:
            raise DamagedRecord("is cut short")
        (length,) = struct.unpack_from("<Q", header)
        if masked_checksum(header[:8]) != header[8:] or length > MAX_RECORD_BYTES:
            raise DamagedRecord("has a corrupt length")
        payload, checksum = _read(stream, length), stream.read(4)
        if len(checksum) < 4:
            raise DamagedRecord("is cut short")
        yield payload if masked_checksum(payload) == checksum else DamagedRecord("fails its checksum")
        del payload


def _read(stream: BinaryIO, length: int) -> bytes:
    """One `read` would take the memory for all that a header claims, however short the file."""
    if length <= READ_BYTES:
        return stream.read(length)
    payload = io.BytesIO()
    while piece := stream.read(min(READ_BYTES, length - payload.tell())):
        payload.write(piece)
    return payload.getvalue()
