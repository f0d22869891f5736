"""Statistics of actions and states, and the map between the robot's units and the network's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from datamodules.conventions import Conventions
from datamodules.documents import read_json
from datamodules.errors import InputError
from datamodules.record import Record
from datamodules.storage import Location, locate

STATE_LIMIT = 5.0
"""A state beyond its 99th percentile still tells the policy where it is, so only wild values are cut."""


class Statistics(Record):
    """Per column, under the names that Octo and OpenVLA use."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    min: tuple[float, ...]
    max: tuple[float, ...]
    q01: tuple[float, ...]
    q99: tuple[float, ...]


@dataclass(frozen=True)
class Normaliser:
    centre: Float[np.ndarray, " column"]
    radius: Float[np.ndarray, " column"]
    """Zero for a column that never changes: it maps to 0 and back to its one value."""
    grippers: Bool[np.ndarray, " column"]
    limit: float

    @classmethod
    def fit(cls, statistics: Statistics, limit: float, grippers: Sequence[bool] | None = None) -> Self:
        """Maps the 1st and 99th percentiles to -1 and 1, or the extremes where the percentiles coincide."""
        low, high = np.array(statistics.q01), np.array(statistics.q99)
        degenerate = high - low < 1e-7
        low, high = np.where(degenerate, statistics.min, low), np.where(degenerate, statistics.max, high)
        is_gripper = np.zeros(len(low), bool) if grippers is None else np.array(grippers)
        centre = np.where(is_gripper, 0, (high + low) / 2)
        radius = np.where(is_gripper, 1, np.where(high - low < 1e-7, 0, (high - low) / 2))
        return cls(centre.astype(np.float32), radius.astype(np.float32), is_gripper, limit)

    def normalise(self, values: Float[np.ndarray, "*batch column"]) -> Float[np.ndarray, "*batch column"]:
        scaled = (values - self.centre) / np.where(self.radius > 0, self.radius, np.float32(np.inf))
        return np.asarray(scaled.clip(-self.limit, self.limit), np.float32)

    def unnormalise(self, values: Float[np.ndarray, "*batch column"]) -> Float[np.ndarray, "*batch column"]:
        return np.where(self.grippers, values.clip(0, 1), values * self.radius + self.centre).astype(np.float32)


class Embodiment(Record):
    """All that a policy must know of a dataset to act in its units."""

    conventions: Conventions
    action_statistics: Statistics
    state_statistics: Statistics | None = None

    def action_normaliser(self, *, clip: bool = True) -> Normaliser:
        statistics, limits = self.action_statistics, self.conventions.action_limits
        if any(targets := self.conventions.action.targets):
            # Clipped at its percentiles, a joint could never be sent to the ends of its demonstrated range.
            low = np.where(targets, statistics.min, statistics.q01)
            high = np.where(targets, statistics.max, statistics.q99)
            statistics = statistics.model_copy(update={"q01": tuple(low), "q99": tuple(high)})
        if limits is not None:
            statistics = statistics.model_copy(update={"q01": tuple(-limit for limit in limits), "q99": limits})
        return Normaliser.fit(statistics, 1.0 if clip else np.inf, self.conventions.action.grippers)

    def state_normaliser(self) -> Normaliser:
        if self.state_statistics is None:
            raise InputError(f"{self.conventions.name} has no robot state. Train with --data.window.state false.")
        return Normaliser.fit(self.state_statistics, STATE_LIMIT)


def read_published_statistics(location: Location) -> dict[str, Statistics]:
    """Action statistics by dataset, from a file in OpenVLA's layout: `{dataset: {"action": {"q01": ...}}}`."""
    path = locate(location)
    table = read_json(path)
    try:
        fields = {name: {key: entry["action"][key] for key in Statistics.model_fields} for name, entry in table.items()}
    except (KeyError, TypeError, AttributeError):
        keys = ", ".join(Statistics.model_fields)
        raise InputError(f'{path} must be JSON of the form {{"dataset": {{"action": {{{keys}}}}}}}.') from None
    return {name: Statistics.parse(entry, f"{name} in {path}") for name, entry in fields.items()}
