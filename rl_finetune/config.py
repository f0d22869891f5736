"""Reads the config of `dtp-rl fit`: presets and files in order, then overrides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dtp.configs import presets
from jsonargparse import set_parsing_settings
from jsonargparse.typing import PositiveInt
from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from datamodules.errors import require_at_least, require_positive
from dtp.training.config import ConfigParser, configs_first, require_seed
from rl_finetune.algorithms import ALGORITHMS
from rl_finetune.envs.config import TaskConfig
from rl_finetune.networks.config import NetworkConfig
from rl_finetune.settings import ExperienceConfig, LearningConfig, Settings

FAMILY = "rl"


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    default_root_dir: str | None = None
    """The run's folder."""
    max_steps: int = 200_000
    """Environment steps, rounded up to whole rounds. So are all the intervals."""
    pretraining_steps: int = 20_000
    """Updates of `dtp-rl pretrain`, for which the intervals count updates too."""
    log_every_n_steps: int = 500
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    precision: Literal["32-true", "bf16-mixed"] | None = None
    """Of the updates. By default, bfloat16 on a GPU that has it."""
    logger: Logger | list[Logger] | None = None
    """Lightning loggers, besides CSV and TensorBoard."""
    callbacks: list[Callback] | None = None

    def __post_init__(self) -> None:
        require_positive(self, "max_steps", "pretraining_steps", "log_every_n_steps")


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    every: int = 2000
    """Environment steps between evaluations. There is also one at the end."""
    episodes: int = 20
    """The same seeded episodes each time. 0 turns evaluation off."""

    def __post_init__(self) -> None:
        require_positive(self, "every")
        require_at_least(0, episodes=self.episodes)


class FitConfig:
    """`settings` decide the result. The other `options` may change when a run is continued."""

    def __init__(self, arguments: Sequence[str], command: str = "fit") -> None:
        set_parsing_settings(docstring_parse_attribute_docstrings=True)
        self._parser = _make_parser(command)
        self._parsed = self._parser.parse_args(configs_first(arguments, FAMILY))
        self.options = options = self._parser.instantiate(self._parsed)
        self.trainer: TrainerConfig = options.trainer
        self.settings = Settings(
            algorithm=options.algorithm,
            seed=require_seed(options.seed_everything),
            task=options.task,
            network=options.network,
            experience=options.experience,
            learning=options.learning,
        )

    def dump(self, **folders: str | None) -> bytes:
        """As YAML, with these folders given in full."""
        parsed = self._parsed.clone()
        vars(parsed).update(folders)
        return self._parser.dump(parsed, skip_unset=False).encode()


def _make_parser(command: str) -> ConfigParser:
    parser = ConfigParser(
        prog=f"dtp-rl {command}",
        epilog=f"Presets for --config: {', '.join(sorted(presets(FAMILY)))}.",
    )
    parser.add_argument("-c", "--config", action="config", help="A preset's name or a YAML file. Several merge.")
    parser.add_argument("--algorithm", type=str, default="diff-hysac", help=f"One of {', '.join(ALGORITHMS)}.")
    parser.add_argument("--seed_everything", type=int, default=0)
    parser.add_argument("--objects", type=str | None, help="A checkout of HACMan, or a folder of meshes.")
    parser.add_argument("--init_from", type=str | None, help="A run whose actor and critics to start from.")
    parser.add_argument("--demonstrations", type=str | None, help="By default, those of --init_from on the same task.")
    groups = {
        "task": TaskConfig,
        "network": NetworkConfig,
        "experience": ExperienceConfig,
        "learning": LearningConfig,
        "evaluation": EvaluationConfig,
        "trainer": TrainerConfig,
    }
    for name, kind in groups.items():
        parser.add_argument(f"--{name}", type=kind, default=kind())
    parser.add_argument("--checkpoint_every", type=PositiveInt, default=2000, help="Environment steps.")
    parser.add_argument("--workers", type=PositiveInt | None, help="Threads for the environments.")
    parser.add_argument("--threads", type=PositiveInt | None, help="CPU threads for the networks.")
    parser.add_argument("--compile", type=bool, default=False, help="Use torch.compile, which is for a GPU.")
    return parser
