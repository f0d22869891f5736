"""Timing, and data of realistic weight to time with."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from tensorflow_datasets.core import features

from datamodules.executor import available_cores
from datamodules.text import table
from dtp.policy.saved import SavedPolicy
from dtp.training.commands import Job
from dtp.training.config import as_arguments
from tests.generated import encode_image, make_schema, photo, random_episode, tensor, write_rlds


def use_one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)


def hardware(device: str = "cpu") -> str:
    names = [line.split(": ")[1] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    processor = f"{(names or [platform.machine()])[0]}, cores in use: {available_cores()}"
    return f"{torch.cuda.get_device_name() if device == 'cuda' else processor}; torch {torch.__version__}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], device: str = "cpu") -> None:
    print(f"\n{hardware(device)}\n{table(header, rows)}", flush=True)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def median_seconds(calls: Mapping[str, Callable[[], object]], repeats: int, warmup: int = 1) -> dict[str, float]:
    """The calls take turns, so that a change in the machine's load falls on all alike."""
    rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(warmup + repeats)]
    return {name: statistics.median(each[name] for each in rounds[warmup:]) for name in calls}


RECIPE = """
generated:
  robot: none
  control_hz: 5
  cameras: {primary: observation/image}
  instruction: language_instruction
  action: [{key: action}]
  state: [{key: observation/state}]
"""


def write_source(
    folder: Path, *, files: int, episodes: int, shape: tuple[int, int] = (256, 256), kind: str = "JPEG"
) -> Path:
    """An RLDS dataset like Bridge, with one camera and 20 to 50 steps an episode. Its recipe is `recipe.yaml` in it."""
    image = features.Image(shape=(*shape, 3), encoding_format=kind.lower())
    fields = {"action": tensor(7), "observation/state": tensor(7), "language_embedding": tensor(512)}
    schema = make_schema(fields | {"language_instruction": features.Text(), "observation/image": image})
    frames, random = [encode_image(photo(shape, seed), kind) for seed in range(50)], np.random.default_rng(0)
    one_file = []
    for number in range(episodes):
        length = int(random.integers(20, 51))
        texts = [f"put the {'small ' * (number % 8)}carrot number {number} on the plate"] * length
        one_file.append(
            random_episode(schema, length, number, language_instruction=texts, **{"observation/image": frames[:length]})
        )
    write_rlds(folder, schema, {"train": [one_file] * files}, "generated")
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder


def write_untrained(configs: Sequence[str], overrides: Mapping[str, object], out: Path) -> Path:
    """A policy with random weights."""
    job = Job("fit", as_arguments(configs, overrides))
    job.module.build(job.data)
    SavedPolicy(job.module.spec, job.module.network.state_dict(), "untrained").write(out)
    return out
