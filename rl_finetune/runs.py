"""A run's folder, and the trained agent in it. Reading one does not import Lightning."""

import dataclasses
import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from datamodules.errors import InputError
from datamodules.folder import MANIFEST, FolderKind
from datamodules.storage import Location, locate_on_disk
from dtp.model.pretrained import load_exactly
from dtp.policy.folders import LAST
from dtp.policy.saved import read_torch_file
from rl_finetune.envs.task import Task
from rl_finetune.networks.agent import Agent
from rl_finetune.settings import Settings

REPLAY = "replay"
RL_RUN = FolderKind(
    name="reinforcement-run",
    version=1,
    command="dtp-rl fit",
    files=("checkpoints", REPLAY, "config.yaml", "metrics.csv"),
    work=LAST,
)


@dataclass(frozen=True, kw_only=True)
class Run:
    path: Path
    settings: Settings
    objects: str | None
    """The folder that its objects came from."""
    demonstrations: str | None
    digests: dict[str, str]
    weights: dict[str, Tensor]
    step: int

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in self.weights.values())).hexdigest()[:16]

    def task(self, objects: Location | None = None, *, split: str | None = None, object: str | None = None) -> Task:
        """The task that it was trained on, or the same with other objects."""
        config = self.settings.task
        if split or object:
            config = dataclasses.replace(config, split=split, object=object)
        task = self.settings.model_copy(update={"task": config}).make_task(objects or self.objects)
        changed = [name for name, digest in task.digests.items() if self.digests.get(name, digest) != digest]
        if changed and objects is None:
            raise InputError(f"{changed[0]} has changed since {self.path} was trained. To use it so, pass --objects.")
        return task

    def agent(self, task: Task) -> Agent:
        agent = self.settings.make_agent(task)
        load_exactly(agent, self.weights, str(self.path / LAST))
        return agent


def load_run(location: Location, *, trust: bool = False) -> Run:
    """At its last checkpoint, finished or not. `trust` lets a Gymnasium id such as `package:Task-v0` import code."""
    path = locate_on_disk(location, "A run")
    manifest = RL_RUN.open(path, unfinished=True).manifest
    recorded = dict(manifest.settings)
    digests, _ = recorded.pop("objects", {}), recorded.pop("origin", None)
    settings = Settings.parse(recorded, path / MANIFEST)
    if ":" in settings.task.name and not trust:
        raise InputError(f"The task {settings.task.name} would import a module. If you trust it, pass --trust.")
    if not (path / LAST).exists():
        raise InputError(f"{path} has no checkpoint yet.")
    checkpoint = read_torch_file(path / LAST)
    weights = {
        key.removeprefix("agent."): value for key, value in checkpoint["state_dict"].items() if key.startswith("agent.")
    }
    objects, step = manifest.details.get("objects"), checkpoint["global_step"]
    return Run(
        path=path,
        settings=settings,
        objects=objects,
        demonstrations=manifest.details.get("demonstrations"),
        digests=digests,
        weights=weights,
        step=step,
    )
