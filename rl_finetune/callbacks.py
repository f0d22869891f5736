"""What happens around each round's updates: collecting, logging, evaluating and saving."""

import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from datamodules.text import progress
from dtp.policy.folders import LAST
from dtp.training.checkpoints import Preemption, log_interruption, stop_for_signal
from dtp.training.monitor import publish
from rl_finetune.collection import Collector, not_finite
from rl_finetune.config import EvaluationConfig
from rl_finetune.envs.task import Outcome, Task
from rl_finetune.module import ActorCritic
from rl_finetune.playing import play, summarise
from rl_finetune.replay import Transitions
from rl_finetune.runs import REPLAY
from rl_finetune.stepping import Metrics

log = logging.getLogger(__name__)


class RoundTrainer(Trainer):
    """Counts environment steps where Lightning counts optimiser steps: in logs, checkpoints and `max_steps`."""

    def __init__(self, collector: Collector, **options: Any) -> None:
        self._collector = collector
        super().__init__(**options)

    @property
    def global_step(self) -> int:
        return self._collector.steps


class Rounds:
    """The data loader: each round's batches, for ever."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    def __iter__(self) -> Iterator[list[Transitions]]:
        while True:
            yield self._collector.batches()

    def __len__(self) -> int:
        """Without a length, Lightning would read one round ahead."""
        return 2**31 - 1


class _Periodic(Callback):
    def __init__(self, collector: Collector, every: int) -> None:
        self._collector, self._every = collector, every

    def _is_due(self, trainer: Trainer) -> bool:
        """Whether the round that just ended passed a multiple of `every`, or was the last."""
        return self._collector.steps % self._every < self._collector.config.environments or trainer.should_stop


class Collection(_Periodic):
    """Starts the environments before a round's updates, gathers their steps after them, and reports."""

    def __init__(self, collector: Collector, learner: ActorCritic, every: int) -> None:
        super().__init__(collector, every)
        self._learner = learner
        self._outcomes: list[Outcome] = []
        self._metrics: Metrics = {}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._bar = progress(None, "Training", trainer.max_steps, unit="step", done=trainer.global_step)
        self._since, self._logged_step, self._waited = time.perf_counter(), trainer.global_step, 0.0

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._collector.send(self._learner.agent, self._learner.beta)
        torch.manual_seed(self._collector.update_seed)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        began = time.perf_counter()
        self._outcomes += self._collector.receive()
        self._waited += time.perf_counter() - began
        self._metrics |= outputs["metrics"]
        self._bar.update(self._collector.config.environments)
        trainer.should_stop |= trainer.global_step >= trainer.max_steps
        if self._is_due(trainer):
            self._report(trainer)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._bar.close()

    def _report(self, trainer: Trainer) -> None:
        metrics = {f"train/{name}": value.item() for name, value in self._metrics.items()}
        if not all(map(math.isfinite, metrics.values())):
            raise not_finite(trainer.global_step)
        if self._outcomes:
            metrics |= _scores("rollout", summarise(self._outcomes))
        seconds = time.perf_counter() - self._since
        metrics |= {
            "rollout/diverged": self._collector.diverged,
            "speed/steps_per_second": (trainer.global_step - self._logged_step) / seconds,
            "speed/environment_wait_share": self._waited / seconds,
        }
        publish(trainer, metrics)
        self._outcomes, self._logged_step, self._waited = [], trainer.global_step, 0.0
        self._since += seconds


class Evaluation(_Periodic):
    def __init__(
        self, collector: Collector, learner: ActorCritic, config: EvaluationConfig, task: Task, threads: Executor
    ) -> None:
        super().__init__(collector, config.every)
        self._agent, self._episodes, self._task, self._threads = learner.agent, config.episodes, task, threads
        self._from_the_start = learner.is_fine_tuning

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._is_due(trainer):
            self._evaluate(trainer)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._from_the_start and not trainer.global_step:
            self._evaluate(trainer)

    def _evaluate(self, trainer: Trainer) -> None:
        if not self._episodes:
            return
        batches = play(self._agent, self._task, 0, range(self._episodes), self._threads)
        summary = summarise([outcome for outcomes in batches for outcome in outcomes])
        publish(trainer, _scores("eval", summary) | {"eval/episodes": self._episodes})
        success = f"success {summary['success_rate']:.0%}, " if "success_rate" in summary else ""
        log.info("Step %d: %sreturn %.3f", trainer.global_step, success, summary["mean_return"])


class Saving(_Periodic):
    """Keeps one checkpoint and one replay. The replay's new rows go first, and the checkpoint commits them."""

    def __init__(self, collector: Collector, run: Path, every: int) -> None:
        super().__init__(collector, every)
        self._run, self._preemption, self._saved_step = run, Preemption(), collector.steps
        self._collected: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._preemption.listen()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        stopping = self._preemption.number
        if stopping or self._is_due(trainer):
            self._save(trainer, module)
        if stopping:
            stop_for_signal(stopping, trainer.global_step)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step != self._saved_step:  # Another callback stopped the run.
            self._save(trainer, module)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        log_interruption(exception)

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["collector"] = self._collected

    def _save(self, trainer: Trainer, module: LightningModule) -> None:
        if not all(parameter.isfinite().all() for parameter in module.parameters()):
            raise not_finite(trainer.global_step)
        for logger in trainer.loggers:
            logger.save()
        self._collected = self._collector.save(self._run / REPLAY)
        trainer.save_checkpoint(self._run / LAST, weights_only=False)
        self._collector.replay.prune(self._run / REPLAY)
        self._saved_step = trainer.global_step


def _scores(prefix: str, summary: dict[str, Any]) -> dict[str, float]:
    return {f"{prefix}/{key}": summary[key] for key in ("success_rate", "mean_return", "mean_steps") if key in summary}
