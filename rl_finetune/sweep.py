"""`dtp-rl sweep`: one run for each task, algorithm, variation and seed, on a process pool or on Ray."""

import functools
import itertools
import logging
import shlex
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from dtp.configs import find_config
from pydantic import Field

from datamodules.documents import read_yaml
from datamodules.errors import InputError
from datamodules.executor import Executor, available_cores
from datamodules.folder import FolderKind
from datamodules.record import Record
from datamodules.storage import Location, locate_on_disk
from datamodules.text import byte_count, progress, table
from dtp.policy.folders import LAST
from dtp.policy.saved import read_torch_file
from dtp.training.config import as_arguments
from rl_finetune.config import FitConfig
from rl_finetune.envs.task import Player, Task
from rl_finetune.evaluation import evaluate
from rl_finetune.machine import choose_device
from rl_finetune.module import ActorCritic
from rl_finetune.replay import Transitions
from rl_finetune.settings import Settings
from rl_finetune.stepping import Batch, fields_of
from rl_finetune.training import Job

log = logging.getLogger(__name__)

FAMILY = "rl/sweeps"
SWEEP = FolderKind(name="reinforcement-sweep", version=1, command="dtp-rl sweep", files=(), work="*/*/*/checkpoints")


class Plan(Record):
    tasks: tuple[str, ...] = Field(min_length=1)
    """Presets or config files of `dtp-rl fit`."""
    algorithms: tuple[str, ...] = Field(min_length=1)
    seeds: tuple[int, ...] = Field((0, 1, 2), min_length=1)
    vary: dict[str, list[Any]] = {}
    """Options of `dtp-rl fit`, each with the values to try."""
    splits: tuple[str, ...] = ()
    """Where a task trains on a split, the finished run is also evaluated on these."""


@dataclass(frozen=True)
class Cell:
    run: Path
    arguments: list[str]
    splits: tuple[str, ...]


def sweep(
    config: str,
    out: Location,
    overrides: Sequence[str] = (),
    *,
    episodes: int = 100,
    dry_run: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    **narrowed: Sequence[Any] | None,
) -> None:
    """`overrides` go to every `dtp-rl fit`. `narrowed` replaces the plan's `tasks`, `algorithms` or `seeds`."""
    source, path = find_config(config, FAMILY), locate_on_disk(out, "A sweep")
    if not isinstance(given := read_yaml(source), dict):
        raise InputError(f"{source} must be YAML with `tasks` and `algorithms`.")
    cells = _cells(
        Plan.parse(given | {key: value for key, value in narrowed.items() if value}, source), path, overrides
    )
    configs = [FitConfig(cell.arguments) for cell in cells]
    on_gpu = choose_device(configs[0].trainer.accelerator).type == "cuda"
    if workers is None and ray is None:
        workers = 1 if on_gpu else max(1, available_cores() // 2)  # A run keeps two cores busy.
    executor = Executor(workers=workers, ray=ray)
    _announce(cells, configs, path, workers)
    if dry_run:
        return
    with SWEEP.claim(path, {}) as folder:
        folder.update(complete=False)
        train = functools.partial(_train, episodes, 1 if ray else max(1, available_cores() // (workers or 1) // 2))
        outcomes = progress(executor.map(train, cells, gpus=int(on_gpu)), "Runs", len(cells), unit="run")
        if problems := sorted(filter(None, outcomes)):
            listed = "".join(f"\n  {problem}" for problem in problems)
            raise InputError(f"{len(problems)} of the {len(cells)} runs stopped; the others are finished:{listed}")
        folder.update(complete=True)
    log.info("Finished. To draw it: dtp-rl plot %s --out curves.png", shlex.quote(str(path)))


def _cells(plan: Plan, out: Path, overrides: Sequence[str]) -> list[Cell]:
    """One seed of everything comes first, so that a sweep that is cut short can already be drawn."""
    if len({Path(task).stem for task in plan.tasks}) < len(set(plan.tasks)):
        raise InputError(f"Two of the tasks have one name, and would share a folder: {', '.join(plan.tasks)}.")
    cells: dict[Path, Cell] = {}
    for seed, task, algorithm, *values in itertools.product(
        plan.seeds, plan.tasks, plan.algorithms, *plan.vary.values()
    ):
        varied = dict(zip(plan.vary, values, strict=True))
        name = "".join([algorithm, *(f",{key.rpartition('.')[2]}={value}" for key, value in varied.items())])
        run = out / Path(task).stem / name.replace("/", "_") / f"seed-{seed}"
        own = varied | {"algorithm": algorithm, "seed_everything": seed, "trainer.default_root_dir": run}
        cells[run] = Cell(run, [*overrides, *as_arguments([task], own)], plan.splits)
    return list(cells.values())


def _train(episodes: int, threads: int, cell: Cell) -> str | None:
    """Returns what went wrong, so that one run that diverges does not stop the others."""
    try:
        Job([f"--workers={threads}", *cell.arguments]).fit()
        config, step = FitConfig(cell.arguments), _step(cell.run)
        for split in [None, *(cell.splits if config.settings.task.split else ())]:
            evaluate(
                cell.run,
                cell.run / "results" / f"{step}-{split or 'training'}",
                episodes=episodes,
                split=split,
                workers=threads,
                trust=True,
            )
    except InputError as error:
        return f"{cell.run}: {error}"
    return None


def _step(run: Path) -> int:
    return read_torch_file(run / LAST)["global_step"] if (run / LAST).exists() else 0


def _announce(cells: Sequence[Cell], configs: Sequence[FitConfig], out: Path, workers: int | None) -> None:
    """Times a few real steps and updates of each kind of run. That also checks every config before any run starts."""
    tasks: dict[object, Task] = {}
    rows: dict[Path, list[float]] = {}
    costs: dict[object, tuple[float, int]] = {}
    for cell, config in zip(cells, configs, strict=True):
        settings, key = config.settings, (config.settings.task, config.settings.network.encoder)
        if key not in tasks:
            tasks[key] = settings.make_task(config.options.objects)
        kind = (settings.algorithm, settings.network, settings.experience, tasks[key].observed.dtype)
        if kind not in costs:
            costs[kind] = _cost(settings, tasks[key], config.trainer.accelerator)
        (seconds, network_bytes), done, total = costs[kind], _step(cell.run), config.trainer.max_steps
        stored = [
            1.1 * min(steps, settings.experience.capacity) * tasks[key].observed.dtype.itemsize
            for steps in (done, total)
        ]
        own = [1, seconds * max(0, total - done), max(0, stored[1] - stored[0]) + network_bytes * (not done)]
        rows[cell.run.parent] = np.add(rows.get(cell.run.parent, 0), own).tolist()
    _, seconds, size = np.sum(list(rows.values()), 0)
    listed = [
        [str(run.relative_to(out)), int(runs), f"{time / 3600:.2f}", byte_count(size)]
        for run, (runs, time, size) in rows.items()
    ]
    log.info("%s", table(["still to do", "runs", "hours", "disk"], listed))
    at_once = (
        f", or {seconds / 3600 / min(workers, len(cells)):.1f} with {workers} at once"
        if (workers or 1) > 1 and workers
        else ""
    )
    log.info("In all, about %.1f hours%s, without evaluations, and %s.", seconds / 3600, at_once, byte_count(size))
    free = shutil.disk_usage(next(folder for folder in [out, *out.parents] if folder.exists())).free
    if size > free:
        raise InputError(f"That is more than the {byte_count(free)} that is free at {out}.")


def _cost(settings: Settings, task: Task, accelerator: str) -> tuple[float, int]:
    """The seconds for each environment step, and the bytes of a checkpoint."""
    device, experience, player = choose_device(accelerator), settings.experience, Player(task)
    motion, start = np.zeros(task.motion_size, np.float32), time.perf_counter()
    seen = player.begin(0)
    player.step(0, motion)
    stepping = (time.perf_counter() - start) / 2
    learner = ActorCritic(settings.make_agent(task), settings.learning, task.value_range).to(device)
    learner.configure_optimizers()
    # On a CPU the paper's batch takes seconds, and the time is in proportion to it.
    count = (
        experience.batch_size
        if device.type == "cuda"
        else min(experience.batch_size, max(2, 800 // task.observed.candidates))
    )
    seen, zeros = np.stack([seen] * count), np.zeros(count, np.float32)
    fields = fields_of(Transitions(seen, zeros, np.stack([motion] * count), zeros, zeros > 0, seen))
    batch = Batch.of([{name: tensor.to(device) for name, tensor in group.items()} for group in fields], learner.agent)
    times = []
    for with_actor in (True, False, True):
        start = time.perf_counter()
        learner.update(batch, with_actor)["critic_loss"].item()
        times.append((time.perf_counter() - start) * experience.batch_size / count)
    updating = experience.updates_per_step * (times[1] + max(0, times[2] - times[1]) / settings.learning.actor_every)
    return stepping + updating, 16 * sum(parameter.numel() for parameter in learner.agent.parameters())
