"""`dtp-rl collect`: demonstrations from a planner that tries pokes in the simulator, or from a trained run."""

import dataclasses
import functools
import hashlib
import io
import itertools
import logging
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from datamodules.errors import InputError, require_at_least
from datamodules.executor import available_cores
from datamodules.folder import FolderKind, differences
from datamodules.order import mix
from datamodules.storage import Location, locate_on_disk, write_bytes
from datamodules.text import progress
from rl_finetune.config import FitConfig
from rl_finetune.envs.poking import Cloud, Poke, PokingEnv
from rl_finetune.envs.task import Task
from rl_finetune.machine import choose_device, share_cores
from rl_finetune.networks.agent import Agent
from rl_finetune.replay import Transitions
from rl_finetune.runs import load_run

log = logging.getLogger(__name__)

DEMONSTRATIONS = FolderKind(
    name="reinforcement-demonstrations", version=1, command="dtp-rl collect", files=("episodes",), work="episodes/*.npz"
)
TRIES = 6
_EPISODES = 200

Propose: TypeAlias = Callable[[PokingEnv, Cloud, np.random.Generator], list[Poke]]


def collect(
    source: Location | Sequence[str],
    out: Location,
    *,
    episodes: int = 100,
    tries: int = TRIES,
    seed: int = 0,
    workers: int | None = None,
) -> Path:
    """From a run, or from the planner if `source` is a list of `dtp-rl fit`'s arguments, as `["--config=simple"]`.

    Every poke that was tried is kept, for the critics.
    """
    require_at_least(1, episodes=episodes, tries=tries)
    require_at_least(0, seed=seed)
    path = locate_on_disk(out, "Demonstrations")
    if isinstance(source, str) or not isinstance(source, Sequence):
        task = (run := load_run(source)).task()
    else:
        run, config = None, FitConfig(source, "collect")
        task = Task(config.settings.task, config.settings.network.encoder, config.options.objects)
    if not task.config.has_clouds:
        raise InputError(f"Demonstrations are pokes, and {task.config.name} has no cloud to poke.")
    propose: Propose = functools.partial(_ask, run.agent(task)) if run else functools.partial(_guess, tries)
    how = {"run": run.digest} if run else {"planner_tries": tries}
    settings = {"task": dataclasses.asdict(task.config), "objects": task.digests, "seed": seed} | how
    with (
        DEMONSTRATIONS.claim(path, settings) as folder,
        share_cores(choose_device("cpu"), workers or available_cores()) as threads,
    ):
        if len(stored := _files(path)) > episodes:
            raise InputError(f"{path} already holds {len(stored)} episodes. Ask for that many, or use another folder.")
        folder.update(complete=False)
        missing = [number for number in range(episodes) if not _file(path, number).exists()]
        played = threads.map(lambda number: (number, _play(task, propose, mix(seed, _EPISODES, number))), missing)
        for number, data in progress(played, "Collecting", episodes, unit="episode", done=episodes - len(missing)):
            write_bytes(_file(path, number), data)
        counts = np.array([[len(own["chosen"]), own["chosen"].sum(), own["success"]] for own in _read(path)], int)
        steps, pokes, successes = counts.sum(0).tolist()
        folder.update(complete=True, episodes=episodes, successes=successes, pokes=pokes, simulator_steps=steps)
    log.info(
        "%s: %d of %d episodes succeed, in %d pokes and %d simulator steps.", path, successes, episodes, pokes, steps
    )
    return path


def _guess(tries: int, env: PokingEnv, cloud: Cloud, random: np.random.Generator) -> list[Poke]:
    """Pushes along the flow at points that face away from it, and a third of blind pokes, which can also tip it."""
    flow, pokes = cloud["flow"][: len(env.normals)], []
    for number in range(tries):
        point, motion = random.integers(len(flow)), random.uniform(-1, 1, 3)
        if number % 3 < 2:
            facing = -(env.normals * flow).sum(1) / (np.linalg.norm(flow, axis=1) + 1e-9)
            point = np.argmax(facing / 0.15 + random.gumbel(size=len(flow)))
            motion = flow[point] / env.metres_per_motion * random.uniform(0.9, 1.4)
            motion = motion / max(1, np.abs(motion).max()) + 0.1 * random.standard_normal(3)
        pokes.append(Poke(point=int(point), motion=motion.clip(-1, 1)))
    return pokes


def _ask(agent: Agent, env: PokingEnv, cloud: Cloud, random: np.random.Generator) -> list[Poke]:
    motions, values = agent.propose(agent.observed.pack(cloud)[None], agent.noise(random, explore=False)[None])
    return [Poke(point=(point := int(values[0].argmax())), motion=motions[0, point])]


def _play(task: Task, propose: Propose, seed: int) -> bytes:
    """Each proposal is tried in a copy of the environment, and the episode goes on in the one that came nearest."""
    env, random = task.make(), np.random.default_rng(seed)
    assert isinstance(env, PokingEnv)
    clouds, rows = [env.reset(seed=seed % 2**32)[0]], []
    now, is_over, success = 0, False, False
    while not is_over:
        tried = [(poke, copy, copy.step(poke)) for poke in propose(env, clouds[now], random) for copy in [env.branch()]]
        if not (tried := [each for each in tried if not each[2][4].get("diverged")]):
            break
        best, first = int(np.argmax([float(step[1]) for *_, step in tried])), len(clouds)
        for number, (poke, _, (cloud, reward, terminated, _, _)) in enumerate(tried):
            rows.append((now, poke["point"], poke["motion"], reward, terminated, len(clouds), number == best))
            clouds.append(cloud)
        _, env, (_, _, terminated, truncated, info) = tried[best]
        now, is_over, success = first + best, terminated or truncated, info["is_success"]
    names = ("before", "point", "motion", "reward", "terminated", "after", "chosen")
    columns = {name: np.array([row[column] for row in rows]) for column, name in enumerate(names)}
    stream = io.BytesIO()
    points, flow = np.stack([cloud["points"] for cloud in clouds]), np.stack([cloud["flow"] for cloud in clouds])
    np.savez(stream, allow_pickle=False, points=points, flow=flow, success=success, **columns)
    return stream.getvalue()


class Demonstrations(NamedTuple):
    transitions: Transitions
    chosen: np.ndarray
    """The transitions that the episodes went on from. The others were only tried."""
    digest: str
    location: str
    episodes: int

    @classmethod
    def read(cls, location: Location, task: Task, episodes: int | None = None) -> Self:
        """The first so many `episodes`: a run goes on with those that it began with, even if more were collected."""
        path = locate_on_disk(location, "Demonstrations")
        if not path.exists():
            raise InputError(f"There are no demonstrations at {path}. Say where they are with --demonstrations.")
        theirs, ours = DEMONSTRATIONS.open(path).manifest.settings["task"], dataclasses.asdict(task.config)
        keys = ("name", "object_points", "background_points")
        if changes := [line for key in keys for line in differences(theirs[key], ours[key], f"task.{key}")]:
            raise InputError(f"{path} was collected with other clouds: {'; '.join(changes)}. Use the same --config.")
        parts, chosen, episodes = [], [], episodes or len(_files(path))
        for own in (each for each in itertools.islice(_read(path), episodes) if len(each["chosen"])):
            seen = np.stack(
                [
                    task.observed.pack({"points": points, "flow": flow})
                    for points, flow in zip(own["points"], own["flow"], strict=True)
                ]
            )
            motions, rewards = own["motion"].astype(np.float32), own["reward"].astype(np.float32)
            parts.append(
                Transitions(seen[own["before"]], own["point"], motions, rewards, own["terminated"], seen[own["after"]])
            )
            chosen.append(own["chosen"])
        if not parts:
            raise InputError(f"{path} holds no poke: the simulation diverged in every episode.")
        transitions = Transitions.join(parts)
        digest = hashlib.sha256(transitions.motions.tobytes() + transitions.rewards.tobytes()).hexdigest()[:16]
        return cls(transitions, np.flatnonzero(np.concatenate(chosen)), digest, str(path), episodes)

    def sample(self, count: int, random: np.random.Generator) -> Transitions:
        """The first half are chosen pokes, and the rest are any that were tried."""
        rows = np.append(
            random.choice(self.chosen, count // 2),
            random.integers(len(self.transitions.points), size=count - count // 2),
        )
        return Transitions(*(field[rows] for field in self.transitions))


def _file(folder: Path, number: int) -> Path:
    return folder / "episodes" / f"{number:06d}.npz"


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("episodes/[0-9]*.npz"))


def _read(folder: Path) -> Iterator[dict[str, np.ndarray]]:
    for path in _files(folder):
        try:
            with np.load(path) as arrays:
                yield dict(arrays)
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{path} is damaged. Delete it, and the same `dtp-rl collect` plays it again.") from None
