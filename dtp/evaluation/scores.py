"""Success rates and chain lengths with their intervals."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Z = 1.959963984540054


@dataclass(frozen=True)
class Score:
    successes: int
    attempts: int

    @classmethod
    def of(cls, outcomes: Iterable[dict[str, Any]]) -> "Score":
        flags = [outcome["success"] for outcome in outcomes]
        return cls(sum(flags), len(flags))

    @property
    def rate(self) -> float:
        return self.successes / self.attempts

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, which stays sound near 0 and 1."""
        z2, n = Z**2, self.attempts
        centre = (self.successes + z2 / 2) / (n + z2)
        radius = math.sqrt(z2 * (self.successes * (n - self.successes) / n + z2 / 4)) / (n + z2)
        return max(0.0, centre - radius), min(1.0, centre + radius)

    def plain(self) -> dict[str, Any]:
        return {
            "success_rate": self.rate,
            "interval": list(self.interval),
            "successes": self.successes,
            "attempts": self.attempts,
        }


@dataclass(frozen=True)
class ChainScore:
    """CALVIN's measure: how many of an episode's tasks were solved in a row."""

    solved: tuple[int, ...]
    length: int

    @property
    def in_a_row(self) -> list[Score]:
        """For at least 1, 2, ... tasks."""
        return [Score(sum(count > n for count in self.solved), len(self.solved)) for n in range(self.length)]

    @property
    def average(self) -> float:
        return sum(self.solved) / len(self.solved)

    @property
    def interval(self) -> tuple[float, float]:
        low, high = mean_interval(self.solved, 0, self.length)
        return min(low, self.average), max(high, self.average)

    def plain(self) -> dict[str, Any]:
        return {
            "average_length": self.average,
            "average_length_interval": list(self.interval),
            "in_a_row": [score.plain() for score in self.in_a_row],
        }


def mean_interval(values: Sequence[float] | np.ndarray, lowest: float, highest: float) -> tuple[float, float]:
    """A 95% interval for the mean of bounded values.

    Half an observation is added at each bound, as in Agresti and Min (2005), so that equal values do not give an
    interval of no width.
    """
    points, weights = np.append(values, [lowest, highest]), np.append(np.ones(len(values)), [0.5, 0.5])
    mean = np.average(points, weights=weights)
    radius = Z * math.sqrt(np.average((points - mean) ** 2, weights=weights) / weights.sum())
    return float(max(lowest, mean - radius)), float(min(highest, mean + radius))
