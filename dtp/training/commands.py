"""`dtp fit`, `dtp validate` and `dtp prepare`."""

import dataclasses
import logging
import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from pytorch_lightning import Callback
from pytorch_lightning.utilities import rank_zero_only

from datamodules.datamodule import ShardDataModule
from datamodules.errors import InputError, import_extra
from datamodules.folder import Folder, differences
from datamodules.storage import locate, locate_on_disk, write_bytes
from datamodules.text import table
from dtp.model.pretrained import load_exactly
from dtp.model.tokens import MAX_TOKENS, token_ids
from dtp.policy.folders import LAST, RUN, last_checkpoint
from dtp.policy.saved import SavedPolicy, read_torch_file
from dtp.training.checkpoints import Checkpoints, finish_last_save
from dtp.training.config import TrainingConfig, as_arguments
from dtp.training.inheritance import inherited_config
from dtp.training.loggers import continue_in_wandb, run_loggers
from dtp.training.lora import is_adapted
from dtp.training.module import PolicyModule
from dtp.training.monitor import TrainingMonitor, ValidationMonitor
from dtp.training.rollouts import Rollouts
from dtp.training.trainer import make_trainer
from dtp.training.warm_start import initialise

log = logging.getLogger(__name__)


def fit(*configs: str | os.PathLike[str], overrides: Mapping[str, object] | None = None) -> Path:
    """`dtp fit` from Python: `fit("tiny", overrides={"data.root": ..., "trainer.default_root_dir": ...})`."""
    return Job("fit", as_arguments(configs, overrides)).fit()


def _resume_from(run: Path) -> SavedPolicy | None:
    if (last := last_checkpoint(run)) is None:
        return None
    try:
        checkpoint = read_torch_file(last)
    except InputError as error:
        raise InputError(f"{error}\nTo continue from the checkpoint before it, delete {last.resolve()}") from None
    return SavedPolicy.from_checkpoint(checkpoint, last)


def _inherited_from(config: Namespace) -> SavedPolicy | None:
    """A run that has begun is its own source, since its origin may be gone."""
    run = config.trainer.default_root_dir
    last = _resume_from(locate_on_disk(run, "A run")) if run else None
    source = config.init_from or config.ckpt_path
    return last or (SavedPolicy.read(source) if source else None)


class Job:
    """One training command, from its arguments."""

    def __init__(self, command: str, arguments: Sequence[str]) -> None:
        self._leads = getattr(rank_zero_only, "rank", 0) == 0
        if not self._leads:
            for package in ("dtp", "datamodules"):
                logging.getLogger(package).setLevel(logging.WARNING)
        self._cli = TrainingConfig(command, arguments)
        if self._cli.config.inherit and (origin := _inherited_from(self._cli.config)):
            self._cli = TrainingConfig(command, arguments, inherited_config(origin, self._cli.config_init.data.mixture))
        self._options = self._cli.config_init
        self._trainer_options: dict[str, Any] = dict(vars(self._options.trainer))
        self.module: PolicyModule = self._options.model
        self.data: ShardDataModule = self._options.data
        if self._options.init_from and self._options.ckpt_path:
            raise InputError("Give --init_from (weights alone) or --ckpt_path (weights, optimiser and step), not both.")
        if self.module.lora.rank and command != "validate":
            import_extra("peft", "lora")

    def prepare(self) -> None:
        """Downloads and checks all that `fit` will need."""
        self._build()
        if origin := self._origin():
            self.module.follow(origin.spec)
        self._start_weights(origin)
        next(iter(self.data.train_dataloader()))
        log.info("Ready: the weights are cached and the data is readable. `dtp fit` now needs no model hub.")

    def fit(self) -> Path:
        run = self._run_folder()
        self._build()
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self._options.threads or torch.get_num_threads())
            folder = stack.enter_context(RUN.claim(run, self._identity())) if self._leads else None
            last = _resume_from(run)
            if last is not None and folder is not None:
                self._require_same_origin(folder)
            start = last or self._origin()
            continued = start if last or self._options.ckpt_path else None
            step, total = (continued.step or 0) if continued else 0, self._trainer_options["max_steps"]
            if last and step >= total:
                log.info("%s has already trained for %d steps. Raise --trainer.max_steps to go on.", run, step)
                if folder is not None:
                    finish_last_save(run, self._options.checkpoints.keep)
                    folder.update(complete=True)
                return run

            if start is not None:
                self.module.follow(start.spec)
            trainer = make_trainer(self._trainer_options, self.data, self._callbacks(run), run_loggers(run, step))
            if continued is None:
                self._start_weights(start)
            elif step >= total:
                raise InputError(f"{continued.source} is at step {step}. Set --trainer.max_steps above that.")
            else:
                load_exactly(self.module.network, continued.weights, continued.source)
                self._adapt()
                log.info("Continuing from step %d of %s", step, continued.source)
            if folder is not None:
                self._record(folder, None if last else start, fresh=last is None)
                continue_in_wandb(trainer.loggers, folder.manifest.details["id"])
            devices, accumulated = trainer.world_size, trainer.accumulate_grad_batches
            each = self.data.batch_size // devices // accumulated
            kind = trainer.strategy.root_device.type
            log.info(
                "Each step: %d windows = %d %s x %d accumulated x %d.",
                self.data.batch_size,
                devices,
                kind,
                accumulated,
                each,
            )
            checkpoint = continued.source if continued else None
            del last, start, continued
            trainer.fit(self.module, datamodule=self.data, ckpt_path=checkpoint)
            if folder is not None:
                folder.update(complete=True)
            log.info("Trained to step %d: %s", trainer.global_step, run / LAST)
        return run

    def validate(self) -> dict[str, dict[str, float]]:
        """Scores `--ckpt_path`, or else the run's last checkpoint, or else `--init_from`, with its own statistics."""
        run = self._trainer_options["default_root_dir"] and self._run_folder()
        source = self._options.ckpt_path or (run and last_checkpoint(run)) or self._options.init_from
        if not source:
            where = f"{run} has no checkpoint" if run else "There is nothing to validate"
            raise InputError(f"{where}. Give a run, as in `dtp validate runs/a`, or --ckpt_path.")
        saved = SavedPolicy.read(source)
        self.data.embodiments.update(
            {name: own for name, own in saved.spec.embodiments.items() if name in self.data.embodiments}
        )
        self.module.build(self.data)
        theirs, ours = saved.spec.plain(), self.module.spec.plain()
        changes = [line for key in ("window", "network") for line in differences(theirs[key], ours[key], key)]
        if changes := [line for line in changes if not line.startswith("network.head.init_args.steps")]:
            listed = "".join(f"\n  {line}" for line in changes[:12])
            raise InputError(
                f"{source} was trained with another config. Pass its run's config.yaml as --config:{listed}"
            )
        self.module.follow(saved.spec)
        load_exactly(self.module.network, saved.weights, saved.source)
        if not self.data.validation_clips:
            raise InputError(f"{self.data.root} has no held-out episodes. Try --data.validation_split training.")
        monitor = ValidationMonitor(self.data.mixture.probabilities)
        make_trainer(self._trainer_options, self.data, [monitor], None).validate(self.module, self.data, verbose=False)
        rows = [[name, *scores.values()] for name, scores in monitor.scores.items()]
        log.info("%s\n%s", saved.source, table(["dataset", "loss", "action error", "error of the mean"], rows))
        return monitor.scores

    def _run_folder(self) -> Path:
        if self._trainer_options["default_root_dir"] is None:
            raise InputError("Say where the run goes: --trainer.default_root_dir runs/NAME")
        run = locate_on_disk(self._trainer_options["default_root_dir"], "A run")
        self._trainer_options["default_root_dir"] = run
        return run

    def _build(self) -> None:
        data, steps = self.data, self._trainer_options["max_steps"]
        self.module.build(data)
        # A token is at least a byte, so only long instructions need tokenizing.
        for dataset, instruction in sorted(
            data.instructions_longer_than(MAX_TOKENS - 2), key=lambda pair: len(pair[1].encode())
        ):
            try:
                token_ids(instruction)
            except InputError as error:
                limit = len(instruction.encode()) - 1
                raise InputError(
                    f"{dataset}: {error} To leave such steps out, pass --data.max_instruction_bytes {limit}"
                ) from None
        log.info("%s", "\n".join([data.mixture.plan(steps * data.batch_size), *self.module.spec.masked_inputs()]))
        for name, shards in data.mixture.datasets.items():
            if shards.settings["image_size"] < data.window.image_size:
                log.info(
                    "%s was stored at up to %d pixels, and is enlarged to %d.",
                    name,
                    shards.settings["image_size"],
                    data.window.image_size,
                )
        if not data.validation_clips:
            log.info("No episode is held out, so there is no validation. Try --data.validation_split training.")
        decay_steps = self.module.optimizer_config.decay_steps
        if decay_steps not in (None, steps):
            log.info(
                "The learning rate's decay ends at step %d, and the run at %d (model.optimizer.decay_steps).",
                decay_steps,
                steps,
            )

    def _origin(self) -> SavedPolicy | None:
        source = self._options.init_from or self._options.ckpt_path
        if not (source or self._options.from_scratch):
            raise InputError(
                "This config fine-tunes a pretrained policy. Give --init_from POLICY, or choose --from_scratch true."
            )
        if self.module.lora.rank and not source:
            raise InputError("LoRA adapts a pretrained policy. Give --init_from POLICY.")
        if self._options.ckpt_path and not locate(source).is_file():
            raise InputError(f"--ckpt_path takes a checkpoint file, and {source} is not one.")
        return SavedPolicy.read(source) if source else None

    def _start_weights(self, origin: SavedPolicy | None) -> None:
        new = initialise(self.module.network, self.module.spec, origin)
        if self.module.lora.rank and (untrained := [name for name in new if is_adapted(name)]):
            raise InputError(
                f"LoRA would freeze {untrained[0]}, which the pretrained policy does not have at this size. "
                "Use its network and image size, or fine-tune in full."
            )
        self._adapt()
        parameters = list(self.module.network.parameters())
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        log.info(
            "Network: %s parameters, %s of them trained.",
            f"{sum(parameter.numel() for parameter in parameters):,}",
            f"{trained:,}",
        )

    def _adapt(self) -> None:
        if self.module.lora.rank:
            self.module.lora.adapt(self.module.network)

    def _identity(self) -> dict[str, object]:
        """What decides the weights. Devices, workers, paths, logging and the run's length do not."""
        module, spec = self.module, self.module.spec.plain()
        return {
            "data": self.data.identity() | {"window": spec["window"], "statistics": spec["embodiments"]},
            "model": {
                "network": spec["network"],
                "optimizer": dataclasses.asdict(module.optimizer_config),
                "augmentation": dataclasses.asdict(module.augmentation),
                **({"ema": module.ema} if module.ema else {}),
                **({"lora": dataclasses.asdict(module.lora)} if module.lora.rank else {}),
            },
            "trainer": {key: self._trainer_options[key] for key in ("gradient_clip_val", "gradient_clip_algorithm")},
        }

    def _callbacks(self, run: Path) -> list[Callback]:
        monitor = TrainingMonitor(list(self.data.mixture.datasets), self._trainer_options["log_every_n_steps"])
        validation = ValidationMonitor(self.data.mixture.probabilities)
        callbacks = [monitor, validation, Checkpoints(self._options.checkpoints, run, monitor)]
        if self._options.rollouts.benchmark is not None:
            callbacks.append(Rollouts(self._options.rollouts, self.module.spec, run, monitor))
        return callbacks

    def _require_same_origin(self, folder: Folder) -> None:
        """The origin may since have been deleted or trained on, so it is only read if its path has changed."""
        given, recorded = self._options.init_from or self._options.ckpt_path, folder.manifest.details.get("origin")
        if (
            given is None
            or (recorded and given == recorded["given"])
            or locate(given).resolve() == Path(str(folder.path / LAST)).resolve()
        ):
            return
        if not recorded or SavedPolicy.read(given).digest != recorded["digest"]:
            began = recorded["given"] if recorded else "scratch"
            raise InputError(f"{folder.path} began from {began}, not from {given}. Start that in another folder.")

    def _record(self, folder: Folder, origin: SavedPolicy | None, *, fresh: bool) -> None:
        if fresh:
            given = self._options.init_from or self._options.ckpt_path
            began = origin and {"given": given, "digest": origin.digest, "step": origin.step}
            folder.update(complete=False, origin=began, id=folder.manifest.details.get("id", uuid.uuid4().hex[:12]))
        else:
            folder.update(complete=False)
        config = self._cli.config.clone()
        config.data.root = str(locate(self.data.root))
        config.ckpt_path = None  # Used once. `dtp validate` on this config must score this run, not its origin.
        write_bytes(folder.path / "config.yaml", self._cli.parser.dump(config, skip_unset=False).encode())
