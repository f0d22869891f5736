"""Fills a shard folder from any source, in parallel, continuing where an earlier attempt stopped."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from upath import UPath

from datamodules.conventions import Conventions
from datamodules.episode import Dropped, Episode, Faulty
from datamodules.errors import InputError
from datamodules.executor import Executor
from datamodules.folder import Folder
from datamodules.images import JPEG_QUALITY
from datamodules.normalise import Embodiment
from datamodules.shards.catalogue import Catalogue
from datamodules.shards.index import Receipt, row_type, rows_are_intact
from datamodules.shards.layout import CATALOGUE, SHARDS, receipt_name, rows_name, sample_key
from datamodules.shards.reader import Contents, Counts, Shards, damaged, finished_shards, parse_receipt
from datamodules.shards.statistics import StatisticsAccumulator
from datamodules.storage import Location, is_local, locate, outlast_outages, remove_leftovers, write_bytes
from datamodules.text import progress

Part = TypeVar("Part")
log = logging.getLogger(__name__)

RESTORE_ADVICE = (
    "\nAny other shards are finished. Restore those files and run the same command again, "
    "or add --drop-faulty to leave the bad episodes out."
)


@dataclass(frozen=True, kw_only=True)
class ShardJob(Generic[Part]):
    """How each part of a source becomes a shard. It is sent to the workers."""

    read: Callable[[Part], Iterable[Episode | Dropped | Faulty]]
    conventions: Conventions
    image_size: int
    jpeg_quality: int = JPEG_QUALITY
    drop_faulty: bool = False
    advice: str = ""
    """Added to the message about parts that failed."""

    def __post_init__(self) -> None:
        if not 8 <= self.image_size <= 4096:
            raise InputError(f"The image size must be from 8 to 4096, got {self.image_size}.")

    def write(self, work: tuple[str, str, Part]) -> str | None:
        """Returns what was wrong with the part, so that one bad file does not stop the others."""
        folder, shard, part = work
        try:
            outlast_outages(self.write_once)(locate(folder), shard, part)
        except InputError as error:
            return str(error)
        return None

    def write_once(self, folder: UPath, shard: str, part: Part) -> None:
        from datamodules.shards.writer import write_shard  # Imports torch, which only the workers need.

        options: dict[str, Any] = {name: getattr(self, name) for name in ("image_size", "jpeg_quality", "drop_faulty")}
        write_shard(folder, shard, self.read(part), self.conventions, **options)


def share_of(parts: list[Part], task: tuple[int, int] | None) -> list[Part]:
    number, count = task or (0, 1)
    if not 0 <= number < count:
        raise InputError(f"Tasks are numbered from 0 to N - 1, got {number}/{count}.")
    return parts[number::count]


def build_shards(
    out: Location,
    job: ShardJob[Part],
    parts: Mapping[str, Part],
    source: Mapping[str, Any],
    executor: Executor,
    task: tuple[int, int] | None = None,
) -> Shards | None:
    """Writes one shard for each part, under the part's name.

    `source` is all that decides the episodes. With `task=(i, n)` this call writes every n-th part from the i-th, and
    returns None unless it is the last of the n to finish.
    """
    settings = {"source": source, "conventions": job.conventions.plain(), "image_size": job.image_size}
    with SHARDS.claim(out, settings, task[0] if task else None) as folder:
        if folder.manifest.complete:
            log.info("%s is already complete. To read again what was dropped, or has changed, use a new folder.", out)
            return Shards(folder)
        mine = share_of(list(parts), task)
        finished = set(finished_shards(folder.path))
        work = [(str(folder.path), name, parts[name]) for name in mine if name not in finished]
        for _, name, _ in work if task and is_local(folder.path) else ():  # A lone job's claim clears them all.
            for place in (folder.path, folder.path / "index"):
                remove_leftovers(Path(str(place)), f"{name}.*")
        results = progress(executor.map(job.write, work), "Shards", len(mine), unit="shard", done=len(mine) - len(work))
        if problems := sorted(problem for problem in results if problem):
            listed = "".join(f"\n  {problem}" for problem in problems)
            raise InputError(f"{len(problems)} of {len(mine)} shards could not be written:{listed}{job.advice}")
        if remaining := parts.keys() - outlast_outages(finished_shards)(folder.path):
            log.info("This task is done. Shards left for the other tasks: %d.", len(remaining))
            return None
        outlast_outages(finish)(folder, list(parts), job.conventions)
        return Shards(folder)


def finish(folder: Folder, names: list[str], conventions: Conventions, **known: object) -> None:
    """Merges the receipts into the catalogue, computes the statistics, and marks the folder complete.

    What is `known` of the contents stands in place of what the receipts say.
    """
    dropped, digests, sizes = Counter[str](), {}, {}

    def receipts() -> Iterator[Receipt]:
        for name, data in zip(names, _read_all([folder.path / receipt_name(name) for name in names]), strict=True):
            receipt = parse_receipt(data, folder.path / receipt_name(name))
            dropped.update(receipt.dropped)
            digests[name], sizes[name] = receipt.digest, receipt.tar_bytes
            yield receipt

    catalogue = Catalogue.from_receipts(receipts())
    episodes = catalogue.segments[catalogue.segments["start"] == 0]
    training, held_out = episodes[~episodes["held_out"]], episodes[episodes["held_out"]]
    if not len(training):
        reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.items()) or "none"
        raise InputError(f"No episode is left for training. Held out: {len(held_out)}. Dropped: {reasons}.")

    data = catalogue.to_bytes()
    write_bytes(folder.path / CATALOGUE, data)
    actions, states = _statistics(folder.path, names, episodes, conventions)
    state_statistics = states.result() if conventions.state_size else None
    ends = np.cumsum(training["length"])

    def place(row: int) -> str:
        index = ends.searchsorted(row, "right")
        episode = training[index]
        return (
            f"{sample_key(names[episode['shard']], episode['episode'])}, step {row - ends[index] + episode['length']}"
        )

    contents = Contents(
        embodiment=Embodiment(
            conventions=conventions, action_statistics=actions.result(), state_statistics=state_statistics
        ),
        extremes={end: list(map(place, rows)) for end, rows in zip(["min", "max"], actions.extreme_rows, strict=True)},
        training=Counts(episodes=len(training), frames=int(training["length"].sum())),
        held_out=Counts(episodes=len(held_out), frames=int(held_out["length"].sum())),
        dropped=dict(dropped),
        tar_bytes=sizes,
        digests=digests,
        catalogue_digest=hashlib.sha256(data).hexdigest(),
    )
    folder.update(complete=True, **contents.plain() | known)


def _statistics(
    folder: UPath, names: list[str], episodes: np.ndarray, conventions: Conventions
) -> tuple[StatisticsAccumulator, StatisticsAccumulator]:
    """Of the actions and of the states, over the training episodes."""
    total = int(episodes["length"][~episodes["held_out"]].sum())
    actions = StatisticsAccumulator(total, len(conventions.action.names))
    states = StatisticsAccumulator(total, conventions.state_size)
    by_shard = np.split(episodes, np.searchsorted(episodes["shard"], range(1, len(names))))
    paths = [folder / rows_name(name) for name in names]
    for path, data, own in zip(paths, _read_all(paths), by_shard, strict=True):
        if not rows_are_intact(data) or len(data) != own["length"].sum() * row_type(conventions).itemsize:
            raise damaged(path, "its rows fail their checksum")
        rows = np.frombuffer(data, row_type(conventions))[np.repeat(~own["held_out"], own["length"])]
        actions.add(rows["action"].copy())
        states.add(rows["state"].copy())
    return actions, states


def _read_all(paths: list[UPath], at_once: int = 16) -> Iterator[bytes]:
    with ThreadPoolExecutor(at_once) as threads:
        for start in range(0, len(paths), at_once):
            yield from threads.map(lambda path: path.read_bytes(), paths[start : start + at_once])
