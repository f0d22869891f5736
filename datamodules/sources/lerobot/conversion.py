"""From a LeRobot folder to shards: the checks before any work starts, and the division of the work."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress

import numpy as np
from upath import UPath

from datamodules.conventions import ActionSpace
from datamodules.errors import InputError
from datamodules.executor import Executor
from datamodules.folder import read_manifest
from datamodules.recipes.recipe import Recipe
from datamodules.recipes.table import misfits
from datamodules.shards.build import RESTORE_ADVICE, ShardJob, build_shards, share_of
from datamodules.shards.reader import Shards, finished_shards
from datamodules.sources.lerobot.files import INFO, LFS_ADVICE, Unusable, survey
from datamodules.sources.lerobot.meaning import STATE, Sample, infer_recipe
from datamodules.sources.lerobot.metadata import Entry, Metadata, read_metadata
from datamodules.sources.lerobot.reader import LeRobotReader
from datamodules.sources.lerobot.tables import Table
from datamodules.sources.rlds import conventions_for
from datamodules.sources.schema import Field
from datamodules.storage import Location, locate
from datamodules.text import byte_count

log = logging.getLogger(__name__)

SHARD_STEPS = 1500
"""A shard ends with the episode that reaches this, so that fifty short episodes still fill a dozen workers."""
MAX_SHARDS = 4096
SAMPLED_EPISODES = 5
LISTED_FILES = 20


def convert_lerobot(
    folder: UPath,
    out: Location,
    recipe: Recipe | None,
    *,
    cameras: Sequence[str] | None,
    image_size: int,
    drop_faulty: bool,
    executor: Executor,
    task: tuple[int, int] | None,
) -> Shards | None:
    metadata = read_metadata(folder)
    declared = [key for key, feature in metadata.info.features.items() if feature.is_camera]
    sizes, pointers = survey(folder, _files(metadata.episodes, declared))
    sample = _sample(metadata, sizes, pointers)
    fields = _fields(metadata, sample)
    listed = "".join(f"\n  {key}: {field}" for key, field in sorted(fields.items()))
    schema = fields | {f"steps/{key}": field for key, field in fields.items()}  # As recipes address RLDS.
    if recipe is None:
        recipe = infer_recipe(_name(metadata, out), metadata, _usable_cameras(metadata, sizes), sample, listed)
    elif lacking := misfits(recipe, schema):
        reads = ", ".join(field.removeprefix("steps/") for field in lacking)
        raise InputError(f"Recipe {recipe.name} reads {reads}, but the dataset has:{listed}")
    elif recipe.action_space.absolute is None and recipe.action_space.names != ActionSpace().names:
        raise InputError(
            f"Recipe {recipe.name} must say what its actions are. In `action_space`, add `absolute: true` for "
            "targets such as joint positions, or `absolute: false` for changes."
        )
    conventions = conventions_for(recipe, schema, cameras)
    _check_grippers(recipe, sample)
    reader = LeRobotReader(
        location=str(folder), recipe=recipe, conventions=conventions, tasks=metadata.tasks, image_size=image_size
    )
    job = ShardJob(
        read=reader, conventions=conventions, image_size=image_size, drop_faulty=drop_faulty, advice=RESTORE_ADVICE
    )

    parts = _parts(metadata.episodes)
    finished = set(finished_shards(locate(out))) if read_manifest(locate(out)) else set()
    mine = [entry for name in share_of(list(parts), task) if name not in finished for entry in parts[name]]
    needed = _files(mine, list(reader.views.values()))
    if not drop_faulty:
        _require(folder, needed, sizes, pointers, " Or add --drop-faulty to convert the rest.")
    _announce(metadata, reader, mine, sum(sizes.get(file, 0) for file in needed))
    identity = {
        "dataset": recipe.name,
        "version": f"LeRobot {metadata.info.codebase_version}",
        "episodes": len(metadata.episodes),
        "layout": metadata.digest,
        "unused_splits": metadata.unused_splits,
        "recipe": recipe.model_dump(mode="json", exclude={"aliases", "url", "signature", "common_schema"}),
    }
    return build_shards(out, job, parts, identity, executor, task)


def _files(entries: Sequence[Entry], cameras: Sequence[str]) -> list[str]:
    videos = [entry.videos[key].file for entry in entries for key in cameras if key in entry.videos]
    return list(dict.fromkeys([entry.table for entry in entries] + videos))


def _require(folder: UPath, files: list[str], sizes: Mapping[str, int], pointers: list[str], otherwise: str) -> None:
    for bad, problem, advice in [
        (sorted(set(files) & set(pointers)), "are Git LFS pointers, not the data", LFS_ADVICE),
        ([file for file in files if file not in sizes], "are missing", "Download them."),
    ]:
        if bad:
            listed = "".join(f"\n  {file}" for file in bad[:LISTED_FILES] + ["..."] * (len(bad) > LISTED_FILES))
            raise InputError(
                f"{len(bad)} of the {len(files)} files to read in {folder} {problem}:{listed}\n{advice}{otherwise}"
            )


def _sample(metadata: Metadata, sizes: Mapping[str, int], pointers: list[str]) -> Sample:
    """Every column of the first few episodes that can be read. The tables know their widths better than `meta`."""
    sample: list[dict[str, np.ndarray]] = []
    problems = []
    for entry in (entry for entry in metadata.episodes if entry.table in sizes and entry.length > 0):
        try:
            with closing(Table(metadata.folder, entry.table)) as table:
                keys = [key for key in table.plain_columns if key in metadata.info.features or key == "task_index"]
                steps = table.columns(entry, ["timestamp", *(key for key in keys if key in ("action", STATE))])
                for key in keys:
                    with suppress(Unusable):  # A column that no recipe could read does not spoil the others.
                        steps |= table.columns(entry, [key])
        except Unusable as error:
            problems.append(f"episode {entry.index}: {error}")
            continue
        shapes = [{key: values.shape[1:] for key, values in each.items()} for each in (steps, *sample[:1])]
        if shapes[0] == shapes[-1]:
            sample.append(steps)
        if len(sample) == SAMPLED_EPISODES:
            break
    if not sample:
        _require(metadata.folder, _files(metadata.episodes, list(metadata.info.features)), sizes, pointers, "")
        raise InputError(f"No episode of {metadata.folder} can be read. {(problems or ['All are empty'])[0]}.")
    return sample


def _check_grippers(recipe: Recipe, sample: Sample) -> None:
    for steps in sample:
        actions = np.zeros(0)
        with suppress(ValueError):  # The worker reports a faulty episode.
            actions = recipe.actions(steps)
        if len(actions):
            recipe.action_space.check_grippers(actions, f"Recipe {recipe.name}")


def _fields(metadata: Metadata, sample: Sample) -> dict[str, Field]:
    features = metadata.info.features
    return {key: Field("image", dtype=feature.dtype) for key, feature in features.items() if feature.is_camera} | {
        key: Field("number", values.shape[1:]) if values.ndim == 2 else Field("text")
        for key, values in sample[0].items()
    }


def _usable_cameras(metadata: Metadata, sizes: Mapping[str, int]) -> list[str]:
    usable = []
    for key, feature in metadata.info.features.items():
        if not feature.is_camera:
            continue
        if feature.is_depth or "depth" in key.lower():
            log.warning("Leaving out %s, which is depth.", key)
        elif feature.dtype == "video" and not any(entry.videos[key].file in sizes for entry in metadata.episodes):
            log.warning("Leaving out %s: %s declares it, but none of its videos is there.", key, INFO)
        else:
            usable.append(key)
    if not usable:
        raise InputError(
            f"{metadata.folder} has no colour camera with frames. If it has a `videos` folder, download that."
        )
    return usable


def _name(metadata: Metadata, out: Location) -> str:
    """The folder's, unless this continues a conversion that began before the folder was renamed."""
    source = manifest.settings.get("source", {}) if (manifest := read_manifest(locate(out))) else {}
    if source.get("layout") == metadata.digest:
        return str(source["dataset"])
    folder = metadata.folder
    # The Hub's cache keeps a dataset in `datasets--USER--NAME/snapshots/COMMIT`.
    name = folder.parents[1].name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name
    return re.sub(r"[^\w.-]+", "_", name).strip("._") or "lerobot"


def _parts(episodes: Sequence[Entry]) -> dict[str, list[Entry]]:
    target = max(SHARD_STEPS, sum(entry.length for entry in episodes) // MAX_SHARDS)
    runs: list[list[Entry]] = []
    steps = target
    for entry in episodes:
        if steps >= target:
            runs.append([])
            steps = 0
        runs[-1].append(entry)
        steps += entry.length
    return {f"train-{number:05d}": run for number, run in enumerate(runs)}


def _announce(metadata: Metadata, reader: LeRobotReader, entries: Sequence[Entry], size: int) -> None:
    conventions, space = reader.conventions, reader.conventions.action
    log.info(
        "%s: LeRobot %s, %s at %g Hz",
        metadata.folder,
        metadata.info.codebase_version,
        conventions.robot,
        conventions.control_hz,
    )
    cameras = "; ".join(f"{view} ({key})" for view, key in reader.views.items())
    log.info("Cameras kept: %s, at most %d pixels a side (%s)", cameras, reader.image_size, conventions.resize)
    kind, width = "absolute targets" if space.absolute else "changes", len(space.names)
    log.info(
        "Action: %d columns of %s (%s). State: %d columns.", width, kind, space.brief_names, conventions.state_size
    )
    steps = sum(entry.length for entry in entries)
    log.info(
        "To read: %s, with %s steps in %d of its %d episodes.",
        byte_count(size),
        f"{steps:,}",
        len(entries),
        len(metadata.episodes),
    )
