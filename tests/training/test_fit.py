import csv
import logging
import shutil

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dtp
from datamodules import InputError, convert
from dtp.policy.saved import SavedPolicy
from dtp.training.commands import Job
from tests.conftest import fit, shared
from tests.generated import counting_episode, write_shards
from tests.training.recorder import PoisonAt, callback

NOISY = {
    "model__augmentation__enabled": True,
    "model__network__trunk__attention_dropout": 0.1,
    "model__network__text": {
        "class_path": "ClipText",
        "init_args": {"pretrained": None, "width": 32, "layers": 1, "heads": 2},
    },
}


def digest(source):
    return SavedPolicy.read(source).digest


def logged(run, name):
    with (run / "metrics.csv").open() as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


def validate(*arguments):
    return Job("validate", [str(argument) for argument in arguments]).validate()


def test_the_tiny_preset_fits_real_bridge_episodes(tmp_path):
    convert(shared("open-x/rlds/bridge_dataset"), tmp_path / "shards", workers=1)
    run = dtp.fit("tiny", overrides={"data.root": tmp_path / "shards", "trainer.default_root_dir": tmp_path / "run"})

    scores = validate("--config", run / "config.yaml", "--data.validation_split", "training")["bridge_orig"]

    assert scores["action_error"] < scores["mean_action_error"] / 5


def test_training_learns_generated_episodes(shards, tmp_path):
    fit(
        shards,
        tmp_path,
        trainer__max_steps=400,
        model__optimizer__decay_steps=400,
        data__clip_windows=1,
        data__validation_split="training",
    )

    assert logged(tmp_path, "val/action_error")[-1][1] < 0.6 * logged(tmp_path, "val/mean_action_error")[-1][1]


def test_a_run_logs_to_csv_and_tensorboard_and_validate_agrees(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()

    for name in (
        "train/loss",
        "train/loss/counting",
        "share/counting",
        "speed/windows_per_second",
        "speed/data_wait_seconds",
    ):
        assert [step for step, value in logged(run, name) if value > 0] == [2, 4, 6, 8]
        assert [event.step for event in events.Scalars(name)] == [2, 4, 6, 8]
    assert logged(run, "val/action_error") == [
        (8, validate("--config", run / "config.yaml")["counting"]["action_error"])
    ]


def test_a_resumed_run_equals_an_uninterrupted_one_bit_for_bit_logs_included(shards, tmp_path, caplog):
    options = NOISY | {"checkpoints__every": 4, "trainer__val_check_interval": 3, "trainer__accumulate_grad_batches": 2}
    whole = fit(shards, tmp_path / "whole", trainer__max_steps=10, **options)
    resumed = fit(shards, tmp_path / "resumed", trainer__max_steps=7, **options)
    last = resumed / "checkpoints" / "last.ckpt"
    last.resolve().write_bytes(b"damaged")
    with pytest.raises(InputError, match=r"delete .*step-00000007\.ckpt"):
        fit(shards, resumed, **options)
    last.resolve().unlink()
    caplog.set_level(logging.INFO, "dtp")

    fit(shutil.copytree(shards, tmp_path / "moved"), resumed, trainer__max_steps=10, data__workers=1, **options)

    assert "Continuing from step 4" in caplog.text
    assert digest(resumed) == digest(whole)
    assert [step for step, _ in logged(whole, "val/loss")] == [3, 6, 9, 10]
    for name in ("train/loss", "val/action_error"):
        assert logged(resumed, name) == logged(whole, name)


def test_accumulation_does_not_change_the_update(shards, tmp_path):
    options = {"trainer__max_steps": 4, "model__augmentation__enabled": True}
    runs = [fit(shards, tmp_path / str(size), data__device_batch_size=size, **options) for size in (16, 4)]

    np.testing.assert_allclose(*(logged(run, "train/loss") for run in runs), rtol=1e-4)
    np.testing.assert_allclose(*(logged(run, "val/loss") for run in runs), rtol=1e-4)


def test_checkpoints_are_bounded_and_milestones_hold_weights_only(shards, tmp_path):
    fit(shards, tmp_path, checkpoints__every=1, checkpoints__keep=2, checkpoints__milestone_every=3)

    assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == [
        "last.ckpt",
        "step-00000007.ckpt",
        "step-00000008.ckpt",
    ]
    milestones = sorted(tmp_path.glob("milestones/*"))
    assert [SavedPolicy.read(path).step for path in milestones] == [3, 6]
    with pytest.raises(InputError, match="holds weights only"):
        fit(shards, tmp_path / "branch", ckpt_path=milestones[0])


def test_a_non_finite_loss_stops_the_run_and_keeps_the_good_checkpoint(shards, tmp_path):
    poisoned = {"trainer__callbacks": [callback(PoisonAt, step=4)], "trainer__log_every_n_steps": 100}

    with pytest.raises(InputError, match="loss is no longer finite"):
        fit(shards, tmp_path, checkpoints__every=2, checkpoints__keep=1, **poisoned)

    saved = SavedPolicy.read(tmp_path)
    assert saved.step == 4
    assert all(tensor.isfinite().all() for tensor in saved.weights.values())


def test_a_change_that_would_alter_the_result_is_refused_by_name(shards, run, tabletop_run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", symlinks=True)
    write_shards(tmp_path / "other", [counting_episode(0, 5)])

    with pytest.raises(InputError, match=r"model\.optimizer\.lr: was .*, now 0\.5"):
        fit(shards, copy, model__optimizer__lr=0.5, trainer__max_steps=9)
    with pytest.raises(InputError, match=r"data\.shards\.counting: was"):
        fit(tmp_path / "other", copy)
    with pytest.raises(InputError, match="began from scratch"):
        fit(shards, copy, init_from=tabletop_run)
    assert digest(fit(shards, copy)) == digest(run)


def test_a_copied_runs_config_acts_on_the_copy(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy", symlinks=True)

    dtp.fit(copy / "config.yaml", overrides={"trainer.max_steps": 9})

    assert (SavedPolicy.read(run).step, SavedPolicy.read(copy).step) == (8, 9)


def test_a_branch_keeps_the_optimiser_and_the_position_and_follows_its_own_config(shards, tmp_path):
    trunk = fit(shards, tmp_path / "trunk", checkpoints__every=4)
    earlier = trunk / "checkpoints" / "step-00000004.ckpt"

    same = fit(shards, tmp_path / "same", ckpt_path=earlier)
    slower = fit(
        shards,
        tmp_path / "slower",
        ckpt_path=earlier,
        model__optimizer__lr=1e-5,
        model__optimizer__warmup_steps=0,
        model__optimizer__decay_steps=None,
    )

    assert digest(same) == digest(trunk) != digest(slower)
    assert logged(slower, "train/lr") == [(6, 1e-5), (8, 1e-5)]
    earlier.unlink()
    assert SavedPolicy.read(fit(shards, same, ckpt_path=earlier, trainer__max_steps=9)).step == 9


def test_init_from_takes_weights_alone_and_says_what_changed(run, tabletop_shards, tmp_path, caplog):
    changes = {
        "data__window__cameras": ["primary", "wrist"],
        "data__window__horizon": 2,
        "model__network__head__betas": "linear",
    }
    caplog.set_level(logging.INFO, "dtp")

    fit(tabletop_shards, tmp_path, init_from=run, trainer__max_steps=1, model__optimizer__lr=1e-12, **changes)

    before, after = SavedPolicy.read(run), SavedPolicy.read(tmp_path)
    kept = before.weights.keys() - {"head.embed.steps"}  # One for each action of the chunk.
    assert (after.step, list(after.spec.embodiments)) == (1, ["tabletop"])
    torch.testing.assert_close(*({name: each.weights[name] for name in kept} for each in (before, after)))
    for line in (
        "Loaded: text",
        "Copied: vision.wrist, from vision.primary",
        "New: qformer",
        "window.horizon: was",
        'betas: was "cosine", now "linear"',
        "those of tabletop replace",
    ):
        assert line in caplog.text
    with pytest.raises(InputError, match=r"trunk\.width: was 64, now 32"):
        fit(tabletop_shards, tmp_path / "narrow", init_from=run, model__network__trunk__width=32)


def test_an_overlong_instruction_is_refused_before_training_with_a_way_out(tmp_path):
    write_shards(tmp_path / "shards", [counting_episode(0, 5), counting_episode(1, 5, instruction="go " * 80)])

    with pytest.raises(InputError, match=r"counting: The instruction 'go go.*82 tokens.*max_instruction_bytes 239"):
        fit(tmp_path / "shards", tmp_path / "run")

    assert SavedPolicy.read(fit(tmp_path / "shards", tmp_path / "run", data__max_instruction_bytes=239)).step == 8


def test_rollouts_are_logged_select_the_best_and_leave_training_unchanged(tabletop_shards, tmp_path):
    rollouts = {"benchmark": "tests.evaluation.benchmarks.Lottery", "every": 2, "episodes": 16, "keep_best": True}
    options = {"model__network__head__steps": 1, "model__optimizer__warmup_steps": 0}

    watched = fit(tabletop_shards, tmp_path / "watched", rollouts=rollouts, **options)

    rates = logged(watched, "rollouts/success_rate")
    assert [step for step, _ in rates] == [2, 4, 6, 8]
    assert len({rate for _, rate in rates}) > 1
    assert SavedPolicy.read(watched).step == max(rates, key=lambda pair: pair[::-1])[0]
    assert digest(watched / "checkpoints" / "last.ckpt") == digest(fit(tabletop_shards, tmp_path / "plain", **options))
