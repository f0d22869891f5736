import shutil
from concurrent.futures import ThreadPoolExecutor

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from dtp.configs import presets

import rl_finetune
from datamodules.errors import InputError
from rl_finetune.algorithms import ALGORITHMS
from rl_finetune.cli import main
from rl_finetune.collection import Collector
from rl_finetune.config import FitConfig
from rl_finetune.curves import _band, read_curves
from rl_finetune.demonstrations import Demonstrations
from rl_finetune.envs.bin import BinEnv
from rl_finetune.envs.config import TaskConfig
from rl_finetune.networks.actors import HEADS
from rl_finetune.networks.config import NetworkConfig
from rl_finetune.origin import Origin
from rl_finetune.sweep import FAMILY, Plan, _cells
from tests.conftest import REPOSITORY, files_in
from tests.rl_finetune.conftest import QUICK, fit, quick_options
from tests.rl_finetune.test_training import logged, weights


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    return rl_finetune.collect(["--config=simple"], tmp_path_factory.mktemp("demonstrations"), episodes=3, workers=1)


def pretrain(run, demonstrations, steps=16):
    options = quick_options(run, demonstrations=demonstrations, trainer__pretraining_steps=steps)
    return rl_finetune.pretrain("simple", overrides=options)


@pytest.fixture(scope="module")
def pretrained(demonstrations, tmp_path_factory):
    return pretrain(tmp_path_factory.mktemp("pretrained"), demonstrations)


def read(folder):
    return Demonstrations.read(folder, FitConfig(["--config=simple"]).settings.make_task())


def test_the_planner_goes_on_from_its_best_try_and_counts_every_try(demonstrations):
    shown = read(demonstrations)

    tries = shown.transitions.rewards.reshape(30, 6)
    assert shown.chosen.tolist() == (6 * np.arange(30) + tries.argmax(1)).tolist()
    assert shown.transitions.observations[6] == shown.transitions.next_observations[shown.chosen[0]]
    assert tries.max(1)[-1] > -0.05
    assert '"simulator_steps": 180' in (demonstrations / "dtp.json").read_text()


def test_collecting_continues_to_the_same_pokes_on_any_threads(demonstrations, tmp_path):
    rl_finetune.collect(["--config=simple"], tmp_path, episodes=1, workers=1)
    main(["collect", "--config", "simple", "--out", str(tmp_path), "--episodes", "3", "--workers", "2"])

    assert read(tmp_path).digest == read(demonstrations).digest


def test_a_branch_of_the_bin_leaves_it_alone_and_would_have_been_it(cube):
    env = BinEnv(TaskConfig(object_points=16, background_points=4), cube)
    env.reset(seed=0)
    poke = {"point": 0, "motion": -env.normals[0]}

    tried, real = env.branch().step(poke), env.step(poke)

    np.testing.assert_array_equal(tried[0]["points"], real[0]["points"])
    assert tried[1] == real[1]


def test_a_trained_run_can_demonstrate(pretrained, tmp_path):
    shown = read(rl_finetune.collect(pretrained, tmp_path, episodes=1, workers=1))

    assert shown.chosen.tolist() == list(range(10))


@pytest.mark.parametrize("name", [name for name, algorithm in ALGORITHMS.items() if algorithm.hybrid])
def test_each_head_learns_to_sample_the_motion_that_it_imitates(name):
    torch.manual_seed(0)
    config = NetworkConfig(hidden=(32, 32), denoising_steps=3, denoiser_activation="relu")
    head = HEADS[ALGORITHMS[name].head](2, 2, config, ALGORITHMS[name].soft)
    features = torch.eye(2).repeat(32, 1)[:, None]
    motions, adam = features @ torch.tensor([[0.7, -0.3], [-0.6, 0.4]]), torch.optim.Adam(head.parameters(), 0.01)
    for step in range(250):
        adam.param_groups[0]["lr"] = 0.02 * (1 - step / 250)
        adam.zero_grad()
        head.imitation_loss(features, motions).backward()
        adam.step()

    noise = torch.randn(head.draws, 64, 1, 2)
    noise[-1:] *= not ALGORITHMS[name].soft

    assert (head(features, noise).motion - motions).abs().mean() < 0.12


def test_pretraining_steps_no_environment_and_continues_bit_for_bit(demonstrations, pretrained, tmp_path):
    pretrain(tmp_path, demonstrations, 8)
    pretrain(tmp_path, demonstrations)

    torch.testing.assert_close(weights(tmp_path), weights(pretrained), rtol=0, atol=0)
    assert not list(pretrained.glob("replay/*"))
    with pytest.raises(InputError, match="is a pretraining"):
        fit(tmp_path, demonstrations=demonstrations)


def test_fine_tuning_starts_at_the_pretrained_score_and_takes_its_demonstrations(demonstrations, pretrained, tmp_path):
    fit(tmp_path, init_from=pretrained, trainer__max_steps=8)

    assert logged(tmp_path, "eval/mean_return")[0] == logged(pretrained, "eval/mean_return")[16]
    assert rl_finetune.load_run(tmp_path).demonstrations == str(demonstrations)
    assert 8 in logged(tmp_path, "train/critic_loss")


def test_fine_tuning_continues_after_its_origin_has_gone_and_its_demonstrations_have_grown(
    demonstrations, pretrained, tmp_path
):
    origin, shown = (
        shutil.copytree(pretrained, tmp_path / "origin"),
        shutil.copytree(demonstrations, tmp_path / "shown"),
    )
    for name, steps in [("whole", 16), ("stopped", 8)]:
        fit(tmp_path / name, init_from=origin, demonstrations=shown, trainer__max_steps=steps)
    shutil.rmtree(origin)
    rl_finetune.collect(["--config=simple"], shown, episodes=4, workers=1)

    rl_finetune.fit(tmp_path / "stopped" / "config.yaml", overrides={"trainer.max_steps": 16})

    torch.testing.assert_close(weights(tmp_path / "stopped"), weights(tmp_path / "whole"), rtol=0, atol=0)
    with pytest.raises(InputError, match="the same seed of one curve"):
        read_curves(tmp_path)


def test_half_of_each_batch_is_demonstrations(demonstrations):
    settings = FitConfig(["--config=simple"]).settings
    task, shown = settings.make_task(), read(demonstrations)
    with ThreadPoolExecutor(1) as threads:
        collector = Collector(task, settings.experience, 0, threads, Origin(demonstrations=shown))
        for _ in range(2):
            collector.send(settings.make_agent(task), 0.1)
            collector.receive()

    known = {motion.tobytes() for motion in shown.transitions.motions}
    assert [motion.tobytes() in known for motion in collector.batches()[0].motions] == [True] * 32 + [False] * 32


def test_what_does_not_fit_is_named(demonstrations, pretrained, tmp_path):
    with pytest.raises(InputError, match=r"(?s)algorithm: was diff-hysac, now hacman.*network\.hidden: was \[64, 64\]"):
        fit(tmp_path, init_from=pretrained, algorithm="hacman", network__hidden=[8])
    with pytest.raises(InputError, match=r"task\.object_points: was 16, now 20"):
        fit(tmp_path, demonstrations=demonstrations, task__object_points=20)
    with pytest.raises(InputError, match="--demonstrations DIR"):
        pretrain(tmp_path, None)
    assert not list(tmp_path.iterdir())


def test_a_sweep_estimates_trains_evaluates_continues_and_is_drawn(tmp_path, caplog):
    plan = {
        "tasks": ["simple"],
        "algorithms": ["diff-hysac"],
        "seeds": [0, 1],
        "vary": {"network.denoising_steps": [2, 3]},
    }
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan))
    out, quick = tmp_path / "sweep", QUICK | {"trainer.max_steps": 20}
    command = ["sweep", str(tmp_path / "plan.yaml"), f"--out={out}", "--episodes=1", "--workers=1"]
    command += [f"--{key}={value}" for key, value in quick.items()]

    with caplog.at_level("INFO", "rl_finetune"):
        main([*command, "--dry-run"])
    assert "In all, about" in caplog.text
    assert not out.exists()
    main(command)
    lost, kept = (out / "simple" / f"diff-hysac,denoising_steps={steps}" / "seed-1" for steps in (2, 3))
    before = files_in(kept), weights(lost)
    shutil.rmtree(lost)
    main(command)
    main(["plot", str(out), "--out", str(tmp_path / "curves.png")])

    assert files_in(kept) == before[0]
    torch.testing.assert_close(weights(lost), before[1], rtol=0, atol=0)
    assert (kept / "results" / "20-training" / "summary.json").exists()
    curves = read_curves(out)
    assert curves.groupby("label").run.nunique().to_dict() == {f"diff-hysac, denoising_steps={n}": 2 for n in (2, 3)}


def test_a_curves_band_covers_both_the_seeds_and_the_episodes():
    alike, apart = (pd.DataFrame({"success_rate": rates, "episodes": 100}) for rates in ([0.5] * 3, [0.4, 0.5, 0.6]))

    assert _band(alike) == pytest.approx((0.5, 0.4438, 0.5562), abs=1e-4)
    assert _band(apart) == pytest.approx((0.5, 0.2516, 0.7484), abs=1e-4)


@pytest.mark.parametrize(("name", "runs"), [("algorithms", 72), ("denoising-steps", 36)])
def test_the_papers_sweeps_name_real_presets_and_algorithms(name, runs, tmp_path):
    plan = Plan.parse(yaml.safe_load(presets(FAMILY)[name].read_text()), name)

    cells = _cells(plan, tmp_path, [])

    assert len(cells) == runs
    assert set(plan.tasks) <= presets("rl").keys()
    assert FitConfig(cells[-1].arguments).settings.algorithm == "con-hysac"


def test_the_notebook_shows_an_episode(pretrained, tmp_path, monkeypatch):
    shutil.copytree(pretrained, tmp_path / "demo-rl" / "run")
    monkeypatch.chdir(tmp_path / "demo-rl")
    names = {}

    for cell in nbformat.read(REPOSITORY / "notebooks" / "rl-episode.ipynb", 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, names)

    frames = names["figure"].frames
    drawn = {trace.name: trace for trace in frames[0].data}
    assert len(frames) == 10
    assert drawn["contact"].x[0] == drawn["object"].x[np.argmax(drawn["object"].marker.color)]
