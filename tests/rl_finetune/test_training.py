import csv
import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import torch
from dtp.configs import presets
from pytorch_lightning import Callback

import rl_finetune
from datamodules.errors import InputError
from rl_finetune.cli import main
from rl_finetune.collection import Collector
from rl_finetune.config import FitConfig
from rl_finetune.envs.config import TaskConfig
from rl_finetune.envs.task import Player, Task
from rl_finetune.settings import ExperienceConfig
from tests.conftest import files_in
from tests.rl_finetune.conftest import QUICK, SMALL, fit, make_learner


class Interrupt(Callback):
    def __init__(self, step: int, number: int):
        self.step, self.number = step, number

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == self.step:
            if not self.number:
                raise RuntimeError("as good as killed")
            signal.raise_signal(self.number)


def interrupt(step, number=0):
    return [{"class_path": f"{__name__}.Interrupt", "init_args": {"step": step, "number": int(number)}}]


def weights(run):
    return torch.load(run / "checkpoints/last.ckpt", weights_only=True)["state_dict"]


def logged(run, column):
    with (run / "metrics.csv").open() as file:
        return {int(row["step"]): float(row[column]) for row in csv.DictReader(file) if row.get(column)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def bin_run(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("bin"), "cube-translation-small", trainer__max_steps=24, task__episode_steps=4)


def test_an_interrupted_run_ends_as_an_uninterrupted_one_whatever_the_workers(run, tmp_path):
    with pytest.raises(RuntimeError, match="killed"):
        fit(tmp_path, trainer__callbacks=interrupt(28))
    assert rl_finetune.load_run(tmp_path).step == 16
    with pytest.raises(SystemExit) as stopped:
        fit(tmp_path, trainer__callbacks=interrupt(32, signal.SIGTERM), workers=3)
    assert (stopped.value.code, rl_finetune.load_run(tmp_path).step) == (143, 36)
    fit(tmp_path, trainer__max_steps=40)
    main(["fit", "--config", str(tmp_path / "config.yaml"), "--trainer.max_steps", "48"])

    torch.testing.assert_close(weights(tmp_path), weights(run), rtol=0, atol=0)
    assert logged(tmp_path, "train/critic_loss") == logged(run, "train/critic_loss")
    assert list(logged(run, "train/critic_loss")) == [24, 32, 40, 48]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["last.ckpt"]


def test_the_bins_episodes_continue_where_the_checkpoint_left_them(bin_run, tmp_path):
    for steps in (20, 24):
        fit(
            tmp_path,
            "cube-translation-small",
            trainer__max_steps=steps,
            task__episode_steps=4,
            evaluation__episodes=0,
            workers=2,
        )
    torch.testing.assert_close(weights(tmp_path), weights(bin_run), rtol=0, atol=0)


def test_a_finished_run_is_left_alone_and_other_settings_are_refused_by_name(run):
    before = files_in(run)
    fit(run)
    with pytest.raises(InputError, match=r"(?s)algorithm: was \"diff-hysac\".*learning\.lr: was 0\.003, now 0\.1"):
        fit(run, learning__lr=0.1, algorithm="hacman")
    assert files_in(run) == before


def test_hacman_learns_to_push_the_cube_towards_the_goal(tmp_path):
    options = {"algorithm": "hacman", "trainer.max_steps": 3000, "trainer.default_root_dir": tmp_path}
    rl_finetune.fit("simple", overrides=options)
    assert logged(tmp_path, "eval/mean_return")[3000] > -3.5, "leaving the cube alone gives -7.07"


@pytest.mark.parametrize("algorithm", ["diffsac", "consac"])
def test_the_state_algorithms_train_and_evaluate_on_a_gymnasium_task(tmp_path, algorithm):
    trained = fit(tmp_path / "run", "pendulum", algorithm=algorithm, task__episode_steps=10)
    summary = rl_finetune.evaluate(trained, tmp_path / "results", episodes=2)

    assert summary["mean_return"] == pytest.approx(logged(trained, "eval/mean_return")[48])
    assert "success_rate" not in summary
    assert logged(trained, "train/alpha")[48] != pytest.approx(0.2, abs=1e-4)


def test_motions_are_stretched_to_a_gymnasium_tasks_bounds():
    player = Player(Task(TaskConfig(name="Pendulum-v1"), SMALL.encoder))
    player.begin(0)
    player.step(0, np.float32([-0.5]))
    assert player.env.unwrapped.last_u == -1


def test_the_motion_that_was_scored_is_the_one_executed():
    agent, proposals = make_learner("diff-hysac").agent, []
    task = Task(TaskConfig(name="simple", object_points=12, background_points=12), SMALL.encoder)
    propose = agent.propose
    agent.propose = lambda *given: proposals.append(propose(*given)) or proposals[-1]
    with ThreadPoolExecutor(1) as threads:
        collector = Collector(task, ExperienceConfig(environments=5, warmup_steps=5, random_contact=0), 0, threads)
        for _ in range(2):
            collector.send(agent, temperature=1e-12)
            collector.receive()

    ((motions, values),), rows = proposals, collector.replay.rows[5:10]
    assert np.array_equal(rows["point"], values.argmax(1))
    assert np.array_equal(rows["motion"], motions[range(5), rows["point"]])


def test_a_diverged_simulation_is_counted_and_reset_and_never_sampled(cube, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rl_finetune.envs.task.load_objects", lambda *_: cube)
    task = Task(TaskConfig(object_points=12, background_points=12), SMALL.encoder)
    with ThreadPoolExecutor(1) as threads:
        collector, outcomes = Collector(task, ExperienceConfig(environments=2), 0, threads), []
        for step in range(3):
            if step == 1:
                collector._players[0].env.simulator.data.qvel[6] = 1e12
                doomed = collector.replay.observation(collector._episodes[0].row).tobytes()
            collector.send(None, 1.0)
            outcomes += collector.receive()

    sampled = {each.tobytes() for each in collector.replay.sample(200, np.random.default_rng(0)).observations}
    assert (collector.diverged, len(sampled)) == (1, 5)
    assert doomed not in sampled
    assert [(outcome.diverged, outcome.success) for outcome in outcomes] == [(True, False)]
    assert not list(tmp_path.iterdir())


def test_a_gymnasium_tasks_nan_counts_as_a_divergence(tmp_path):
    def sometimes_nan():
        env = gymnasium.make("Pendulum-v1").unwrapped
        return gymnasium.wrappers.TransformReward(env, lambda reward: np.nan if env.last_u > 1 else reward)

    gymnasium.register("SometimesNan-v0", sometimes_nan, max_episode_steps=10)
    fit(tmp_path, "pendulum", task__name="SometimesNan-v0")

    assert logged(tmp_path, "rollout/diverged")[48] > 3
    assert np.isfinite(logged(tmp_path, "train/critic_loss")[48])


def test_a_gymnasium_mujoco_task_that_blows_up_is_noticed():
    player = Player(Task(TaskConfig(name="HalfCheetah-v5"), SMALL.encoder))
    player.begin(0)
    assert player.step(0, np.zeros(6)).outcome is None
    player.env.unwrapped.data.qvel[0] = 1e12
    assert player.step(0, np.zeros(6)).outcome.diverged


def test_networks_that_blow_up_stop_the_run_and_keep_the_checkpoint(tmp_path):
    with pytest.raises(InputError, match="no longer finite"):
        fit(tmp_path, learning__lr=1e30)
    assert all(weight.isfinite().all() for weight in weights(tmp_path).values())


def test_results_can_be_extended_and_equal_those_made_at_once(run, tmp_path):
    for out, episodes, workers in (("twice", 22, 1), ("twice", 25, 1), ("once", 25, 3)):
        main(["eval", str(run), f"--out={tmp_path / out}", f"--episodes={episodes}", f"--workers={workers}"])

    assert files_in(tmp_path / "twice") == files_in(tmp_path / "once")
    summary = json.loads((tmp_path / "once/summary.json").read_text())
    lines = [json.loads(line) for line in (tmp_path / "once/episodes.jsonl").read_text().splitlines()]
    assert [line["episode"] for line in lines] == list(range(25))
    assert summary["success_rate"] == np.mean([line["success"] for line in lines])
    assert summary["mean_return"] == pytest.approx(np.mean([line["total_reward"] for line in lines]))
    with pytest.raises(InputError, match="seed: was 0, now 1"):
        rl_finetune.evaluate(run, tmp_path / "once", episodes=25, seed=1)


def test_a_run_is_evaluated_on_another_split(bin_run, tmp_path):
    summary = rl_finetune.evaluate(bin_run, tmp_path, episodes=4, split="unseen_class")
    assert list(summary["by_object"]) == ["prism", "bracket"]
    assert sum(score["attempts"] for score in summary["by_object"].values()) == 4


def test_a_run_that_names_a_module_needs_trust(run, tmp_path):
    manifest = shutil.copytree(run, tmp_path / "run") / "dtp.json"
    manifest.write_text(manifest.read_text().replace('"simple"', '"elsewhere:Task-v0"'))
    with pytest.raises(InputError, match="--trust"):
        rl_finetune.evaluate(tmp_path / "run", tmp_path / "results")


def test_the_demo_leaves_a_run_results_and_a_picture(tmp_path):
    (tmp_path / "quick.yaml").write_text(json.dumps(QUICK))
    main(["demo", f"--out={tmp_path}", "--config=simple", f"--config={tmp_path / 'quick.yaml'}", "--episodes=2"])

    assert json.loads((tmp_path / "results/summary.json").read_text())["step"] == 48
    assert (tmp_path / "episode.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("simpel", {}, "Did you mean 'simple'"),
        ("simple", {"algorithm": "difhysac"}, "Did you mean 'diff-hysac'"),
        ("simple", {"algorithm": "diffsac"}, "Choose an --algorithm from hacman"),
        ("pendulum", {"algorithm": "hacman"}, "from diffsac, consac"),
        ("pendulum", {"task__name": "CartPole-v1"}, "must be boxes"),
        ("pendulum", {"task__name": "Pendulun-v1"}, "Pendulum"),
        ("simple", {"learning__gama": 0.5}, "Did you mean 'learning.gamma'"),
        ("simple", {"learning__lr": -1}, "lr of LearningConfig must be above 0"),
        ("simple", {"objects": "somewhere"}, "Only the bin task"),
        ("all-6d", {}, "--objects DIR"),
        ("cube-6d", {"objects": "nowhere"}, "is not a folder"),
    ],
)
def test_a_mistake_is_explained_before_anything_is_written(tmp_path, preset, overrides, message):
    with pytest.raises(InputError, match=message):
        fit(tmp_path / "run", preset, **overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("objects", ["all", "cube"])
@pytest.mark.parametrize("goal", ["6d", "translation"])
def test_the_papers_presets_have_its_hyperparameters(objects, goal):
    config = FitConfig(["--config", f"{objects}-{goal}"])
    task, experience, learning = config.settings.task, config.settings.experience, config.settings.learning

    assert f"{objects}-{goal}" in presets("rl")
    assert (task.goal, task.start, task.object_points, task.background_points) == (goal, "stable", 400, 400)
    assert config.trainer.max_steps == {"all": 200_000, "cube": 150_000}[objects]
    assert (experience.warmup_steps, experience.batch_size, experience.updates_per_step) == (2000, 64, 2)
    assert (learning.lr, learning.gamma, learning.actor_every, learning.clamp_targets) == (1e-4, 0.99, 4, True)
    assert [make_learner(name).beta for name in ("hacman", "hysac")] == [0.1, 0.01]


def test_help_imports_nothing_heavy_and_a_missing_extra_is_one_line():
    code = """import sys, rl_finetune.cli as cli
cli.main([])
assert not {"torch", "numpy", "gymnasium"} & set(sys.modules)
sys.modules["gymnasium"], sys.argv = None, ["dtp-rl", "fit"]
cli.run()"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)

    assert "preview" in result.stdout
    assert result.stderr == "Error: This needs gymnasium. In the dtp checkout, run: pip install '.[rl]'\n"
