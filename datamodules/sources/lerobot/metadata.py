"""A LeRobot dataset's `meta` folder: its fields, its tasks, and where each episode's rows and frames are."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ConfigDict, PositiveFloat, PositiveInt
from upath import UPath

from datamodules.errors import InputError
from datamodules.record import Record
from datamodules.sources.lerobot.files import INFO, Unusable, fill, open_file
from datamodules.sources.rlds import HELD_OUT_SHARE, VALIDATION_SPLITS
from datamodules.storage import is_outage, names_in

VERSIONS = ("v2.0", "v2.1", "v3.0")


class Feature(Record):
    model_config = ConfigDict(extra="ignore")

    dtype: str
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("video", "image")

    @property
    def is_depth(self) -> bool:
        details = self.info or self.video_info or {}
        return bool(details.get("video.is_depth_map") or details.get("is_depth_map"))

    def column_names(self, width: int) -> list[str] | None:
        """They come as a list, as lists by group such as `motors`, or as each name's column."""
        names = self.names
        if isinstance(names, dict) and all(isinstance(group, list) for group in names.values()):
            names = [name for group in names.values() for name in group]
        elif isinstance(names, dict) and all(isinstance(column, int) for column in names.values()):
            names = sorted(names, key=names.__getitem__)
        return [str(name) for name in names] if isinstance(names, list) and len(names) == width else None


class Info(Record):
    model_config = ConfigDict(extra="ignore")

    codebase_version: str
    robot_type: str | None = None
    fps: PositiveFloat
    chunks_size: PositiveInt = 1000
    splits: dict[str, str] | None = None
    data_path: str
    video_path: str | None = None
    features: dict[str, Feature]


@dataclass(frozen=True)
class Span:
    """An episode's part of a video, in seconds. With no end, it is the whole file."""

    file: str
    start: float = 0.0
    end: float | None = None


@dataclass(frozen=True, kw_only=True)
class Entry:
    index: int
    length: int
    table: str
    shares_table: bool
    videos: dict[str, Span]
    held_out: bool = False


@dataclass(frozen=True, kw_only=True)
class Metadata:
    folder: UPath
    info: Info
    tasks: dict[int, str]
    episodes: list[Entry]
    unused_splits: dict[str, int]
    """Episodes in splits such as `test`, which are never read."""
    digest: str
    """Tells this recording from another, wherever it is kept."""


def read_metadata(folder: UPath) -> Metadata:
    try:
        info = _read_info(folder)
        if info.codebase_version == "v3.0":
            tasks, episodes = _tasks_v3(folder), _episodes_v3(folder, info)
        else:
            tasks, episodes = _tasks(_json_lines(folder, "meta/tasks.jsonl")), _episodes_v2(folder, info)
    except Unusable as error:
        raise InputError(f"{folder}: {error}.") from None
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"The table of episodes or of tasks in {folder / 'meta'} lacks {error}.") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"The table of episodes or of tasks in {folder / 'meta'} is not valid: {error}") from None
    if not episodes:
        raise InputError(f"{folder / 'meta'} lists no episodes. If the recording was cut short, finalise it first.")
    if repeated := [index for index, count in Counter(entry.index for entry in episodes).items() if count > 1]:
        raise InputError(f"{folder / 'meta'} lists episode {repeated[0]} more than once. Keep one of its entries.")
    episodes, unused = _split(sorted(episodes, key=lambda entry: entry.index), info.splits or {})

    digest = hashlib.sha256(repr((episodes, sorted(tasks.items()))).encode())
    for name in ("meta/stats.json", "meta/episodes_stats.jsonl"):  # Two recordings may differ only in their numbers.
        if (folder / name).exists():
            digest.update(b"".join((folder / name).read_bytes().removeprefix(b"\xef\xbb\xbf").split()))
    return Metadata(
        folder=folder, info=info, tasks=tasks, episodes=episodes, unused_splits=unused, digest=digest.hexdigest()[:16]
    )


def _read_info(folder: UPath) -> Info:
    data = _json(_text(folder, INFO), INFO)
    version = data.get("codebase_version") if isinstance(data, dict) else None
    if version not in VERSIONS:
        raise InputError(
            f"{folder / INFO} gives the version {version!r}, and dtp reads {', '.join(VERSIONS)}. "
            "LeRobot's own scripts convert between versions."
        )
    return Info.parse(data, folder / INFO)


def _text(folder: UPath, relative: str) -> str:
    with open_file(folder, relative) as stream:
        data = stream.read()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise Unusable("damaged", f"{relative} is not UTF-8. Save it with that encoding") from None


def _json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise Unusable("damaged", f"{place} is not valid JSON ({error})") from None


def _json_lines(folder: UPath, relative: str) -> list[dict[str, Any]]:
    lines = enumerate(_text(folder, relative).split("\n"), 1)
    return [_json(line, f"{relative}, line {number}") for number, line in lines if line.strip()]


@contextmanager
def reading_parquet(file: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:  # Arrow reports most damage as an OSError with no number.
        if is_outage(error) or getattr(error, "errno", None):
            raise
        raise Unusable("damaged table", f"{file} is not a whole Parquet file ({str(error).strip()})") from None


def _parquet_rows(folder: UPath, relative: str) -> list[dict[str, Any]]:
    with open_file(folder, relative) as stream, reading_parquet(relative):
        file = pq.ParquetFile(stream)
        return file.read([name for name in file.schema_arrow.names if not name.startswith("stats/")]).to_pylist()


def _tasks(rows: list[dict[str, Any]]) -> dict[int, str]:
    # v3.0 keeps the text as the index of a pandas table, which has no name.
    texts = {int(row["task_index"]): row.get("task", row.get("__index_level_0__", 0)) for row in rows}
    if not all(isinstance(text, str | None) for text in texts.values()):
        raise KeyError("task")
    return {index: text or "" for index, text in texts.items()}


def _tasks_v3(folder: UPath) -> dict[int, str]:
    if not (folder / "meta/tasks.parquet").exists() and (folder / "meta/tasks.jsonl").exists():
        return _tasks(_json_lines(folder, "meta/tasks.jsonl"))
    return _tasks(_parquet_rows(folder, "meta/tasks.parquet"))


def _video_templates(info: Info) -> dict[str, str]:
    keys = [key for key, feature in info.features.items() if feature.dtype == "video"]
    if keys and not info.video_path:
        raise InputError(f"{INFO} has the video {keys[0]}, but no `video_path`.")
    return dict.fromkeys(keys, info.video_path or "")


def _episodes_v2(folder: UPath, info: Info) -> list[Entry]:
    def entry(row: dict[str, Any]) -> Entry:
        index = int(row["episode_index"])
        fields = {"episode_index": index, "episode_chunk": index // info.chunks_size}
        videos = {key: Span(fill(path, {**fields, "video_key": key})) for key, path in _video_templates(info).items()}
        table = fill(info.data_path, fields)
        return Entry(index=index, length=int(row["length"]), table=table, shares_table=False, videos=videos)

    return [entry(row) for row in _json_lines(folder, "meta/episodes.jsonl")]


def _episodes_v3(folder: UPath, info: Info) -> list[Entry]:
    root = "meta/episodes"
    files = [f"{root}/{chunk}/{name}" for chunk in names_in(folder / root) for name in names_in(folder / root / chunk)]
    rows = [row for file in files if re.search(r"/[^./][^/]*\.parquet$", file) for row in _parquet_rows(folder, file)]

    def place(row: dict[str, Any], prefix: str) -> dict[str, int]:
        # An episode that was cut out of a dataset may say nothing of its place. Alone, it can only be in file 0.
        chunk, file = (
            int(row.get(f"{prefix}/{name}", 0) if len(rows) == 1 else row[f"{prefix}/{name}"])
            for name in ("chunk_index", "file_index")
        )
        return {"chunk_index": chunk, "file_index": file, "episode_chunk": chunk, "episode_file": file}

    def span(row: dict[str, Any], key: str, template: str) -> Span:
        file = fill(template, {**place(row, f"videos/{key}"), "video_key": key})
        if len(rows) == 1 and f"videos/{key}/from_timestamp" not in row:
            return Span(file)
        start, end = (float(row[f"videos/{key}/{side}_timestamp"]) for side in ("from", "to"))
        if not 0 <= start <= end < 1e9:
            raise ValueError(f"episode {row['episode_index']} runs from {start} s to {end} s of {key}")
        return Span(file, start, end)

    return [
        Entry(
            index=int(row["episode_index"]),
            length=int(row["length"]),
            table=fill(info.data_path, place(row, "data")),
            shares_table=True,
            videos={key: span(row, key, template) for key, template in _video_templates(info).items()},
        )
        for row in rows
    ]


def _split(episodes: list[Entry], splits: dict[str, str]) -> tuple[list[Entry], dict[str, int]]:
    """`train` is often stale, so it is all that no other split claims."""
    ranges = {}
    for name, text in splits.items():
        if name != "train":
            if not (match := re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", text)):
                raise InputError(f'The split {name!r} in {INFO} must be a range such as "45:50", got {text!r}.')
            ranges[name] = range(int(match[1]), int(match[2]))
    names = [next((name for name in ranges if entry.index in ranges[name]), "train") for entry in episodes]
    used = ("train", *VALIDATION_SPLITS)
    kept = [
        replace(entry, held_out=name != "train") for entry, name in zip(episodes, names, strict=True) if name in used
    ]
    if len(kept) > 1 and not any(entry.held_out for entry in kept):
        # Spread out, because episodes are recorded task by task, and the last few could be the whole of one.
        count = max(1, round(HELD_OUT_SHARE * len(kept)))
        for position in ((np.arange(count) + 0.5) * len(kept) / count).astype(int):
            kept[position] = replace(kept[position], held_out=True)
    return kept, dict(Counter(name for name in names if name not in used))
