"""Reads a training config with LightningCLI: presets and files in order, then overrides."""

import argparse
import json
import logging
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from jsonargparse import Namespace, set_parsing_settings
from jsonargparse._common import parsing_settings
from jsonargparse.typing import Path_fr, PositiveInt
from pytorch_lightning import Trainer
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from datamodules.datamodule import ShardDataModule
from datamodules.documents import MAX_YAML_BYTES, parse_yaml, read_text
from datamodules.errors import InputError, suggest, unknown
from datamodules.folder import MANIFEST
from datamodules.storage import locate_on_disk
from dtp.configs import presets
from dtp.model.config import BUILT_IN, REPLACEABLE
from dtp.training.checkpoints import CheckpointConfig
from dtp.training.module import PolicyModule
from dtp.training.rollouts import RolloutConfig

TRAINER_DEFAULTS = {
    "max_steps": 100_000,
    "max_epochs": -1,
    "val_check_interval": 1000,
    "check_val_every_n_epoch": None,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 50,
    "use_distributed_sampler": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def as_arguments(configs: Sequence[object], overrides: Mapping[str, object] | None) -> list[str]:
    """The command line that a call from Python stands for."""
    arguments = [f"--config={config}" for config in configs]
    for key, value in (overrides or {}).items():
        arguments.append(f"--{key}={value if isinstance(value, str | os.PathLike) else json.dumps(value)}")
    return arguments


def configs_first(arguments: Sequence[str], family: str = "") -> list[str]:
    """Finds presets by name, and puts all configs first, so that an override wins wherever it stands."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)
    finder.add_argument("-c", "--config", action="append", default=[])
    found, overrides = finder.parse_known_args(arguments)
    configs = []
    for name in found.config:
        path = presets(family).get(name) or locate_on_disk(name, "A config")
        path = path / "config.yaml" if (path / "config.yaml").is_file() else path  # A run stands for its config.
        if not path.is_file():
            raise unknown("config file or preset", name, presets(family))
        configs.append(f"--config={path}")
        if path.name == "config.yaml" and path.with_name(MANIFEST).is_file():
            configs.append(f"--trainer.default_root_dir={path.parent}")  # The run may have been moved or copied.
    return [*configs, *overrides]


@contextmanager
def only_own_classes() -> Iterator[None]:
    """Meanwhile, a config can import nothing but dtp and Lightning."""
    with mock.patch.dict(parsing_settings):  # jsonargparse has no call that lifts a denial.
        set_parsing_settings(import_path_denylist=["*"], import_path_allowlist=["dtp", "pytorch_lightning"])
        yield


class ConfigParser(LightningArgumentParser):
    """Turns a mistake into an `InputError`, with a suggestion."""

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        """jsonargparse reads a file in the locale's encoding, and lets the later of two equal keys win."""
        text = read_text(Path(path), MAX_YAML_BYTES)
        if not isinstance(content := parse_yaml(text, path), dict | None):
            raise InputError(f"{path} must hold keys with their values, as in `trainer: {{max_steps: 1000}}`.")
        with Path_fr(path).relative_path_context():
            return self.parse_string(text if content else "{}", Path(path).name, *args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        keys = [action.dest for action in self._actions]
        unknown_key = r"unrecognized arguments: --([\w.]+)|[Oo]ption '([\w.]+)'"
        if "Did you mean" not in message and (found := re.search(unknown_key, message)):
            group = re.match(r"Group '([\w.]+)'", message)
            mistyped = f"{group[1]}.{found[2]}" if group else found[1] or found[2]
            message = f"Unknown config key {mistyped!r}.{suggest(mistyped, keys)}"
        elif re.fullmatch(r"""Parser key "model\.network\.head":\s+Unknown config key '\w+'\.""", message):
            message += " This head has no such setting. If `paper` sets it, give that overlay before the head's."
        elif found := re.search(r"dot import path string: (\w+)", message):
            message = str(unknown("class", found[1], [path.rpartition(".")[2] for path in BUILT_IN]))
        elif found := re.search(r"Importing '([\w.]+)' is not allowed", message):
            message = f"This run names {found[1]}, which would run code from outside dtp. If you trust it, add --trust."
        elif "No module named" in message:
            message += "\nIf that is a file of yours, put its folder on PYTHONPATH."
        raise InputError(message) from None


class _Parser(ConfigParser):
    def get_defaults(self, *args: Any, **kwargs: Any) -> Namespace:
        defaults = super().get_defaults(*args, **kwargs)
        # Otherwise jsonargparse would hand the default class's sizes to a class that replaces it.
        for part in REPLACEABLE:
            defaults.pop(f"model.network.{part}.init_args", None)
        return defaults


class TrainingConfig(LightningCLI):
    """Parses and instantiates the model and the data. The trainer is made later, once the run's state is known."""

    def __init__(self, command: str, arguments: Sequence[str], base: Mapping[str, Any] | None = None) -> None:
        """`base` lies between the defaults and the first config."""
        logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
        set_parsing_settings(docstring_parse_attribute_docstrings=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            super().__init__(
                PolicyModule,
                ShardDataModule,
                trainer_defaults=TRAINER_DEFAULTS,
                seed_everything_default=0,
                save_config_callback=None,
                parser_class=_Parser,
                parser_kwargs={
                    "prog": f"dtp {command}",
                    "epilog": f"Presets for --config: {', '.join(sorted(presets()))}.",
                },
                args=[f"--config={json.dumps(base)}"] * bool(base) + configs_first(arguments),
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--init_from", type=str | None, help="A policy, run or checkpoint whose weights to start from."
        )
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint of another run to branch from, with its optimiser and step.",
        )
        parser.add_argument(
            "--from_scratch", type=bool, default=True, help="Whether a run may start without --init_from."
        )
        parser.add_argument(
            "--inherit",
            type=bool,
            default=False,
            help="Whether the network and window default to --init_from's, with all the data's cameras and state.",
        )
        parser.add_argument(
            "--threads", type=PositiveInt | None, help="CPU threads for the network. By default, one a core."
        )
        parser.add_argument("--checkpoints", type=CheckpointConfig, default=CheckpointConfig())
        parser.add_argument("--rollouts", type=RolloutConfig, default=RolloutConfig())
        parser.link_arguments("seed_everything", "data.seed", compute_fn=require_seed)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        return None  # type: ignore[return-value]


def require_seed(seed: object) -> int:
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise InputError(
            f"seed_everything must be a number from 0 to 2^32 - 1, so that the run can resume; got {seed}."
        )
    return seed
