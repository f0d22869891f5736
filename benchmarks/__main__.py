"""Every command and public call on the CPU, at two sizes, beside a peer or a baseline, as one table.

DITA_ROOT and CALVIN_ROOT name checkouts of RoboDita/Dita and mees/calvin. A row whose peer is missing says so.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tabulate import tabulate

from benchmarks.common import hardware
from benchmarks.suite import converting, evaluating, inputs, loading, policies, reinforcement
from benchmarks.suite.case import Case, Missing, Side, isolated, measure

MODULES = (converting, loading, policies, evaluating, reinforcement)
IMPORTED_BY_THE_WORK = (
    *("datamodules.shards.writer", "datamodules.sources.lerobot.conversion", "datamodules.sources.calvin.conversion"),
    *("dtp.evaluation.collection", "dtp.inspection.report", "open_clip", "torch._dynamo"),
)
HEADER = ("", "Size", "Seconds", "Peak MB", "Baseline", "Its seconds", "Its MB", "Speed")
SIZELESS = (inputs.demo_policy, evaluating.calvin_policy)


def rows_of(case: Case, scratch: Path, peers: Sequence[str]) -> Iterator[list[str]]:
    def cost(side: Side, folder: Path, size: int, packages: Sequence[str]) -> list[float]:
        return list(isolated(measure, side, folder, size, case.one_core, packages))

    for size in case.sizes:
        folder = scratch / (f"{case.inputs.__name__}-{size * (case.inputs not in SIZELESS)}" if case.inputs else "")
        cells = [case.name * (size == case.sizes[0]), f"{size:,} {case.unit}"]
        try:
            if case.inputs and not folder.exists():
                isolated(case.inputs, folder, size)
            seconds, megabytes = cost(case.ours, folder, size, ())
            cells += [f"{seconds:.3g}", f"{megabytes:,.0f}", case.baseline_name]
            their_seconds, their_megabytes = cost(case.baseline, folder, size, peers)
            cells += [f"{their_seconds:.3g}", f"{their_megabytes:,.0f}", f"{their_seconds / seconds:.1f}x"]
        except (Missing, ModuleNotFoundError) as absence:
            cells.append(str(absence))
        print(*cells, sep=" | ", file=sys.stderr, flush=True)
        yield cells + [""] * (len(HEADER) - len(cells))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="WORD", help="run only the cases whose name has one of these")
    summary = "folders with tensorflow-cpu, lerobot and open3d-cpu, if they are not installed here"
    parser.add_argument("--peers", nargs="+", default=[], metavar="DIR", help=summary)
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload([*(module.__name__ for module in MODULES), *IMPORTED_BY_THE_WORK])
    cases = [
        case for module in MODULES for case in module.CASES if any(word in case.name for word in options.only or [""])
    ]
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row for case in cases for row in rows_of(case, Path(scratch), options.peers)]
    print(f"{hardware()}\n\n{tabulate(rows, HEADER, 'github', disable_numparse=True)}")


if __name__ == "__main__":
    main()
