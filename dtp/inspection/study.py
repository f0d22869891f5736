"""`load_results`: results with their diagnosis, as data frames."""

import itertools
from collections.abc import Container
from functools import cached_property

import numpy as np
import pandas as pd

from datamodules.errors import require_at_least
from datamodules.storage import Location, locate_on_disk
from dtp.evaluation.results import RESULTS, Results
from dtp.inspection.clips import bundled, last_task_clips
from dtp.inspection.episode import Recorded
from dtp.inspection.findings import GRASP_COLUMNS, TASK_COLUMNS, findings


def load_results(location: Location, *, trust: bool = False) -> "Study":
    """Unfinished results open too, with `complete` false. `trust` lets it import an outside benchmark."""
    return Study(RESULTS.open(locate_on_disk(location, "Results"), unfinished=True), trust=trust)


class Study(Results):
    """Only clips and what-ifs need the simulator."""

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        """A row for each episode."""
        table = pd.DataFrame(self.episodes, columns=["episode", "success", "steps"])
        return table.assign(solved=self.chain_score.solved).set_index("episode")

    @property
    def tasks(self) -> pd.DataFrame:
        """A row for each task that was tried. Those that failed have a stage, a cause, a step and the evidence."""
        return self._tables[0]

    @property
    def failures(self) -> pd.DataFrame:
        """A row for each failed episode."""
        return self.tasks[~self.tasks.success].drop(columns="success").set_index("episode")

    @property
    def causes(self) -> pd.DataFrame:
        """The most common first."""
        counts = self.failures.cause.value_counts()
        return pd.DataFrame({"failures": counts, "share": counts / counts.sum()})

    @property
    def grasps(self) -> pd.DataFrame:
        """A row for each time that the fingers closed at the task's target."""
        return self._tables[1]

    @property
    def grasp_errors(self) -> pd.DataFrame:
        """Root mean squares, for the grasps that held and for those that missed.

        `across_mm` is for each of the picture's two axes. If the policy lacks depth, `along_mm` is well above it.
        """
        squares = self.grasps[["along_mm", "across_mm", "yaw_degrees"]].astype(float) ** 2 / [1, 2, 1]
        groups = squares.groupby(np.where(self.grasps.held, "held", "missed"))
        return pd.concat([groups.size().rename("grasps"), groups.mean() ** 0.5], axis=1)

    def episode(self, number: int) -> Recorded:
        return Recorded(self, self.rollout(number))

    def varied_failures(self, count: int, preferred: Container[int] = ()) -> list[int]:
        """Each cause in turn, and within a cause each task in turn. Those with a bundled clip come first."""
        failures = self.failures.assign(turn=self.failures.groupby(["cause", "task"]).cumcount())
        by_cause = [group.index.tolist() for _, group in failures.sort_values("turn", kind="stable").groupby("cause")]
        varied = [episode for turn in itertools.zip_longest(*by_cause) for episode in turn if episode is not None]
        return sorted(varied, key=lambda episode: (not bundled(self, episode).exists(), episode not in preferred))[
            :count
        ]

    def bundle_clips(self, count: int = 100, *, workers: int | None = None) -> None:
        """Stores clips of so many failures in the folder, where notebooks and reports find them with no simulator."""
        require_at_least(0, count=count)
        last_task_clips(self, self.varied_failures(count), bundle=True, workers=workers)

    @cached_property
    def _tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        found = [
            each for outcome in self.episodes for each in findings(self.benchmark, self.rollout(outcome["episode"]))
        ]
        tasks = pd.DataFrame([row for row, _ in found], columns=TASK_COLUMNS).astype({"step": "Int64"})
        return tasks, pd.DataFrame([row for _, rows in found for row in rows], columns=GRASP_COLUMNS)

    def __repr__(self) -> str:
        return str(self)
