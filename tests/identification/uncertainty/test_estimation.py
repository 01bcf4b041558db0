import numpy as np
import pytest
from plants import make_binary_input, simulate_lag
from scipy.signal import lfilter

import latentgym as lg


def fit(u, y, **options):
    return lg.LearnedKalman(**options).fit(lg.Trajectory(u, y))


def test_gain_intervals_cover_under_a_slow_disturbance():
    scores = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        u = make_binary_input(rng, 1400, 15)
        disturbance = lfilter([0.05], [1, -0.98], rng.standard_normal(1400))
        gain = fit(u, simulate_lag(u, 10) + disturbance + 0.02 * rng.standard_normal(1400)).compute_dc_gain()
        scores.append((gain.mean.item() - 1) / gain.std.item())
    assert np.mean(np.abs(scores) < 1.96) >= 0.85
    assert np.std(scores) > 0.4


def test_a_dead_time_that_was_rounded_still_counts_as_estimated():
    rng = np.random.default_rng(0)
    u = make_binary_input(rng, 2000, 20)
    y = simulate_lag(u, 10, delay=5) + 0.1 * rng.standard_normal(2000)
    estimated, given = (fit(u, y, method="box-jenkins", delays=delays) for delays in (None, [[5]]))
    assert estimated.model_.taps.lags.tolist() == [5]
    first_std, given_std = (each.compute_step_response(10).std[6].item() for each in (estimated, given))
    assert first_std > 1.2 * given_std


def test_level_shifts_hardly_widen_the_intervals():
    rng = np.random.default_rng(0)
    u = make_binary_input(rng, 2000, 30)
    y = simulate_lag(u, 15) + 0.03 * rng.standard_normal(2000)
    loads = np.repeat([0.0, 1.0, -0.5, 0.7], [450, 530, 610, 410])
    assert fit(u, y + loads).compute_dc_gain().std < 4 * fit(u, y).compute_dc_gain().std


@pytest.mark.parametrize("second_input", ["constant", "copy"])
def test_an_input_that_never_moved_alone_has_an_infinite_deviation(second_input):
    rng = np.random.default_rng(0)
    u, other = rng.standard_normal((2, 1000))
    inputs = np.column_stack([u, 2 * u if second_input == "copy" else np.ones(1000), other])
    estimator = fit(inputs, simulate_lag(u + other, 3) + 0.1 * rng.standard_normal(1000))
    expected = [second_input == "copy", True, False]
    assert np.isinf(estimator.compute_dc_gain().std[0]).tolist() == expected
    assert np.isinf(estimator.compute_step_response(5).std[-1, 0]).tolist() == expected
    assert np.isinf(estimator.compute_frequency_response([0.1]).magnitude_std[0, 0]).tolist() == expected
