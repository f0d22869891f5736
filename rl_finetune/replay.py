"""The replay: a ring of rows that holds each observation once, and is saved by appending."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from datamodules.errors import InputError
from datamodules.storage import write_bytes
from rl_finetune.observations import Records

_NO_SUCCESSOR = -1


class Transitions(NamedTuple):
    observations: Records
    points: Int[np.ndarray, " batch"]
    motions: Float[np.ndarray, "batch motion"]
    rewards: Float[np.ndarray, " batch"]
    terminated: Bool[np.ndarray, " batch"]
    """False at a time-out, which bootstraps."""
    next_observations: Records

    @classmethod
    def join(cls, parts: Sequence["Transitions"]) -> "Transitions":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Replay:
    """A row is an observation and, once it is known, what followed. Rows are numbered in the order of their arrival.

    A row without a successor is never sampled: an episode's last, one whose step is under way, or one whose step
    diverged. A successor is always the younger row, so the ring never overwrites it first.
    """

    def __init__(self, observation: np.dtype, motion_size: int, capacity: int, episode_steps: int) -> None:
        """Has room for `capacity` transitions even if every episode times out. Memory is only taken as it fills."""
        step = [("point", np.int16), ("motion", np.float32, (motion_size,)), ("reward", np.float32)]
        fields = [("observation", observation), *step, ("terminated", bool), ("successor", np.int64)]
        self.rows = np.zeros(capacity + math.ceil(capacity / episode_steps), fields)
        self.written = 0
        self._segments: list[tuple[int, int]] = []
        self._unsaved = 0
        """The oldest row that has been written or completed since the last save."""

    def add(self, observation: Records) -> int:
        row = self.rows[self.written % len(self.rows)]
        row["observation"], row["successor"] = observation, _NO_SUCCESSOR
        self.written += 1
        return self.written - 1

    def observation(self, number: int) -> Records:
        return self.rows["observation"][number % len(self.rows)]

    def complete(self, number: int, point: int, motion: np.ndarray, reward: float, after: Records | None) -> int:
        """Records the step from row `number`, and returns its successor. `after` is None for a terminal step."""
        successor = number if after is None else self.add(after)
        row = self.rows[number % len(self.rows)]
        row["point"], row["motion"], row["reward"] = point, motion, reward
        row["terminated"], row["successor"] = after is None, successor
        self._unsaved = min(self._unsaved, number)
        return successor

    def sample(self, count: int, random: np.random.Generator) -> Transitions:
        chosen, successors = np.empty(0, int), self.rows["successor"][: self.written]
        while len(chosen) < count:
            drawn = random.integers(len(successors), size=2 * count)
            chosen = np.concatenate([chosen, drawn[successors[drawn] != _NO_SUCCESSOR]])
            if not len(chosen) and (successors == _NO_SUCCESSOR).all():
                raise InputError("There is nothing to learn from: the simulation diverged in every step.")
        rows = self.rows.take(chosen[:count])
        after = self.rows.take(rows["successor"], mode="wrap")["observation"]
        return Transitions(
            rows["observation"], rows["point"], rows["motion"], rows["reward"], rows["terminated"], after
        )

    def save(self, folder: Path) -> dict[str, Any]:
        """Writes only the rows that changed, as a new file. The state returned names the files that restore it."""
        oldest = max(0, self.written - len(self.rows))
        if (start := max(self._unsaved, oldest)) < self.written:
            stream = io.BytesIO()  # Writing to a file itself, NumPy does not tell that the disk is full.
            np.save(stream, self.rows.take(np.arange(start, self.written), mode="wrap"))
            write_bytes(_path(folder, start, self.written), stream.getvalue())
            self._segments.append((start, self.written))
        self._segments, self._unsaved = [each for each in self._segments if each[1] > oldest], self.written
        return {"written": self.written, "segments": list(self._segments)}

    def prune(self, folder: Path) -> None:
        """Deletes the files that the last state does not name. Call it once that state is safely stored."""
        for path in set(folder.glob("rows-*.npy")) - {_path(folder, *segment) for segment in self._segments}:
            path.unlink()

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        self._segments, self.written, self._unsaved = list(state["segments"]), state["written"], state["written"]
        for start, stop in self._segments:
            try:
                self.rows[np.arange(start, stop) % len(self.rows)] = np.load(_path(folder, start, stop), "r")
            except (OSError, ValueError, TypeError, EOFError):
                raise InputError(
                    f"{_path(folder, start, stop)} is missing or damaged, and the run cannot continue without its "
                    "replay. Restore it from a copy. The checkpoint can still be evaluated."
                ) from None


def _path(folder: Path, start: int, stop: int) -> Path:
    return folder / f"rows-{start:09d}-{stop:09d}.npy"
