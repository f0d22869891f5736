import numpy as np
import pytest

from benchmarks.intervals import crossed_mean, geometric_mean, ratio_of_means


@pytest.mark.parametrize(("between_seeds", "between_episodes"), [(0, 0), (0, 0.3), (0.05, 0.3), (0.15, 0.1)])
def test_the_interval_over_seeds_and_episodes_covers_the_truth(between_seeds, between_episodes):
    random = np.random.default_rng(0)

    def covers():
        effects = between_seeds * random.normal(size=(3, 1)) + between_episodes * random.normal(size=200)
        estimate = crossed_mean(0.1 + effects + 0.5 * random.normal(size=(3, 200)))
        return estimate.low < 0.1 < estimate.high

    assert 0.9 < np.mean([covers() for _ in range(400)]) < 0.995


def test_ratios():
    below = np.random.default_rng(0).random((3, 50))

    assert ratio_of_means(below / 2, below) == pytest.approx((0.5, 0.5, 0.5))
    assert geometric_mean(np.array([1.0, 2, 4])) == pytest.approx((2, 2 / 5.5946, 2 * 5.5946), rel=1e-3)
