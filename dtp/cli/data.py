"""Commands for data."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence

from datamodules.errors import InputError


def add_executor_options(parser: ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, metavar="N", help="processes (default: one for each core)")
    parser.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster instead")


def _task(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise ArgumentTypeError(f"expected I/N, such as 0/16, got {text!r}")
    return int(match[1]), int(match[2])


def _names(text: str) -> list[str]:
    return re.findall(r"[\w.-]+", text)


def convert(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("source", help="an RLDS, LeRobot or CALVIN folder, zip or URL, or a public dataset's name")
    parser.add_argument("--out", required=True, metavar="SHARDS", help="a folder or an object-storage URL")
    parser.add_argument("--recipe", metavar="NAME|FILE", help="default: recognised from the schema")
    parser.add_argument("--cameras", nargs="+", metavar="ROLE", help="the cameras to keep (default: all)")
    parser.add_argument("--image-size", type=int, default=224, metavar="PIXELS", help="the longest side (default: 224)")
    parser.add_argument("--drop-faulty", action="store_true", help="leave out and count missing or damaged episodes")
    parser.add_argument(
        "--task", type=_task, metavar="I/N", help="do only part I of N, from 0, as one job of a SLURM array"
    )
    add_executor_options(parser)
    calvin = parser.add_argument_group("for CALVIN")
    calvin.add_argument("--depth", action="store_true", help="also keep the cameras' depth")
    calvin.add_argument("--action-frame", choices=["world", "tool"], help="default: world; the paper's is tool")
    calvin.add_argument("--use-validation", action="store_true", help="validate on scene D even if training lacks it")
    options = parser.parse_args(arguments)
    from datamodules.conversion import convert

    convert(**vars(options))


def describe(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("path", help="a folder that dtp or dtp-rl made, a folder of shard folders, or a checkpoint")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--sheet", metavar="FILE.png", help="also draw a contact sheet of the shards' frames")
    parser.add_argument(
        "--config", action="append", metavar="NAME|FILE", help="plan the mixture and the passes of this training config"
    )
    parser.add_argument(
        "--data.datasets", dest="datasets", type=_names, metavar="[A,B]", help="use only these of the mixture"
    )
    options = parser.parse_args(arguments)
    from dtp.inspection.describe import describe

    weights, only, windows = None, options.datasets, None
    if options.config:
        from dtp.training.config import TrainingConfig

        config = TrainingConfig(
            "describe", [*(f"--config={name}" for name in options.config), f"--data.root={options.path}"]
        ).config
        weights, only, windows = (
            config.data.mixture,
            only or config.data.datasets,
            config.trainer.max_steps * config.data.batch_size,
        )
    description = describe(options.path, weights=weights, only=only, windows=windows)
    if options.sheet:
        from datamodules.mixture import open_mixture
        from dtp.inspection.contact_sheet import write_contact_sheet

        write_contact_sheet(open_mixture(options.path, weights, only), options.sheet)
    print(json.dumps(description.facts, indent=1) if options.json else description.text)


def verify(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("shards", help="a shard folder, or a folder of them")
    parser.add_argument("--repair", action="store_true", help="rebuild indexes, and mark damaged shards for rewriting")
    add_executor_options(parser)
    options = parser.parse_args(arguments)
    from datamodules.executor import Executor
    from datamodules.mixture import find_datasets
    from datamodules.shards.layout import SHARDS
    from datamodules.shards.verify import verify

    executor, findings = Executor(workers=options.workers, ray=options.ray), []
    for location in find_datasets(options.shards).values():
        own = verify(location, repair=options.repair, executor=executor)
        if not own:
            SHARDS.open(location)  # Refuses a folder that an earlier repair left unfinished.
        print("\n".join(f"{location}/{finding.file}: {finding.problem}" for finding in own) or f"{location}: intact")
        findings += own
    if findings and not options.repair:
        raise InputError(f"Damaged files: {len(findings)}. Run this again with --repair.")
    if any(finding.shard for finding in findings):
        raise InputError(
            "Damaged shards are now marked unfinished. Run the command that made them again to rewrite them."
        )
    if findings:
        print("The index was rebuilt from the tars.")
