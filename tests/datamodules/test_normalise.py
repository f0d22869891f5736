import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from datamodules.normalise import Normaliser
from datamodules.shards.statistics import StatisticsAccumulator


def accumulate(rows, pieces=1):
    accumulator = StatisticsAccumulator(len(rows), rows.shape[1])
    for piece in np.array_split(rows, pieces):
        accumulator.add(piece)
    return accumulator


@given(st.integers(1, 3000), st.integers(1, 40))
def test_streamed_statistics_equal_numpys(count, pieces):
    rows = (1000 + np.random.default_rng(count).standard_t(2, (count, 3))).astype(np.float32)

    accumulator = accumulate(rows, pieces)

    exact, result = rows.astype(float), accumulator.result()
    np.testing.assert_allclose([result.q01, result.q99], np.quantile(exact, [0.01, 0.99], axis=0), rtol=1e-12)
    np.testing.assert_allclose(
        [result.mean, result.std, result.min, result.max], [exact.mean(0), exact.std(0), exact.min(0), exact.max(0)]
    )
    np.testing.assert_array_equal(accumulator.extreme_rows, [rows.argmin(0), rows.argmax(0)])


def test_outliers_rare_motions_constants_and_an_always_open_gripper():
    rows = np.zeros((1001, 4), np.float32)
    rows[:, 0], rows[:, 2], rows[:, 3] = np.linspace(-1, 1, 1001), 0.25, 1
    rows[-1, 0], rows[:2, 1] = 124, [-0.03, 0.03]
    normaliser = Normaliser.fit(accumulate(rows).result(), 1.0, [False, False, False, True])

    normalised = normaliser.normalise(rows)

    np.testing.assert_allclose(
        normalised[[0, 1, 500, -1]], [[-1, -1, 0, 1], [-1, 1, 0, 1], [0, 0, 0, 1], [1, 0, 0, 1]], atol=1e-6
    )
    np.testing.assert_allclose(normaliser.unnormalise(normalised)[10:990], rows[10:990], atol=1e-6)
    np.testing.assert_allclose(normaliser.unnormalise(np.array([0, 0, 0.7, -0.4])), [0, 0, 0.25, 0], atol=1e-6)
