"""The files of a shard folder, and the members of one episode's sample."""

import io
import json
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from datamodules.episode import EncodedDepths, EncodedImages, Episode
from datamodules.folder import FolderKind

SHARDS = FolderKind(
    name="shards", version=1, command="dtp convert` or `dtp collect", files=("*.tar", "index"), work="index/*.json"
)
CATALOGUE = "index/catalogue.npz"

Sample: TypeAlias = dict[str, bytes]
"""An episode's tar members, by the part of their name after the key."""


def tar_name(shard: str) -> str:
    return f"{shard}.tar"


def rows_name(shard: str) -> str:
    return f"index/{shard}.rows"


def receipt_name(shard: str) -> str:
    return f"index/{shard}.json"


def sample_key(shard: str, episode: int) -> str:
    return f"{shard}-{episode:06d}"


def frame_member(view: str, step: int) -> str:
    return f"{view}.{step:06d}.jpg"


def depth_member(role: str, step: int) -> str:
    return f"{role}-depth.{step:06d}.png"


def pack(episode: Episode, frames: Sample) -> Sample:
    description = {
        "name": episode.name,
        "instruction": episode.instruction,
        "later_instructions": dict(sorted(episode.later_instructions.items())),
        "held_out": episode.held_out,
        "metadata": dict(episode.metadata),
    }
    sample = {"json": json.dumps(description).encode(), "actions.npy": _save(episode.actions)}
    if episode.state is not None:
        sample["state.npy"] = _save(episode.state)
    return sample | frames


def unpack(sample: Sample) -> Episode:
    description = json.loads(sample["json"])
    actions = np.load(io.BytesIO(sample["actions.npy"]))

    def streams(member: Callable[[str, int], str]) -> dict[str, list[bytes]]:
        views = [name.removesuffix(member("", 0)) for name in sorted(sample) if name.endswith(member("", 0))]
        return {view: [sample[member(view, step)] for step in range(len(actions))] for view in views}

    return Episode(
        name=description["name"],
        instruction=description["instruction"],
        later_instructions={int(step): text for step, text in description["later_instructions"].items()},
        held_out=description["held_out"],
        metadata=description["metadata"],
        actions=actions,
        state=np.load(io.BytesIO(sample["state.npy"])) if "state.npy" in sample else None,
        images=EncodedImages(streams(frame_member)),
        depths=EncodedDepths(streams(depth_member)),
    )


def _save(values: np.ndarray) -> bytes:
    stream = io.BytesIO()
    np.save(stream, np.ascontiguousarray(values, "<f4"))
    return stream.getvalue()
