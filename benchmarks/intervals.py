"""95% intervals for the ablations, in which both the training seeds and the evaluation's episodes are samples."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    def show(self, form: str, scale: float = 1) -> str:
        mean, low, high = (format(scale * value, form) for value in self)
        return f"{mean} ({low} to {high})"


def crossed_mean(values: Float[np.ndarray, "seed episode"]) -> Estimate:
    """For every seed on the same episodes: the two-way model of random effects, with Satterthwaite's freedom."""
    seeds, episodes = values.shape
    residuals = values - values.mean(0) - values.mean(1, keepdims=True) + values.mean()
    noise = np.square(residuals).sum() / ((seeds - 1) * (episodes - 1)) / values.size
    of_seeds, of_episodes = values.mean(1).var(ddof=1) / seeds, values.mean(0).var(ddof=1) / episodes
    # Each of the two holds the noise once. Three seeds can agree by luck, so their share may not go below nothing.
    variance = of_episodes + max(of_seeds - noise, 0)
    if not variance:
        return Estimate(*[float(values.mean())] * 3)
    freedom = max(seeds - 1, variance**2 / (of_seeds**2 / (seeds - 1) + of_episodes**2 / (episodes - 1)))
    radius = stats.t.ppf(0.975, freedom) * variance**0.5
    return Estimate(*(float(values.mean() + side * radius) for side in (0, -1, 1)))


def ratio_of_means(above: Float[np.ndarray, "seed episode"], below: Float[np.ndarray, "seed episode"]) -> Estimate:
    """By the delta method, on the logarithm."""
    ratio, spread = above.mean() / below.mean(), crossed_mean(above / above.mean() - below / below.mean())
    return Estimate(*(float(ratio * np.exp(each)) for each in spread))


def geometric_mean(ratios: Float[np.ndarray, " seed"]) -> Estimate:
    logarithms = np.log(ratios)
    radius = stats.t.ppf(0.975, len(ratios) - 1) * stats.sem(logarithms)
    return Estimate(*(float(np.exp(logarithms.mean() + side * radius)) for side in (0, -1, 1)))
