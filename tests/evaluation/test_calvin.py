"""What needs no simulator. The rest is in test_calvin_simulator.py."""

import json

import numpy as np
import pytest

import dtp
from datamodules import InputError, convert
from datamodules.sources.calvin.actions import UNIT, to_world_frame
from datamodules.window import Window
from dtp.evaluation.calvin import Calvin
from dtp.evaluation.calvin.chains import TASKS, official_chain, random_chain
from dtp.evaluation.runner import fit_benchmark
from dtp.evaluation.scores import ChainScore
from dtp.policy.dita import _calvin
from dtp.policy.saved import PolicySpec, SavedPolicy
from tests.calvin_archive import write_archive
from tests.conftest import fit, shared


def test_all_chains_and_start_states_are_the_official_ones():
    official = json.loads(shared("calvin/official_chains.json").read_text())["chains"]

    assert len(official) == 1000
    for expected in official:
        chain = official_chain(expected["index"])
        assert list(chain.tasks) == expected["tasks"]
        assert chain.robot.tolist() == expected["robot_obs"]
        assert [*chain.fixtures, *chain.blocks.ravel()] == expected["scene_obs"]


def test_the_first_chain_starts_where_pyhash_puts_it():
    chain = official_chain(0)

    assert chain.tasks[0] == "rotate_blue_block_right"
    assert chain.blocks[:, 5].tolist() == [1.8859410064104645, 1.488143437705632, 1.4683986863194542]
    assert {task for index in range(1000) for task in official_chain(index).tasks} == set(TASKS)
    assert len(TASKS) == 34


def test_random_chains_cover_every_task_and_place_only_what_was_lifted():
    chains = [random_chain("B", np.random.default_rng(seed)).tasks for seed in range(600)]

    assert {task for tasks in chains for task in tasks} == set(TASKS)
    for tasks in chains:
        for before, task in zip(["", *tasks], tasks, strict=False):
            assert before.startswith("lift") == task.startswith(("place", "stack"))


def test_the_row_is_calvins():
    score = ChainScore((0, 1, 5, 5, 3), 5)

    assert [each.rate for each in score.in_a_row] == [0.8, 0.6, 0.6, 0.4, 0.4]
    assert score.average == 2.8
    assert ChainScore((5,) * 10, 5).interval[0] < 4.9


def test_every_departure_from_the_protocol_is_flagged():
    assert Calvin().departures("calvin_env 797142c", range(1000)) == []
    assert Calvin(renderer="tiny").departures("calvin_env modified (0a1b)", range(250)) == [
        "250 of the 1000 chains",
        "TinyRenderer instead of EGL",
        "an edited CALVIN checkout",
    ]
    assert "random chains in scenes AB" in Calvin(scenes="AB").departures("calvin_env 1431a46", range(1000))[0]


def test_a_missing_or_empty_checkout_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.delenv("CALVIN_ROOT", raising=False)
    tasks = tmp_path / "calvin/calvin_models/conf/callbacks/rollout/tasks/new_playtable_tasks.yaml"
    tasks.parent.mkdir(parents=True)
    tasks.touch()

    for root, message in [
        (None, "git clone --recurse-submodules"),
        (tmp_path, "Did you mean .*calvin"),
        (tmp_path / "calvin", "git submodule update --init"),
    ]:
        with pytest.raises(InputError, match=message):
            dtp.evaluate(Calvin(root=root), "scripted", tmp_path / "results")
    with pytest.raises(InputError, match="has 1000 episodes"):
        dtp.evaluate("calvin", "scripted", tmp_path / "results", episodes=range(990, 1001))
    assert not (tmp_path / "results").exists()


def test_an_imported_checkpoint_is_driven_as_its_authors_drive_it():
    embodiments = _calvin(None)
    spec = PolicySpec(window=Window(horizon=10), network={}, embodiments=embodiments)
    pose, output = np.array([0, 0, 0.5, np.pi, 0, np.pi / 2]), np.array([1, 0.5, 0.25, 0, 0, 1, 0.6])

    action = embodiments["calvin"].action_normaliser().unnormalise(output)

    assert fit_benchmark(spec, Calvin())[0].action_frame == "tool"
    # With the hand pointing down and turned by 90 degrees, its x is the world's y, its y is x, and its z is -z.
    np.testing.assert_allclose(to_world_frame(pose, action[:6]) / UNIT, [0.5, 1, -0.25, 0, 0, -1], atol=1e-6)


def test_the_preset_needs_an_origin_and_a_policy_remembers_its_scenes(tmp_path):
    convert(write_archive(tmp_path / "ab"), tmp_path / "ab-shards", action_frame="tool", workers=1)
    convert(write_archive(tmp_path / "d", {"D": (0, 39)}), tmp_path / "d-shards", workers=1)
    with pytest.raises(InputError, match="Give --init_from POLICY, or choose --from_scratch true"):
        fit(tmp_path / "d-shards", tmp_path / "first", "calvin")

    first = fit(tmp_path / "d-shards", tmp_path / "first", "calvin", from_scratch=True, trainer__max_steps=1)
    for steps in (1, 2):
        second = fit(tmp_path / "ab-shards", tmp_path / "second", "calvin", init_from=first, trainer__max_steps=steps)

    spec = SavedPolicy.read(second).spec
    assert spec.scenes == ("A", "B", "D")
    assert fit_benchmark(spec, Calvin())[0].action_frame == "tool"
