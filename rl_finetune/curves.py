"""`dtp-rl plot`: success against environment steps, with 95% intervals, for any runs or sweeps."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from datamodules.errors import InputError
from datamodules.folder import MANIFEST, differences, read_manifest
from datamodules.storage import Location, locate, locate_on_disk
from datamodules.text import table
from dtp.evaluation.scores import Score
from rl_finetune.algorithms import ALGORITHMS
from rl_finetune.pictures import save
from rl_finetune.runs import RL_RUN

log = logging.getLogger(__name__)

TARGET = 0.8


def read_curves(*locations: Location) -> pd.DataFrame:
    """A row for each evaluation of each run: `task`, `label`, `seed`, `run`, `step`, `success_rate` and `episodes`."""
    runs = {}
    for location in locations:
        for file in sorted(locate_on_disk(location, "A run").rglob(MANIFEST)):
            manifest = read_manifest(locate(file.parent))
            if manifest and manifest.kind == RL_RUN.name and not manifest.settings["origin"]["pretraining"]:
                runs[file.parent] = manifest.settings
    parts = []
    for path, settings in runs.items():
        metrics = pd.read_csv(path / "metrics.csv") if (path / "metrics.csv").exists() else pd.DataFrame()
        if "eval/success_rate" in metrics:
            rows = metrics.rename(columns=lambda name: name.removeprefix("eval/"))[
                ["step", "success_rate", "episodes"]
            ].dropna()
            peers = [other for other in runs.values() if other["task"] == settings["task"]]
            parts.append(
                rows.assign(
                    task=_task_name(settings["task"]), label=_label(settings, peers), seed=settings["seed"], run=path
                )
            )
    if not parts:
        raise InputError(
            f"There is no `dtp-rl fit` with an evaluated success rate in {', '.join(map(str, locations))}."
        )
    curves = pd.concat(parts).astype({"step": int, "episodes": int})
    for _, alike in curves.groupby(["task", "label", "seed"]):
        if len(same := alike.run.unique()) > 1:
            raise InputError(f"{same[0]} and {same[1]} would be the same seed of one curve. Plot them apart.")
    # A curve keeps only the steps that all its seeds have, so that it never passes one run off as several.
    seeds = curves.groupby(["task", "label"]).run.transform("nunique")
    return curves[curves.groupby(["task", "label", "step"]).run.transform("nunique") == seeds]


def plot(*locations: Location, out: Location) -> None:
    """A panel for each task. Runs that differ only in their seed make one curve."""
    curves, rows = read_curves(*locations), []
    tasks, labels = (
        curves.task.unique(),
        sorted(curves.label.unique(), key=lambda label: (list(ALGORITHMS).index(label.split(",")[0]), label)),
    )
    columns = min(len(tasks), 4)
    figure = Figure(figsize=(5 * columns, 4.2 * -(-len(tasks) // columns)), layout="constrained")
    for number, task in enumerate(tasks, 1):
        axes = figure.add_subplot(
            -(-len(tasks) // columns),
            columns,
            number,
            ylim=(0, 1.02),
            xlabel="environment steps",
            ylabel="success rate",
        )
        axes.set_title(task, fontsize=10, parse_math=False)
        for index, label in enumerate(labels):
            if (own := curves[(curves.task == task) & (curves.label == label)]).empty:
                continue
            steps, (mean, low, high) = (
                np.unique(own.step),
                np.transpose([_band(each) for _, each in own.groupby("step")]),
            )
            seeds, colour = own.run.nunique(), f"C{index % 10}"
            axes.plot(
                steps,
                mean,
                ".-" if index < 10 else ".--",
                label=f"{label} ({seeds} seed{'s' * (seeds > 1)})",
                color=colour,
            )
            axes.fill_between(steps, low, high, alpha=0.15, linewidth=0, color=colour)
            reached = steps[mean >= TARGET]
            rows.append(
                [
                    task,
                    label,
                    seeds,
                    int(reached[0]) if len(reached) else "never",
                    f"{mean[-1]:.0%}",
                    _splits(own.run.unique()),
                ]
            )
        axes.legend(fontsize=7, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2, frameon=False)
        axes.grid(alpha=0.3)
    save(figure, locate_on_disk(out, "A plot"))
    log.info(
        "%s\nWrote %s", table(["task", "", "seeds", f"steps to {TARGET:.0%}", "last", "final evaluations"], rows), out
    )


def _band(evaluations: pd.DataFrame) -> tuple[float, float, float]:
    """Student's interval over the seeds, and never narrower than Wilson's on their episodes together."""
    rates, mean = evaluations.success_rate, evaluations.success_rate.mean()
    low, high = Score(round((rates * evaluations.episodes).sum()), int(evaluations.episodes.sum())).interval
    radius = stats.t.ppf(0.975, len(rates) - 1) * rates.sem() if len(rates) > 1 else 0
    return mean, max(0, min(low, mean - radius)), min(1, max(high, mean + radius))


def _task_name(task: dict[str, Any]) -> str:
    return (
        f"{task['object'] or task['split'] or 'all objects'}, {task['goal']}" if task["name"] == "bin" else task["name"]
    )


def _label(settings: dict[str, Any], peers: Sequence[dict[str, Any]]) -> str:
    """The algorithm, and whatever else tells this run from the others on its task."""
    own, words = pd.json_normalize(settings).iloc[0], [settings["algorithm"]]
    groups = ("network", "experience", "learning")
    varied = {
        line.partition(":")[0]
        for peer in peers
        for group in groups
        for line in differences(settings[group], peer[group], group)
    }
    words += [f"{key.rpartition('.')[2]}={own[key]}" for key in sorted(varied)]
    origin = settings["origin"]
    return ", ".join(
        words + ["fine-tuned"] * bool(origin["weights"]) + ["with demonstrations"] * bool(origin["demonstrations"])
    )


def _splits(runs: Sequence[Path]) -> str:
    """The mean success of a sweep's latest final evaluations."""
    summaries = [(run, json.loads(file.read_bytes())) for run in runs for file in run.glob("results/*/summary.json")]
    latest = {
        (run, own["task"]["split"] or "training"): own["success_rate"]
        for run, own in sorted(summaries, key=lambda pair: pair[1]["step"])
    }
    return (
        ", ".join(f"{split} {rate:.0%}" for split, rate in pd.Series(latest).groupby(level=1).mean().items())
        if latest
        else ""
    )
