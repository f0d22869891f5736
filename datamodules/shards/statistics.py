"""Exact statistics of a stream of rows, in a few percent of the memory that the rows would take."""

import numpy as np
from jaxtyping import Float

from datamodules.normalise import Statistics

TAIL = 0.01


class StatisticsAccumulator:
    """Keeps running moments, and each column's lowest and highest 1%, which is all that the percentiles need."""

    def __init__(self, total_rows: int, columns: int) -> None:
        self._rank = TAIL * (total_rows - 1)
        self._keep = min(int(self._rank) + 2, total_rows)
        self._candidates: list[np.ndarray] = []
        self._extremes = np.full((2, columns), np.inf)
        self.extreme_rows = np.zeros((2, columns), int)
        """The first row with each column's minimum, and with its maximum."""
        self._count, self._mean, self._scatter = 0, np.zeros(columns), np.zeros(columns)

    def add(self, rows: Float[np.ndarray, "row column"]) -> None:
        if not len(rows):
            return
        for end, signed in enumerate([rows, -rows]):
            beaten = signed.min(0) < self._extremes[end]
            self._extremes[end, beaten] = signed.min(0)[beaten]
            self.extreme_rows[end, beaten] = self._count + signed.argmin(0)[beaten]
        mean, count = rows.mean(0, dtype=np.float64), self._count + len(rows)
        shift = mean - self._mean
        # Chan, Golub and LeVeque's update of the sum of squared deviations.
        self._scatter += ((rows - mean) ** 2).sum(0) + shift**2 * self._count * len(rows) / count
        self._mean += shift * len(rows) / count
        self._count = count
        self._candidates.append(rows)
        if sum(map(len, self._candidates)) > 4 * self._keep:
            ordered = self._ordered()
            self._candidates = [np.concatenate([ordered[: self._keep], ordered[-self._keep :]])]

    def result(self) -> Statistics:
        ordered = self._ordered().astype(np.float64)

        def percentile(tail: np.ndarray) -> list[float]:
            below, above = tail[int(self._rank)], tail[self._keep - 1]
            return list(below + self._rank % 1 * (above - below))

        return Statistics(
            mean=tuple(self._mean),
            std=tuple(np.sqrt(self._scatter / self._count)),
            min=tuple(ordered[0]),
            max=tuple(ordered[-1]),
            q01=tuple(percentile(ordered)),
            q99=tuple(percentile(ordered[::-1])),
        )

    def _ordered(self) -> np.ndarray:
        return np.sort(np.concatenate(self._candidates), axis=0)
