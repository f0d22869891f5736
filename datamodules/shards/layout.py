"""The files of a shard folder, and the members of one episode's sample."""

import io
import json
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from datamodules.episode import EncodedImages, Episode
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


def pack(episode: Episode, jpegs: Mapping[str, list[bytes]]) -> Sample:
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
    return sample | {frame_member(view, step): data for view in jpegs for step, data in enumerate(jpegs[view])}


def unpack(sample: Sample) -> Episode:
    description = json.loads(sample["json"])
    actions = np.load(io.BytesIO(sample["actions.npy"]))
    views = [name.partition(".")[0] for name in sorted(sample) if name.endswith(frame_member("", 0))]
    return Episode(
        name=description["name"],
        instruction=description["instruction"],
        later_instructions={int(step): text for step, text in description["later_instructions"].items()},
        held_out=description["held_out"],
        metadata=description["metadata"],
        actions=actions,
        state=np.load(io.BytesIO(sample["state.npy"])) if "state.npy" in sample else None,
        images=EncodedImages({view: [sample[frame_member(view, t)] for t in range(len(actions))] for view in views}),
    )


def _save(values: np.ndarray) -> bytes:
    stream = io.BytesIO()
    np.save(stream, np.ascontiguousarray(values, "<f4"))
    return stream.getvalue()
