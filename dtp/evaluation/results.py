"""A results folder: one file for each episode, the scores, and replay."""

import io
import json
import zipfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from datamodules.documents import parse_json, read_text
from datamodules.errors import InputError, require_at_least, unknown
from datamodules.folder import MANIFEST, Folder, FolderKind
from datamodules.images import Frames
from datamodules.record import Record
from datamodules.storage import Location, locate_on_disk, write_bytes
from datamodules.text import table
from dtp.evaluation.benchmark import Benchmark, Simulator
from dtp.evaluation.registry import BUILT_IN, find_benchmark
from dtp.evaluation.rollout import Rollout
from dtp.evaluation.scores import ChainScore, Score
from dtp.serving.card import UNSEEN

SCRIPTED = "scripted"
RESULTS = FolderKind(
    name="results",
    version=1,
    command="dtp eval",
    files=("clips", "episodes", "episodes.jsonl", "summary.json"),
    work="episodes/*.npz",
)


class _Checked(Record):
    """The part of a stored record that is relied on."""

    model_config = ConfigDict(extra="ignore")


class _Benchmark(_Checked):
    name: str
    settings: dict[str, Any]
    version: Any


class _Policy(_Checked):
    weights: str


class _Settings(_Checked):
    benchmark: _Benchmark
    policy: _Policy
    seed: NonNegativeInt
    batch_size: PositiveInt


class _Details(_Checked):
    chain_length: int = Field(1, ge=1, le=10_000)
    departures: list[str] = []


class _Try(_Checked):
    name: str
    success: bool
    steps: NonNegativeInt


class _Outcome(_Checked):
    episode: NonNegativeInt
    success: bool
    tasks: list[_Try] = Field(min_length=1)


def _read_outcomes(folder: Path) -> list[dict[str, Any]]:
    path = folder / "episodes.jsonl"
    try:
        outcomes = [parse_json(line, path) for line in read_text(path).split("\n") if line.strip()]
        listed = {_Outcome.parse(outcome, path).episode for outcome in outcomes}
        if len(listed) == len(outcomes) and listed.issuperset(stored_episodes(folder)):
            return outcomes
    except InputError:
        pass
    raise InputError(f"{path} is damaged. The same `dtp eval` rebuilds it.")


def _episode_path(folder: Path, episode: int) -> Path:
    return folder / "episodes" / f"{episode:06d}.npz"


def stored_episodes(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob("episodes/[0-9]*.npz") if path.stem.isdigit())


def write_rollout(folder: Path, rollout: Rollout) -> None:
    stream = io.BytesIO()
    np.savez(stream, outcome=json.dumps(rollout.outcome()).encode(), actions=rollout.actions, states=rollout.states)
    write_bytes(_episode_path(folder, rollout.episode), stream.getvalue())


def finish_results(folder: Folder, benchmark: Benchmark) -> "Results":
    version, stored = folder.manifest.settings["benchmark"]["version"], stored_episodes(Path(str(folder.path)))
    folder.update(complete=folder.manifest.complete, departures=benchmark.departures(version, stored))
    results = Results(folder, from_episodes=True)
    lines = "".join(json.dumps(outcome, ensure_ascii=False) + "\n" for outcome in results.episodes)
    write_bytes(results.path / "episodes.jsonl", lines.encode())
    write_bytes(results.path / "summary.json", json.dumps(results.summary, indent=1).encode() + b"\n")
    folder.update(complete=True)
    return Results(folder)


def load_results(location: Location, *, trust: bool = False) -> "Results":
    """Unfinished results open too, with `complete` false. `trust` lets a replay import an outside benchmark."""
    return Results(RESULTS.open(locate_on_disk(location, "Results"), unfinished=True), trust=trust)


class Results:
    def __init__(self, folder: Folder, *, trust: bool = False, from_episodes: bool = False) -> None:
        self.path, self.complete, self.trust = Path(str(folder.path)), folder.manifest.complete, trust
        self.settings, self.details = folder.manifest.settings, folder.manifest.details
        _Settings.parse(self.settings, self.path / MANIFEST)
        _Details.parse(self.details, self.path / MANIFEST)
        self.episodes: list[dict[str, Any]]
        """Each episode's outcome, as in `episodes.jsonl`."""
        if self.complete and not from_episodes:
            self.episodes = _read_outcomes(self.path)
        else:
            self.episodes = [self.rollout(episode).outcome() for episode in stored_episodes(self.path)]
        if not self.episodes:
            raise InputError(f"{self.path} has no finished episode yet.")

    @property
    def score(self) -> Score:
        return Score.of(self.episodes)

    @property
    def task_scores(self) -> dict[str, Score]:
        tasks = [task for episode in self.episodes for task in episode["tasks"]]
        return {
            name: Score.of(task for task in tasks if task["name"] == name)
            for name in sorted({task["name"] for task in tasks})
        }

    @property
    def chain_score(self) -> ChainScore:
        solved = tuple(sum(task["success"] for task in episode["tasks"]) for episode in self.episodes)
        return ChainScore(solved, self.details.get("chain_length", 1))

    @property
    def departures(self) -> list[str]:
        """From the benchmark's official protocol, if it has one."""
        if self.settings["benchmark"]["name"] not in BUILT_IN and not self.trust:
            return self.details.get("departures", [])
        numbers = [episode["episode"] for episode in self.episodes]
        return self.benchmark.departures(self.settings["benchmark"]["version"], numbers)

    @property
    def training(self) -> str | None:
        """What the policy has seen of the benchmark, where that decides which scores it can be compared with."""
        if self.settings["policy"]["weights"] == SCRIPTED:
            return "scripted expert, from the true state"
        if "training_scenes" not in self.details:
            return None
        scenes = "".join(self.details["training_scenes"]) or "unknown"
        scripted = ", scripted data (not comparable with the leaderboard)" * self.details["scripted_data"]
        return f"trained in scenes: {scenes}{scripted}"

    @property
    def summary(self) -> dict[str, Any]:
        """As in `summary.json`."""
        how = self.details | self.settings | {"episodes": len(self.episodes)}
        if self.chain_score.length > 1:
            how = self.chain_score.plain() | how
        return self.score.plain() | {"tasks": {name: score.plain() for name, score in self.task_scores.items()}} | how

    @cached_property
    def benchmark(self) -> Benchmark:
        name = self.settings["benchmark"]["name"]
        if name not in BUILT_IN and not self.trust:
            raise InputError(
                f"Replaying would import {name}, which is not part of dtp. "
                "If you trust it, pass --trust, or trust=True in Python."
            )
        return find_benchmark(name, self.settings["benchmark"]["settings"])

    def rollout(self, episode: int) -> Rollout:
        path = _episode_path(self.path, episode)
        try:
            with np.load(path) as stored:
                outcome, actions, states = json.loads(stored["outcome"].item()), stored["actions"], stored["states"]
        except FileNotFoundError:
            is_lost = any(outcome["episode"] == episode for outcome in getattr(self, "episodes", ()))
            advice = " Its file is missing: the same `dtp eval` plays it again." * is_lost
            raise InputError(f"{self.path} has no episode {episode}.{advice}") from None
        except (ValueError, KeyError, EOFError, OSError, RuntimeError, zipfile.BadZipFile):
            raise InputError(f"{path} is damaged. Delete it, and the same `dtp eval` plays it again.") from None
        return Rollout(
            episode=episode, success=outcome["success"], tasks=outcome["tasks"], actions=actions, states=states
        )

    def replay(self, episode: int | Rollout, simulator: Simulator | None = None) -> Iterator[Simulator]:
        """Yields the simulator at the start and after each step, having checked that its state is the recorded one."""
        rollout = episode if isinstance(episode, Rollout) else self.rollout(episode)
        simulator = simulator or self.benchmark.simulator()
        tasks, step = simulator.reset(self.settings["seed"], rollout.episode), 0
        self.require_recorded(rollout, step, simulator.world_state())
        yield simulator
        for task, tried in zip(tasks, rollout.tasks, strict=False):
            simulator.begin(task)
            for _ in range(tried["steps"]):
                simulator.step(rollout.actions[step].copy())
                self.require_recorded(rollout, step := step + 1, simulator.world_state())
                yield simulator

    def require_recorded(self, rollout: Rollout, step: int, state: np.ndarray) -> None:
        if not np.allclose(state, rollout.states[step], rtol=0, atol=1e-6):
            raise InputError(
                f"The replay of episode {rollout.episode} leaves the recorded state at step {step}. It was recorded "
                f"with {self.settings['benchmark']['version']!r}, perhaps on another kind of CPU; "
                f"this is {self.benchmark.version()!r}."
            )

    def frames(self, episode: int, camera: str | None = None, size: int = 224) -> Frames:
        """The episode as pictures, by default from the benchmark's first camera."""
        require_at_least(1, size=size)
        cameras = self.benchmark.conventions.cameras
        if (camera := camera or next(iter(cameras))) not in cameras:
            raise unknown("camera", camera, cameras)
        return np.stack([np.array(simulator.picture(camera, size)) for simulator in self.replay(episode)])

    def __str__(self) -> str:
        rows = [
            [
                name,
                f"{score.rate:.1%}",
                "{:.1%} to {:.1%}".format(*score.interval),
                f"{score.successes}/{score.attempts}",
            ]
            for name, score in [*self.task_scores.items(), ("all episodes", self.score)]
        ]
        text = f"{self.path}\n{table(['task', 'success', '95% interval', 'solved'], rows)}"
        if (chains := self.chain_score).length > 1:
            header = ["tasks in a row", *map(str, range(1, chains.length + 1)), "average length"]
            rates = ["success, %", *(f"{100 * score.rate:.1f}" for score in chains.in_a_row), f"{chains.average:.2f}"]
            bounds = [
                f"{100 * low:.1f} to {100 * high:.1f}" for low, high in (each.interval for each in chains.in_a_row)
            ]
            text += "\n\n" + table(
                header, [rates, ["95% interval", *bounds, "{:.2f} to {:.2f}".format(*chains.interval)]]
            )
        return "\n".join([text, *self.notes])

    @property
    def notes(self) -> list[str]:
        """What a reader of the score must know."""
        notes = []
        if not self.complete:
            notes.append(f"Partial: {len(self.episodes)} of {self.details.get('episodes')} episodes are finished.")
        if self.chain_score.length > 1:
            execute = self.settings["policy"].get("execute")
            how = [self.settings["benchmark"]["version"], self.details.get("renderer"), self.training]
            notes.append(
                "; ".join(filter(None, [*how, execute and f"actions executed of each chunk: {execute}"])) + "."
            )
        if (policy := self.settings["policy"])["weights"] == UNSEEN:
            notes.append(f"Served as {policy['name']}: its weights and its training data could not be checked.")
        if self.departures:
            notes.append(f"Not the official protocol: {'; '.join(self.departures)}.")
        return notes
