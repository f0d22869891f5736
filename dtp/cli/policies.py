"""Commands that train and export policies. LightningCLI parses the first three."""

from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import nullcontext


def fit(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    from dtp.training.commands import Job

    Job("fit", arguments).fit()


def validate(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    from dtp.policy.folders import RUN
    from dtp.training.commands import Job
    from dtp.training.config import only_own_classes

    words = [word for word in arguments if word != "--trust"]
    if is_run := words and not words[0].startswith("-"):
        words[0] = f"--config={RUN.open(words[0], unfinished=True).path / 'config.yaml'}"
    with only_own_classes() if is_run and "--trust" not in arguments else nullcontext():
        job = Job("validate", words)
    job.validate()


def prepare(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    from dtp.training.commands import Job

    Job("prepare", arguments).prepare()


def export(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("source", metavar="RUN|CHECKPOINT")
    parser.add_argument("--out", required=True, metavar="POLICY")
    parser.add_argument("--preset", choices=["dita-calvin", "dita-oxe"], help="import one of the authors' .pth files")
    parser.add_argument("--statistics", metavar="FILE", help="for dita-oxe: action statistics in OpenVLA's layout")
    options = parser.parse_args(arguments)
    if options.preset is None:
        if options.statistics:
            parser.error("--statistics goes with --preset dita-oxe")
        from dtp.policy.saved import export

        export(options.source, options.out)
    else:
        from dtp.policy.dita import import_dita

        import_dita(options.source, options.preset, statistics=options.statistics).write(options.out)
        print(f"Imported {options.source} as {options.preset} to {options.out}")
