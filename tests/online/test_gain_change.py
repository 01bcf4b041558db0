import numpy as np
import pytest
from scipy.signal import lfilter

from latentgym.online.gain_change import estimate_gain_change
from latentgym.online.moments import add_windows, make_empty_moments, scale_inputs

LAGS = 2
# The constant, two past samples of (u1, u2, y), and y.
COLUMNS = np.array([0, 1, 2, 3, 4, 5, 6, 9])


def make_moments(rng, gains, amplitude, load=0.0, row_count=1000):
    u = amplitude * rng.standard_normal((row_count, 2))
    y = lfilter([0, 1], [1, -0.5], u @ gains + load + 0.1 * rng.standard_normal(row_count))
    signals = np.column_stack([u, y])[20:]
    return add_windows(make_empty_moments(LAGS, 2, 1, 1.0), signals, np.ones(len(signals) - LAGS, dtype=bool))


def test_each_inputs_factor_is_found_within_its_interval():
    rng = np.random.default_rng(0)
    scores = []
    for _ in range(100):
        earlier = make_moments(rng, [1.0, -2.0], amplitude=1.0)
        later = make_moments(rng, [0.5, -3.0], amplitude=0.05, load=0.7)
        factors, relative_std = estimate_gain_change(earlier, later, COLUMNS)
        scores.append((factors - [0.5, 1.5]) / (factors * relative_std))
    assert np.sqrt(np.mean(np.square(scores), axis=0)) == pytest.approx([1, 1], abs=0.2)


def test_a_load_leaves_the_factors_at_one():
    rng = np.random.default_rng(1)
    earlier = make_moments(rng, [1.0, -2.0], amplitude=1.0)
    later = make_moments(rng, [1.0, -2.0], amplitude=0.05, load=0.7)
    assert estimate_gain_change(earlier, later, COLUMNS).factors.tolist() == [1, 1]


def test_scaled_moments_are_those_of_scaled_inputs():
    signals = np.random.default_rng(2).standard_normal((200, 3))
    empty = make_empty_moments(LAGS, 2, 1, 1.0)
    is_usable = np.ones(200 - LAGS, dtype=bool)
    scaled = scale_inputs(add_windows(empty, signals, is_usable), np.array([2.0, 0.5])).factor
    expected = add_windows(empty, signals * [2.0, 0.5, 1.0], is_usable).factor
    np.testing.assert_allclose(scaled.T @ scaled, expected.T @ expected, atol=1e-8)
