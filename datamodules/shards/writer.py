"""Writes one shard: the tar, its rows, and last its receipt."""

import re
import tarfile
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import BinaryIO

import numpy as np
import webdataset
from upath import UPath

from datamodules.conventions import Conventions
from datamodules.episode import Dropped, EncodedImages, Episode, Faulty
from datamodules.errors import InputError
from datamodules.images import depth_readings, encode_depth, stored_shape
from datamodules.shards.frames import UnusableFrame, stored_frames
from datamodules.shards.index import MAX_STEPS, IndexBuilder
from datamodules.shards.layout import (
    Sample,
    depth_member,
    frame_member,
    pack,
    receipt_name,
    rows_name,
    sample_key,
    tar_name,
)
from datamodules.storage import atomic_write, write_bytes


class _TarWriter(webdataset.TarWriter):  # type: ignore[misc]
    """Plain USTAR, whose layout the index relies on, written without tarfile's slow stream buffer."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, encoder=False, mtime=0)
        self.tarstream.format, self.tarstream.copybufsize = tarfile.USTAR_FORMAT, 2**20

    @staticmethod
    def tarmode(*_: object) -> str:
        return "w"


def write_shard(
    folder: UPath,
    shard: str,
    items: Iterable[Episode | Dropped | Faulty],
    conventions: Conventions,
    *,
    image_size: int,
    jpeg_quality: int,
    drop_faulty: bool,
) -> None:
    index, dropped = IndexBuilder(conventions), Counter[str]()
    with ExitStack() as stack:
        tar = None
        for item in items:
            outcome = _encode(item, conventions, image_size, jpeg_quality) if isinstance(item, Episode) else item
            if isinstance(outcome, Faulty) and not drop_faulty:
                raise InputError(outcome.message)
            if isinstance(outcome, Dropped | Faulty):
                dropped[outcome.reason] += outcome.count
                continue
            if tar is None:
                stream = stack.enter_context(atomic_write(folder / tar_name(shard)))
                tar = stack.enter_context(_TarWriter(stream))
            tar.write({"__key__": sample_key(shard, len(index.entries)), **outcome})
            tar.tarstream.members.clear()  # tarfile would remember a header for every frame.
            index.add(outcome)
            del item, outcome
    write_bytes(folder / rows_name(shard), bytes(index.rows))
    write_bytes(folder / receipt_name(shard), index.receipt(dropped).model_dump_json().encode())


def _encode(episode: Episode, conventions: Conventions, image_size: int, quality: int) -> Sample | Faulty:
    if problem := _problem(episode, conventions):
        return Faulty("invalid values", f"{episode.name}: {problem}")
    frames: Sample = {}
    for view in conventions.all_views:
        if view in episode.images:
            try:
                jpegs = stored_frames(episode.images, view, image_size, conventions.resize, quality)
            except UnusableFrame as error:
                return Faulty("undecodable image", f"{episode.name}: frame {error.step} of {view} is unusable: {error}")
            frames |= {frame_member(view, step): data for step, data in enumerate(jpegs)}
    for role in conventions.depth or ():
        depths = episode.depths[role]
        shape = stored_shape(depths.shape[1], depths.shape[2], image_size, conventions.resize)
        frames |= {depth_member(role, step): encode_depth(depth, shape) for step, depth in enumerate(depths)}
    return pack(episode, frames)


def _problem(episode: Episode, conventions: Conventions) -> str | None:
    if not 0 < len(episode) <= MAX_STEPS:
        return f"it has {len(episode)} steps, and must have 1 to {MAX_STEPS:,}"
    state = np.zeros((len(episode), 0)) if episode.state is None else episode.state
    for name, values, width in [
        ("action", episode.actions, len(conventions.action.names)),
        ("state", state, conventions.state_size),
    ]:
        if values.shape != (len(episode), width):
            return f"its {name}s have shape {values.shape}, not {(len(episode), width)}, for {len(episode)} actions"
        if not np.isfinite(values).all():
            return f"its {name} at step {np.argwhere(~np.isfinite(values))[0, 0]} is not finite"
    if outside := [step for step in episode.later_instructions if not 0 <= step < len(episode)]:
        return f"it has {len(episode)} steps, and an instruction at step {outside[0]}"
    if re.search("[\ud800-\udfff]", "".join([episode.instruction, *episode.later_instructions.values()])):
        return "its instruction is not valid Unicode"
    if missing := [role for role in conventions.cameras if role not in episode.images]:
        return f"it has no camera {missing[0]!r}"
    frames = episode.images.encoded if isinstance(episode.images, EncodedImages) else episode.images
    for view in frames:
        if len(frames[view]) != len(episode):
            return f"it has {len(frames[view])} frames of {view} for {len(episode)} actions"
    for role in conventions.depth or ():
        depths = episode.depths.get(role, np.zeros(0))
        if depths.ndim != 3 or len(depths) != len(episode):
            return f"it needs a depth of {role} for each action"
        try:
            for depth in depths:
                depth_readings(depth)
        except ValueError as error:
            return f"its depth of {role} {error}"
    return None
