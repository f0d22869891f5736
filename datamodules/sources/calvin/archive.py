"""The files of a CALVIN download, whether it is a folder, a zip on disk or a zip behind a URL."""

import itertools
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

import imagecodecs
import numpy as np
from upath import UPath

from datamodules.errors import InputError
from datamodules.storage import is_local, names_in, outlast_outages, read_range
from datamodules.unpickle import load_npy

RECORDINGS = "ep_start_end_ids.npy"
FIRST_READ = 72 * 2**10
"""A frame's vectors and its two pictures come first in its file, and nearly always end before this."""
LATER_READS = 2**20
MAX_ARRAY_BYTES = 2**26
MAX_FILE_BYTES = 2**28
"""The largest file is the annotations, with 1.5 kB for each."""
_HEADER = struct.Struct("<4s4xH4xIIIHH")


class Member(NamedTuple):
    """Where one file's bytes are. Workers get these, so only one process ever reads the zip's directory."""

    name: str
    location: str
    zipped: tuple[int, int] | None = None
    """The offset of its header, and its compressed size."""

    def chunks(self, first: int = LATER_READS) -> Iterator[bytes]:
        """Its contents, read no further than they are consumed."""
        size = 0
        for chunk in self._chunks(first):
            if (size := size + len(chunk)) > MAX_FILE_BYTES:
                raise ValueError(f"it has over {MAX_FILE_BYTES:,} bytes")
            yield chunk

    def _chunks(self, first: int) -> Iterator[bytes]:
        if self.zipped is None:
            position = 0
            while data := read_range(self.location, position, LATER_READS if position else first):
                position += len(data)
                yield data
            return
        offset, size = self.zipped
        if not 0 <= offset < 2**50 or size > MAX_FILE_BYTES:
            raise ValueError(f"the zip gives it {size:,} bytes at {offset:,}")
        data = read_range(self.location, offset, min(first, size + 1024))
        header = _Header.parse(data)
        position, end = offset + len(data), offset + header.size + size
        rest = (read_range(self.location, at, min(LATER_READS, end - at)) for at in range(position, end, LATER_READS))
        stored, checksum = itertools.chain([data[header.size : header.size + size]], rest), 0
        for chunk in _inflate(stored) if header.is_deflated else stored:
            checksum = zlib.crc32(chunk, checksum)
            yield chunk
        if header.checksum not in (0, checksum):  # A zip that was written to a pipe has none here.
            raise ValueError("it fails its checksum")


def _inflate(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """In pieces, since a megabyte can stand for a gigabyte."""
    inflater = zlib.decompressobj(-15)
    for chunk in chunks:
        while piece := inflater.decompress(chunk, 4 * LATER_READS):
            yield piece
            chunk = inflater.unconsumed_tail


class _Header(NamedTuple):
    """A zip's local file header. `zipfile` finds members from the end of a file, which would mean reading all of it."""

    name: str
    size: int
    is_deflated: bool
    checksum: int
    compressed_size: int
    inflated_size: int

    @classmethod
    def parse(cls, data: bytes | bytearray) -> "_Header":
        magic, method, checksum, compressed, inflated, name, extra = _HEADER.unpack_from(data)
        if magic != b"PK\x03\x04" or method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("no array starts where one should")
        end = _HEADER.size + name
        if compressed == 2**32 - 1:
            inflated, compressed = struct.unpack_from("<QQ", data, end + 4)  # In the ZIP64 field.
        return cls(data[_HEADER.size : end].decode(), end + extra, bool(method), checksum, compressed, inflated)


def read_arrays(member: Member, keys: Collection[str], first: int = FIRST_READ) -> dict[str, np.ndarray]:
    """Some arrays of an `.npz`, each checked against its CRC. Raises ValueError if the file is damaged."""
    chunks, buffer, arrays = member.chunks(first), bytearray(), dict[str, np.ndarray]()

    def fill(size: int) -> None:
        while len(buffer) < size:
            buffer.extend(next(chunks))

    try:
        while missing := [key for key in keys if key not in arrays]:
            fill(128)
            if buffer.startswith(b"PK\x01\x02"):
                raise ValueError(f"it has no {missing[0]}")
            header = _Header.parse(buffer)
            fill(end := header.size + header.compressed_size)
            if (key := header.name.removesuffix(".npy")) in keys:
                data = bytes(buffer[header.size : end])
                if header.is_deflated:  # libdeflate is twice as fast as zlib.
                    room = max(1, min(header.inflated_size, MAX_ARRAY_BYTES))
                    data = bytes(imagecodecs.deflate_decode(data, raw=True, out=room))
                if zlib.crc32(data) != header.checksum:
                    raise ValueError(f"{key} fails its checksum")
                arrays[key] = np.asarray(load_npy(data, key))
            del buffer[:end]
    except (StopIteration, struct.error):
        raise ValueError("it is cut short") from None
    except (zlib.error, imagecodecs.DeflateError) as error:
        raise ValueError(str(error)) from None
    return arrays


@dataclass(frozen=True)
class Archive:
    location: str
    entries: dict[str, tuple[int, int] | None]
    """By path from the folder that holds `training`."""

    @classmethod
    def open(cls, path: UPath) -> "Archive":
        if not is_zip(path):
            folders = [f"{split}{below}" for split in ("training", "validation") for below in ("", "/lang_annotations")]
            return cls(str(path), dict.fromkeys(f"{each}/{name}" for each in folders for name in names_in(path / each)))
        infos = _directory(path)
        found = [info.filename for info in infos if f"/{info.filename}".endswith(f"/training/{RECORDINGS}")]
        if len(found) != 1:
            raise InputError(f"{path} is not a CALVIN archive: it must hold one training/{RECORDINGS}.")
        root = found[0].removesuffix(f"training/{RECORDINGS}")
        return cls(str(path), {i.filename.removeprefix(root): (i.header_offset, i.compress_size) for i in infos})

    def member(self, name: str) -> Member | None:
        if name not in self.entries:
            return None
        zipped = self.entries[name]
        return Member(name, self.location if zipped else f"{self.location}/{name}", zipped)

    def load(self, name: str) -> object:
        """An `.npy` file, which cannot run code even if it is a pickle."""
        if (member := self.member(name)) is None:
            raise InputError(f"{self.location} has no {name}. If its download or `unzip` was cut short, finish that.")
        try:
            data = b"".join(member.chunks())
        except (ValueError, struct.error, zlib.error) as error:
            raise InputError(f"{name} in {self.location} is damaged ({error}). Download it again.") from None
        return load_npy(data, f"{name} in {self.location}")


def is_zip(path: UPath) -> bool:
    if is_local(path):
        return path.suffix.lower() == ".zip" and not path.is_dir()
    return urlsplit(str(path)).path.lower().endswith(".zip")  # A signed URL goes on after the name.


def find_archive(path: UPath) -> UPath | None:
    """The zip, or the folder that holds `training`, if `path` is that or is one level off."""
    if is_zip(path):
        return path
    if path.name in ("training", "validation") and (path / RECORDINGS).exists():
        return path.parent
    if (path / "training" / RECORDINGS).exists() or (is_local(path) and any(path.glob("training/episode_*.npz"))):
        return path
    below = list(path.glob(f"*/training/{RECORDINGS}")) if is_local(path) else []
    return below[0].parent.parent if len(below) == 1 else None


@outlast_outages
def _directory(path: UPath) -> list[zipfile.ZipInfo]:
    try:
        with path.fs.open(path.path, "rb", cache_type="none") as stream, zipfile.ZipFile(stream) as archive:
            return archive.infolist()
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist.") from error
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        raise InputError(
            f"{path} is not a whole zip. If its download was cut short, continue that with `wget -c`. Or give "
            "`dtp convert` the URL: it then fetches only what it needs."
        ) from None
    except ValueError as error:
        raise InputError(f"{path} cannot be read in parts ({error}). Download it first.") from None
