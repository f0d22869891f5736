"""Reads clips from shards and cuts them into windows."""

import bisect
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from datamodules.batch import Batch, Jpegs, decode_depths, decode_on_cpu
from datamodules.normalise import Embodiment
from datamodules.order import Clip, mix
from datamodules.shards.reader import Shards
from datamodules.window import Window

REMOTE_READS_AT_ONCE = 32


class _RawClip(NamedTuple):
    actions: np.ndarray
    state: np.ndarray
    frames: dict[str, list[bytes]]
    depths: dict[str, list[bytes]]
    instruction: str
    step: int
    length: int


class ClipSource:
    """One dataset as training reads it."""

    def __init__(self, shards: Shards, embodiment: Embodiment, window: Window, *, clip_actions: bool) -> None:
        conventions = shards.conventions
        self.shards, self.catalogue, self.window = shards, shards.catalogue, window.within(conventions)
        self.actions = embodiment.action_normaliser(clip=clip_actions)
        self.states = embodiment.state_normaliser() if self.window.state else None
        self.held = np.array(conventions.action.held)
        self._views = {
            camera: (conventions.all_views.index(camera), list(itertools.accumulate(conventions.cameras[camera])))
            for camera in self.window.cameras
        }
        stored = enumerate(conventions.depth or (), len(conventions.all_views))
        self._depths = {camera: column for column, camera in stored if camera in window.depth}

    def read(self, clip: Clip, clip_windows: int) -> _RawClip:
        shard, _, first_row, length, start, _, instruction, _ = self.catalogue.segments[clip.segment].item()
        step = start + clip.offset
        oldest = step - self.window.frames + 1
        first, last = max(oldest, 0), min(step + clip_windows - 1 + self.window.horizon, length)
        rows = self.shards.read_rows(shard, first_row + first, first_row + last)
        seen = rows[: step + max(clip.windows, 1) - first]
        # Steps before the start repeat the first one, and steps after the end repeat the last.
        steps = np.maximum(np.arange(oldest, step + clip_windows - 1 + self.window.horizon) - first, 0)
        shown = np.minimum(steps[: self.window.frames - 1 + clip_windows], len(seen) - 1).tolist()

        def read_column(column: int) -> list[bytes]:
            encoded = self.shards.read_frames(shard, seen, column)
            return [encoded[index] for index in shown]

        frames = {}
        for camera, (column, bounds) in self._views.items():
            view = column + bisect.bisect(bounds, mix(clip.draw, column) % 2**32 / 2**32 * bounds[-1])
            # Depth belongs to a role's first view.
            frames[camera] = read_column(view if seen["size"][0, view] and camera not in self._depths else column)
        depths = {camera: read_column(column) for camera, column in self._depths.items()}
        actions, text = rows["action"][np.minimum(steps, len(rows) - 1)], self.catalogue.instruction(instruction)
        return _RawClip(actions, seen["state"][shown], frames, depths, text, step, length)


@dataclass(frozen=True)
class ClipLoader:
    sources: Sequence[ClipSource]
    window: Window
    clip_windows: int
    decode: bool
    """Whether to decode here, or leave JPEGs for the GPU."""

    @property
    def state_size(self) -> int:
        """Narrower states are padded with zeros."""
        return max(source.shards.conventions.state_size for source in self.sources) if self.window.state else 0

    def load(self, clips: Sequence[Clip], first: int, total: int) -> Batch:
        raw = self._read(clips)
        window, datasets = self.window, np.array([clip.dataset for clip in clips])
        actions = np.stack([clip.actions for clip in raw])
        steps = np.array([clip.step for clip in raw])
        inside = (steps - window.frames + 1)[:, None] + np.arange(actions.shape[1]) < [[clip.length] for clip in raw]
        state = np.zeros((len(clips), len(raw[0].state), self.state_size), np.float32)
        for dataset in np.unique(datasets):
            source, own = self.sources[dataset], np.flatnonzero(datasets == dataset)
            # Past the end the robot rests: changes are zero, and targets and grippers stay as they were.
            actions[own] = source.actions.normalise(actions[own]) * (inside[own, :, None] | source.held)
            if source.states is not None:
                values = source.states.normalise(np.stack([raw[index].state for index in own]))
                state[own, :, : values.shape[-1]] = values

        tokens = np.arange(self.clip_windows)[:, None] + np.arange(window.action_tokens)
        real = np.arange(self.clip_windows) < [[clip.windows] for clip in clips]
        frames = {camera: [clip.frames.get(camera, []) for clip in raw] for camera in window.cameras}
        depths = {camera: [clip.depths.get(camera, []) for clip in raw] for camera in window.depth}
        resizes = [self.sources[clip.dataset].shards.conventions.resize for clip in clips]
        size, per_clip = window.image_size, state.shape[1]
        later = [camera for camera, own in frames.items() if any(own) and not self.decode]
        return Batch(
            images={
                camera: decode_on_cpu(own, resizes, size, per_clip)
                for camera, own in frames.items()
                if camera not in later
            },
            jpegs={camera: Jpegs.join(frames[camera], resizes, size) for camera in later},
            depths={camera: decode_depths(own, resizes, size, per_clip) for camera, own in depths.items()},
            present={name: torch.from_numpy(having[datasets]) for name, having in self._partial_inputs().items()},
            state=torch.from_numpy(state) if window.state else None,
            instructions=[clip.instruction for clip in raw],
            actions=torch.from_numpy(np.ascontiguousarray(actions[:, tokens])),
            valid=torch.from_numpy(np.ascontiguousarray(inside[:, tokens] & real[..., None])),
            origin=torch.from_numpy(np.column_stack([datasets, [clip.segment for clip in clips], steps])),
            first=first,
            total=total,
        )

    def _partial_inputs(self) -> dict[str, np.ndarray]:
        """For each input that only some datasets have, which those are."""
        windows = [source.window for source in self.sources]
        having = {camera: [camera in own.cameras for own in windows] for camera in self.window.cameras}
        having["state"] = [own.state == self.window.state for own in windows]
        return {name: np.array(flags) for name, flags in having.items() if not all(flags)}

    def _read(self, clips: Sequence[Clip]) -> list[_RawClip]:
        def read(clip: Clip) -> _RawClip:
            return self.sources[clip.dataset].read(clip, self.clip_windows)

        if not any("://" in source.shards.location for source in self.sources):
            return [read(clip) for clip in clips]
        with ThreadPoolExecutor(REMOTE_READS_AT_ONCE) as threads:
            return list(threads.map(read, clips))
