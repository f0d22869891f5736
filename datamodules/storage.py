"""Files on a local disk or in object storage: whole-or-nothing writes, and reads that outlast an outage."""

import errno
import glob
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

import fsspec
import tenacity
from upath import UPath

from datamodules.errors import InputError, import_extra

Location: TypeAlias = str | os.PathLike[str] | UPath

TEMPORARY_SUFFIX = ".unfinished"
OUTAGE_SECONDS = 300
_DRIVERS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}


def locate(location: Location) -> UPath:
    """An absolute path or a URL, with `~` expanded."""
    protocol, is_url, _ = str(location).partition("://")
    if not is_url or protocol == "file":
        if not str(location):  # As from a shell variable that is not set.
            raise InputError("A path is empty. For the working folder, give a dot.")
        # Unlike pathlib's, this leaves `~name` as it is if there is no such user, as a shell does.
        return UPath(Path(os.path.expanduser(str(location).removeprefix("file://"))).absolute())  # noqa: PTH111
    if protocol in _DRIVERS:
        import_extra(_DRIVERS[protocol], "cloud")
    elif protocol not in fsspec.available_protocols():
        raise InputError(f"{location}: unknown kind of storage {protocol!r}.")
    # Other jobs write to the same folder, so a remembered listing would be wrong.
    return UPath(str(location).rstrip("/"), use_listings_cache=False)


def locate_on_disk(location: Location, what: str) -> Path:
    path = locate(location)
    if not is_local(path):
        raise InputError(f"{what} must be on a local or mounted disk, got {location}.")
    return Path(str(path))


def is_local(path: Path | UPath) -> bool:
    return isinstance(path, Path)


def is_possible_name(relative: str) -> bool:
    """Whether a file could have this path, which some metadata gives."""
    parts = relative.split("/")
    if re.search("[\0\ud800-\udfff]", relative) or not parts[-1].strip("."):
        return False
    return len(relative) < 1000 and all(len(part.encode()) < 256 for part in parts)


def names_in(folder: UPath) -> list[str]:
    """The sorted names in a folder; none if it does not exist."""
    try:
        entries = folder.fs.ls(folder.path, detail=False)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(entry.rstrip("/").rpartition("/")[2] for entry in entries if entry.rstrip("/") != folder.path)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`, which replaces it if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")
    try:
        yield temporary
        with temporary.open("rb") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(folder: Path, pattern: str) -> None:
    """Of killed writes to the files that match, which nobody may be writing now."""
    for leftover in folder.glob(f".{pattern}{TEMPORARY_SUFFIX}"):
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path | UPath) -> Iterator[BinaryIO]:
    """A stream whose bytes appear at `path` all at once, or not at all."""
    if isinstance(path, Path):
        with atomic_path(path) as temporary, temporary.open("wb") as stream:
            yield stream
        return
    upload = path.fs.open(path.path, "wb", autocommit=False)
    try:
        yield upload
    except BaseException:
        upload.discard()
        upload.closed = True
        raise
    upload.close()
    upload.commit()


def write_bytes(path: Path | UPath, data: bytes) -> None:
    with atomic_write(path) as stream:
        stream.write(data)


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(FileNotFoundError), stop=tenacity.stop_after_attempt(3), reraise=True
)
def write_unclaimed(path: Path | UPath, data: bytes) -> None:
    """For a file outside any claim, which would clear what a kill left. A rival whose write this clears tries again."""
    if isinstance(path, Path):
        remove_leftovers(path.parent, f"{glob.escape(path.name)}.*")
    write_bytes(path, data)


def is_out_of_room(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_outage(error: BaseException | None) -> bool:
    """Whether a server was unreachable or overloaded, as opposed to answering "no"."""
    if error is None:
        return False
    # By name, because aiohttp and botocore are only there when their storage is in use.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    dropped = {"ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "HTTPClientError"}
    overloaded = getattr(error, "errno", None) == errno.EBUSY or getattr(error, "status", 0) in (
        429,
        500,
        502,
        503,
        504,
    )
    return bool(kinds & dropped) or overloaded or is_outage(error.__cause__)


outlast_outages = tenacity.retry(
    retry=tenacity.retry_if_exception(is_outage),
    wait=tenacity.wait_exponential(multiplier=0.25, max=10),
    stop=tenacity.stop_after_delay(OUTAGE_SECONDS),
    before_sleep=tenacity.before_sleep_log(logging.getLogger(__name__), logging.WARNING),
    reraise=True,
)


def read_range(location: str, start: int, size: int) -> bytes:
    """Up to `size` bytes from `start`. Takes a string and keeps no handle, so it is cheap and safe after a fork."""
    if "://" in location:
        return _read_remote_range(location, start, size)
    descriptor = os.open(location, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, start)
    finally:
        os.close(descriptor)


@outlast_outages
def _read_remote_range(url: str, start: int, size: int) -> bytes:
    filesystem, path = fsspec.url_to_fs(url)
    return bytes(filesystem.cat_file(path, start=start, end=start + size))
