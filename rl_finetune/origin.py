"""What a run starts from: another run's weights, and demonstrations."""

from dataclasses import dataclass
from typing import Self

from datamodules.errors import InputError
from datamodules.folder import differences
from datamodules.storage import Location, locate_on_disk
from rl_finetune.algorithms import find_algorithm
from rl_finetune.demonstrations import Demonstrations
from rl_finetune.envs.task import Task
from rl_finetune.runs import Run, load_run
from rl_finetune.settings import Settings


@dataclass(frozen=True)
class Origin:
    run: Run | None
    demonstrations: Demonstrations | None
    location: str | None
    """Of the demonstrations."""

    @classmethod
    def find(cls, init_from: Location | None, demonstrations: Location | None, settings: Settings, task: Task) -> Self:
        """Without `demonstrations`, those of `init_from` are used if it was trained on this very task."""
        run = load_run(init_from, trust=True) if init_from else None  # Its task is not built, so nothing is imported.
        if run is not None:
            _require_same_network(run, settings)
            if demonstrations is None and run.settings.task == settings.task:
                demonstrations = run.demonstrations
        location = str(locate_on_disk(demonstrations, "Demonstrations")) if demonstrations else None
        return cls(run, Demonstrations.read(location, task) if location else None, location)

    def identity(self) -> dict[str, str | None]:
        return {
            "weights": self.run.digest if self.run else None,
            "demonstrations": self.demonstrations.digest if self.demonstrations else None,
        }


def _require_same_network(run: Run, settings: Settings) -> None:
    changes = differences(run.settings.plain()["network"], settings.plain()["network"], "network")
    if find_algorithm(run.settings.algorithm) != find_algorithm(settings.algorithm):
        changes.insert(0, f"algorithm: was {run.settings.algorithm}, now {settings.algorithm}")
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(f"The network of {run.path} is not this run's:{listed}\nUse its --config and --algorithm.")
