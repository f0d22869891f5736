"""Measures a run and reports it: to the loggers, and as progress on the terminal."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from datamodules.errors import InputError
from datamodules.text import progress
from dtp.training.loggers import ContinuingCsvLogger

log = logging.getLogger(__name__)


def publish(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """Logs at the number of finished optimiser steps, where callbacks such as EarlyStopping can also see it."""
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
    for logger in trainer.loggers:
        try:
            logger.log_metrics(dict(metrics), trainer.global_step)
        except Exception as error:
            if isinstance(logger, ContinuingCsvLogger):  # The run's own record may have no gap, and no half row.
                raise
            # A scheduler's SIGTERM also ends a tracker's helper process, and that must not cost the checkpoint.
            log.warning("%s lost the metrics of step %d: %r", type(logger).__name__, trainer.global_step, error)


def step_is_over(trainer: Trainer, batch_idx: int) -> bool:
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0


def diverged(trainer: Trainer, what: str) -> InputError:
    return InputError(
        f"Training stopped at step {trainer.global_step}: {what} no longer finite. No checkpoint was overwritten. "
        "Try a lower --model.optimizer.lr in a new folder; --ckpt_path can start it from a checkpoint of this run."
    )


def _sum_over_processes(trainer: Trainer, totals: Tensor) -> list[list[float]]:
    return trainer.strategy.reduce(totals, reduce_op="sum").tolist()


class TrainingMonitor(Callback):
    """Sums on the device, and waits for it only when it is time to log."""

    def __init__(self, datasets: list[str], every: int) -> None:
        self._datasets, self._every = datasets, every
        self._totals: Tensor | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._bar = progress(None, "Training", trainer.max_steps, unit="step", done=trainer.global_step)
        self._bar.disable = not trainer.is_global_zero
        self._busy = self._waited = 0.0
        self._mark = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._waited += self._lap()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._totals = outputs["totals"] + (0 if self._totals is None else self._totals)
        self._busy += self._lap()
        if not step_is_over(trainer, batch_idx):
            return
        self._bar.update()
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # Makes Lightning validate the final weights.
        if trainer.global_step % self._every == 0 or trainer.should_stop:
            self.flush(trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.skip_time()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()

    def skip_time(self) -> None:
        """Leaves the time since the last hook out of the speed."""
        self._lap()

    def flush(self, trainer: Trainer) -> None:
        """Logs what has gathered, and stops the run if its loss is not finite."""
        if self._totals is None:
            return
        self.skip_time()
        rows, self._totals = _sum_over_processes(trainer, self._totals), None
        seconds = self._busy + self._waited + self._lap()
        loss, slots, windows = map(sum, zip(*rows, strict=True))
        if not math.isfinite(loss):
            raise diverged(trainer, "the loss is")
        metrics = {
            "train/loss": loss / slots,
            "train/lr": max(group["lr"] for group in trainer.optimizers[0].param_groups),
            "speed/windows_per_second": windows / seconds,
            "speed/data_wait_seconds": self._waited,
            "speed/data_wait_share": self._waited / seconds,
        }
        for name, (own_loss, own_slots, own_windows) in zip(self._datasets, rows, strict=True):
            metrics[f"share/{name}"] = own_windows / windows
            if own_slots:
                metrics[f"train/loss/{name}"] = own_loss / own_slots
        publish(trainer, metrics)
        self._bar.set_postfix_str(f"loss {loss / slots:.4f}, {windows / seconds:,.1f} windows/s", refresh=False)
        self._busy = self._waited = 0.0

    def _lap(self) -> float:
        before, self._mark = self._mark, time.perf_counter()
        return self._mark - before


class ValidationMonitor(Callback):
    """Scores each dataset, and the mixture as the mean weighted by its probabilities."""

    def __init__(self, probabilities: Mapping[str, float]) -> None:
        self._probabilities = probabilities
        self.scores: dict[str, dict[str, float]] = {}

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._totals: Tensor | int = 0

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._totals = outputs["totals"] + self._totals

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        rows = zip(self._probabilities, _sum_over_processes(trainer, torch.as_tensor(self._totals)), strict=True)
        self.scores = {
            name: {"loss": loss / slots, "action_error": error / kept, "mean_action_error": mean_error / kept}
            for name, (loss, slots, error, mean_error, kept) in rows
            if slots
        }
        weight = sum(self._probabilities[name] for name in self.scores)
        metrics: dict[str, float] = {}
        for name, scores in self.scores.items():
            for key, value in scores.items():
                metrics[f"val/{key}"] = metrics.get(f"val/{key}", 0) + value * self._probabilities[name] / weight
                metrics[f"val/{key}/{name}"] = value
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            publish(trainer, metrics)
            log.info(
                "Step %d: validation error of sampled actions %.4f (predicting the mean: %.4f)",
                trainer.global_step,
                metrics["val/action_error"],
                metrics["val/mean_action_error"],
            )
