"""A shard's index: a fixed-size row for each step, and a receipt that lists the episodes.

Both are functions of the tar alone. A row holds the step's action and state and the place of each of its frames, so
a clip needs one small read of rows and one read of the tar for each camera.
"""

import functools
import hashlib
import tarfile
from collections.abc import Mapping
from typing import Self

import numpy as np
from crc32c import crc32c
from pydantic import Field, model_validator

from datamodules.conventions import Conventions
from datamodules.record import Record
from datamodules.shards.layout import Sample, depth_member, frame_member, unpack

# A CRC over any bytes followed by their own CRC is this constant. Each row's checksum starts from it, so one call
# checks any run of consecutive rows.
_RESIDUE = 0x48674BC7
MAX_STEPS = 1_000_000


def row_type(conventions: Conventions) -> np.dtype:
    views = (len(conventions.all_views) + len(conventions.depth or ()),)
    return np.dtype(
        [
            ("action", "<f4", (len(conventions.action.names),)),
            ("state", "<f4", (conventions.state_size,)),
            ("offset", "<u8", views),
            ("size", "<u4", views),  # Zero where the episode lacks the view.
            ("frame_checksum", "<u4", views),
            ("checksum", "<u4"),
        ]
    )


def rows_are_intact(data: bytes) -> bool:
    return bool(crc32c(data, _RESIDUE) == _RESIDUE)


class Entry(Record):
    length: int = Field(gt=0, le=MAX_STEPS)
    held_out: bool
    instructions: dict[int, str]
    """By the step at which each begins."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (steps := list(self.instructions))[:1] != [0] or steps != sorted(steps) or steps[-1] >= self.length:
            raise ValueError(f"instructions must begin at step 0 and at later steps of the episode, got {steps}")
        return self


class Receipt(Record):
    """Written last: a shard is finished once its receipt exists."""

    episodes: list[Entry]
    dropped: dict[str, int]
    tar_bytes: int
    digest: str
    """SHA-256 over the rows, which hold the frames' checksums, and over each episode's description."""


class IndexBuilder:
    """Follows the samples of a tar in order."""

    def __init__(self, conventions: Conventions) -> None:
        self._row_type = row_type(conventions)
        self._columns = [functools.partial(frame_member, view) for view in conventions.all_views]
        self._columns += [functools.partial(depth_member, role) for role in conventions.depth or ()]
        self._digest = hashlib.sha256()
        self._position = 0
        self.rows = bytearray()
        self.entries: list[Entry] = []

    def add(self, sample: Sample) -> None:
        offsets = {}
        for name in sorted(sample):  # The order in which webdataset writes them.
            offsets[name] = self._position + tarfile.BLOCKSIZE
            self._position = offsets[name] + -(-len(sample[name]) // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE

        episode = unpack(sample)
        rows = np.zeros(len(episode), self._row_type)
        rows["action"] = episode.actions
        if episode.state is not None:
            rows["state"] = episode.state
        for column, member in enumerate(self._columns):
            if member(0) in sample:
                names = [member(step) for step in range(len(episode))]
                rows["offset"][:, column] = [offsets[name] for name in names]
                rows["size"][:, column] = [len(sample[name]) for name in names]
                rows["frame_checksum"][:, column] = [crc32c(sample[name]) for name in names]
        data = seal(rows)
        self.rows += data
        self._digest.update(data + sample["json"])
        instructions = {0: episode.instruction, **episode.later_instructions}
        self.entries.append(Entry(length=len(episode), held_out=episode.held_out, instructions=instructions))

    def receipt(self, dropped: Mapping[str, int]) -> Receipt:
        # A tar ends with two empty blocks, and is padded to a whole record.
        records = -(-(self._position + 2 * tarfile.BLOCKSIZE) // tarfile.RECORDSIZE)
        return Receipt(
            episodes=self.entries,
            dropped=dict(sorted(dropped.items())),
            tar_bytes=records * tarfile.RECORDSIZE if self.entries else 0,
            digest=self._digest.hexdigest(),
        )


def seal(rows: np.ndarray) -> bytes:
    """The rows as stored, each ending in its checksum."""
    rows["checksum"] = [crc32c(row[:-4].data, _RESIDUE) for row in rows.view(np.uint8).reshape(len(rows), -1)]
    return rows.tobytes()
