"""RLDS datasets: where their files are, and the episodes in each."""

import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import ConfigDict, Field
from upath import UPath

from datamodules.conventions import Conventions
from datamodules.documents import read_json
from datamodules.episode import Dropped, EncodedImages, Episode, Faulty
from datamodules.errors import InputError, unknown
from datamodules.images import decode
from datamodules.recipes.recipe import Recipe
from datamodules.record import Record
from datamodules.sources.schema import Schema, read_schema
from datamodules.sources.tfrecord import DamagedRecord, read_records
from datamodules.storage import is_outage, is_possible_name, locate, names_in

INFO = "dataset_info.json"
VALIDATION_SPLITS = ("val", "validation")
HELD_OUT_SHARE = 0.05
"""Of `train`, taken from its end, where a dataset has no validation split."""
MAX_COLUMNS = 10_000
"""Of a field that goes into an action or a state."""


class _Split(Record):
    model_config = ConfigDict(extra="ignore")

    name: str
    lengths: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(alias="shardLengths")
    size: Any = Field(None, alias="numBytes")
    template: str = Field("{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}", alias="filepathTemplate")


class _Info(Record):
    model_config = ConfigDict(extra="ignore")

    name: str
    version: Any = None
    file_format: str = Field("tfrecord", alias="fileFormat")
    splits: list[_Split]


@dataclass(frozen=True)
class RecordFile:
    name: str
    """Of the shard that it becomes."""
    location: str
    episodes: int
    held_out_from: int
    """This record and those after it are for validation."""


@dataclass(frozen=True)
class RldsDataset:
    folder: UPath
    name: str
    version: str
    schema: Schema
    files: list[RecordFile]
    unused_splits: dict[str, int]
    """Episodes in splits such as `test`, which are never read."""
    split_bytes: dict[str, str]
    """As declared. It tells a resized copy from the published one."""

    def file_sizes(self, files: Sequence[RecordFile]) -> dict[str, int | None]:
        """Bytes by shard name, and None for a file that is missing."""

        def size(file: RecordFile) -> int | None:
            path = locate(file.location)
            try:
                return int(path.fs.size(path.path) or 0)
            except FileNotFoundError:
                return None

        with ThreadPoolExecutor(16) as threads:
            return dict(zip((file.name for file in files), threads.map(size, files), strict=True))


def open_rlds(source: UPath) -> RldsDataset:
    folder = _version_folder(source)
    info = _Info.parse(read_json(folder / INFO), folder / INFO)
    splits = {split.name: split for split in info.splits}
    lengths = {name: split.lengths for name, split in splits.items()}
    if info.file_format != "tfrecord":
        raise InputError(f"{folder} is stored as {info.file_format}. dtp reads tfrecord, which the public copies use.")
    if "train" not in splits:
        raise InputError(f"{folder} has no `train` split, only: {', '.join(splits)}.")

    used = ["train", *(split for split in VALIDATION_SPLITS if split in splits)]
    total = sum(lengths["train"])
    held_out = max(1, round(HELD_OUT_SHARE * total)) if used == ["train"] and total > 1 else 0
    files = []
    for split in used:
        count, for_training = len(lengths[split]), total - held_out if split == "train" else 0
        for index, length in enumerate(lengths[split]):
            path = folder / _fill(splits[split].template, info.name, split, index, count)
            files.append(RecordFile(f"{split}-{index:05d}", str(path), length, max(0, for_training)))
            for_training -= length
    if not total or len({file.location for file in files}) < len(files):
        raise InputError(f"{folder / INFO} must list some training episodes, and give each file a name of its own.")
    unused = {split: sum(lengths[split]) for split in splits if split not in used}
    declared = {split: str(splits[split].size) for split in used}
    schema = read_schema(folder / "features.json")
    return RldsDataset(folder, info.name, str(info.version), schema, files, unused, declared)


def _fill(template: str, name: str, split: str, index: int, count: int) -> str:
    number, total = f"{index:05d}", f"{count:05d}"
    values = {"DATASET": name, "SPLIT": split, "FILEFORMAT": "tfrecord", "SHARD_INDEX": number, "NUM_SHARDS": total}
    for key, value in (values | {"SHARD_X_OF_Y": f"{number}-of-{total}"}).items():
        template = template.replace(f"{{{key}}}", value)
    if not is_possible_name(template):
        raise InputError(f"{INFO} names the file {template!r:.300}, which is not a possible name.")
    return template


def _version_folder(source: UPath) -> UPath:
    if (source / INFO).exists():
        return source
    if source.name == INFO or ".tfrecord" in source.name:
        raise InputError(f"{source} is one file of a dataset. Give its folder: {source.parent}")
    names = names_in(source)
    versions = [name for name in names if (source / name / INFO).exists()]
    if len(versions) == 1:
        return source / versions[0]
    below = versions or [
        name for name in names if any((source / name / x / INFO).exists() for x in names_in(source / name)[:9])
    ]
    if below:
        raise InputError(f"{source} is above the dataset. Give one of the folders in it: {', '.join(below)}.")
    raise InputError(
        f"{source} is not an RLDS dataset, a CALVIN archive or a LeRobot folder: there is no {INFO}, training folder "
        "or meta/info.json in it, or it cannot be reached."
    )


def conventions_for(recipe: Recipe, schema: Schema, cameras: Sequence[str] | None = None) -> Conventions:
    """Also runs the recipe once on made-up numbers, so that its mistakes show before any data is read."""
    for role in cameras or ():
        if role not in recipe.cameras:
            raise unknown(f"camera of {recipe.name}", role, recipe.cameras)
    for key in recipe.numeric_keys:
        if not 0 < (size := schema[f"steps/{key}"].size) <= MAX_COLUMNS:
            raise InputError(f"Recipe {recipe.name} reads {key}, which has {size} columns. The limit is {MAX_COLUMNS}.")
    length = recipe.first_step + max(term.ahead for term in (*recipe.action, *recipe.state)) + 2
    steps = {key: np.full((length, schema[f"steps/{key}"].size), 0.5) for key in recipe.numeric_keys}
    recipe.actions(steps)
    states = recipe.states(steps)
    fields = {
        **recipe.model_dump(include={"name", "robot", "control_hz", "resize"}),
        "action": recipe.action_space,
        "cameras": {role: list(recipe.cameras[role].values()) for role in cameras or recipe.cameras},
        "state_size": 0 if states is None else states.shape[1],
    }
    return Conventions.parse(fields, f"Recipe {recipe.name}")


@dataclass(frozen=True)
class RldsReader:
    """Turns the records of a file into episodes, one at a time."""

    recipe: Recipe
    schema: Schema
    conventions: Conventions

    def __call__(self, file: RecordFile) -> Iterator[Episode | Dropped | Faulty]:
        path, index = locate(file.location), 0
        try:
            with path.fs.open(path.path, "rb") as stream:
                for record in read_records(stream):
                    yield self.parse(record, f"{path.name}, record {index}", held_out=index >= file.held_out_from)
                    index += 1
                    del record
        except FileNotFoundError as error:
            if is_outage(error):  # fsspec reports an unreachable web server as a missing file.
                raise
            yield Faulty("missing file", f"{path} is missing", file.episodes)
        except DamagedRecord as error:
            yield Faulty("damaged record", f"{path.name}, record {index} {error}", max(1, file.episodes - index))
        else:
            if index != file.episodes:
                message = f"{path.name} holds {index} records, but {INFO} promises {file.episodes}"
                yield Faulty("damaged record", message, max(0, file.episodes - index))

    def parse(self, record: bytes | DamagedRecord, name: str, *, held_out: bool) -> Episode | Dropped | Faulty:
        from google.protobuf.message import DecodeError
        from tensorflow_datasets.proto import tf_example_pb2

        if isinstance(record, DamagedRecord):
            return Faulty("damaged record", f"{name} {record}")
        try:
            return self._episode(tf_example_pb2.Example.FromString(record).features.feature, name, held_out)
        except (ValueError, DecodeError, zlib.error) as error:
            return Faulty("invalid values", f"{name}: {error}")

    def _episode(self, features: Any, name: str, held_out: bool) -> Episode | Dropped:
        recipe = self.recipe
        for rule in recipe.drop:
            field, feature = self.schema[rule.key], features[rule.key]
            values = field.texts(feature) if field.kind == "text" else field.numbers(feature).ravel()
            if any(rule.matches(value) for value in values):
                return Dropped(rule.reason)

        steps = {key: self.schema[f"steps/{key}"].numbers(features[f"steps/{key}"]) for key in recipe.numeric_keys}
        texts = self.schema[f"steps/{recipe.instruction}"].texts(features[f"steps/{recipe.instruction}"])
        keys = {
            view: key
            for role in self.conventions.cameras
            for view, key in zip(self.conventions.views(role), recipe.cameras[role], strict=True)
        }
        frames = {view: features[f"steps/{key}"].bytes_list.value for view, key in keys.items()}
        lengths = {key: len(values) for key, values in steps.items()} | {keys[v]: len(frames[v]) for v in keys}
        if any(length != len(texts) for length in lengths.values()):
            raise ValueError(f"its fields differ in length: {lengths | {recipe.instruction: len(texts)}}")

        kept = recipe.kept_steps(steps)
        if not kept:
            return Dropped("too short")
        texts = texts[kept.start : kept.stop]
        if not any(texts):
            return Dropped("no instruction")
        encoded = {view: frames[view][kept.start : kept.stop] for view in frames}
        encoded = {view: data for view, data in encoded.items() if view in recipe.cameras or not _is_placeholder(data)}
        return Episode(
            name=name,
            actions=recipe.actions(steps),
            state=recipe.states(steps),
            instruction=texts[0],
            later_instructions={step: texts[step] for step in range(1, len(texts)) if texts[step] != texts[step - 1]},
            images=EncodedImages(encoded, bgr=recipe.colour_order == "bgr"),
            held_out=held_out,
        )


def _is_placeholder(frames: Sequence[bytes]) -> bool:
    """Bridge fills the slots of absent cameras with black frames, and its flags for them are unreliable."""
    return not any(decode(frame).any() for frame in dict.fromkeys(frames))
