import numpy as np
import pytest
from plants import compute_gain, make_binary_input, simulate_lag

import latentgym as lg

# The Wood-Berry column, sampled once a minute.
GAINS = np.array([[12.8, -18.9], [6.6, -19.4]])
TIME_CONSTANTS = np.array([[16.7, 21.0], [10.9, 14.4]])
DELAYS = np.array([[1, 3], [7, 3]])


def fit_box_jenkins(u, y):
    return lg.LearnedKalman(method="box-jenkins").fit(lg.Trajectory(u, y))


def simulate_column(gains):
    rng = np.random.default_rng(0)
    u = np.column_stack([make_binary_input(rng, 1440, hold) for hold in (15, 22)])
    y = 0.1 * rng.standard_normal((1440, 2))
    for (output, channel), gain in np.ndenumerate(gains):
        y[:, output] += gain * simulate_lag(u[:, channel], TIME_CONSTANTS[output, channel], DELAYS[output, channel])
    return u, y


def simulate_fractional_delay(seed):
    """lag(10) behind 3.5 samples of dead time: the plant runs at twice the sample rate."""
    rng = np.random.default_rng(seed)
    u = make_binary_input(rng, 600, 12)
    return u, simulate_lag(np.repeat(u, 2), 20, 7)[::2] + 0.05 * rng.standard_normal(600)


def test_each_pair_of_the_wood_berry_column_has_its_own_dead_time():
    estimator = fit_box_jenkins(*simulate_column(GAINS))
    np.testing.assert_allclose(estimator.compute_dead_time().mean, DELAYS, atol=0.15)
    np.testing.assert_allclose(compute_gain(estimator.model_), GAINS, rtol=0.02)


def test_a_fractional_dead_time_is_two_taps_and_one_state():
    estimator = fit_box_jenkins(*simulate_fractional_delay(0))
    assert estimator.compute_dead_time().mean.item() == pytest.approx(3.5, abs=0.15)
    assert estimator.model_.taps.lags.tolist() == [3, 4]
    assert estimator.model_.core.poles == pytest.approx([np.exp(-0.1)], abs=0.003)


def test_a_missing_path_is_exactly_zero():
    estimator = fit_box_jenkins(*simulate_column(GAINS * [[1, 0], [1, 1]]))
    assert estimator.model_.impulse_response(100).any(axis=0).tolist() == [[True, False], [True, True]]
    assert np.isnan(estimator.compute_dead_time().mean).tolist() == [[False, True], [False, False]]


def test_load_steps_do_not_bias_the_gain():
    rng = np.random.default_rng(0)
    u = make_binary_input(rng, 2000, 40)
    load = np.repeat([0.0, 3.0, -1.0, 2.0], [450, 530, 610, 410])
    estimator = fit_box_jenkins(u, 2 * simulate_lag(u, 15, 4) + load + 0.05 * rng.standard_normal(2000))
    assert compute_gain(estimator.model_).item() == pytest.approx(2, abs=0.02)
    assert estimator.compute_dead_time().mean.item() == pytest.approx(4, abs=0.15)


def test_one_early_step_gives_the_gain():
    u = 1.0 * (np.arange(400) >= 5)
    y = 2 * simulate_lag(u, 20) + 0.04 * np.random.default_rng(0).standard_normal(400)
    gain = fit_box_jenkins(u, y).compute_dc_gain()
    assert gain.std.item() < 0.03
    assert gain.mean.item() == pytest.approx(2, abs=0.06)  # the six rows before the response give a deviation of 0.016


def test_the_deviation_of_the_dead_time_matches_its_median_error():
    estimates = [fit_box_jenkins(*simulate_fractional_delay(seed)).compute_dead_time() for seed in range(30)]
    scores = [abs((estimate.mean - 3.5) / estimate.std).item() for estimate in estimates]
    assert 0.25 < np.median(scores) < 1.25  # for 30 normal scores, 0.67 with a standard error of 0.14
