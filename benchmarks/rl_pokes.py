"""The bin's pokes beside a step-by-step controller: python -m benchmarks.rl_pokes [--objects DIR]"""

import argparse
import functools

import numpy as np

from benchmarks.common import print_table, seconds, use_one_core
from rl_finetune.envs.bin import BinEnv
from rl_finetune.envs.config import TaskConfig
from rl_finetune.envs.poking import Poke
from rl_finetune.envs.task import Task
from rl_finetune.networks.config import EncoderConfig
from tests.rl_finetune.plain import StepByStep, compare_poke


def time_pokes(task: Task, count: int) -> None:
    env, random, rows = BinEnv(task.config, task.bodies), np.random.default_rng(0), []
    for seed in range(count):
        reset = seconds(functools.partial(env.reset, seed=seed))
        cloud, _ = env.reset(seed=seed)
        point, motion = int(random.integers(task.config.object_points)), random.uniform(-1, 1, 3)
        theirs = StepByStep(env.simulator.model, env.simulator.pose)
        slow = seconds(functools.partial(theirs.poke, cloud["points"][point], env.normals[point], motion))
        fast = seconds(functools.partial(env.step, Poke(point=point, motion=motion)))
        rows.append([slow, fast, seconds(functools.partial(task.observed.pack, cloud)), reset])
    names = ["step by step, no observation", "a poke and its observation", "packing it for the replay", "a reset"]
    means, medians = 1000 * np.mean(rows, 0), 1000 * np.median(rows, 0)
    print_table(["", "mean ms", "median ms"], list(zip(names, means.tolist(), medians.tolist(), strict=True)))


def compare_pokes(task: Task, count: int) -> None:
    env, rows = BinEnv(task.config, task.bodies), []
    for name, nudge in {"dtp": 0.0, "itself, started 1 micrometre away": 1e-6}.items():
        same, moved, apart = np.array([compare_poke(env, seed, nudge) for seed in range(count)]).T
        spread = (1000 * np.percentile(apart, [50, 90, 100])).tolist()
        rows.append([name, int(same.sum()), 1000 * float(np.median(moved)), *spread, int((apart < 0.001).sum())])
    header = [
        "step by step against",
        "same verdict",
        "median mm moved",
        "median mm apart",
        "90%",
        "most",
        "within 1 mm",
    ]
    print_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects")
    parser.add_argument("--pokes", type=int, default=100)
    options = parser.parse_args()
    use_one_core()
    task = Task(TaskConfig(), EncoderConfig(), options.objects)
    time_pokes(task, options.pokes)
    compare_pokes(task, options.pokes)


if __name__ == "__main__":
    main()
