"""Temporal ensembling (Zhao et al., 2023): each action is a weighted mean of all the chunks that cover its step."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from datamodules.errors import InputError


def check_ensemble(weight: float | None, execute: int, horizon: int) -> float | None:
    """None if ensembling is off."""
    if weight and not 0 < weight <= 2:
        raise InputError(f"ensemble must be from 0 (off) to 2, got {weight}.")
    if weight and execute == horizon:
        raise InputError(f"Ensembling needs chunks that overlap, so execute must be below the horizon ({horizon}).")
    return weight or None


@dataclass(frozen=True)
class Ensemble:
    mean: Float[np.ndarray, "horizon action"]
    weights: Float[np.ndarray, "horizon 1"]
    """Of all the chunks in each step's mean, where the newest weighs 1."""

    @classmethod
    def of(cls, chunk: np.ndarray) -> "Ensemble":
        return cls(chunk, np.ones((len(chunk), 1)))

    def then(self, chunk: np.ndarray, steps: int, weight: float) -> "Ensemble":
        """With a chunk that was predicted so many steps later."""
        new, overlap = Ensemble.of(chunk.copy()), len(chunk) - steps
        new.weights[:overlap] += weight * self.weights[steps:]
        new.mean[:overlap] = self.mean[steps:] + (chunk[:overlap] - self.mean[steps:]) / new.weights[:overlap]
        return new
