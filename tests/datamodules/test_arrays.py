from dataclasses import replace

import numpy as np
import pytest

from datamodules import Episode, InputError, read_episodes, write_episodes
from datamodules.sources import arrays
from tests.conftest import files_in
from tests.lerobot_data import barcode, joint_targets, read_barcode

ARM = {"robot": "arm", "control_hz": 30, "action_names": ["pan", "lift", "gripper"], "absolute": True, "name": "arm"}


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(arrays, "SHARD_EPISODES", 2)


def episode(number):
    """In lists, as a recording loop makes them."""
    frames = [barcode(number, step) for step in range(5)]
    actions = joint_targets(number, 5).tolist()
    return Episode(
        name=f"take {number}", instruction="wave", actions=actions, state=actions, images={"primary": frames}
    )


@pytest.mark.parametrize("absolute", [True, False])
def test_episodes_come_back_as_they_were_written(absolute, tmp_path):
    shards = write_episodes(map(episode, range(5)), tmp_path, **ARM | {"absolute": absolute}, hold_out_every=3)
    read = list(read_episodes(tmp_path))

    assert [each.held_out for each in read] == [False, False, True, False, False]
    for number, each in enumerate(read):
        np.testing.assert_array_equal(each.actions, joint_targets(number, 5))
        assert [read_barcode(frame) for frame in each.images["primary"]] == [(number, step, 0) for step in range(5)]
    assert shards.contents.embodiment.action_normaliser().unnormalise(np.ones(3))[2] == 100


def test_an_interrupted_call_continues_to_the_same_bytes(tmp_path):
    def interrupted():
        yield from map(episode, range(3))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_episodes(interrupted(), tmp_path / "continued", **ARM)
    for name in ("continued", "whole", "whole"):
        write_episodes(map(episode, range(5)), tmp_path / name, **ARM)

    assert files_in(tmp_path / "continued") == files_in(tmp_path / "whole")


@pytest.mark.parametrize("numbers", [[0, 1], [0, 1, 2, 9], [0, 1, 2, 3, 4]])
def test_other_episodes_neither_replace_the_shards_nor_pass_for_them(numbers, tmp_path):
    write_episodes(map(episode, range(4)), tmp_path, **ARM)
    before = files_in(tmp_path)
    with pytest.raises(InputError, match="already holds other episodes"):
        write_episodes(map(episode, numbers), tmp_path, **ARM)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": np.zeros((5, 2))}, r"actions have shape \(5, 2\), not \(5, 3\)"),
        ({"actions": [[0, 1, 2], [0]]}, "must be tables of numbers"),
        ({"actions": 3}, "must be tables of numbers"),
        ({"images": {"primary": np.zeros((5, 8, 8, 3))}}, "expected uint8"),
        ({"images": {"primary": np.zeros((5, 3, 8, 8), np.uint8)}}, r"expected uint8 \(height, width, 3\)"),
        ({"images": {"primary": np.zeros((4, 8, 8, 3), np.uint8)}}, "4 frames of primary for 5 actions"),
        ({"images": {"wrist": np.zeros((5, 8, 8, 3), np.uint8)}}, "it has the cameras"),
        ({"instruction": " "}, "needs an instruction"),
    ],
)
def test_a_wrong_episode_is_named(changes, message, tmp_path):
    with pytest.raises(InputError, match=f"take 1: .*{message}"):
        write_episodes([episode(0), replace(episode(1), **changes)], tmp_path, **ARM)
