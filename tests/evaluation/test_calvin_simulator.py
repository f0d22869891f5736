"""With the real simulator: `CALVIN_ROOT=... pytest -m calvin`."""

import functools
import json
import subprocess

import numpy as np
import pytest

import dtp
from datamodules import InputError, ShardDataModule, convert, read_episodes
from datamodules.sources.calvin.actions import UNIT
from dtp.evaluation.calvin import Calvin
from dtp.evaluation.calvin.chains import Chain
from dtp.evaluation.child import Child
from tests.calvin_archive import small_pictures, write_frame, write_split
from tests.conftest import command, fit, shared, wait_for
from tests.evaluation.official_calvin import OfficialLoop
from tests.evaluation.test_runner import trajectories

pytestmark = pytest.mark.calvin
BLIND = Calvin(renderer="tiny")


@pytest.fixture(scope="module")
def expert(tmp_path_factory):
    return dtp.evaluate(BLIND, "scripted", tmp_path_factory.mktemp("expert"), episodes=6, workers=1)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    benchmark = Calvin(scenes="C", action_frame="tool")
    dtp.collect(benchmark, folder / "shards", episodes=1, cameras=["wrist"], image_size=32, camera_every=30, workers=1)
    window = {"data__window__cameras": ["wrist"], "data__window__frames": 1, "data__window__horizon": 90}
    return fit(folder / "shards", folder / "run", model__execute=90, trainer__max_steps=1, **window)


@pytest.mark.parametrize("name", ["0358482", "0359423"])
def test_renders_look_like_the_dataset(name):
    real, simulator = np.load(shared(f"calvin/frames/episode_{name}.npz")), Calvin().simulator()

    simulator.start(Chain("D", (), real["robot_obs"], real["scene_obs"][:6], real["scene_obs"][6:].reshape(3, 6)))

    for camera, key in [("primary", "rgb_static"), ("wrist", "rgb_gripper")]:
        assert np.abs(simulator.render(camera, 200).astype(int) - real[key]).mean() < 2


def test_the_expert_passes_and_the_summary_says_how_it_was_run(expert):
    summary = json.loads((expert.path / "summary.json").read_text())

    assert summary["average_length"] == 5
    assert summary["benchmark"]["version"] in ("calvin_env 797142c", "calvin_env 1431a46")
    assert summary["departures"] == ["6 of the 1000 chains", "TinyRenderer instead of EGL"]


@pytest.mark.parametrize("scene", "ABC")
def test_the_expert_works_in_the_training_scenes(scene, tmp_path):
    results = dtp.evaluate(Calvin(renderer="tiny", scenes=scene), "scripted", tmp_path, episodes=3, workers=1)

    assert results.chain_score.average >= 4


def test_calvins_own_rollout_in_a_fresh_environment_agrees(expert):
    official = Child(functools.partial(OfficialLoop, BLIND.checkout))

    for episode in (1, 5):
        rollout = expert.rollout(episode)
        solved, left, last = official.call("replay", episode, rollout.actions / [*UNIT, 0.5] - np.eye(7)[6])
        assert (solved, left) == (5, 0)
        np.testing.assert_array_equal(last, rollout.states[-1, :39])


def test_workers_ray_order_and_a_kill_do_not_change_the_episodes(policy, tmp_path):
    one = dtp.evaluate("calvin", policy, tmp_path / "one", episodes=3, workers=1)
    two = dtp.evaluate("calvin", policy, tmp_path / "two", episodes=3, workers=2)
    dtp.evaluate("calvin", policy, tmp_path / "ray", episodes=range(2, 3), ray="local")
    ray = dtp.evaluate("calvin", policy, tmp_path / "ray", episodes=3, ray="local")
    arguments = ["eval", "calvin", "--policy", policy, "--out", tmp_path / "killed", "--chains", "0:3", "--workers", 1]
    with subprocess.Popen(command(*arguments)) as process:
        wait_for(lambda: list(tmp_path.glob("killed/episodes/*.npz")), process)
        process.kill()
    assert not dtp.load_results(tmp_path / "killed").complete
    killed = dtp.evaluate("calvin", policy, tmp_path / "killed", episodes=3, workers=1)

    assert trajectories(one) == trajectories(two) == trajectories(ray) == trajectories(killed)
    assert one.settings["benchmark"]["settings"]["action_frame"] == "tool"
    assert one.training == "trained in scenes: C, scripted data (not comparable with the leaderboard)"
    assert one.summary["renderer"].startswith("EGL on ")


@pytest.mark.parametrize("frame", ["world", "tool"])
def test_converted_demonstrations_still_succeed_open_loop(expert, tmp_path, frame):
    annotations, recordings, start = [], [], 0
    pictures = {key: value for key, value in small_pictures(0).items() if key != "rgb_tactile"}
    for outcome in expert.episodes:
        # A person goes on for a moment after the oracle is content, and so does the recording.
        robot, task = expert.rollout(outcome["episode"]).states[:, :15], outcome["tasks"][0]
        for step in range(length := task["steps"] + 8):
            write_frame(tmp_path / "archive" / "training", start + step, robot[step], robot[step + 1], pictures)
        recordings.append((start, start + length - 1))
        annotations.append((*recordings[-1], task["name"], task["instruction"]))
        start += length
    write_split(tmp_path / "archive" / "training", recordings, annotations, {"D": (0, start)})
    convert(tmp_path / "archive", tmp_path / "shards", action_frame=frame, workers=1)
    normaliser = ShardDataModule(str(tmp_path / "shards")).sources[0].actions
    simulator = Calvin(renderer="tiny", action_frame=frame).simulator()

    for number, episode in enumerate(read_episodes(tmp_path / "shards")):
        simulator.begin(simulator.reset(0, number)[0])
        actions = normaliser.unnormalise(normaliser.normalise(episode.actions))
        assert any(simulator.step(action.astype(float)) for action in actions), episode.metadata


def test_without_egl_it_says_what_to_install_and_does_not_fall_back(tmp_path, monkeypatch):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", str(tmp_path / "none.json"))

    with pytest.raises(InputError, match=r"(?s)EGL cannot start.*apt install"):
        dtp.evaluate("calvin", "scripted", tmp_path / "results", episodes=1)
    assert not (tmp_path / "results").exists()


def test_the_papers_protocol_is_held_to(policy, tmp_path):
    benchmark = Calvin(protocol="paper")
    message = "fixes execute at 1" if benchmark.checkout.version == "1431a46" else "git checkout 1431a46"

    with pytest.raises(InputError, match=message):
        dtp.evaluate(benchmark, policy, tmp_path, episodes=1, execute=5)
