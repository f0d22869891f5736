"""An observation as one compact record, made once by the thread that saw it. Acting and the replay both read this."""

import math
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from datamodules.errors import InputError
from rl_finetune.networks.config import GRID, EncoderConfig

Records: TypeAlias = np.ndarray
"""A structured array of observations, with a format's `dtype`."""

NEAREST = 3


class StateFormat:
    candidates = 1

    def __init__(self, size: int) -> None:
        self.size, self.dtype = size, np.dtype([("state", np.float32, (size,))])

    def pack(self, observation: Any) -> Records:
        return np.array((np.ravel(observation),), self.dtype)


class CloudFormat:
    """Positions, flow, and the searches that depend on positions alone: 10.5 kB at the paper's sizes.

    The neighbourhoods themselves would add 7 kB, so only their sizes are kept, and `Geometry` lists them for a batch.
    """

    def __init__(self, object_points: int, background_points: int, config: EncoderConfig) -> None:
        self.candidates, self._config = object_points, config
        points = object_points + background_points
        fine = math.ceil(points * config.ratios[0])
        coarse = math.ceil(fine * config.ratios[1])
        if coarse < NEAREST or points >= 2**15:
            raise InputError(
                f"A cloud must have under {2**15} points and keep at least {NEAREST} centres. With the encoder's "
                f"ratios {config.ratios}, these {points} keep {coarse}."
            )
        self.dtype = np.dtype(
            [
                ("positions", np.float16, (points, 3)),
                ("flow", np.float16, (object_points, 3)),
                ("fine_centres", _index_type(points), (fine,)),
                ("coarse_centres", _index_type(fine), (coarse,)),
                ("fine_nearest", _index_type(fine), (points, NEAREST)),
                ("coarse_nearest", _index_type(coarse), (fine, NEAREST)),
                ("edges", np.int32, (2,)),
            ]
        )

    def pack(self, observation: Any) -> Records:
        record = np.zeros((), self.dtype)
        points = observation["points"] - observation["points"].mean(0, dtype=np.float64)
        points = np.round(points / np.abs(points).max() * GRID) / GRID
        record["positions"], record["flow"] = points, observation["flow"][: self.candidates]
        for level, name in enumerate(("fine", "coarse")):
            chosen, distances = _farthest_points(points, len(record[f"{name}_centres"]))
            sizes = (distances < self._config.squared_radius(level)).sum(1)
            record["edges"][level] = sizes.clip(max=self._config.neighbours).sum()
            record[f"{name}_centres"] = chosen
            record[f"{name}_nearest"] = KDTree(points[chosen]).query(points, NEAREST)[1]
            points = points[chosen]
        return record


Format: TypeAlias = StateFormat | CloudFormat


def _index_type(count: int) -> type:
    return np.uint8 if count <= 256 else np.int16


def _farthest_points(
    points: Float[np.ndarray, "point 3"], count: int
) -> tuple[Int[np.ndarray, " centre"], Float[np.ndarray, "centre point"]]:
    """The centres, and their squared distances to all points. It starts at the first, which is a random one."""
    distances, chosen = cdist(points, points, "sqeuclidean"), np.zeros(count, int)
    nearest = distances[0].copy()
    for number in range(1, count):
        chosen[number] = nearest.argmax()
        np.minimum(nearest, distances[chosen[number]], out=nearest)
    return chosen, distances[chosen]
