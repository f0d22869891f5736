"""Periodic, atomic checkpoints, and a clean stop when the job is pre-empted or interrupted."""

import logging
import os
import signal
import threading
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins import TorchCheckpointIO

from datamodules.errors import InputError, require_positive
from datamodules.loading import PREEMPTION_SIGNALS
from datamodules.storage import atomic_path, atomic_write
from dtp.policy.folders import LAST, last_checkpoint
from dtp.policy.saved import read_torch_file
from dtp.training.monitor import TrainingMonitor, diverged

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: int = 1000
    """Optimiser steps between full checkpoints."""
    keep: int = 3
    """How many of the latest full checkpoints stay."""
    milestone_every: int | None = 10_000
    """Optimiser steps between weights-only checkpoints, which all stay."""

    def __post_init__(self) -> None:
        require_positive(self, "every", "keep", "milestone_every")


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as stream:
            try:
                torch.save(checkpoint, stream)
            except RuntimeError as error:  # torch hides a full disk behind a complaint about its zip file.
                raise error.__context__ or error from None

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = read_torch_file(Path(path))
        if "optimizer_states" not in checkpoint:
            raise InputError(f"{path} holds weights only, so training cannot continue from it. Use --init_from.")
        return checkpoint


class Preemption:
    """Notes Ctrl-C or a scheduler's signal, so that the run can save before it stops."""

    number = 0

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, *PREEMPTION_SIGNALS):  # Lightning puts the earlier handlers back.
                # A script's background jobs are meant not to hear its Ctrl-C.
                if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGINT:  # Not logged, since the signal may have come in the middle of a write.
            os.write(2, b"\nSaving after this step. Ctrl-C again stops at once.\n")
        self.number = number


def log_interruption(exception: BaseException) -> None:
    """Lightning would exit without a word."""
    if isinstance(exception, KeyboardInterrupt):
        log.info("Interrupted. The same command continues from the last checkpoint.")


def stop_for_signal(number: int, step: int) -> NoReturn:
    log.info("Stopped by a signal at step %d. The same command continues the run.", step)
    raise SystemExit(128 + number)


def link_and_prune(newest: Path, keep: int) -> None:
    with atomic_path(newest.parents[1] / LAST) as link:
        link.symlink_to(newest.name)
    earlier = sorted(path for path in newest.parent.glob("step-*.ckpt") if path.name <= newest.name)
    for old in earlier[:-keep]:
        old.unlink()


def finish_last_save(run: Path, keep: int) -> None:
    """A kill may have come between a checkpoint and its link."""
    if (last := last_checkpoint(run)) and last.resolve() in last.parent.resolve().glob("step-*.ckpt"):
        link_and_prune(last.with_name(last.resolve().name), keep)


class Checkpoints(Callback):
    """Saves just before the next step begins, so that a saved step has also been validated and logged."""

    def __init__(self, config: CheckpointConfig, run: Path, monitor: TrainingMonitor) -> None:
        self._config, self._run, self._monitor = config, run, monitor
        self._preemption = Preemption()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._saved_step = trainer.global_step
        self._preemption.listen()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return
        stopping = self._preemption.number
        if trainer.world_size > 1:  # All must stop at the same step, whichever was signalled.
            stopping = int(trainer.strategy.reduce(torch.tensor(stopping, device=module.device), reduce_op="max"))
        if stopping or trainer.global_step % self._config.every == 0 or self._is_milestone(trainer):
            self._save(trainer, module)
        if stopping:
            stop_for_signal(stopping, trainer.global_step)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._save(trainer, module)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        log_interruption(exception)

    def _is_milestone(self, trainer: Trainer) -> bool:
        return self._config.milestone_every is not None and trainer.global_step % self._config.milestone_every == 0

    def _save(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step == self._saved_step:
            return
        self._monitor.flush(trainer)
        if not torch.stack([parameter.isfinite().all() for parameter in module.parameters()]).all():
            raise diverged(trainer, "the weights are")
        for logger in trainer.loggers:
            logger.save()
        name = f"step-{trainer.global_step:08d}.ckpt"
        if self._is_milestone(trainer):
            trainer.save_checkpoint(self._run / "milestones" / name, weights_only=True)
        newest = (self._run / LAST).with_name(name)
        trainer.save_checkpoint(newest, weights_only=False)
        if trainer.is_global_zero:
            link_and_prune(newest, self._config.keep)
        trainer.strategy.barrier()
        self._saved_step = trainer.global_step
        self._monitor.skip_time()
