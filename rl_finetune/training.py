"""`dtp-rl fit` and `dtp-rl pretrain`."""

import logging
import os
import uuid
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from pathlib import Path

import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from pytorch_lightning import Callback

from datamodules.errors import InputError
from datamodules.folder import Folder, read_manifest
from datamodules.storage import locate, locate_on_disk, write_bytes
from dtp.policy.folders import LAST
from dtp.policy.saved import read_torch_file
from dtp.training.checkpoints import AtomicCheckpointIO
from dtp.training.config import as_arguments
from dtp.training.loggers import continue_in_wandb, run_loggers
from rl_finetune.callbacks import Collection, Evaluation, Rounds, RoundTrainer, Saving
from rl_finetune.collection import Collector
from rl_finetune.config import FitConfig
from rl_finetune.machine import choose_device, share_cores
from rl_finetune.module import ActorCritic
from rl_finetune.origin import Origin
from rl_finetune.pretraining import Imitator, Rehearsal
from rl_finetune.runs import REPLAY, RL_RUN

log = logging.getLogger(__name__)


def fit(*configs: str | os.PathLike[str], overrides: Mapping[str, object] | None = None) -> Path:
    """`dtp-rl fit` from Python: `fit("simple", overrides={"algorithm": ..., "trainer.default_root_dir": ...})`."""
    return Job(as_arguments(configs, overrides)).fit()


def pretrain(*configs: str | os.PathLike[str], overrides: Mapping[str, object] | None = None) -> Path:
    """`dtp-rl pretrain` from Python. The overrides must name the `demonstrations`."""
    return Job(as_arguments(configs, overrides), pretraining=True).fit()


class Job:
    def __init__(self, arguments: Sequence[str], *, pretraining: bool = False) -> None:
        self._config = config = FitConfig(arguments, "pretrain" if pretraining else "fit")
        self._pretraining, self._length = pretraining, "pretraining_steps" if pretraining else "max_steps"
        if config.trainer.default_root_dir is None:
            raise InputError("Say where the run goes: --trainer.default_root_dir runs/NAME")
        self._run = locate_on_disk(config.trainer.default_root_dir, "A run")
        self._device = choose_device(config.trainer.accelerator)
        self._objects = config.options.objects and str(locate_on_disk(config.options.objects, "The objects"))
        self._task = config.settings.make_task(self._objects)
        options = config.options
        self._origin = Origin.find(self._run, options.init_from, options.demonstrations, config.settings, self._task)
        if pretraining and self._origin.demonstrations is None:
            raise InputError("Say what to learn from: --demonstrations DIR, from `dtp-rl collect`.")
        if (
            not pretraining
            and (held := read_manifest(locate(self._run)))
            and held.settings.get("origin", {}).get("pretraining")
        ):
            raise InputError(
                f"{self._run} is a pretraining. Continue it with `dtp-rl pretrain`, "
                "or fine-tune it in a new folder with --init_from."
            )

    def fit(self) -> Path:
        settings, options = self._config.settings, self._config.options
        origin, kind = (
            self._origin.identity() | {"pretraining": self._pretraining},
            Rehearsal if self._pretraining else Collector,
        )
        with (
            RL_RUN.claim(self._run, settings.plain() | {"objects": self._task.digests, "origin": origin}) as folder,
            share_cores(self._device, options.workers, options.threads) as threads,
            closing(kind(self._task, settings.experience, settings.seed, threads, self._origin)) as collector,
        ):
            collected = read_torch_file(self._run / LAST)["collector"] if (self._run / LAST).exists() else None
            if collected and collected["steps"] >= getattr(self._config.trainer, self._length):
                log.info(
                    "%s has trained for %d steps. Raise --trainer.%s to go on.",
                    self._run,
                    collected["steps"],
                    self._length,
                )
            else:
                if collected:
                    collector.load(self._run / REPLAY, collected)
                    log.info("Continuing from step %d", collector.steps)
                self._train(folder, collector, threads)
            folder.update(complete=True)
        return self._run

    def _train(self, folder: Folder, collector: Collector, threads: Executor) -> None:
        run_id = folder.manifest.details.get("id", uuid.uuid4().hex[:12])
        folders, shown = {"objects": self._objects} | self._origin.folders(), self._origin.demonstrations
        folder.update(complete=False, id=run_id, demonstrated_episodes=shown and shown.episodes, **folders)
        write_bytes(self._run / "config.yaml", self._config.dump(**folders))
        learner, options = self._learner(), self._config.options
        callbacks = [
            Collection(collector, learner, self._config.trainer.log_every_n_steps),
            Evaluation(collector, learner, options.evaluation, self._task, threads),
            Saving(collector, self._run, options.checkpoint_every),
        ]
        trainer = self._trainer(collector, callbacks)
        continue_in_wandb(trainer.loggers, run_id)
        log.info(
            "%s on %s: %s parameters, on the %s.",
            self._config.settings.algorithm,
            self._task,
            f"{sum(parameter.numel() for parameter in learner.agent.parameters()):,}",
            "GPU" if self._device.type == "cuda" else "CPU",
        )
        trainer.fit(learner, Rounds(collector), ckpt_path=self._run / LAST if collector.steps else None)
        log.info("Trained to step %d; %d simulations diverged: %s", collector.steps, collector.diverged, self._run)

    def _learner(self) -> ActorCritic:
        settings, precision = self._config.settings, self._config.trainer.precision
        torch.manual_seed(settings.seed)
        kind = Imitator if self._pretraining else ActorCritic
        learner = kind(settings.make_agent(self._task), settings.learning, self._task.value_range)
        if self._origin.run is not None:
            learner.start_from(self._origin.run.weights, str(self._origin.run.path))
        learner.is_fine_tuning = self._origin.digest is not None
        has_bfloat16 = self._device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        learner.mixed_precision = precision == "bf16-mixed" if precision else has_bfloat16
        if self._config.options.compile:
            learner.compile_losses()
        return learner

    def _trainer(self, collector: Collector, callbacks: Sequence[Callback]) -> RoundTrainer:
        for package in ("pytorch_lightning", "lightning_fabric"):
            logging.getLogger(package).setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", ".*(LeafSpec|resuming from a checkpoint that ended before|GPU available but)")
        given = self._config.trainer
        own = given.logger if isinstance(given.logger, list) else [given.logger] if given.logger else []
        return RoundTrainer(
            collector,
            default_root_dir=self._run,
            accelerator=self._device.type,
            devices=1,
            max_steps=getattr(given, self._length),
            max_epochs=-1,
            logger=[*run_loggers(self._run, collector.steps), *own],
            callbacks=[*callbacks, *(given.callbacks or [])],
            plugins=[AtomicCheckpointIO(), LightningEnvironment()],  # One process, even within a SLURM job.
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
