"""The `dtp` command. Each subcommand imports what it needs only when it runs."""

from collections.abc import Sequence

from dtp.cli import data, demo, policies, rollouts, serving
from dtp.cli.shell import Commands, dispatch, run_in_shell

COMMANDS: Commands = {
    "demo": (demo.demo, "From nothing to a working policy and a report, on a CPU."),
    "collect": (rollouts.collect, "Record a benchmark's scripted expert into shards."),
    "convert": (data.convert, "Turn an RLDS dataset or a CALVIN archive into shards."),
    "describe": (data.describe, "Say what shards, a mixture, a run, a policy or results hold."),
    "verify": (data.verify, "Check shards for damage."),
    "prepare": (policies.prepare, "Download and check all that `fit` will need."),
    "fit": (policies.fit, "Train a policy, or continue training it."),
    "validate": (policies.validate, "Score a checkpoint on held-out episodes."),
    "export": (policies.export, "Write a run or a checkpoint as a self-contained policy."),
    "eval": (rollouts.evaluate, "Score a policy in a simulator."),
    "report": (rollouts.report, "Explain and compare results, as one HTML page or a table."),
    "serve": (serving.serve, "Run a policy for robots and other benchmarks, over a WebSocket."),
}


def main(arguments: Sequence[str]) -> None:
    """Runs one command. A user's mistake raises `InputError`."""
    dispatch("dtp", "Pretrain, evaluate and study Diffusion Transformer Policies.", COMMANDS, arguments)


def run() -> None:
    run_in_shell(main)
