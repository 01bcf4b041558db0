import numpy as np
import pytest
from scipy.signal import lfilter

from latentgym.online.moments import add_windows, combine_moments, make_empty_moments
from latentgym.online.pooling import pool_moments

LAGS = 4
NOISE = (np.full(2, 1e-6), np.zeros(2))


def make_moments(seed, pole=0.5):
    u, noise = np.random.default_rng(seed).standard_normal((2, 500))
    y = lfilter([0, 1], [1, -pole], u + 0.1 * noise)
    empty = make_empty_moments(LAGS, 1, 1, 1.0)
    return add_windows(empty, np.column_stack([u, y]), np.ones(500 - LAGS, dtype=bool))


def test_combined_moments_are_the_sum_of_the_gram_matrices():
    first = make_moments(0)
    second = make_moments(1)
    combined = combine_moments(first, np.array([0.1, 0.0]), np.array([0.0, 2.0]), second.factor)
    noise_variances = np.append(0.0, np.tile([0.01 * first.count, 4.0], len(first.factor) // 2))
    expected = first.factor.T @ first.factor + second.factor.T @ second.factor + np.diag(noise_variances)
    np.testing.assert_allclose(combined.factor.T @ combined.factor, expected, atol=1e-8)
    assert combined.count == 2 * first.count


@pytest.mark.parametrize(("pole", "is_pooled"), [(0.5, True), (0.8, False)])
def test_moments_are_pooled_unless_their_dynamics_differ(pole, is_pooled):
    earlier = combine_moments(make_moments(0), *NOISE)
    result = pool_moments(earlier, make_moments(1, pole), NOISE, np.zeros(1, dtype=bool))
    assert (result.pooled is not None) == is_pooled
