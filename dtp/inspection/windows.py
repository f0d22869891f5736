"""For data with no simulator: the held-out windows on which a policy is furthest from the recorded actions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd

from datamodules.clips import ClipSource
from datamodules.errors import InputError, require_at_least
from datamodules.folder import differences
from datamodules.images import decode, decode_depth
from datamodules.order import Clip, DatasetOrder
from datamodules.shards.layout import sample_key
from datamodules.shards.reader import Shards
from datamodules.storage import Location
from datamodules.text import progress
from dtp.policy.policy import Policy
from dtp.policy.saved import SavedPolicy

if TYPE_CHECKING:
    from dtp.inspection.figures import Figure

BATCH_SIZE = 32


@dataclass(frozen=True)
class ScoredWindows:
    table: pd.DataFrame
    """The worst first. `error` is the mean absolute one, in normalised units, and `predicted` and `recorded` are
    arrays of (step, action) in the robot's."""
    source: ClipSource
    clips: list[Clip]

    def plot(self, count: int = 4) -> Figure:
        """A row for each of the worst: its actions, under the frames from its first step to its last."""
        from dtp.inspection.figures import Figure

        require_at_least(1, count=count)
        space, worst = self.source.shards.conventions.action, self.table.head(count)
        columns, figure = len(space.names), Figure(max(7, 1.7 * len(space.names)), 3.2 * len(worst))
        for panel, (index, row) in zip(
            figure.subfigures(len(worst), squeeze=False)[:, 0], worst.iterrows(), strict=True
        ):
            title = f'"{row.instruction}"   {row["sample"]}, step {row.step}, error {row.error:.2f}'
            panel.suptitle(title, fontsize=9, parse_math=False)
            above, below = panel.subplots(2, columns, squeeze=False)
            clip, steps = self.clips[index], np.linspace(0, len(row.recorded) - 1, columns).round().astype(int)
            for column, step in enumerate(steps):
                frames = self.source.read(clip._replace(offset=clip.offset + step), 1).frames
                above[column].imshow(decode(next(iter(frames.values()))[-1]))
                above[column].set(xticks=[], yticks=[])
                above[column].set_xlabel(f"+{step}", fontsize=7)
                above[column].set_visible(step not in steps[:column])  # A short chunk has fewer frames than columns.
                below[column].locator_params("x", integer=True)
                below[column].plot(row.recorded[:, column], ".-", color="black", label="recorded")
                below[column].plot(row.predicted[:, column], ".-", color="tab:orange", label="predicted")
                ends = self.source.actions.unnormalise(np.outer([-1.0, 1.0], np.ones(columns)))[:, column]
                below[column].update_datalim([(0, end) for end in ends])  # So that a small error looks small.
                below[column].set_title(space.names[column], fontsize=8)
                below[column].tick_params(labelsize=6)
            below[0].legend(fontsize=6)
        return figure


def score_windows(
    policy: Policy | Location,
    shards: Location,
    *,
    windows: int = 512,
    split: Literal["held_out", "training"] = "held_out",
    trust: bool = False,
) -> ScoredWindows:
    """Asks the policy for one chunk at each of so many windows, drawn evenly from one shard folder."""
    require_at_least(1, windows=windows)
    data = Shards.open(shards)
    if not isinstance(policy, Policy):
        saved = SavedPolicy.read(policy)
        names = [
            name for name in (data.location.rpartition("/")[2], data.conventions.name) if name in saved.spec.embodiments
        ]
        policy = Policy(saved, dataset=next(iter(names), None), trust=trust)
    if changes := differences(policy.conventions.action.plain(), data.conventions.action.plain(), "action"):
        raise InputError(f"The actions of {data.location} are not the policy's: {'; '.join(changes)}")
    source = ClipSource(data, policy.saved.spec.embodiments[policy.dataset], policy.window, clip_actions=True)
    segments = data.catalogue.segments
    order = DatasetOrder(segments, segments["held_out"] == (split == "held_out"), 1, 0)
    if not order.clips:
        raise InputError(f"{data.location} has no held-out episodes. Pass split='training'.")
    clips, rows = [order.clip(0, number) for number in range(min(windows, order.clips))], []
    for start in progress(range(0, len(clips), BATCH_SIZE), "Windows", -(-len(clips) // BATCH_SIZE), unit="batch"):
        raw = [source.read(clip, 1) for clip in clips[start : start + BATCH_SIZE]]
        memories = [policy.begin(start + number) for number in range(len(raw))]
        for memory, own in zip(memories, raw, strict=True):
            for age, state in enumerate(own.state):
                images = {camera: decode(frames[age]) for camera, frames in own.frames.items()}
                depths = {camera: decode_depth(frames[age]) for camera, frames in own.depths.items()}
                policy.observe(memory, images, own.instruction, state, depths)
        for clip, own, chunk in zip(clips[start:], raw, policy.plan(memories), strict=False):
            recorded = own.actions[-policy.window.horizon :][: own.length - own.step]
            predicted, segment = chunk[: len(recorded)], segments[clip.segment]
            error = np.abs(source.actions.normalise(predicted) - source.actions.normalise(recorded)).mean()
            sample = sample_key(data.names[segment["shard"]], segment["episode"])
            rows.append((sample, own.step, own.instruction, float(error), predicted, recorded))
    table = pd.DataFrame(rows, columns=["sample", "step", "instruction", "error", "predicted", "recorded"])
    return ScoredWindows(table.sort_values("error", ascending=False, kind="stable"), source, clips)
