import numpy as np
import pytest
import torch

import rl_finetune
from rl_finetune.algorithms import ALGORITHMS
from rl_finetune.envs.config import TaskConfig
from rl_finetune.envs.objects import load_objects
from rl_finetune.envs.simple import SimpleEnv
from rl_finetune.module import ActorCritic
from rl_finetune.networks.agent import Agent
from rl_finetune.networks.config import EncoderConfig, NetworkConfig
from rl_finetune.observations import CloudFormat
from rl_finetune.replay import Transitions
from rl_finetune.settings import LearningConfig

SMALL = NetworkConfig(
    encoder=EncoderConfig(width=8, ratios=(0.4, 0.4), radii=(0.5, 0.9), neighbours=5), hidden=(16, 16)
)
SMALL_CLOUDS = CloudFormat(12, 12, SMALL.encoder)
QUICK = {
    "trainer.max_steps": 48,
    "trainer.accelerator": "cpu",
    "trainer.log_every_n_steps": 8,
    "experience.environments": 4,
    "experience.warmup_steps": 16,
    "experience.batch_size": 8,
    "evaluation.episodes": 2,
    "checkpoint_every": 16,
}


def quick_options(run, **overrides):
    """Write overrides with `__` for the dots."""
    return (
        {"trainer.default_root_dir": run} | QUICK | {key.replace("__", "."): value for key, value in overrides.items()}
    )


def fit(run, preset="simple", **overrides):
    return rl_finetune.fit(preset, overrides=quick_options(run, **overrides))


def random_transitions(count=4, seed=0):
    env, random = (
        SimpleEnv(TaskConfig(name="simple", object_points=12, background_points=12)),
        np.random.default_rng(seed),
    )
    before, after, points, motions, rewards = (
        [],
        [],
        random.integers(12, size=count),
        random.uniform(-1, 1, (count, 3)),
        [],
    )
    cloud, _ = env.reset(seed=seed)
    for point, motion in zip(points, motions, strict=True):
        before.append(SMALL_CLOUDS.pack(cloud))
        cloud, reward, *_ = env.step({"point": point, "motion": motion})
        after.append(SMALL_CLOUDS.pack(cloud))
        rewards.append(reward)
    ended = np.arange(count) == 1
    return Transitions(np.stack(before), points, np.float32(motions), np.float32(rewards), ended, np.stack(after))


def make_learner(algorithm, value_range=None, device="cpu", **learning):
    torch.manual_seed(0)
    agent = Agent(ALGORITHMS[algorithm], SMALL_CLOUDS, 3, SMALL)
    learner = ActorCritic(agent, LearningConfig(**learning), value_range).to(device)
    learner.configure_optimizers()
    return learner


@pytest.fixture(scope="session")
def cube():
    return load_objects(TaskConfig(object="cube"))


@pytest.fixture(scope="session")
def bottle():
    return load_objects(TaskConfig(object="bottle"))
