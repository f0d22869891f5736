"""The networks at the paper's sizes, beside plain ones: python -m benchmarks.rl_updates [--batch N] [--objects DIR]

The plain encoder is made of torch-geometric's layers, searches on every forward, and runs eagerly in float32. All
else is the same on both sides. On a GPU, a short real run then gives the rate end to end.
"""

import argparse
import csv
import functools
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import median_seconds, print_table, use_one_core
from rl_finetune import fit
from rl_finetune.collection import Collector
from rl_finetune.config import FitConfig
from rl_finetune.envs.task import Task
from rl_finetune.machine import choose_device
from rl_finetune.module import ActorCritic
from rl_finetune.replay import Transitions
from rl_finetune.settings import Settings
from rl_finetune.stepping import Batch, fields_of
from tests.rl_finetune.plain import PlainEncoder, RawClouds


def make_learner(settings: Settings, task: Task, device: torch.device, variant: str) -> ActorCritic:
    agent: Any = settings.make_agent(task)
    if variant == "plain":
        for network in (agent.actor, agent.critic):
            network.encoder = PlainEncoder(network.encoder, settings.network.encoder)
        agent.prepare = lambda fields, slots=None: RawClouds.of(fields)
    learner = ActorCritic(agent, settings.learning, task.value_range).to(device)
    learner.configure_optimizers()
    if variant == "plain":
        learner.steps = lambda given, with_actor: learner.update(Batch.of(on(device, given), agent), with_actor)
        return learner
    learner.mixed_precision = device.type == "cuda"
    if variant == "dtp, compiled":
        learner.compile_losses()
    learner.on_train_start()
    return learner


def paper_settings(algorithm: str, batch: int) -> Settings:
    return FitConfig(
        [f"--algorithm={algorithm}", f"--experience.batch_size={batch}", "--experience.warmup_steps=60"]
    ).settings


def collect_batches(settings: Settings, task: Task, learner: ActorCritic) -> tuple[list[Transitions], int]:
    """The four batches of two environment steps, from random pokes; and the bytes of the whole replay."""
    with ThreadPoolExecutor() as threads:
        collector = Collector(task, settings.experience, 0, threads)
        while not (batches := collector.batches()[:4]):
            collector.send(learner.agent, 1.0)
            collector.receive()
    return batches, collector.replay.rows.nbytes


def on(device: torch.device, transitions: Transitions) -> list[dict[str, torch.Tensor]]:
    return [{name: tensor.to(device) for name, tensor in group.items()} for group in fields_of(transitions)]


def encoder_calls(learner: ActorCritic, transitions: Transitions) -> dict[str, Callable[[], object]]:
    """Each includes building the neighbourhoods, which a real update does once for two or three passes."""
    agent, fields = learner.agent, on(learner.device, transitions)[0]
    return {
        "encoder, forward": torch.no_grad()(lambda: agent.actor.encoder(agent.prepare(fields))),
        "encoder, with backward": lambda: agent.actor.encoder(agent.prepare(fields), learning=True).sum().backward(),
    }


def end_to_end(arguments: dict[str, object]) -> float:
    """Steps a second after the warm-up and the recording, with collection, evaluation and checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        fit(
            overrides=arguments
            | {"trainer.default_root_dir": folder, "trainer.max_steps": 3000, "experience.warmup_steps": 1000}
        )
        with (Path(folder) / "metrics.csv").open() as file:
            rates = [row["speed/steps_per_second"] for row in csv.DictReader(file) if int(row["step"]) > 1500]
    return statistics.harmonic_mean([float(rate) for rate in rates if rate])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", default="diff-hysac")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--objects")
    options = parser.parse_args()
    device = choose_device("auto")
    variants, repeats, warmup = (
        (["plain", "dtp", "dtp, compiled"], 30, 8) if device.type == "cuda" else (["plain", "dtp"], 3, 1)
    )
    if device.type == "cpu":
        use_one_core()
    settings = paper_settings(options.algorithm, options.batch)
    task = settings.make_task(options.objects)
    learners = {variant: make_learner(settings, task, device, variant) for variant in variants}
    batches, replay_bytes = collect_batches(settings, task, learners["dtp"])

    works = {variant: encoder_calls(learner, batches[0]) for variant, learner in learners.items()}
    for variant, learner in learners.items():
        works[variant]["updates for 2 environment steps"] = functools.partial(learner.training_step, batches)
    rows = []
    for work in works["plain"]:
        times = median_seconds({variant: works[variant][work] for variant in variants}, repeats, warmup)
        rows += [[f"{work}: {variant}", 1000 * each, times["plain"] / each] for variant, each in times.items()]
    print_table([f"batch {options.batch}", "ms", "speed"], rows, device.type)
    print(f"A million transitions: {replay_bytes / 1e9:.2f} GB")
    if device.type == "cuda":
        shared = {"algorithm": options.algorithm, "objects": options.objects, "experience.batch_size": options.batch}
        rates = [[f"compile: {flag}", end_to_end(shared | {"compile": flag})] for flag in (False, True)]
        print_table(["end to end", "environment steps/s"], rates, device.type)


if __name__ == "__main__":
    main()
