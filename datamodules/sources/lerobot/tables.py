"""An episode's rows, from a Parquet file that it may share with others."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from upath import UPath

from datamodules.sources.lerobot.files import Unusable, inside, open_file
from datamodules.sources.lerobot.metadata import Entry, reading_parquet

IMAGES_AT_ONCE = 16


class Table:
    """An open file. Only the row groups that hold an episode are read, and its images a few at a time."""

    def __init__(self, folder: UPath, file: str) -> None:
        self.folder, self.file = folder, file
        self._stream = open_file(folder, file)
        try:
            with reading_parquet(self.file):
                self._parquet = pq.ParquetFile(
                    self._stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
                )
        except Unusable:
            self.close()
            raise
        groups = range(self._parquet.num_row_groups)
        self._bounds = np.cumsum([0, *(self._parquet.metadata.row_group(group).num_rows for group in groups)])
        self._owners: np.ndarray | None = None
        self._last: tuple[object, pa.Table] | None = None

    def close(self) -> None:
        self._stream.close()

    @property
    def plain_columns(self) -> list[str]:
        """Those of numbers or of text."""
        return [field.name for field in self._parquet.schema_arrow if _is_plain(field.type)]

    def columns(self, entry: Entry, keys: Sequence[str]) -> dict[str, np.ndarray]:
        """Numbers as (step, column), and text as (step,)."""
        groups, skip = self._place(entry)
        keys = list(dict.fromkeys(keys))
        if self._last is None or self._last[0] != (groups, keys):
            self._last = (groups, keys), self._read(groups, keys)
        rows = self._last[1].slice(skip, entry.length)
        return {key: _array(rows[key].combine_chunks(), key) for key in keys}

    def images(self, entry: Entry, key: str) -> Iterator[bytes]:
        groups, skip = self._place(entry)
        self._require([key])
        with reading_parquet(self.file):
            batches = self._parquet.iter_batches(IMAGES_AT_ONCE, groups, [key], use_threads=False)
            for row, cell in enumerate(cell for batch in batches for cell in batch[key]):
                if row >= skip + entry.length:
                    return
                if row >= skip:
                    yield self._image(cell.as_py(), f"frame {row - skip} of {key}")

    def _image(self, cell: object, name: str) -> bytes:
        match cell:
            case bytes(data) | {"bytes": bytes(data)}:
                return data
            case {"path": str(path)}:
                with open_file(self.folder, inside(path)) as stream:
                    return stream.read()
        raise Unusable("undecodable image", f"{name} holds no image")

    def _place(self, entry: Entry) -> tuple[list[int], int]:
        """The episode's row groups, and the rows before it in them."""
        if entry.shares_table and self._owners is None:
            self._owners = self._read(range(len(self._bounds) - 1), ["episode_index"])[0].to_numpy()
        rows = np.flatnonzero(self._owners == entry.index) if entry.shares_table else np.arange(self._bounds[-1])
        if len(rows) != entry.length:
            raise Unusable("damaged table", f"{self.file} has {len(rows)} rows of it, and `meta` says {entry.length}")
        if rows[-1] - rows[0] != len(rows) - 1:
            raise Unusable("damaged table", f"its rows in {self.file} are mixed with another episode's")
        first, last = self._bounds.searchsorted(rows[[0, -1]], "right") - 1
        return list(range(first, last + 1)), int(rows[0] - self._bounds[first])

    def _read(self, groups: Sequence[int], keys: list[str]) -> pa.Table:
        self._require(keys)
        with reading_parquet(self.file):
            return self._parquet.read_row_groups(groups, keys, use_threads=False)

    def _require(self, keys: list[str]) -> None:
        if lacking := [key for key in keys if key not in self._parquet.schema_arrow.names]:
            raise Unusable("damaged table", f"{self.file} has no column {lacking[0]!r}")


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def _is_plain(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if _is_list(kind):
        return _is_plain(kind.value_type) and not _is_text(kind.value_type)
    return _is_text(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _array(values: pa.Array, key: str) -> np.ndarray:
    values, steps = getattr(values, "storage", values), len(values)
    if _is_text(values.type):
        return np.array(values.fill_null("").to_pylist(), object)
    while _is_list(values.type):
        if values.null_count or len(pc.list_value_length(values).unique()) > 1:
            raise Unusable("invalid values", f"the rows of {key} differ in length")
        values = values.flatten()
    return np.asarray(values.to_numpy(zero_copy_only=False), np.float64).reshape(steps, len(values) // steps)
