"""What a run starts from: another run's weights, and demonstrations."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from datamodules.errors import InputError
from datamodules.folder import differences
from datamodules.storage import Location, locate_on_disk
from dtp.policy.folders import LAST
from rl_finetune.algorithms import find_algorithm
from rl_finetune.demonstrations import Demonstrations
from rl_finetune.envs.task import Task
from rl_finetune.runs import RL_RUN, Run, load_run
from rl_finetune.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Origin:
    init_from: str | None = None
    digest: str | None = None
    """Of the weights there, when this run began."""
    run: Run | None = None
    """Not read again once this run has a checkpoint, since it may have been moved or trained on."""
    demonstrations: Demonstrations | None = None

    @classmethod
    def find(
        cls, own: Path, init_from: Location | None, shown: Location | None, settings: Settings, task: Task
    ) -> Self:
        """For the run at `own`. Without `shown`, the demonstrations are those of `init_from`, if its task is this."""
        begun = RL_RUN.open(own, unfinished=True).manifest if (own / LAST).exists() else None
        details, run, digest = begun.details if begun else {}, None, None
        source = str(locate_on_disk(init_from, "A run")) if init_from else None
        if begun and source == details.get("init_from"):
            digest, shown = begun.settings["origin"]["weights"], shown or details.get("demonstrations")
        elif source:
            run = load_run(source, trust=True)  # Its task is not built, so nothing is imported.
            _require_same_network(run, settings)
            digest, shown = run.digest, shown or (run.demonstrations if run.settings.task == settings.task else None)
        demonstrations = None
        if shown and settings.experience.demonstration_share:
            demonstrations = Demonstrations.read(shown, task, details.get("demonstrated_episodes"))
            log.info("Demonstrations: %d episodes from %s", demonstrations.episodes, demonstrations.location)
        return cls(init_from=source, digest=digest, run=run, demonstrations=demonstrations)

    def identity(self) -> dict[str, Any]:
        return {"weights": self.digest, "demonstrations": self.demonstrations and self.demonstrations.digest}

    def folders(self) -> dict[str, str | None]:
        return {
            "init_from": self.init_from,
            "demonstrations": self.demonstrations.location if self.demonstrations else None,
        }


def _require_same_network(run: Run, settings: Settings) -> None:
    changes = differences(run.settings.plain()["network"], settings.plain()["network"], "network")
    if find_algorithm(run.settings.algorithm) != find_algorithm(settings.algorithm):
        changes.insert(0, f"algorithm: was {run.settings.algorithm}, now {settings.algorithm}")
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(f"The network of {run.path} is not this run's:{listed}\nUse its --config and --algorithm.")
