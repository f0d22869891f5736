"""Reads shards: whole episodes in order, or any run of steps at random."""

import hashlib
import itertools
import tarfile
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from crc32c import crc32c
from pydantic import NonNegativeInt, PositiveInt, StringConstraints, model_validator
from upath import UPath

from datamodules.conventions import Conventions
from datamodules.episode import Episode
from datamodules.errors import InputError
from datamodules.folder import MANIFEST, Folder
from datamodules.normalise import Embodiment
from datamodules.record import Record
from datamodules.shards.catalogue import Catalogue
from datamodules.shards.index import IndexBuilder, Receipt, row_type, rows_are_intact
from datamodules.shards.layout import CATALOGUE, SHARDS, Sample, receipt_name, rows_name, tar_name, unpack
from datamodules.storage import Location, locate, names_in, read_range
from datamodules.text import byte_count, table


class Counts(Record):
    episodes: NonNegativeInt
    frames: NonNegativeInt


class _Settings(Record):
    source: dict[str, Any]
    conventions: Conventions
    image_size: PositiveInt


class Contents(Record):
    """What the manifest of a finished shard folder says of it."""

    embodiment: Embodiment
    training: Counts
    held_out: Counts
    dropped: dict[str, int]
    extremes: dict[str, list[str]]
    """Where each action column has its `min` and its `max`: a sample's key and a step."""
    tar_bytes: dict[str, int]
    digests: dict[Annotated[str, StringConstraints(pattern=r"^[^/\x00]{1,200}$")], str]
    """By the shard's name, which cannot lead out of the folder."""
    catalogue_digest: str

    @model_validator(mode="after")
    def _check(self) -> Self:
        conventions, actions, states = (value for _, value in self.embodiment)
        widths = {len(values) for values in [*dict(actions).values(), *self.extremes.values()]}
        state_widths = {len(values) for _, values in states} if states else {0}
        if (widths, state_widths) != ({len(conventions.action.names)}, {conventions.state_size}):
            raise ValueError("the statistics do not have the action's and the state's columns")
        if self.digests.keys() != self.tar_bytes.keys() or self.extremes.keys() != {"min", "max"}:
            raise ValueError("a shard or an extreme is missing")
        if not self.training.frames:
            raise ValueError("it has no frames for training")
        return self


def damaged(path: object, symptom: str) -> InputError:
    return InputError(f"{path} is damaged: {symptom}. Run `dtp verify --repair` on its shard folder.")


def parse_receipt(data: bytes, path: UPath) -> Receipt:
    try:
        return Receipt.parse(data, path)
    except InputError:
        raise damaged(path, "it is not a shard's receipt") from None


def finished_shards(folder: UPath) -> list[str]:
    return [name.removesuffix(".json") for name in names_in(folder / "index") if name.endswith(".json")]


def conventions_of(folder: Folder) -> Conventions:
    return _Settings.parse(folder.manifest.settings, folder.path / MANIFEST).conventions


class Shards:
    """A finished shard folder."""

    def __init__(self, folder: Folder) -> None:
        self.location = str(folder.path)
        self.settings = folder.manifest.settings
        self.contents = Contents.parse(folder.manifest.details, folder.path / MANIFEST)
        self.conventions = self.contents.embodiment.conventions
        if self.conventions != conventions_of(folder):
            raise InputError(f"{folder.path / MANIFEST} gives two different `conventions`. Restore it from a copy.")
        self.names = list(self.contents.digests)
        self._row_type = row_type(self.conventions)

    @classmethod
    def open(cls, location: Location) -> "Shards":
        return cls(SHARDS.open(location))

    @property
    def fingerprint(self) -> str:
        """Equal for equal data, wherever it is stored."""
        return hashlib.sha256("".join(self.contents.digests.values()).encode()).hexdigest()[:16]

    def summary(self) -> str:
        """A table of the episodes that were kept and dropped."""
        contents, unused = self.contents, self.settings["source"].get("unused_splits", {})
        rows = [
            ["kept for training", contents.training.episodes, contents.training.frames],
            ["kept for validation", contents.held_out.episodes, contents.held_out.frames],
            *([f"dropped: {reason}", count, ""] for reason, count in contents.dropped.items()),
            *([f"not read: split {split}", count, ""] for split, count in unused.items()),
        ]
        size = byte_count(sum(contents.tar_bytes.values()))
        return f"{self.location}: {len(self.names)} shards, {size}\n{table(['', 'episodes', 'frames'], rows)}"

    @cached_property
    def catalogue(self) -> Catalogue:
        path = locate(self.location) / CATALOGUE
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            raise damaged(path, "it is missing") from None
        if hashlib.sha256(data).hexdigest() != self.contents.catalogue_digest:
            raise damaged(path, "it fails its checksum")
        return Catalogue.from_bytes(data)

    def read_rows(self, shard: int, start: int, stop: int) -> np.ndarray:
        name, size = rows_name(self.names[shard]), self._row_type.itemsize
        data = self._read(name, start * size, (stop - start) * size)
        if not rows_are_intact(data):
            raise damaged(f"{self.location}/{name}", f"rows {start} to {stop} fail their checksum")
        return np.frombuffer(data, self._row_type)

    def read_frames(self, shard: int, rows: np.ndarray, view: int) -> list[bytes]:
        """The JPEGs of one view for consecutive rows, in one read."""
        name, offsets, sizes = (
            tar_name(self.names[shard]),
            rows["offset"][:, view].tolist(),
            rows["size"][:, view].tolist(),
        )
        start = offsets[0]
        data = self._read(name, start, offsets[-1] + sizes[-1] - start)
        frames = [data[offset - start : offset - start + size] for offset, size in zip(offsets, sizes, strict=True)]
        if list(map(crc32c, frames)) != rows["frame_checksum"][:, view].tolist():
            raise damaged(f"{self.location}/{name}", f"a frame after byte {start} fails its checksum")
        return frames

    def _read(self, name: str, start: int, size: int) -> bytes:
        location = f"{self.location}/{name}"
        try:
            data = read_range(location, start, size)
        except FileNotFoundError:
            raise damaged(location, "it is missing") from None
        except OSError as error:
            raise InputError(f"{location} cannot be read at byte {start}: {error}") from None
        if len(data) != size:
            raise damaged(location, "it is cut short")
        return data


def read_samples(path: UPath) -> Iterator[Sample]:
    try:
        with path.fs.open(path.path, "rb") as stream, tarfile.open(fileobj=stream, mode="r|", bufsize=2**16) as tar:
            for _, members in itertools.groupby(tar, lambda member: member.name.partition(".")[0]):
                yield {member.name.partition(".")[2]: _content(tar, member) for member in members}
    except FileNotFoundError:
        raise damaged(path, "it is missing") from None
    except tarfile.TarError as error:
        raise damaged(path, str(error)) from None


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    stream = tar.extractfile(member) if member.type == tarfile.REGTYPE else None
    return stream.read() if stream else b""


def index_sample(index: IndexBuilder, sample: Sample, path: UPath) -> None:
    try:
        index.add(sample)
    except Exception as error:  # Damage to JSON or to an array's header can raise nearly anything.
        raise damaged(path, f"episode {len(index.entries)} cannot be read ({error!r})") from None


def read_episodes(location: Location, *, unfinished: bool = False) -> Iterator[Episode]:
    """Every episode of a shard folder, held-out ones included, in the order of the source.

    With `unfinished`, reads the shards that an interrupted or failed conversion did finish.
    """
    folder = SHARDS.open(location, unfinished=unfinished)
    names = Shards(folder).names if folder.manifest.complete else finished_shards(folder.path)
    return (episode for name in names for episode in _read_shard(folder.path, name, conventions_of(folder)))


def _read_shard(folder: UPath, shard: str, conventions: Conventions) -> Iterator[Episode]:
    path = folder / tar_name(shard)
    try:
        receipt = parse_receipt((folder / receipt_name(shard)).read_bytes(), folder / receipt_name(shard))
        rows = (folder / rows_name(shard)).read_bytes()
    except FileNotFoundError:
        raise damaged(path, "its index is missing") from None
    index = IndexBuilder(conventions)
    for sample in read_samples(path) if receipt.episodes else ():
        start = len(index.rows)
        index_sample(index, sample, path)
        if index.rows[start:] != rows[start : len(index.rows)]:
            raise damaged(path, f"episode {len(index.entries) - 1} differs from its index")
        yield unpack(sample)
    if index.receipt(receipt.dropped) != receipt:
        raise damaged(path, "it differs from its index")
