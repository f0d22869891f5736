"""`dtp convert`: from a dataset's folder, URL or name to shards."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from upath import UPath

from datamodules.errors import InputError, import_extra, suggest
from datamodules.executor import Executor
from datamodules.folder import read_manifest
from datamodules.preview import preview
from datamodules.recipes.recipe import Recipe
from datamodules.recipes.table import adapt_to_copy, built_in_recipes, find_recipe, load_recipe, misfits, recognise
from datamodules.shards.build import RESTORE_ADVICE, ShardJob, build_shards, share_of
from datamodules.shards.reader import Shards, finished_shards
from datamodules.sources.calvin.actions import ActionFrame
from datamodules.sources.calvin.archive import find_archive, is_zip
from datamodules.sources.calvin.conversion import URLS, convert_calvin
from datamodules.sources.lerobot.files import find_lerobot
from datamodules.sources.rlds import INFO, RecordFile, RldsDataset, RldsReader, conventions_for, open_rlds
from datamodules.storage import Location, is_local, locate
from datamodules.text import byte_count

log = logging.getLogger(__name__)


def convert(
    source: Location,
    out: Location,
    *,
    recipe: Recipe | Location | None = None,
    cameras: Sequence[str] | None = None,
    image_size: int = 224,
    depth: bool = False,
    action_frame: ActionFrame | None = None,
    use_validation: bool = False,
    drop_faulty: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    task: tuple[int, int] | None = None,
) -> Shards | None:
    """Converts an RLDS, LeRobot or CALVIN dataset. Returns None if other tasks of an array have yet to finish."""
    common: dict[str, Any] = {"cameras": cameras, "image_size": image_size, "drop_faulty": drop_faulty, "task": task}
    executor = Executor(workers=workers, ray=ray)
    path, named = _find(source)
    if named is None and (archive := find_archive(path)):
        if recipe is not None:
            raise InputError(f"{source} is a CALVIN archive, which takes no recipe. See --action-frame and --cameras.")
        options: dict[str, Any] = {
            "depth": depth,
            "action_frame": action_frame or "world",
            "use_validation": use_validation,
        }
        shards = convert_calvin(archive, out, executor=executor, **options, **common)
    elif named is None and (folder := find_lerobot(path)):
        if depth or action_frame or use_validation:
            raise InputError(f"--depth, --action-frame and --use-validation are for CALVIN, and {source} is LeRobot.")
        import_extra("pyarrow", "lerobot")
        from datamodules.sources.lerobot.conversion import convert_lerobot

        chosen = recipe if recipe is None or isinstance(recipe, Recipe) else load_recipe(recipe)
        shards = convert_lerobot(folder, out, chosen, executor=executor, **common)
    else:
        dataset = open_rlds(path)
        if depth or action_frame or use_validation:
            raise InputError(f"--depth, --action-frame and --use-validation are for CALVIN, and {source} is RLDS.")
        shards = _convert_rlds(dataset, out, _choose_recipe(recipe or named, dataset), executor=executor, **common)
    if shards is not None:
        log.info("%s", shards.summary())
    return shards


def _convert_rlds(
    dataset: RldsDataset,
    out: Location,
    chosen: Recipe,
    *,
    cameras: Sequence[str] | None,
    image_size: int,
    drop_faulty: bool,
    executor: Executor,
    task: tuple[int, int] | None,
) -> Shards | None:
    reader = RldsReader(chosen, dataset.schema, conventions_for(chosen, dataset.schema, cameras))
    job = ShardJob(
        read=reader,
        conventions=reader.conventions,
        image_size=image_size,
        drop_faulty=drop_faulty,
        advice=RESTORE_ADVICE,
    )

    finished = set(finished_shards(locate(out))) if read_manifest(locate(out)) else set()
    remaining = [file for file in dataset.files if file.name not in finished]
    sizes = dataset.file_sizes(remaining)
    missing = [file for file in remaining if sizes[file.name] is None]
    if missing and not drop_faulty:
        listed = "".join(f"\n  {file.location.rpartition('/')[2]}" for file in missing)
        raise InputError(
            f"{len(missing)} of the {len(dataset.files)} files that {INFO} lists are missing from {dataset.folder}:"
            f"{listed}\nDownload them, or add --drop-faulty to convert the rest."
        )
    _announce(
        dataset,
        reader,
        [file for file in share_of(dataset.files, task) if file.name not in finished],
        sizes,
        image_size,
    )

    identity = {
        "dataset": dataset.name,
        "version": dataset.version,
        "episodes": sum(file.episodes for file in dataset.files),
        "layout": hashlib.sha256(
            repr((dataset.split_bytes, [file.episodes for file in dataset.files])).encode()
        ).hexdigest()[:16],
        "unused_splits": dataset.unused_splits,
        "recipe": chosen.model_dump(mode="json", exclude={"aliases", "url", "signature", "common_schema"}),
    }
    return build_shards(out, job, {file.name: file for file in dataset.files}, identity, executor, task)


def _find(source: Location) -> tuple[UPath, Recipe | None]:
    """A dataset's name stands for its public copy, unless a folder has that name."""
    path = locate(source)
    if not is_local(path) or path.exists() or is_zip(path):
        return path, None
    if source in URLS:
        return locate(URLS[str(source)]), None
    recipe = find_recipe(str(source))
    if recipe is None or recipe.url is None:
        hint = suggest(str(source), [*built_in_recipes(), *URLS])
        raise InputError(f"{source} is neither a folder nor the name of a dataset.{hint}")
    return locate(recipe.url), recipe


def _choose_recipe(given: Recipe | Location | None, dataset: RldsDataset) -> Recipe:
    if given is None:
        return adapt_to_copy(recognise(dataset.schema, dataset.name), dataset.schema)
    recipe = given if isinstance(given, Recipe) else load_recipe(given)
    if recipe.default_instruction is not None:
        raise InputError(f"Recipe {recipe.name} has a `default_instruction`, which only LeRobot datasets take.")
    if lacking := misfits(recipe, dataset.schema):
        fields = "".join(f"\n  {key}: {field}" for key, field in sorted(dataset.schema.items()))
        raise InputError(f"Recipe {recipe.name} reads {', '.join(lacking)}, but the dataset has:{fields}")
    return adapt_to_copy(recipe, dataset.schema)


def _announce(
    dataset: RldsDataset, reader: RldsReader, files: list[RecordFile], sizes: Mapping[str, int | None], image_size: int
) -> None:
    recipe, to_read = reader.recipe, sum(sizes[file.name] or 0 for file in files)
    log.info("%s, with recipe %s", dataset.folder, recipe.name)
    cameras = "; ".join(f"{role} ({', '.join(recipe.cameras[role])})" for role in reader.conventions.cameras)
    flipped = ", turned from BGR to RGB" if recipe.colour_order == "bgr" else ""
    log.info("Cameras kept: %s, at most %d pixels a side (%s)%s", cameras, image_size, recipe.resize, flipped)
    first = next((file for file in files if sizes[file.name]), None)
    to_write = to_read * preview(reader, first, image_size) if first else 0
    counts = f"{len(files)} of its {len(dataset.files)} files"
    log.info("To read: %s, in %s. To write: about %s.", byte_count(to_read), counts, byte_count(to_write))
