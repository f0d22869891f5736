"""`dtp collect`: a benchmark's scripted expert, recorded into shards."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.conventions import Conventions
from datamodules.episode import Dropped, Episode
from datamodules.errors import InputError, require_at_least, unknown
from datamodules.executor import Executor
from datamodules.shards.build import ShardJob, build_shards
from datamodules.shards.reader import Shards
from datamodules.storage import Location
from dtp.evaluation.benchmark import Benchmark, Simulator, Task
from dtp.evaluation.checked import CheckedSimulator
from dtp.evaluation.registry import describe_benchmark, find_benchmark, require_expert

log = logging.getLogger(__name__)

HELD_OUT_EVERY = 20
FIRST_EPISODE = 2**40
"""Demonstrations are numbered from here, so that evaluation never meets their starts, whatever the two seeds."""


def collect(
    benchmark: Benchmark | str,
    out: Location,
    *,
    episodes: int = 1000,
    seed: int = 0,
    noise: float = 0.25,
    cameras: Sequence[str] | None = None,
    depth: bool = False,
    image_size: int | None = None,
    camera_every: int = 1,
    workers: int | None = None,
    ray: str | None = None,
) -> Shards:
    """Records one demonstration for each task that the expert solves. Failures are dropped and counted.

    The robot executes the expert's action plus `noise`, and the expert's own action is what is recorded. With
    `camera_every`, only every so many steps are rendered, and the frame repeats in between, as from a slow camera.
    """
    benchmark = find_benchmark(benchmark)
    require_expert(benchmark)
    require_at_least(1, episodes=episodes, camera_every=camera_every)
    require_at_least(0, seed=seed, noise=noise)
    offered = benchmark.conventions.cameras
    for camera in cameras or ():
        if camera not in offered:
            raise unknown("camera", camera, offered)
    chosen = dict.fromkeys(cameras or offered, (1.0,))
    depths = tuple(camera for camera in chosen if depth and camera in benchmark.depth_cameras)
    if depth and not depths:
        raise InputError(f"{benchmark.conventions.name} renders no depth for {', '.join(chosen)}.")
    conventions = benchmark.conventions.model_copy(update={"cameras": chosen, "depth": depths or None})
    benchmark.probe()
    image_size, size = benchmark.image_size if image_size is None else image_size, benchmark.episodes_per_shard
    recorder = _Recorder(benchmark, conventions, seed, noise, image_size, camera_every)
    parts = {f"train-{start // size:05d}": range(episodes)[start : start + size] for start in range(0, episodes, size)}
    source = {"benchmark": describe_benchmark(benchmark), "episodes": episodes, "seed": seed, "noise": noise}
    if camera_every > 1:
        source["camera_every"] = camera_every
    job = ShardJob(read=recorder, conventions=conventions, image_size=image_size)
    shards = build_shards(out, job, parts, source, Executor(workers=workers, ray=ray))
    assert shards is not None
    log.info("%s", shards.summary())
    return shards


@dataclass(frozen=True)
class _Recorder:
    benchmark: Benchmark
    conventions: Conventions
    seed: int
    noise: float
    image_size: int
    camera_every: int

    def __call__(self, numbers: range) -> Iterator[Episode | Dropped]:
        simulator = CheckedSimulator(self.benchmark)
        for number in numbers:
            random = np.random.default_rng([self.seed, FIRST_EPISODE + number, 1])
            for task in simulator.reset(self.seed, FIRST_EPISODE + number):
                demonstration = self._demonstrate(simulator, task, number, random)
                yield demonstration or Dropped("the expert failed")
                if demonstration is None:
                    break

    def _demonstrate(
        self, simulator: Simulator, task: Task, number: int, random: np.random.Generator
    ) -> Episode | None:
        frames: dict[str, list[np.ndarray]] = {camera: [] for camera in self.conventions.cameras}
        depths: dict[str, list[np.ndarray]] = {camera: [] for camera in self.conventions.depth or ()}
        states, actions = [], []
        simulator.begin(task)
        for step in range(task.max_steps):
            for render, streams in ((simulator.render, frames), (simulator.depth, depths)):
                for camera, own in streams.items():
                    own.append(own[-1] if step % self.camera_every else render(camera, self.image_size))
            states.append(simulator.robot_state())
            actions.append(simulator.expert_action())
            if simulator.step(simulator.disturb(actions[-1], self.noise, random)):
                return Episode(
                    name=f"{self.conventions.name}, seed {self.seed}, episode {number}",
                    actions=np.array(actions),
                    instruction=task.instruction,
                    images={camera: np.stack(own) for camera, own in frames.items()},
                    depths={camera: np.stack(own) for camera, own in depths.items()},
                    state=np.array(states) if self.conventions.state_size else None,
                    held_out=number % HELD_OUT_EVERY == HELD_OUT_EVERY - 1,
                    metadata={"task": task.name, **task.details},
                )
        return None
