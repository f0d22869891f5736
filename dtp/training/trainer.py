"""Makes the Lightning Trainer, with the settings that follow from the machine and the launcher."""

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger

from datamodules.datamodule import ShardDataModule
from datamodules.errors import InputError
from datamodules.executor import die_with_parent
from dtp.training.checkpoints import AtomicCheckpointIO

_NOT_APPLICABLE = (
    "does not have many workers",
    "Checkpoint directory",
    r"module\(s\) in eval mode",
    "Total length of",
    "LeafSpec",
    "`srun` command is available",
)


def make_trainer(
    options: Mapping[str, Any], data: ShardDataModule, callbacks: Sequence[Callback], loggers: Sequence[Logger] | None
) -> Trainer:
    """`options` are the user's; their callbacks and loggers come after these. Without `loggers`, nothing is logged."""
    for message in _NOT_APPLICABLE:
        warnings.filterwarnings("ignore", f".*{message}")
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    if options["max_epochs"] != -1 or options["limit_train_batches"] is not None or options["max_steps"] < 1:
        raise InputError(
            "A run is one endless stream of windows, with no epochs. Set its length by --trainer.max_steps."
        )
    if options["log_every_n_steps"] < 1:
        raise InputError("trainer.log_every_n_steps must be at least 1.")
    if str(options["precision"]) not in ("None", "32", "32-true", "bf16-mixed", "16-mixed"):
        raise InputError(f"trainer.precision must be 32-true, bf16-mixed or 16-mixed, got {options['precision']}.")
    if options["use_distributed_sampler"]:
        raise InputError("The data module splits batches among processes itself. Leave use_distributed_sampler false.")

    if "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("LOCAL_RANK", "0") != "0":
        die_with_parent()  # After `kill -9` of a launcher, its ranks would otherwise keep their GPUs.
    options = {**options, **_layout_from_launcher(options)}
    if torch.cuda.is_available() and options["accelerator"] != "cpu":
        torch.set_float32_matmul_precision("high")
        options["precision"] = options["precision"] or (
            "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed"
        )
    elif options["accelerator"] == "auto":
        options["accelerator"] = "cpu"  # Not Apple's MPS, which lacks some of the operations.
    several = options["num_nodes"] > 1 or str(options["devices"]) not in ("auto", "1")
    if options["accelerator"] == "cpu" and several and options["strategy"] in ("auto", "ddp"):
        # This stops DDP from regrouping the gradients after a process's first step. With three processes or more,
        # that changes the order of their sum, and a resumed run would round differently.
        options["strategy"] = "ddp_find_unused_parameters_true"
    options["callbacks"] = [*callbacks, *_as_list(options["callbacks"])]
    options["logger"] = False if loggers is None else [*loggers, *_as_list(options["logger"])]
    options["plugins"] = [AtomicCheckpointIO(), *_as_list(options["plugins"])]
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, ValueError) as error:
        raise InputError(str(error)) from None

    trainer.accumulate_grad_batches = data.accumulation(trainer.world_size, trainer.accumulate_grad_batches)
    if isinstance(trainer.val_check_interval, int):
        trainer.val_check_interval *= trainer.accumulate_grad_batches  # Lightning counts batches; the config, steps.
    return trainer


def _as_list(given: object) -> list[Any]:
    return [] if given is None or isinstance(given, bool) else list(given) if isinstance(given, list) else [given]


def _layout_from_launcher(options: Mapping[str, Any]) -> dict[str, int]:
    """Lightning must be told the layout that `torchrun` or `srun` has already set up."""
    if options["devices"] != "auto" or options["num_nodes"] != 1:
        return {}
    if "TORCHELASTIC_RUN_ID" in os.environ:
        total, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    elif (
        "SLURM_NTASKS_PER_NODE" in os.environ and "SLURM_STEP_ID" in os.environ and int(os.environ["SLURM_NTASKS"]) > 1
    ):
        total, per_node = int(os.environ["SLURM_NTASKS"]), int(os.environ["SLURM_NTASKS_PER_NODE"])
    else:
        return {}
    return {"devices": per_node, "num_nodes": total // per_node}
