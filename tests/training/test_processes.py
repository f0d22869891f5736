"""Real processes: DDP, two torchrun nodes, kill -9, and a scheduler's signals."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.conftest import QUICK, REPOSITORY, command, fit
from tests.training.recorder import RecordClips, SignalAt, callback, clips_by_step
from tests.training.test_fit import digest, logged


def arguments(shards, run, **overrides):
    named = (
        QUICK
        | {"data.root": shards, "trainer.default_root_dir": run}
        | {key.replace("__", "."): value for key, value in overrides.items()}
    )
    return [
        "fit",
        "--config=tiny",
        *(f"--{key}={json.dumps(value) if isinstance(value, list | dict) else value}" for key, value in named.items()),
    ]


def launch(words, **environment):
    return subprocess.Popen(words, cwd=REPOSITORY, start_new_session=True, env=os.environ | environment)


def finish(*processes):
    try:
        return [process.wait(200) for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def recording(folder):
    folder.mkdir(exist_ok=True)
    return callback(RecordClips, folder=str(folder))


@pytest.fixture(scope="module")
def alone(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return fit(shards, folder, trainer__callbacks=[recording(folder)])


def test_two_torchrun_nodes_see_the_batches_and_losses_of_one_process(shards, alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    own = arguments(shards, tmp_path, trainer__callbacks=[recording(tmp_path)])

    assert finish(*(launch([*torchrun, f"--node-rank={node}", "-m", "dtp", *own]) for node in (0, 1))) == [0, 0]

    assert len(list(tmp_path.glob("clips-*"))) == 2
    assert clips_by_step(tmp_path) == clips_by_step(alone)
    for name in ("train/loss", "val/action_error"):
        np.testing.assert_allclose(logged(tmp_path, name), logged(alone, name), rtol=1e-3)


def test_ddp_killed_and_resumed_in_one_process_sees_the_same_batches(shards, alone, tmp_path):
    killer = callback(SignalAt, step=5, name="SIGKILL", marker=str(tmp_path / "killed"))
    own = arguments(
        shards,
        tmp_path,
        trainer__devices=2,
        checkpoints__every=3,
        trainer__callbacks=[recording(tmp_path / "before"), killer],
    )
    assert finish(launch(command(*own))) == [-signal.SIGKILL]

    fit(shards, tmp_path, trainer__accumulate_grad_batches=4, trainer__callbacks=[recording(tmp_path / "after")])

    before, expected = clips_by_step(tmp_path / "before"), clips_by_step(alone)
    assert len(list(tmp_path.glob("before/clips-*"))) == 2
    assert [before[step] for step in range(5)] == [expected[step] for step in range(5)]
    assert clips_by_step(tmp_path / "after") == {step: expected[step] for step in range(3, 8)}


def test_three_processes_resume_bit_for_bit(shards, tmp_path):
    for run, steps in [("whole", 4), ("resumed", 2), ("resumed", 4)]:
        own = arguments(shards, tmp_path / run, trainer__devices=3, data__batch_size=12, trainer__max_steps=steps)
        assert finish(launch(command(*own))) == [0]

    assert digest(tmp_path / "resumed") == digest(tmp_path / "whole")


def test_sigterm_sigusr1_and_kill_9_end_in_the_same_weights_and_one_logged_run(shards, alone, tmp_path):
    stops = {"SIGTERM": 1, "SIGUSR1": 4, "SIGKILL": 7}
    signals = [callback(SignalAt, step=step, name=name, marker=str(tmp_path / name)) for name, step in stops.items()]
    wandb = {"class_path": "WandbLogger", "init_args": {"offline": True, "save_dir": str(tmp_path)}}
    own = command(*arguments(shards, tmp_path, trainer__callbacks=signals, trainer__logger=wandb, data__workers=1))
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

    for code, saved in [(128 + signal.SIGTERM, 2), (128 + signal.SIGUSR1, 5), (-signal.SIGKILL, 5), (0, 8)]:
        assert finish(launch(own, **quiet)) == [code]
        assert (tmp_path / "checkpoints" / "last.ckpt").resolve().name == f"step-{saved:08d}.ckpt"

    assert digest(tmp_path) == digest(alone)
    assert [step for step, _ in logged(tmp_path, "train/loss")] == [2, 4, 5, 6, 8]
    attempts = [path.name.rpartition("-")[2] for path in tmp_path.glob("wandb/offline-run-*")]
    assert len(attempts) == 4
    assert len(set(attempts)) == 1
