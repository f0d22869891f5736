"""One small table of a whole dataset, from which the sample order is drawn without opening any shard."""

import io
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from datamodules.shards.index import Receipt

SEGMENT = np.dtype(
    [
        ("shard", "<i4"),
        ("episode", "<i4"),  # Its number within the shard.
        ("first_row", "<i4"),  # Of the episode, within the shard's rows.
        ("length", "<i4"),  # Of the episode.
        ("start", "<i4"),
        ("stop", "<i4"),
        ("instruction", "<i4"),
        ("held_out", "?"),
    ]
)
"""The steps of an episode that share an instruction: nearly always the whole episode."""


@dataclass(frozen=True)
class Catalogue:
    # Arrays rather than Python objects, so that forked workers share the pages instead of copying them.
    segments: np.ndarray
    text: np.ndarray
    text_bounds: np.ndarray

    @classmethod
    def from_receipts(cls, receipts: Iterable[Receipt]) -> Self:
        numbers: dict[str, int] = {}
        tables = []
        for shard, receipt in enumerate(receipts):
            segments, first_row = [], 0
            for episode, entry in enumerate(receipt.episodes):
                stops = [*list(entry.instructions)[1:], entry.length]
                for (start, text), stop in zip(entry.instructions.items(), stops, strict=True):
                    number = numbers.setdefault(text, len(numbers))
                    segments.append((shard, episode, first_row, entry.length, start, stop, number, entry.held_out))
                first_row += entry.length
            tables.append(np.array(segments, SEGMENT))
        encoded = [text.encode() for text in numbers]
        bounds = np.cumsum([0, *map(len, encoded)], dtype="<i8")
        return cls(np.concatenate(tables), np.frombuffer(b"".join(encoded), np.uint8), bounds)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data)) as arrays:
            return cls(**arrays)

    def to_bytes(self) -> bytes:
        stream = io.BytesIO()
        # `np.savez` would stamp the time into the archive, and equal conversions must give equal bytes.
        with zipfile.ZipFile(stream, "w") as archive:
            for name, array in vars(self).items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.save(member, array)
        return stream.getvalue()

    def instruction(self, number: int) -> str:
        return self.text[self.text_bounds[number] : self.text_bounds[number + 1]].tobytes().decode()

    @property
    def instruction_bytes(self) -> np.ndarray:
        """The length of each distinct instruction."""
        return np.diff(self.text_bounds)
