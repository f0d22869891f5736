from collections import Counter

import numpy as np
import pytest
import yaml
from dtp.configs import find_config
from hypothesis import given
from hypothesis import strategies as st

from datamodules.order import DatasetOrder, MixtureOrder, interleave, shuffled
from datamodules.shards.catalogue import SEGMENT


def order_of(lengths, clip_windows, seed=0):
    segments = np.zeros(len(lengths), SEGMENT)
    segments["stop"] = lengths
    return DatasetOrder(segments, np.ones(len(lengths), bool), clip_windows, seed)


def windows_of(clip):
    return [(clip.segment, clip.offset + n) for n in range(clip.windows)]


@given(st.integers(1, 700), st.integers(0, 2**64 - 1))
def test_shuffling_is_a_permutation(count, key):
    assert sorted(shuffled(index, count, key) for index in range(count)) == list(range(count))


def test_shuffling_spreads_neighbours_and_differs_by_key():
    first, second = (np.array([shuffled(index, 5000, key) for index in range(5000)]) for key in (1, 2))

    for a, b in [(np.arange(5000), first), (first[1:], first[:-1]), (first, second)]:
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.05


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(any))
def test_interleaving_numbers_each_streams_items_in_order_and_meets_the_weights(weights):
    seen = Counter()
    for position in range(2 * sum(weights)):
        stream, index = interleave(position, weights)
        assert index == seen[stream]
        seen[stream] += 1

    assert [seen[stream] for stream in range(len(weights))] == [2 * weight for weight in weights]


@given(st.lists(st.integers(1, 20), min_size=1, max_size=12), st.integers(1, 6))
def test_every_pass_holds_every_window_once(lengths, clip_windows):
    order = order_of(lengths, clip_windows)
    everything = [(segment, step) for segment, length in enumerate(lengths) for step in range(length)]

    for lap in range(2):
        clips = [order.clip(0, lap * order.clips + n) for n in range(order.clips)]
        assert sorted(window for clip in clips for window in windows_of(clip)) == everything


@pytest.mark.parametrize("clip_windows", [1, 4, 8])
def test_100000_windows_follow_table_1_with_short_episodes_and_no_early_repeat(clip_windows):
    table = np.array(list(yaml.safe_load(find_config("oxe").read_text())["data"]["mixture"].values()))
    random = np.random.default_rng(0)
    longest = [3, 12, 40, 300, 5] * 3
    orders = [
        order_of(random.integers(1, most + 1, random.integers(20, 3000)), clip_windows, n)
        for n, most in enumerate(longest)
    ]
    mixture, drawn, number = MixtureOrder(orders, table / table.sum()), [[] for _ in orders], 0
    while sum(map(len, drawn)) < 100_000:
        clip = mixture.clip(number)
        drawn[clip.dataset] += windows_of(clip)
        number += 1

    assert np.abs(np.array([len(windows) / 1000 for windows in drawn]) - table).max() < 0.1
    for order, windows in zip(orders, drawn, strict=True):
        for start in range(0, len(windows), order.windows):
            one_pass = windows[start : start + order.windows]
            assert len(set(one_pass)) == len(one_pass)
