"""Periodic, atomic checkpoints, and a clean stop when the job is pre-empted."""

import logging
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
from dtp.policy.folders import LAST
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
    """Notes a scheduler's signal, so that the run can save before it stops."""

    number = 0

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in PREEMPTION_SIGNALS:  # Lightning puts the earlier handlers back when it ends.
                signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.number = number


def stop_for_signal(number: int, step: int) -> NoReturn:
    log.info("Stopped by a signal at step %d. The same command continues the run.", step)
    raise SystemExit(128 + number)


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
        last = self._run / LAST
        trainer.save_checkpoint(last.with_name(name), weights_only=False)
        if trainer.is_global_zero:
            with atomic_path(last) as link:
                link.symlink_to(name)
            earlier = sorted(path for path in last.parent.glob("step-*.ckpt") if path.name <= name)
            for old in earlier[: -self._config.keep]:
                old.unlink()
        trainer.strategy.barrier()
        self._saved_step = trainer.global_step
        self._monitor.skip_time()
