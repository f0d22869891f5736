"""The sample order: clip number n of a run is a pure function of the seed and n.

A clip is up to k consecutive windows of one episode. There is no shuffle buffer and no state, so any rank or worker
can compute any part of the order, and a run resumes from its step count alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MASK = 2**64 - 1


def mix(*values: int) -> int:
    """A 64-bit hash of some integers (SplitMix64's finaliser)."""
    state = 0
    for value in values:
        state = (state + value + 0x9E3779B97F4A7C15) & _MASK
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
        state ^= state >> 31
    return state


def shuffled(index: int, count: int, key: int) -> int:
    """Item `index` of the permutation of `range(count)` that `key` selects: a Feistel network with cycle walking."""
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_number in range(4):
            left, right = right, left ^ mix(key + round_number + (right << 2)) & mask
        index = left << half | right
        if index < count:
            return index


def interleave(position: int, weights: Sequence[int]) -> tuple[int, int]:
    """Which stream has this position, and how many of its items came before.

    Streams are spread evenly, and every `sum(weights)` positions hold exactly `weights[i]` items of stream i.
    """
    total = sum(weights)
    for stream, weight in enumerate(weights):
        before = position * weight // total
        if (position + 1) * weight // total > before:
            return stream, before
        position, total = position - before, total - weight
    raise ValueError("at least one weight must be positive")


class Clip(NamedTuple):
    dataset: int
    segment: int
    """A row of the dataset's catalogue."""
    offset: int
    """Of its first window, from the segment's start."""
    windows: int
    draw: int
    """Random bits that choose among a camera's views."""


class DatasetOrder:
    """Endless passes over some segments of one dataset, each pass in a new order and with every window once."""

    def __init__(self, segments: np.ndarray, chosen: np.ndarray, clip_windows: int, seed: int) -> None:
        self._clip_windows, self._seed = clip_windows, seed
        self._lengths = np.where(chosen, segments["stop"] - segments["start"], 0)
        self._full_clips = np.concatenate([[0], np.cumsum(self._lengths // clip_windows)])
        # A segment's last clip may be short. Clips of each size are a stream of their own, spread evenly over the
        # pass, so that the count of windows follows the count of clips without drifting.
        self._tails = [np.flatnonzero(self._lengths % clip_windows == size) for size in range(1, clip_windows)]
        self._counts = [*map(len, self._tails), int(self._full_clips[-1])]
        self.clips = sum(self._counts)
        self.windows = int(self._lengths.sum())

    def clip(self, dataset: int, number: int) -> Clip:
        lap, position = divmod(number, self.clips)
        stream, index = interleave(position, self._counts)
        index = shuffled(index, self._counts[stream], mix(self._seed, lap, stream))
        size = stream + 1
        if size < self._clip_windows:
            segment = int(self._tails[stream][index])
            offset = int(self._lengths[segment]) - size
        else:
            segment = int(self._full_clips.searchsorted(index, "right")) - 1
            offset = (index - int(self._full_clips[segment])) * size
        return Clip(dataset, segment, offset, size, mix(self._seed, -1, number))


class MixtureOrder:
    """Interleaves datasets by quota, so that each has its probability of the windows."""

    def __init__(self, orders: Sequence[DatasetOrder], probabilities: Sequence[float]) -> None:
        self._orders = orders
        pairs = zip(orders, probabilities, strict=True)
        self._quotas = [
            max(1, round(2**40 * probability * order.clips / order.windows)) for order, probability in pairs
        ]

    def clip(self, number: int) -> Clip:
        dataset, index = interleave(number, self._quotas)
        return self._orders[dataset].clip(dataset, index)
