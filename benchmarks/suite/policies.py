"""Training, saving, loading, calling and serving a policy on the CPU, and starting Python to do so."""

import asyncio
import functools
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import dtp
from benchmarks.authors import authors_network, imported
from benchmarks.suite import inputs
from benchmarks.suite.case import Case, Timed, Work, checkout
from dtp.model import NetworkConfig
from dtp.policy.folders import LAST
from dtp.policy.saved import PolicySpec
from dtp.training.commands import Job
from dtp.training.config import as_arguments
from tests.generated import photo

INSTRUCTION = "open the drawer"


def fitting(folder: Path, steps: int) -> Work:
    overrides = {"data.root": folder / "shards", "trainer.default_root_dir": "run", "trainer.max_steps": steps}
    return lambda: dtp.fit("demo", overrides=overrides | {"trainer.accelerator": "cpu"})


def fitting_in_a_loop(folder: Path, steps: int) -> Work:
    """The same network and loader, without Lightning, configs, validation, logs or checkpoints."""
    job = Job("fit", as_arguments(["demo"], {"data.root": folder / "shards", "data.workers": 0}))
    job.module.build(job.data)
    optimizer = torch.optim.AdamW(job.module.parameters())
    torch.set_num_threads(1)

    def work() -> None:
        for batch in itertools.islice(job.data.train_dataloader(), steps):
            optimizer.zero_grad()
            job.module.training_step(batch, 0)["loss"].backward()
            optimizer.step()

    return work


def exporting(folder: Path, millions: int) -> Work:
    return lambda: dtp.export(folder / "run", "policy")


def exporting_with_torch(folder: Path, millions: int) -> Work:
    return lambda: torch.save(torch.load(folder / "run" / LAST)["state_dict"], "weights.pt")


def loading(folder: Path, millions: int) -> Work:
    return lambda: dtp.Policy.load(folder / "policy", "cpu")


def loading_with_torch(folder: Path, millions: int) -> Work:
    saved = torch.load(folder / "run" / LAST, mmap=True)
    torch.save({name.removeprefix("network."): own for name, own in saved["state_dict"].items()}, "weights.pt")
    spec = PolicySpec.parse(saved["dtp"]["spec"], folder)
    return lambda: spec.build(NetworkConfig.from_plain(spec.network)).load_state_dict(torch.load("weights.pt"))


def acting(folder: Path, chunks: int) -> Work:
    """The published network, with a chunk of ten actions from ten steps at every call."""
    policy = dtp.Policy(imported(authors_network(checkout("DITA_ROOT"), 11, "cpu")), device="cpu")
    frames = {"primary": photo((200, 200), 0)}
    policy.act(frames, INSTRUCTION)
    return lambda: [policy.act(frames, INSTRUCTION) for _ in range(chunks)]


def acting_as_the_authors(folder: Path, chunks: int) -> Work:
    network, count = authors_network(checkout("DITA_ROOT"), 11, "cpu").eval(), min(chunks, 3)
    seen = {"image": torch.randn(1, 2, 3, 224, 224), "natural_language_embedding": torch.randn(1, 2, 77, 768)}
    return lambda: Timed(len([network.inference(seen, num_pred_action=10) for _ in range(count)]))


def acting_for_robots(folder: Path, robots: int, *, batched: bool = True) -> Work:
    """Twenty steps of the demo's policy."""
    policy, rows = dtp.Policy.load(folder / "policy", "cpu"), robots if batched else 1
    frames = {camera: np.stack([photo((48, 48), 0)] * rows) for camera in policy.window.cameras}
    act = functools.partial(policy.act, frames, INSTRUCTION, np.zeros((rows, 8)))
    act()
    return lambda: [act() for _ in range(20 * robots // rows)]


def serving(folder: Path, requests: int, *, server: str = "dtp") -> Work:
    """vla-eval's client, with two raw 224 x 224 pictures, and a small policy behind either server."""
    from vla_eval.connection import Connection
    from vla_eval.protocol.numpy_codec import set_image_format

    from benchmarks.serving import PROMPT, pictures, served

    set_image_format("raw")
    servers, runner = served(1, peers=True), asyncio.Runner()
    connection = Connection(servers.__enter__().urls[server])
    observation = {"images": pictures(224, 0), "states": np.zeros(8), "task_description": PROMPT}

    async def ask(count: int) -> object:
        return [await connection.act(observation) for _ in range(count)], servers  # Kept alive until now.

    for step in (connection.connect(), connection.start_episode({"task": {}}), ask(5)):
        runner.run(step)
    return lambda: runner.run(ask(requests))


def running(arguments: list[str], folder: Path, times: int) -> Work:
    command = [sys.executable, *(each.replace("POLICY", str(folder / "policy")) for each in arguments)]
    return lambda: [subprocess.run(command, check=True, capture_output=True) for _ in range(times)]


def _start_up(name: str, arguments: list[str], floor: str) -> Case:
    ours, baseline = functools.partial(running, arguments), functools.partial(running, ["-c", floor])
    return Case(f"start-up: {name}", "run", (1,), inputs.demo_policy, ours, f"`{floor}`", baseline)


_FIRST_ACTION = (
    "import dtp, numpy; frame = numpy.zeros((48, 48, 3), 'uint8');"
    "dtp.Policy.load('POLICY', 'cpu').act({'primary': frame, 'wrist': frame}, 'go', numpy.zeros(8))"
)
CASES = [
    Case("fit, `demo`", "steps", (30, 300), inputs.demo_policy, fitting, "a bare PyTorch loop", fitting_in_a_loop),
    Case("export", "M weights", (36, 336), inputs.checkpoint, exporting, "torch.load and save", exporting_with_torch),
    Case("Policy.load", "M weights", (36, 336), inputs.checkpoint, loading, "build and torch.load", loading_with_torch),
    Case("act, full size", "chunks", (1, 10), None, acting, "the authors' code", acting_as_the_authors),
    Case(
        "act, batched",
        "robots",
        (8, 80),
        inputs.demo_policy,
        acting_for_robots,
        "one robot at a time",
        functools.partial(acting_for_robots, batched=False),
    ),
    Case(
        "serve",
        "requests",
        (100, 1000),
        None,
        serving,
        "vla-eval's server",
        functools.partial(serving, server="vla-eval"),
    ),
    _start_up("`dtp --help`", ["-m", "dtp", "--help"], "import argparse"),
    _start_up("`dtp fit --help`", ["-m", "dtp", "fit", "--help"], "import pytorch_lightning"),
    _start_up("to the first action", ["-c", _FIRST_ACTION], "import torch"),
]
