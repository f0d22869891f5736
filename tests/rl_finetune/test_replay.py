import numpy as np
import pytest

from datamodules.errors import InputError
from rl_finetune.networks.config import EncoderConfig
from rl_finetune.observations import CloudFormat, StateFormat
from rl_finetune.replay import Replay

STATE = StateFormat(1)


def play(replay, rounds, rows=None, first=0):
    """Two interleaved episodes whose states count up by one. One times out after 3 steps, one succeeds after 2."""
    rows = rows or [replay.add(STATE.pack(0)), replay.add(STATE.pack(1000))]
    for step in range(first, first + rounds):
        for slot, length in enumerate((3, 2)):
            state, last = replay.observation(rows[slot])["state"][0], step % length == length - 1
            after = None if last and slot else STATE.pack(state + 1)
            rows[slot] = replay.complete(rows[slot], slot, np.array([state]), -state, after)
            if last:
                rows[slot] = replay.add(STATE.pack(state + 10))
    return rows


def test_a_million_transitions_at_the_papers_sizes_fit_in_12_gb():
    replay = Replay(CloudFormat(400, 400, EncoderConfig()).dtype, 3, capacity=1000, episode_steps=10)
    assert len(replay.rows) == 1100
    assert 1000 * replay.rows.nbytes < 12e9


@pytest.mark.parametrize("rounds", [4, 50])
def test_samples_are_real_transitions_also_after_the_ring_wraps(rounds):
    replay = Replay(STATE.dtype, 1, capacity=18, episode_steps=3)
    play(replay, rounds)

    batch = replay.sample(2000, np.random.default_rng(0))

    states, after = batch.observations["state"][:, 0], batch.next_observations["state"][:, 0]
    assert len(set(states)) == 8 if rounds == 4 else len(set(states)) >= 18
    assert np.array_equal(batch.motions[:, 0], states)
    assert np.array_equal(batch.rewards, -states)
    assert np.array_equal(after[~batch.terminated], states[~batch.terminated] + 1)
    assert set(batch.points[batch.terminated]) == {1}, "a time-out is not terminal"


def test_saving_appends_and_restores_steps_that_were_under_way(tmp_path):
    replay, rows = Replay(STATE.dtype, 1, capacity=18, episode_steps=3), None
    for first in range(0, 40, 2):
        rows = play(replay, 2, rows, first)
        state = replay.save(tmp_path)
        replay.prune(tmp_path)
        restored = Replay(STATE.dtype, 1, capacity=18, episode_steps=3)
        restored.load(tmp_path, state)
        assert restored.rows.tobytes() == replay.rows.tobytes()

    sizes = [len(np.load(path)) for path in tmp_path.iterdir()]
    assert max(sizes) <= 9
    assert sum(sizes) < 2 * len(replay.rows)


def test_a_save_that_no_checkpoint_followed_leaves_the_earlier_state_whole(tmp_path):
    replay, restored = (Replay(STATE.dtype, 1, capacity=18, episode_steps=3) for _ in range(2))
    rows = play(replay, 5)
    state, expected = replay.save(tmp_path), replay.rows.tobytes()
    play(replay, 30, rows, 5)
    replay.save(tmp_path)

    restored.load(tmp_path, state)

    assert restored.rows.tobytes() == expected


def test_a_damaged_file_is_named(tmp_path):
    replay = Replay(STATE.dtype, 1, capacity=18, episode_steps=3)
    play(replay, 5)
    state, (path,) = replay.save(tmp_path), tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=path.name):
        replay.load(tmp_path, state)


def test_a_replay_without_a_transition_says_so_instead_of_hanging():
    replay = Replay(STATE.dtype, 1, capacity=18, episode_steps=3)
    replay.add(STATE.pack(0))
    with pytest.raises(InputError, match="diverged in every step"):
        replay.sample(4, np.random.default_rng(0))
