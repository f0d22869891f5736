import json
import shutil
import subprocess

import numpy as np
import pytest
from scipy.stats import binomtest

import dtp
from datamodules import InputError
from datamodules.window import Window
from dtp import Policy
from dtp.evaluation.checked import CheckedSimulator
from dtp.evaluation.play import noise_seed
from dtp.evaluation.rollout import Needs, roll_out
from dtp.evaluation.scores import Score
from dtp.evaluation.tabletop import Tabletop
from tests.conftest import command, fit, wait_for
from tests.evaluation.benchmarks import Crashing, Heavy, Lottery, Mistaken


def trajectories(results):
    rollouts = [results.rollout(outcome["episode"]) for outcome in results.episodes]
    return [(rollout.outcome(), rollout.actions.tobytes(), rollout.states.tobytes()) for rollout in rollouts]


def evaluate(policy, out, benchmark="tabletop", **options):
    return dtp.evaluate(
        benchmark,
        policy,
        out,
        **{"episodes": 7, "batch_size": 3, "workers": 1, "execute": 3, "device": "cpu"} | options,
    )


@pytest.fixture(scope="module")
def results(tabletop_run, tmp_path_factory):
    return evaluate(tabletop_run, tmp_path_factory.mktemp("results"))


def test_two_workers_give_the_same_episodes_as_one(tabletop_run, results, tmp_path):
    assert trajectories(evaluate(tabletop_run, tmp_path, workers=2)) == trajectories(results)


@pytest.mark.parametrize("execute", [1, 4])
def test_the_runner_equals_a_plain_loop_over_act(tabletop_run, tmp_path, execute):
    recorded = evaluate(tabletop_run, tmp_path, episodes=2, batch_size=1, execute=execute, seed=5).rollout(1)
    policy, simulator = Policy.load(tabletop_run, "cpu", execute=execute), Tabletop().simulator()
    (task,) = simulator.reset(5, 1)
    policy.reset(noise_seed(5, 1))

    for expected in recorded.actions:
        images = {camera: simulator.render(camera, policy.window.image_size) for camera in policy.window.cameras}
        action = policy.act(images, task.instruction, simulator.robot_state())
        np.testing.assert_array_equal(action, expected)
        simulator.step(action.astype(float))


def test_only_the_frames_that_a_chunk_needs_are_rendered():
    simulator = CheckedSimulator(Lottery())
    playing = roll_out(simulator, 0, 0, Needs(Window(image_size=4), execute=5))

    requests = [playing.send(None), playing.send(np.zeros((6, 7)))]

    assert [[frame.images["primary"][0, 0, 0] // 10 for frame in request.observations] for request in requests] == [
        [0],
        [4, 5],
    ]
    assert simulator._inner.renders == 3


def test_a_killed_evaluation_continues_to_the_same_result(tabletop_run, tmp_path):
    options = ["--episodes", 20, "--batch-size", 3, "--execute", 3, "--device", "cpu"]
    with subprocess.Popen(
        command("eval", "tabletop", "--policy", tabletop_run, "--out", tmp_path / "killed", *options)
    ) as process:
        wait_for(lambda: len(list(tmp_path.glob("killed/episodes/*.npz"))) > 1, process)
        process.kill()
    partial = dtp.load_results(tmp_path / "killed")
    assert not partial.complete
    assert len(partial.episodes) < 20

    continued, whole = (evaluate(tabletop_run, tmp_path / name, episodes=20) for name in ("killed", "whole"))

    assert trajectories(continued) == trajectories(whole)
    assert (continued.path / "summary.json").read_text() == (whole.path / "summary.json").read_text()


def test_a_replay_ends_in_the_recorded_state_and_notices_when_it_does_not(results, tmp_path):
    *_, simulator = results.replay(4)
    np.testing.assert_array_equal(simulator.world_state(), results.rollout(4).states[-1])
    assert results.frames(4, "wrist", 16).shape == (results.episodes[4]["steps"] + 1, 16, 16, 3)

    other = dtp.load_results(results.path)
    other.settings["seed"] = 1
    with pytest.raises(InputError, match="leaves the recorded state at step 0"):
        list(other.replay(4))


def test_results_cannot_mix_two_checkpoints(tabletop_shards, tmp_path):
    evaluate(fit(tabletop_shards, tmp_path / "run", trainer__max_steps=1), tmp_path / "results", Lottery(), episodes=1)
    fit(tabletop_shards, tmp_path / "run", trainer__max_steps=2)

    with pytest.raises(InputError, match=r"policy\.weights: was"):
        evaluate(tmp_path / "run", tmp_path / "results", Lottery(), episodes=2)


def test_a_chain_stops_at_its_first_failure_and_scores_count_the_tasks_reached(tabletop_run, tmp_path):
    results = evaluate(tabletop_run, tmp_path, Lottery(), episodes=30)

    chains = [[task["success"] for task in episode["tasks"]] for episode in results.episodes]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert {tuple(chain) for chain in chains} == {(False,), (True, False), (True, True)}
    assert summary["success_rate"] == chains.count([True, True]) / 30
    assert summary["tasks"]["second"]["attempts"] == summary["tasks"]["first"]["successes"]
    with pytest.raises(InputError, match="If you trust it"):
        next(results.replay(0))


@pytest.mark.parametrize("hard", [False, True])
def test_one_crash_is_repeated_and_a_second_stops_the_run(tabletop_run, results, tmp_path, hard):
    once = evaluate(tabletop_run, tmp_path / "once", Crashing(folder=str(tmp_path), times=1, hard=hard))
    assert (tmp_path / "crash-0").exists()
    assert trajectories(once) == trajectories(results)

    with pytest.raises(
        InputError, match=f"(?s)crashed twice in episode 3.*{'code -9' if hard else 'the solver exploded'}"
    ):
        evaluate(tabletop_run, tmp_path / "twice", Crashing(folder=str(tmp_path), times=3, hard=hard))
    assert [episode["episode"] for episode in dtp.load_results(tmp_path / "twice").episodes] == [0, 1, 2]


def test_a_policy_that_does_not_fit_is_refused_before_the_first_episode(run, tabletop_run, tmp_path):
    class ToolFrame(Lottery):
        action = Tabletop.conventions.action.model_copy(update={"frame": "tool"})
        conventions = Tabletop.conventions.model_copy(update={"cameras": {"primary": (1.0,)}, "action": action})

    with pytest.raises(InputError, match=r"control rate: the policy has 5\.0, the benchmark 10"):
        evaluate(run, tmp_path / "results")
    with pytest.raises(InputError, match=r"(?s)action frame: the policy has base, the benchmark tool.*reads wrist"):
        evaluate(tabletop_run, tmp_path / "results", ToolFrame())
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("method", "answer", "message"),
    [
        ("step", (None, 0.0, False, {}), "step must return True or False"),
        ("reset", [], "reset must return a list of one or more Tasks"),
        ("world_state", {"x": 1}, "world_state must return a flat array"),
        ("expert_action", [0.0], "expert_action must return 7 numbers"),
        ("expert_action", [float("nan")] * 7, "(?s)crashed twice.*expert_action is not finite"),
    ],
)
def test_a_mistake_in_a_simulator_is_named_and_never_scored(tmp_path, method, answer, message):
    with pytest.raises(InputError, match=message):
        dtp.evaluate(Mistaken(method, answer), "scripted", tmp_path, episodes=1)

    assert not list(tmp_path.glob("episodes/*"))


def test_results_are_not_continued_after_the_benchmark_was_edited(tabletop_run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = shutil.copy(__file__.replace("test_runner", "benchmarks"), tmp_path / "edited.py")
    evaluate(tabletop_run, tmp_path / "results", "edited.Lottery", episodes=1)
    source.write_text(source.read_text().replace("max_steps=7", "max_steps=3"))

    with pytest.raises(InputError, match=r"benchmark\.version: was"):
        evaluate(tabletop_run, tmp_path / "results", "edited.Lottery", episodes=2)


def test_more_episodes_extend_finished_results(tabletop_run, results, tmp_path):
    longer = evaluate(tabletop_run, shutil.copytree(results.path, tmp_path / "copy"), episodes=8, batch_size=None)

    assert trajectories(longer)[:7] == trajectories(results)
    assert longer.summary["episodes"] == 8


@pytest.mark.parametrize(("successes", "attempts"), [(0, 10), (7, 10), (200, 200)])
def test_the_interval_is_wilsons(successes, attempts):
    assert Score(successes, attempts).interval == pytest.approx(
        binomtest(successes, attempts).proportion_ci(method="wilson")
    )


def test_heavy_simulators_give_the_same_episodes_in_any_order(tabletop_run, results, tmp_path):
    evaluate(tabletop_run, tmp_path, Heavy(), episodes=range(4, 7), workers=2)
    with pytest.raises(InputError, match="already has episodes within 4:7"):
        evaluate(tabletop_run, tmp_path, Heavy(), episodes=5)

    assert trajectories(evaluate(tabletop_run, tmp_path, Heavy(), workers=2)) == trajectories(results)
