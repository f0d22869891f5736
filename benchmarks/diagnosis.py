"""How often diagnosis names a fault that was planted in the expert, and how long real results take to diagnose."""

import argparse
from collections import Counter

import dtp
from benchmarks.common import print_table, seconds
from dtp.inspection.diagnosis import diagnose
from tests.inspection.faults import CAUSES, calvin_failures, tabletop_failures

SIZES: dict[str, dict[str, list[float]]] = {
    "tabletop": {"offset": [0.035, 0.05], "early release": [0.015, 0.03], "freeze": [1, 4, 8]},
    "calvin": {"offset": [0.033, 0.047], "early release": [0.012, 0.025], "freeze": [10, 35]},
}
"""Metres or steps. The rules were written on other sizes, and on episodes below 300."""


def planted(benchmark: str, episodes: int) -> None:
    rows = []
    for fault, expected in CAUSES.items():
        causes = Counter[str]()
        for number, size in enumerate(SIZES[benchmark].get(fault, [0, 0])):
            first = 300 + 250 * number
            if benchmark == "calvin":
                failures = calvin_failures(fault, size, episodes, first)
            else:
                failures = tabletop_failures(fault, size, range(first, first + episodes))
            causes.update(diagnose(trace).cause for _, trace in failures)
        others = ", ".join(f"{count} {cause}" for cause, count in causes.items() if cause != expected)
        rows.append([fault, causes.total(), f"{causes[expected] / causes.total():.1%}", others])
    print_table([benchmark, "failures", "named rightly", "otherwise"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", help="tabletop, calvin, or a results folder to time")
    parser.add_argument("--episodes", type=int, default=20, help="for each size of a fault")
    options = parser.parse_args()
    if options.what in SIZES:
        planted(options.what, options.episodes)
    else:
        load = dtp.load_results
        print_table(["seconds to load and diagnose"], [[seconds(lambda: load(options.what).causes)]])


if __name__ == "__main__":
    main()
