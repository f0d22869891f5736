"""`dtp-rl`'s environment, update and registration, on one core, beside the baselines of their own benchmarks."""

import functools
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import seconds
from benchmarks.rl_registration import seen_twice, with_open3d
from benchmarks.rl_updates import collect_batches, make_learner, paper_settings
from benchmarks.suite.case import Case, Timed, Work
from rl_finetune import estimate_goal_flow
from rl_finetune.envs.bin import BinEnv
from rl_finetune.envs.config import TaskConfig
from rl_finetune.envs.objects import load_objects
from rl_finetune.envs.poking import Poke
from tests.rl_finetune.plain import StepByStep


def poking(folder: Path, pokes: int, *, plain: bool = False) -> Work:
    """Resets are not timed. Only ours also observes."""
    config, random = TaskConfig(), np.random.default_rng(0)
    env = BinEnv(config, load_objects(config, None))

    def poke(seed: int) -> float:
        cloud, _ = env.reset(seed=seed)
        point, motion = int(random.integers(config.object_points)), random.uniform(-1, 1, 3)
        if plain:
            theirs = StepByStep(env.simulator.model, env.simulator.pose)
            return seconds(lambda: theirs.poke(cloud["points"][point], env.normals[point], motion))
        return seconds(lambda: env.step(Poke(point=point, motion=motion)))

    return lambda: Timed(pokes, sum(map(poke, range(pokes))))


def updating(folder: Path, batch: int, *, variant: str = "dtp") -> Work:
    """Four updates of the critic and one of the actor, at the paper's sizes."""
    settings = paper_settings("diff-hysac", batch)
    task = settings.make_task(None)
    learner = make_learner(settings, task, torch.device("cpu"), variant)
    batches = collect_batches(settings, task, make_learner(settings, task, torch.device("cpu"), "dtp"))[0]
    learner.training_step(batches[:1])
    return lambda: learner.training_step(batches)


def registering(folder: Path, pairs: int, *, peer: bool = False) -> Work:
    bodies, random = load_objects(TaskConfig(), None), np.random.default_rng(0)
    clouds = [seen_twice(bodies[number % len(bodies)], random)[0] for number in range(pairs)]
    method = functools.partial(with_open3d, tries=1) if peer else estimate_goal_flow
    method(*clouds[0])
    return lambda: [method(*pair) for pair in clouds]


CASES = [
    Case(
        "RL environment",
        "pokes",
        (5, 50),
        None,
        poking,
        "a step-by-step controller",
        functools.partial(poking, plain=True),
        True,
    ),
    Case(
        "RL update",
        "in a batch",
        (2, 20),
        None,
        updating,
        "torch-geometric's layers",
        functools.partial(updating, variant="plain"),
        True,
    ),
    Case(
        "registration", "pairs", (3, 30), None, registering, "Open3D", functools.partial(registering, peer=True), True
    ),
]
