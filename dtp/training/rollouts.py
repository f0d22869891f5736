"""Closed-loop episodes during training, and the choice of the best checkpoint by their success."""

import gc
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from datamodules.errors import InputError, require_positive
from dtp.evaluation.play import default_batch_size, play
from dtp.evaluation.registry import find_benchmark
from dtp.evaluation.runner import fit_benchmark
from dtp.evaluation.scores import Score
from dtp.policy.folders import BEST
from dtp.policy.policy import Policy
from dtp.policy.saved import PolicySpec, SavedPolicy, checkpoint_header, read_torch_file
from dtp.training.module import PolicyModule
from dtp.training.monitor import TrainingMonitor, publish, step_is_over

log = logging.getLogger(__name__)

FIRST_EPISODE = 2**41
"""Apart from the demonstrations and from `dtp eval`, so that choosing a checkpoint cannot flatter its score."""


@dataclass(frozen=True, kw_only=True)
class RolloutConfig:
    benchmark: str | None = None
    """A benchmark's name or import path. Null runs no episodes."""
    every: int = 1000
    """Optimiser steps between rounds. There is also one at the end."""
    episodes: int = 30
    keep_best: bool = False
    """Saves the most successful weights as `best.ckpt`, which then stands for the run in `export` and `eval`."""

    def __post_init__(self) -> None:
        require_positive(self, "every", "episodes")
        if self.keep_best and self.benchmark is None:
            raise InputError("rollouts.keep_best needs rollouts.benchmark.")


class Rollouts(Callback):
    def __init__(self, config: RolloutConfig, spec: PolicySpec, run: Path, monitor: TrainingMonitor) -> None:
        self._config, self._spec, self._best, self._monitor = config, spec, run / BEST, monitor
        self._benchmark, self._dataset = fit_benchmark(spec, find_benchmark(str(config.benchmark)))
        self._benchmark.probe()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        due = trainer.global_step % self._config.every == 0 or trainer.global_step == trainer.max_steps
        if not (due and step_is_over(trainer, batch_idx)):
            return
        self._monitor.flush(trainer)
        rate = self._score(trainer, module) if trainer.is_global_zero else 0.0
        gc.collect()  # The policy's caches refer back to it, and it holds a copy of the weights on the device.
        publish(trainer, {"rollouts/success_rate": trainer.strategy.broadcast(rate)})
        self._monitor.skip_time()

    def _score(self, trainer: Trainer, module: LightningModule) -> float:
        config, step = self._config, trainer.global_step
        assert isinstance(module, PolicyModule)
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in module.policy_state().items()}
        checkpoint = {"dtp": checkpoint_header(self._spec), "state_dict": weights, "global_step": step}
        saved = SavedPolicy.from_checkpoint(checkpoint, f"step {step}")
        policy = Policy(saved, device=module.device, dataset=self._dataset, compile=False, trust=True)
        episodes = range(FIRST_EPISODE, FIRST_EPISODE + config.episodes)
        batch_size = default_batch_size(self._benchmark, policy, len(episodes))
        rollouts = play(self._benchmark, policy, episodes, seed=0, batch_size=batch_size, workers=None)
        score = Score.of(rollout.outcome() for rollout in rollouts)
        is_best = config.keep_best and (
            not self._best.exists() or score.rate >= read_torch_file(self._best)["success_rate"]
        )
        if is_best:
            trainer.strategy.checkpoint_io.save_checkpoint(checkpoint | {"success_rate": score.rate}, self._best)
        log.info(
            "Step %d: %d of %d episodes succeed%s", step, score.successes, score.attempts, ", the best so far" * is_best
        )
        return score.rate
