"""What each overlay is worth on the tabletop, at equal budgets: python -m benchmarks.ablations --out DIR

Running it again continues, and prints the tables.
"""

import argparse
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import dtp
from benchmarks.common import print_table
from benchmarks.intervals import crossed_mean, geometric_mean, ratio_of_means
from datamodules.executor import Executor
from dtp.evaluation.tabletop import Tabletop
from dtp.inspection.study import Study

EPISODES = 200
DATA = {
    "all": (("lift", "push", "place"), 1000),
    "mixture/lift": (("lift",), 300),
    "mixture/push": (("push",), 300),
    "new-task": (("place",), 21),  # One is held out.
}
SHORT = {"trainer.max_steps": 1000, "model.optimizer.decay_steps": 1000}


@dataclass(frozen=True)
class Arm:
    overlays: tuple[str, ...] = ()
    overrides: Mapping[str, object] = field(default_factory=dict)
    data: str = "all"
    starts_from: str | None = None
    acts_as: str | None = None
    """The arm whose weights it evaluates, instead of training its own."""
    acting: Mapping[str, Any] = field(default_factory=dict)


ARMS = {
    "base": Arm(),
    **{name: Arm((name,)) for name in ("wrist", "state", "depth", "flow", "head-mlp", "head-discrete")},
    "constant-rate": Arm(("constant-rate",)),
    "ema": Arm(("ema",)),
    "ensemble": Arm(acts_as="base", acting={"ensemble": 0.5}),
    "flow-1-step": Arm(acts_as="flow", acting={"steps": 1}),
    "flow-4-steps": Arm(acts_as="flow", acting={"steps": 4}),
    "combined": Arm(("wrist", "state", "depth", "flow", "ema")),
    "paper": Arm(("paper",)),
    "shortcuts": Arm(overrides={"data.clip_windows": 4}),
}
TRANSFER = {
    "pretrained": Arm(("wrist", "state"), data="mixture"),
    "from-scratch": Arm(("wrist", "state"), SHORT, "new-task"),
    "fine-tuned": Arm(("wrist", "state"), SHORT, "new-task", starts_from="pretrained"),
}


def run_arm(out: Path, job: tuple[int, str]) -> None:
    (seed, name), runs = job, out / "runs"
    arm = (ARMS | TRANSFER)[name]
    run = runs / f"{arm.acts_as or name}-{seed}"
    if arm.acts_as is None:
        overrides = {"data.root": out / "shards" / arm.data, "trainer.default_root_dir": run, "seed_everything": seed}
        origin = {"init_from": runs / f"{arm.starts_from}-{seed}"} if arm.starts_from else {}
        dtp.fit("ablation", *arm.overlays, overrides={**overrides, **origin, **arm.overrides})
    if arm.data in DATA:
        results = out / "results" / f"{name}-{seed}"
        dtp.evaluate(Tabletop(tasks=DATA[arm.data][0]), run, results, episodes=EPISODES, workers=1, **arm.acting)


def learning_curve(run: Path) -> pd.DataFrame:
    """The validation error by step, and the seconds that a step took just before."""
    metrics = pd.read_csv(run / "metrics.csv").groupby("step").first()
    seconds = metrics["speed/data_wait_seconds"] / metrics["speed/data_wait_share"] / metrics.index.diff()
    return pd.DataFrame({"error": metrics["val/action_error"], "step_seconds": seconds}).dropna().reset_index()


def speed_ups(slow: Sequence[Path], fast: Sequence[Path]) -> np.ndarray:
    """For each seed, how much sooner one arm reaches the lowest validation error that both reach.

    Steps are priced at an arm's fastest, so that start-up and other work on the machine do not count.
    """
    arms = [[learning_curve(run) for run in runs] for runs in (slow, fast)]
    prices = [min(curve.step_seconds.min() for curve in curves) for curves in arms]
    ratios = []
    for pair in zip(*arms, strict=True):
        goal = max(curve.error.min() for curve in pair)
        first, second = (curve.step[curve.error <= goal].iloc[0] for curve in pair)
        ratios.append(first / second)
    return np.array(ratios) * prices[0] / prices[1]


def report(out: Path, seeds: range) -> None:
    @functools.cache
    def studies(name: str) -> list[Study]:
        return [dtp.load_results(out / "results" / f"{name}-{seed}") for seed in seeds]

    def successes(name: str) -> np.ndarray:
        return np.array([study.outcomes.success for study in studies(name)], float)

    def gain(name: str, over: str) -> str:
        return crossed_mean(successes(name) - successes(over)).show("+.1f", 100)

    rows = []
    for name in ARMS:
        each = successes(name).mean(1)
        grasp = pd.concat([study.grasps for study in studies(name)]).error_mm.median()
        by_seed = ", ".join(f"{100 * rate:.1f}" for rate in each)
        rows.append([name, f"{100 * each.mean():.1f}", by_seed, gain(name, "base") * (name != "base"), f"{grasp:.1f}"])
    print_table(
        ["", "success, %", "by seed", "against the base, with the 95% interval", "median grasp error, mm"], rows
    )

    def sooner(name: str, than: str) -> str:
        runs = ([out / f"runs/{arm}-{seed}" for seed in seeds] for arm in (than, name))
        return geometric_mean(speed_ups(*runs)).show(".2f")

    rates = [f"{100 * successes(name).mean():.1f}%" for name in ("fine-tuned", "from-scratch")]
    failures = ratio_of_means(1 - successes("combined"), 1 - successes("base"))
    hypotheses = {
        "combined: failures, as a share of the base's": failures.show(".2f"),
        "flow at 2 steps against diffusion at 10, points": gain("flow", "base"),
        "all three shortcuts: times sooner than paper": sooner("shortcuts", "paper"),
        "all three shortcuts against paper, points": gain("shortcuts", "paper"),
        "all but clips: times sooner than paper": sooner("base", "paper"),
        "all but clips against paper, points": gain("base", "paper"),
        f"20 demonstrations: pretrained ({rates[0]}) against not ({rates[1]})": gain("fine-tuned", "from-scratch"),
    }
    print_table(["", "with the 95% interval"], list(hypotheses.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 100), metavar="N")
    parser.add_argument("--workers", type=int, help="runs at once (default: one for each core)")
    options = parser.parse_args()
    out, seeds = options.out, range(options.seeds)
    for name, (tasks, episodes) in DATA.items():
        dtp.collect(
            Tabletop(tasks=tasks),
            out / "shards" / name,
            episodes=episodes,
            depth=name == "all",
            workers=options.workers,
        )
    for dependent in (False, True):
        names = [name for name, arm in (ARMS | TRANSFER).items() if bool(arm.acts_as or arm.starts_from) == dependent]
        jobs = [(seed, name) for seed in seeds for name in names]
        list(Executor(workers=options.workers).map(functools.partial(run_arm, out), jobs))
    report(out, seeds)


if __name__ == "__main__":
    main()
