import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import dtp
from tests.generated import counting_episode, write_shards

REPOSITORY = Path(__file__).parents[1]
SHARED = REPOSITORY.parent / "shared" / "data"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
# One thread here and in every command that a test starts, so that both round alike.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# A script's background job ignores Ctrl-C, and tests that send it would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)

QUICK = {
    "trainer.max_steps": 8,
    "trainer.accelerator": "cpu",
    "trainer.log_every_n_steps": 2,
    "data.batch_size": 16,
    "data.clip_windows": 4,
    "data.validation_windows": 16,
}


def shared(relative):
    if not (SHARED / relative).exists():
        pytest.skip(f"needs the real sample {relative}, which is not part of this repository")
    return SHARED / relative


def fit(shards, run, *configs, **overrides):
    """A few steps of the `tiny` preset. Write overrides with `__` for the dots."""
    named = {key.replace("__", "."): value for key, value in overrides.items()}
    return dtp.fit("tiny", *configs, overrides={"data.root": shards, "trainer.default_root_dir": run} | QUICK | named)


def command(*arguments):
    return [sys.executable, "-m", "dtp", *map(str, arguments)]


def run_command(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=280, **options)


def wait_for(condition, process=None, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, "the process ended too early"
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    views = ("primary", "wrist")
    episodes = [counting_episode(n, 3 + 2 * n, held_out=n >= 8, views=views) for n in range(10)]
    write_shards(folder, episodes, cameras={view: [1] for view in views})
    return folder


@pytest.fixture(scope="session")
def run(shards, tmp_path_factory):
    return fit(shards, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def tabletop_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tabletop")
    dtp.collect("tabletop", folder, episodes=24, image_size=32, workers=1)
    return folder


@pytest.fixture(scope="session")
def tabletop_run(tabletop_shards, tmp_path_factory):
    inputs = {"data__window__cameras": ["primary", "wrist"], "data__window__state": True}
    return fit(tabletop_shards, tmp_path_factory.mktemp("tabletop-run"), model__network__head__steps=2, **inputs)
