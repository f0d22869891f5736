"""Output folders: self-describing, versioned, locked while written, and either complete or visibly unfinished."""

import fcntl
import fnmatch
import json
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upath import UPath

from datamodules.errors import InputError
from datamodules.record import Record
from datamodules.storage import Location, is_local, locate, names_in, remove_leftovers, write_bytes

MANIFEST = "dtp.json"
_CLAIMS: dict[Path, threading.Lock] = {}
"""A record lock does not keep out another thread of the same process."""


class Manifest(Record):
    kind: str
    format_version: int
    complete: bool
    settings: dict[str, Any]
    """All that decides the result. Continuing with other settings is refused."""
    details: dict[str, Any] = {}
    """What the folder holds."""


def read_manifest(folder: UPath) -> Manifest | None:
    try:
        return Manifest.parse((folder / MANIFEST).read_bytes(), folder / MANIFEST)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except InputError as error:
        raise InputError(f"{error}\nRestore that file from a copy, or make the data again in a new folder.") from None


@dataclass
class Folder:
    path: UPath
    manifest: Manifest

    def update(self, *, complete: bool, **details: object) -> None:
        changes = {"complete": complete, "details": self.manifest.details | details}
        self.manifest = self.manifest.model_copy(update=changes)
        write_bytes(self.path / MANIFEST, _encode(self.manifest))


@dataclass(frozen=True, kw_only=True)
class FolderKind:
    name: str
    version: int
    command: str
    """What makes such a folder, for messages."""
    files: tuple[str, ...]
    """Patterns of the names that it writes. A folder that has such files of someone else's is refused."""
    work: str
    """The pattern of its finished work. Until there is some, a folder on disk may start over with other settings."""

    def open(self, location: Location, *, unfinished: bool = False) -> Folder:
        path = locate(location)
        manifest = read_manifest(path)
        if manifest is None:
            raise InputError(f"{path} holds no {self.name}: there is no {MANIFEST}. {self._hint(path)}")
        self._check(path, manifest)
        if not (manifest.complete or unfinished):
            raise InputError(f"{path} is unfinished. Run the same `{self.command}` again to continue it.")
        return Folder(path, manifest)

    @contextmanager
    def claim(self, location: Location, settings: Mapping[str, Any], task: int | None = None) -> Iterator[Folder]:
        """Creates the folder or continues it. Jobs with different `task` numbers may hold it together."""
        path = locate(location)
        wanted = Manifest(
            kind=self.name, format_version=self.version, complete=False, settings=json.loads(json.dumps(settings))
        )
        self._refuse_foreign_files(path)
        with ExitStack() as stack:
            if is_local(path):
                manifest = stack.enter_context(_claim_on_disk(path, wanted, task))
            else:
                manifest = _claim_remotely(path, wanted)
            self._check(path, manifest)
            changes = differences(manifest.settings, wanted.settings)
            if changes and is_local(path) and task is None and not (manifest.complete or any(path.glob(self.work))):
                write_bytes(path / MANIFEST, _encode(manifest := wanted))
            elif changes:
                listed = "".join(f"\n  {change}" for change in changes[:12])
                raise InputError(
                    f"{path} was made with other settings, and continuing would mix the two:{listed}\n"
                    "Use the earlier settings, or another folder."
                )
            yield Folder(path, manifest)

    def _check(self, path: UPath, manifest: Manifest) -> None:
        if manifest.kind != self.name:
            raise InputError(f"{path} is a {manifest.kind} folder, not a {self.name} folder.")
        if manifest.format_version > self.version:
            raise InputError(
                f"{path} has format version {manifest.format_version}, and this dtp reads up to {self.version}. "
                "Upgrade dtp."
            )

    def _refuse_foreign_files(self, path: UPath) -> None:
        if is_local(path) and path.is_file():
            raise InputError(f"{path} is a file. The output is a folder.")
        names = names_in(path)
        clashes = [name for pattern in self.files for name in fnmatch.filter(names, pattern)]
        if clashes and MANIFEST not in names:
            raise InputError(f"{path} already holds {clashes[0]}, which dtp did not write. Choose another folder.")

    def _hint(self, path: UPath) -> str:
        if near := folders_near(path, self.name):
            return f"Did you mean {' or '.join(map(str, near[:5]))}?"
        if any((path / name).exists() for name in ("meta/info.json", "dataset_info.json")):
            return "It is a dataset that has yet to be converted: `dtp convert FOLDER --out SHARDS`."
        return f"Check the location, or make one with `{self.command}`."


def folders_near(path: UPath, *kinds: str) -> list[UPath]:
    """dtp's folders in `path`, or up to two levels above it: those of these kinds, if any are named."""
    found = []
    for nearby in [*(path / name for name in names_in(path)[:100]), *path.parents[:2]] if is_local(path) else ():
        with suppress(InputError, OSError):
            if (manifest := read_manifest(nearby)) and (not kinds or manifest.kind in kinds):
                found.append(nearby)
    return found


def differences(before: object, after: object, name: str = "") -> list[str]:
    """One line for each leaf that differs between two JSON trees."""
    if isinstance(before, dict) and isinstance(after, dict):
        prefix = f"{name}." if name else ""
        return [line for key in before | after for line in differences(before.get(key), after.get(key), prefix + key)]
    return [] if before == after else [f"{name}: was {_brief(before)}, now {_brief(after)}"]


def _brief(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."


def _encode(manifest: Manifest) -> bytes:
    return manifest.model_dump_json(indent=1).encode() + b"\n"


@contextmanager
def _claim_on_disk(path: UPath, wanted: Manifest, task: int | None) -> Iterator[Manifest]:
    # POSIX record locks die with their process, are not inherited by workers, and work over NFS.
    # Byte 0 guards the manifest's creation, byte 1 + n belongs to task n, and a lone job holds all of those.
    path.mkdir(parents=True, exist_ok=True)
    folder = Path(str(path)).resolve()
    busy = InputError(f"Another job is writing to {path}. Wait for it, or choose another folder.")
    if not (claim := _CLAIMS.setdefault(folder, threading.Lock())).acquire(blocking=False):
        raise busy
    with ExitStack() as stack:
        stack.callback(claim.release)
        descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        stack.callback(os.close, descriptor)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 0 if task is None else 1, 1 + (task or 0))
        except (BlockingIOError, PermissionError):
            raise busy from None
        fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, 0)
        manifest = read_manifest(path)
        if manifest is None:
            remove_leftovers(folder, f"{MANIFEST}.*")
            write_bytes(path / MANIFEST, _encode(wanted))
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, 0)
        if task is None and manifest:
            # A folder inside with a lock of its own, such as a run's export, is another job's.
            for own in [folder, *(each for each in folder.glob("*/") if not os.path.lexists(each / ".lock"))]:
                remove_leftovers(own, "*")
        yield manifest or wanted


def _claim_remotely(path: UPath, wanted: Manifest) -> Manifest:
    # Object stores have no locks. The first manifest wins, and jobs with equal settings write equal objects.
    if manifest := read_manifest(path):
        return manifest
    try:
        path.fs.pipe_file((path / MANIFEST).path, _encode(wanted), mode="create")
    except FileExistsError:
        return read_manifest(path) or wanted
    return wanted
