"""Gathers experience in rounds: every environment takes one step, on threads, while the networks learn.

MuJoCo releases the interpreter's lock, so threads overlap as processes would, and share one copy of each scene.
A round's updates see only earlier rounds, so no result depends on the number of threads or on their timing.
"""

from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.errors import InputError
from datamodules.order import mix
from rl_finetune.envs.task import Outcome, Player, Step, Task
from rl_finetune.networks.agent import Agent
from rl_finetune.observations import Records
from rl_finetune.origin import Origin
from rl_finetune.replay import Replay, Transitions
from rl_finetune.settings import ExperienceConfig

_EPISODES, _ACTING, _SAMPLING, _UPDATING = range(4)


def not_finite(step: int) -> InputError:
    return InputError(
        f"Training stopped at step {step}: the networks are no longer finite. No checkpoint was overwritten. "
        "Try a lower --learning.lr in a new folder."
    )


@dataclass
class _Episode:
    """One in progress. Its number and its actions are enough to play it up to here again."""

    number: int
    row: int
    actions: list[tuple[int, list[float]]] = field(default_factory=list)


class Collector:
    def __init__(
        self, task: Task, config: ExperienceConfig, seed: int, threads: Executor, origin: Origin | None = None
    ) -> None:
        self.config, self._task, self._seed, self._threads = config, task, seed, threads
        self.replay = Replay(task.observed.dtype, task.motion_size, config.capacity, task.episode_steps)
        self.steps = self.diverged = 0
        self.demonstrations = origin.demonstrations if origin else None
        self._warmup_steps = 0 if self.demonstrations else config.warmup_steps
        self._random_steps = 0 if origin and origin.digest else self._warmup_steps
        self._players = [Player(task) for _ in range(config.environments)]
        self._episodes: list[_Episode] = []
        self._under_way: list[Future[tuple[Step, Records | None]]] = []

    def batches(self) -> list[Transitions]:
        """What this round learns from."""
        config, learned = self.config, self.steps - self._warmup_steps
        if learned < 0:
            return []
        count = int((learned + config.environments) * config.updates_per_step) - int(learned * config.updates_per_step)
        random = self._sampling()
        return [self._batch(random) for _ in range(count)]

    def _batch(self, random: np.random.Generator) -> Transitions:
        size = self.config.batch_size
        if self.demonstrations is None:
            return self.replay.sample(size, random)
        own = min(self.steps, round(size * (1 - self.config.demonstration_share)))
        shown = self.demonstrations.sample(size - own, random)
        return Transitions.join([shown, self.replay.sample(own, random)]) if own else shown

    def _sampling(self) -> np.random.Generator:
        return self._random(_SAMPLING)

    @property
    def update_seed(self) -> int:
        """For the noise in this round's updates."""
        return mix(self._seed, _UPDATING, self.steps)

    def send(self, agent: Agent, temperature: float) -> None:
        """Chooses the round's actions, and starts the environments on them."""
        if not self._episodes:
            firsts = self._threads.map(self._begin, range(len(self._players)))
            self._episodes = [_Episode(number, self.replay.add(first)) for number, first in enumerate(firsts)]
        for episode, point, motion in zip(self._episodes, *self._explore(agent, temperature), strict=True):
            episode.actions.append((int(point), motion.tolist()))
        self._under_way = [self._threads.submit(self._step, episode) for episode in self._episodes]

    def receive(self) -> list[Outcome]:
        """Waits for the round's steps and stores them. Returns the episodes that ended."""
        outcomes = []
        for slot, (episode, future) in enumerate(zip(self._episodes, self._under_way, strict=True)):
            step, first = future.result()
            if step.outcome and step.outcome.diverged:
                self.diverged += 1
            else:
                episode.row = self.replay.complete(episode.row, *_last(episode), step.reward, step.observation)
            if step.outcome and first is not None:
                outcomes.append(step.outcome)
                self._episodes[slot] = _Episode(episode.number + len(self._players), self.replay.add(first))
        self.steps += len(self._players)
        return outcomes

    def save(self, folder: Path) -> dict[str, Any]:
        """Between rounds."""
        episodes = [vars(episode) for episode in self._episodes]
        return {
            "steps": self.steps,
            "diverged": self.diverged,
            "episodes": episodes,
            "replay": self.replay.save(folder),
        }

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        self.steps, self.diverged = state["steps"], state["diverged"]
        self.replay.load(folder, state["replay"])
        self._episodes = [_Episode(**episode) for episode in state["episodes"]]
        for episode, seen in zip(self._episodes, self._threads.map(self._catch_up, self._episodes), strict=True):
            if seen is None or seen.tobytes() != self.replay.observation(episode.row).tobytes():
                # Another kind of CPU, or a task that is not deterministic. The episode starts over.
                episode.row, episode.actions = self.replay.add(self._begin(episode.number)), []

    def close(self) -> None:
        for player in self._players:
            player.env.close()

    def _explore(self, agent: Agent, temperature: float) -> tuple[np.ndarray, np.ndarray]:
        random, count = self._random(_ACTING), len(self._players)
        uniform = random.integers(self._task.observed.candidates, size=count)
        if self.steps < self._random_steps:
            return uniform, random.uniform(-1, 1, (count, self._task.motion_size)).astype(np.float32)
        observations = np.stack([self.replay.observation(episode.row) for episode in self._episodes])
        motions, values = agent.propose(observations, np.stack([agent.noise(random, explore=True) for _ in uniform]))
        if not (np.isfinite(motions).all() and np.isfinite(values).all()):
            raise not_finite(self.steps)
        drawn = (values / temperature + random.gumbel(size=values.shape)).argmax(1)  # A draw from the softmax.
        points = np.where(random.random(count) < self.config.random_contact, uniform, drawn)
        chosen, deviation = motions[np.arange(count), points], 0 if agent.algorithm.soft else self.config.motion_noise
        return points, (chosen + deviation * random.standard_normal(chosen.shape, np.float32)).clip(-1, 1)

    def _random(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng(mix(self._seed, purpose, self.steps))

    def _player(self, number: int) -> Player:
        return self._players[number % len(self._players)]

    def _begin(self, number: int) -> Records:
        return self._player(number).begin(mix(self._seed, _EPISODES, number) % 2**32)

    def _step(self, episode: _Episode) -> tuple[Step, Records | None]:
        step = self._player(episode.number).step(*_last(episode))
        return step, self._begin(episode.number + len(self._players)) if step.outcome else None

    def _catch_up(self, episode: _Episode) -> Records | None:
        seen: Records | None = self._begin(episode.number)
        for point, motion in episode.actions:
            seen, _, outcome = self._player(episode.number).step(point, np.array(motion, np.float32))
            if outcome:
                return None
        return seen


def _last(episode: _Episode) -> tuple[int, np.ndarray]:
    point, motion = episode.actions[-1]
    return point, np.array(motion, np.float32)
