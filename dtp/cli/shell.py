"""What the `dtp` and `dtp-rl` commands share: choosing a subcommand, logging, and wording errors."""

import argparse
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import TypeAlias

from datamodules.errors import InputError, unknown

Commands: TypeAlias = Mapping[str, tuple[Callable[[argparse.ArgumentParser, Sequence[str]], None], str]]
"""Each subcommand's function and summary."""


def dispatch(program: str, description: str, commands: Commands, arguments: Sequence[str]) -> None:
    if arguments and not arguments[0].startswith("-"):
        name = arguments[0]
        if name not in commands:
            raise unknown("command", name, commands)
        command, summary = commands[name]
        command(argparse.ArgumentParser(f"{program} {name}", description=summary), arguments[1:])
        return
    listed = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in commands.items())
    parser = argparse.ArgumentParser(
        program,
        usage=f"{program} COMMAND [options]",
        description=f"{description}\n\ncommands:\n{listed}",
        epilog=f"`{program} COMMAND --help` lists a command's options.",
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


def run_in_shell(main: Callable[[Sequence[str]], None]) -> None:
    """Runs `main` on the process's arguments, with logs on the terminal and no traceback for a user's mistake."""
    # As under `python -m`, so that a `class_path` can name a module in the working folder. Last, so it shadows nothing.
    sys.path.append(os.curdir)
    for package in ("dtp", "datamodules", "rl_finetune"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_BesideProgressBars()], False
        logger.setLevel(logging.INFO)
    threading.excepthook = _report_thread
    try:
        main(sys.argv[1:])
    except InputError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. The same command continues from here.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        sys.exit(f"Error: {_storage_trouble(error)}")


def _report_thread(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writer raises a full disk twice: on its own thread, and to its caller."""
    from datamodules.storage import is_out_of_room

    if not is_out_of_room(failure.exc_value):
        threading.__excepthook__(failure)


def _storage_trouble(error: Exception) -> str:
    """Words an error of the disk, a server or a loader's process. Anything else is a bug, and keeps its traceback."""
    from datamodules.storage import is_out_of_room, is_outage

    if isinstance(error, OSError) and is_out_of_room(error):
        return f"{error.strerror}. Nothing finished is lost: make room, and run the same command again."
    if isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker"):
        return f"{str(error).strip()}\nThe same command continues; fewer --data.workers need less memory."
    if is_outage(error):
        return f"The storage cannot be reached ({error}). Run the same command again once it can."
    if isinstance(error, OSError) or type(error).__module__.startswith(("botocore", "gcsfs", "aiohttp")):
        return f"{type(error).__name__}: {error}"
    raise error
