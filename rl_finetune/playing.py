"""Plays seeded episodes without exploring: the best point, and the mean of the final draw."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from datamodules.order import mix
from dtp.evaluation.scores import Score
from rl_finetune.envs.task import Outcome, Player, Task
from rl_finetune.networks.agent import Agent

BATCH = 20
"""Episodes that are played together. Episode n is always in batch n // BATCH, so its rounding is always the same."""

_EVALUATION = 100


def episode_seed(seed: int, episode: int) -> int:
    """Above 2^32, where no training episode's seed is."""
    return mix(seed, _EVALUATION, episode) | 1 << 32


def play(agent: Agent, task: Task, seed: int, episodes: range, threads: Executor) -> Iterator[list[Outcome]]:
    """Yields the outcomes in order, a batch at a time."""
    players = [Player(task) for _ in episodes[:BATCH]]
    try:
        for start in range(0, len(episodes), BATCH):
            seeds = [episode_seed(seed, episode) for episode in episodes[start : start + BATCH]]
            yield _play_together(agent, players[: len(seeds)], seeds, threads)
    finally:
        for player in players:
            player.env.close()


def _play_together(agent: Agent, players: list[Player], seeds: list[int], threads: Executor) -> list[Outcome]:
    randoms = [np.random.default_rng(mix(seed)) for seed in seeds]
    observations = np.stack(list(threads.map(Player.begin, players, seeds)))
    outcomes: dict[int, Outcome] = {}
    while playing := [slot for slot in range(len(players)) if slot not in outcomes]:
        noise = np.stack([agent.noise(randoms[slot], explore=False) for slot in playing])
        motions, values = agent.propose(observations[playing], noise)
        points = values.argmax(1)
        chosen = motions[np.arange(len(playing)), points]
        steps = threads.map(Player.step, [players[slot] for slot in playing], points, chosen)
        for slot, step in zip(playing, steps, strict=True):
            if step.outcome:
                outcomes[slot] = step.outcome
            else:
                observations[slot] = step.observation
    return [outcomes[slot] for slot in range(len(players))]


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """A diverged episode counts as a failure. A task that never reports success has no success rate."""
    summary = {
        "mean_return": float(np.mean([outcome.total_reward for outcome in outcomes])),
        "mean_steps": float(np.mean([outcome.steps for outcome in outcomes])),
        "diverged": sum(outcome.diverged for outcome in outcomes),
    }
    if all(outcome.success is None for outcome in outcomes):
        return summary
    return Score(sum(bool(outcome.success) for outcome in outcomes), len(outcomes)).plain() | summary
