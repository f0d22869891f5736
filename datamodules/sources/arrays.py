"""Shards from episodes that the user's own code holds or yields."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from upath import UPath

from datamodules.conventions import Conventions, Resize
from datamodules.episode import Episode
from datamodules.errors import InputError, require_at_least
from datamodules.shards.build import ShardJob, finish
from datamodules.shards.layout import SHARDS, receipt_name
from datamodules.shards.reader import Shards, finished_shards
from datamodules.storage import Location, locate

SHARD_EPISODES = 16


def write_episodes(
    episodes: Iterable[Episode],
    out: Location,
    *,
    robot: str,
    control_hz: float,
    action_names: Sequence[str],
    absolute: bool,
    name: str | None = None,
    image_size: int = 224,
    resize: Resize = "pad",
    hold_out_every: int | None = 20,
) -> Shards:
    """Writes episodes to shards, holding one at a time. The first sets the cameras and the width of the state.

    Args:
        action_names: One for each column. A policy gives every column back in the units that it has here.
        absolute: Whether actions are targets, such as joint positions, rather than changes.
        name: Of the dataset. By default, that of the folder.
        hold_out_every: One episode in so many is for validation, besides those marked `held_out`.
    """
    require_at_least(2, hold_out_every=hold_out_every)
    stream = _prepared(episodes, hold_out_every)
    if (first := next(stream, None)) is None:
        raise InputError("There are no episodes to write.")
    fields = {
        "name": name or "_".join(locate(out).name.split()),
        "robot": robot,
        "control_hz": control_hz,
        "action": {
            "names": action_names,
            "units": "as recorded",
            "frame": "as recorded",
            "absolute": absolute,
            "own_gripper_units": None if absolute else True,
        },
        "cameras": {role: [1] for role in first.images},
        "resize": resize,
        "state_size": 0 if first.state is None else first.state.shape[-1],
    }
    conventions = Conventions.parse(fields, "The description of these episodes")
    if not conventions.cameras:
        raise InputError(f"{first.name} has no images. Give at least `images={{'primary': frames}}`.")
    job = ShardJob[Iterable[Episode]](read=iter, conventions=conventions, image_size=image_size)
    stream = itertools.chain([first], stream)
    del first

    settings = {"source": {"dataset": conventions.name}, "conventions": conventions.plain(), "image_size": image_size}
    with SHARDS.claim(out, settings) as folder:
        finished, names = set(finished_shards(folder.path)), list[str]()
        other = InputError(f"{folder.path} already holds other episodes. Write all of them to a new folder.")
        for head in stream:
            names.append(shard := f"train-{len(names):05d}")
            part = itertools.chain([head], itertools.islice(stream, SHARD_EPISODES - 1))
            if shard in finished:
                # Nothing but the episodes themselves can tell whether this is the same call again.
                with tempfile.TemporaryDirectory() as scratch:
                    if _write(job, locate(scratch), shard, part) != (folder.path / receipt_name(shard)).read_bytes():
                        raise other
            elif folder.manifest.complete:
                raise other
            else:
                _write(job, folder.path, shard, part)
        if finished - set(names):
            raise other
        if not folder.manifest.complete:
            finish(folder, names, conventions)
        return Shards(folder)


def _write(job: ShardJob[Iterable[Episode]], folder: UPath, shard: str, part: Iterable[Episode]) -> bytes:
    """Returns the receipt. An outage is not waited out here, since a stream of episodes cannot be read twice."""
    job.write_once(folder, shard, part)
    return (folder / receipt_name(shard)).read_bytes()


def _prepared(episodes: Iterable[Episode], hold_out_every: int | None) -> Iterator[Episode]:
    cameras = None
    for number, episode in enumerate(episodes, 1):
        if not isinstance(episode, Episode):
            raise InputError(f"Each episode must be a datamodules.Episode, got {type(episode).__name__}.")
        if not isinstance(episode.instruction, str) or not episode.instruction.strip():
            raise InputError(f"{episode.name}: it needs an instruction, got {episode.instruction!r}.")
        if sorted(episode.images) != (cameras := cameras or sorted(episode.images)):
            raise InputError(f"{episode.name}: it has the cameras {sorted(episode.images)}, and the first {cameras}.")
        try:
            actions = np.asarray(episode.actions, np.float32)
            state = None if episode.state is None else np.asarray(episode.state, np.float32)
            if any(values.ndim != 2 for values in (actions, state) if values is not None):
                raise ValueError("expected one row for each step")
        except (ValueError, TypeError) as error:
            raise InputError(f"{episode.name}: its actions and states must be tables of numbers: {error}") from None
        due = hold_out_every is not None and number % hold_out_every == 0
        yield replace(episode, actions=actions, state=state, held_out=episode.held_out or due)
