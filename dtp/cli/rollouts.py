"""Commands that run a simulator."""

import os
import re
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from datamodules.errors import InputError
from dtp.cli.data import add_executor_options

if TYPE_CHECKING:
    from dtp.evaluation import Benchmark


class _SetCalvinRoot(Action):
    def __call__(self, parser: ArgumentParser, options: Namespace, value: object, name: str | None = None) -> None:
        os.environ["CALVIN_ROOT"] = str(value)


def add_calvin_root(parser: ArgumentParser) -> None:
    summary = "the CALVIN checkout (default: the variable CALVIN_ROOT)"
    parser.add_argument("--calvin-root", action=_SetCalvinRoot, default=SUPPRESS, metavar="DIR", help=summary)


def _span(text: str) -> range:
    if not (match := re.fullmatch(r"(\d*):(\d+)", text)):
        raise ArgumentTypeError(f"expected A:B, such as 0:100, got {text!r}")
    return range(int(match[1] or 0), int(match[2]))


def _add_benchmark_options(parser: ArgumentParser) -> None:
    parser.add_argument("benchmark", help="tabletop, calvin, or the import path of a Benchmark of your own")
    add_calvin_root(parser)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting of the benchmark, such as 'tasks=[lift]'",
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="S", help="decides the starts and the noise (default: 0)"
    )


def _take_settings(options: Namespace, name: str, example: str) -> dict[str, Any]:
    from datamodules.documents import parse_yaml

    settings = {}
    for setting in vars(options).pop(name):
        try:
            key, value = setting.split("=", 1)
            settings[key] = parse_yaml(value, "--set")
        except ValueError:
            raise InputError(
                f"--{name} takes KEY=VALUE with a YAML value, such as {example!r}; got {setting!r}."
            ) from None
    return settings


def _take_benchmark(options: Namespace) -> "Benchmark":
    from dtp.evaluation.registry import find_benchmark

    return find_benchmark(vars(options).pop("benchmark"), _take_settings(options, "set", "tasks=[lift, push]"))


def collect(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    _add_benchmark_options(parser)
    parser.add_argument("--out", required=True, metavar="SHARDS")
    parser.add_argument("--episodes", type=int, default=1000, metavar="N", help="default: 1000")
    parser.add_argument("--noise", type=float, default=0.25, help="added to the expert's motion (default: 0.25)")
    parser.add_argument("--cameras", nargs="+", metavar="ROLE", help="the cameras to record (default: all)")
    parser.add_argument("--depth", action="store_true", help="also record their depth")
    parser.add_argument("--image-size", type=int, metavar="PIXELS", help="default: 48 for tabletop, 200 for calvin")
    parser.add_argument(
        "--camera-every", type=int, default=1, metavar="N", help="render every Nth step, and repeat that frame"
    )
    add_executor_options(parser)
    options = parser.parse_args(arguments)
    from dtp.evaluation.collection import collect

    collect(_take_benchmark(options), **vars(options))


def evaluate(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    _add_benchmark_options(parser)
    parser.add_argument(
        "--policy", required=True, help="a policy, a run, a checkpoint, ws://HOST:PORT, or 'scripted' for the expert"
    )
    parser.add_argument("--out", required=True, metavar="RESULTS")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--episodes", type=int, metavar="N", help="default: 200 for tabletop, all 1000 for calvin")
    which.add_argument("--chains", dest="episodes", type=_span, metavar="A:B", help="episodes A to B - 1")
    add_executor_options(parser)
    parser.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help="rows of the policy's batch (default: 32; for calvin 16, or 1 on a CPU)",
    )
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--dataset", help="whose units to act in (default: the benchmark's)")
    parser.add_argument(
        "--execute", type=int, metavar="N", help="actions executed of each chunk (default: the policy's)"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="denoising steps (default: the policy's)")
    parser.add_argument(
        "--ensemble", type=float, metavar="W", help="average overlapping chunks, each older one weighing W; 0 is off"
    )
    parser.add_argument("--trust", action="store_true", help="let the policy import classes from outside dtp")
    parser.add_argument(
        "--remote",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="adapts somebody else's served policy: name, protocol, cameras, image_size, channels_first, state, "
        "columns, scale, gripper, frame, timeout",
    )
    options = parser.parse_args(arguments)
    from dtp.evaluation.runner import evaluate

    evaluate(_take_benchmark(options), remote=_take_settings(options, "remote", "gripper=[1, -1]"), **vars(options))


def report(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("results", nargs="+", metavar="RESULTS", help="later ones are compared with the first")
    parser.add_argument("--out", required=True, metavar="FILE", help="a page (.html), or the score table (.csv, .tex)")
    parser.add_argument(
        "--clips", type=int, default=24, metavar="N", help="failures to show, with 3 successes (default: 24)"
    )
    parser.add_argument("--bundle", action="store_true", help="also store the clips in the results, for other machines")
    parser.add_argument("--workers", type=int, metavar="N", help="processes (default: one for each core)")
    parser.add_argument("--trust", action="store_true", help="let the replays import a benchmark from outside dtp")
    add_calvin_root(parser)
    options = parser.parse_args(arguments)
    from dtp.inspection.report import report

    report(*vars(options).pop("results"), **vars(options))
