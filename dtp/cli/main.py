"""The `dtp` command. Each subcommand imports what it needs only when it runs."""

import argparse
import errno
import logging
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from datamodules.errors import InputError, unknown
from dtp.cli import data, demo, policies, rollouts

COMMANDS: dict[str, tuple[Callable[[argparse.ArgumentParser, Sequence[str]], None], str]] = {
    "demo": (demo.demo, "From nothing to a working policy and a report, on a CPU."),
    "collect": (rollouts.collect, "Record a benchmark's scripted expert into shards."),
    "convert": (data.convert, "Turn an RLDS dataset into shards."),
    "describe": (data.describe, "Say what shards, a mixture, a run, a policy or results hold."),
    "verify": (data.verify, "Check shards for damage."),
    "prepare": (policies.prepare, "Download and check all that `fit` will need."),
    "fit": (policies.fit, "Train a policy, or continue training it."),
    "validate": (policies.validate, "Score a checkpoint on held-out episodes."),
    "export": (policies.export, "Write a run or a checkpoint as a self-contained policy."),
    "eval": (rollouts.evaluate, "Score a policy in a simulator."),
    "report": (rollouts.report, "Write results as one HTML page."),
}


def main(arguments: Sequence[str]) -> None:
    """Runs one command. A user's mistake raises `InputError`."""
    if arguments and not arguments[0].startswith("-"):
        name = arguments[0]
        if name not in COMMANDS:
            raise unknown("command", name, COMMANDS)
        command, summary = COMMANDS[name]
        command(argparse.ArgumentParser(f"dtp {name}", description=summary), arguments[1:])
        return
    listed = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "dtp",
        usage="dtp COMMAND [options]",
        description=f"Pretrain, evaluate and study Diffusion Transformer Policies.\n\ncommands:\n{listed}",
        epilog="`dtp COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("dtp"))
    parser.parse_args(arguments)
    parser.print_help()


class _BesideProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), sys.stdout if record.levelno <= logging.INFO else sys.stderr)
        sys.stdout.flush()


def run() -> None:
    # As under `python -m`, so that a `class_path` can name a module in the working folder. Last, so it shadows nothing.
    sys.path.append(os.curdir)
    for package in ("dtp", "datamodules"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_BesideProgressBars()], False
        logger.setLevel(logging.INFO)
    try:
        main(sys.argv[1:])
    except InputError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. The same command continues from here.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        sys.exit(f"Error: {_storage_trouble(error)}")


def _storage_trouble(error: Exception) -> str:
    """Words an error of the disk or a server. Anything else is a bug, and keeps its traceback."""
    from datamodules.storage import is_outage

    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error.strerror}. Nothing finished is lost: make room, and run the same command again."
    if is_outage(error):
        return f"The storage cannot be reached ({error}). Run the same command again once it can."
    if isinstance(error, OSError) or type(error).__module__.startswith(("botocore", "gcsfs", "aiohttp")):
        return f"{type(error).__name__}: {error}"
    raise error
