"""Finding a LeRobot folder, and opening the files that its metadata names."""

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import PureWindowsPath
from typing import BinaryIO

from upath import UPath

from datamodules.errors import InputError
from datamodules.storage import is_local, is_outage, is_possible_name, names_in

INFO = "meta/info.json"
LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "Run `git lfs pull` in the dataset's folder, or fetch it with `hf download --repo-type dataset`."
MAX_POINTER_BYTES = 1024


class Unusable(ValueError):
    """A fault of one episode's files. `reason` is the heading under which it is counted."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def find_lerobot(path: UPath) -> UPath | None:
    """The dataset that `path` is, or is the only one in. Raises if `path` is inside one, or holds several."""
    if (path / INFO).exists():
        return path
    if not is_local(path) or (path / "dataset_info.json").exists():
        return None
    for parent in list(path.parents)[:4]:
        if path.relative_to(parent).parts[0] in ("meta", "data", "videos", "images") and (parent / INFO).exists():
            raise InputError(f"{path} is part of a LeRobot dataset. Give its folder: {parent}")
    below = sorted(info.parents[1] for levels in ("*", "*/*") for info in path.glob(f"{levels}/{INFO}"))
    if len(below) > 1:
        names = ", ".join(str(folder.relative_to(path)) for folder in below[:20])
        raise InputError(f"{path} is above the dataset. Give one of the folders in it: {names}.")
    if not below and "videos" in names_in(path) and any(path.glob("data/chunk-*/*.parquet")):
        raise InputError(f"{path} looks like a LeRobot dataset, but has no {INFO}. Copy its `meta` folder too.")
    return below[0] if below else None


def inside(relative: str) -> str:
    """Checks a path from the metadata by its text alone: links are the user's own, as in the Hub's cache."""
    path = PureWindowsPath(relative)  # Knows both kinds of separator, and drives.
    if path.anchor or ".." in path.parts or ":" in relative or "\0" in relative:
        raise InputError(f"The dataset names the file {relative!r}, which is outside its folder. Make it relative.")
    if not is_possible_name(path.as_posix()):
        raise InputError(f"The dataset names the file {relative!r:.300}, which is not a possible name.")
    return path.as_posix()


def fill(template: str, fields: Mapping[str, int | str]) -> str:
    """A path from a template. `str.format` would let a dataset read attributes, or ask for a gigabyte of padding."""

    def value(match: re.Match[str]) -> str:
        name, width = match[1], match[2]
        if name not in fields:
            raise InputError(f"The path {template!r} in {INFO} has the field {name!r}. Known: {', '.join(fields)}.")
        return str(fields[name]).zfill(int(width or 0))

    return inside(re.sub(r"\{([^{}]*?)(?::(\d{0,2})d)?\}", value, template))


def open_file(folder: UPath, relative: str) -> BinaryIO:
    path = folder / relative
    try:
        stream: BinaryIO = path.fs.open(path.path, "rb")
    except FileNotFoundError as error:
        if is_outage(error):  # fsspec reports an unreachable web server as a missing file.
            raise
        raise Unusable("missing file", f"{relative} is missing") from None
    if stream.read(len(LFS_POINTER)) == LFS_POINTER:
        stream.close()
        raise Unusable("missing file", f"{relative} is a Git LFS pointer, not the data. {LFS_ADVICE}".rstrip("."))
    stream.seek(0)
    return stream


def survey(folder: UPath, files: Iterable[str]) -> tuple[dict[str, int], list[str]]:
    """The size of each file that is there, and those of them that are only Git LFS pointers."""

    def look(relative: str) -> tuple[str, int | None, bool]:
        path = folder / relative
        try:
            size = int(path.fs.size(path.path) or 0)
        except (FileNotFoundError, NotADirectoryError) as error:
            if is_outage(error):
                raise
            return relative, None, False
        return relative, size, 0 < size <= MAX_POINTER_BYTES and path.read_bytes().startswith(LFS_POINTER)

    with ThreadPoolExecutor(16) as threads:
        found = list(threads.map(look, dict.fromkeys(files)))
    return {name: size for name, size, _ in found if size is not None}, [name for name, _, lfs in found if lfs]
