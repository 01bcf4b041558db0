import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from plants import compute_efficient_excess, compute_excess, simulate_closed_loop, simulate_first_order

import latentgym as lg


def fit_arx(data, **options):
    return lg.LearnedKalman(method="arx", **options).fit(data)


def test_it_approaches_the_true_filter(system, train, fresh):
    # It has several times the parameters of an efficient estimator.
    assert compute_excess(fit_arx(train), system, fresh) < 8 * compute_efficient_excess(system, len(train))


def test_the_prior_beats_least_squares_on_a_short_record():
    signals = np.column_stack(simulate_first_order(2120, noise=0.5))
    windows = sliding_window_view(signals, 21, axis=0)
    regressors, targets = windows[:, :, :-1].reshape(len(windows), -1), windows[:, 1, -1]
    baseline_errors = targets - regressors @ np.linalg.lstsq(regressors[:100], targets[:100])[0]
    data = lg.Trajectory(*signals.T)
    errors = (data.y - fit_arx(data[:120], history=20).predict(data))[120:]
    assert np.mean(errors**2) < 0.9 * np.mean(baseline_errors[100:] ** 2)
    assert np.mean(errors**2) < 1.35 * 0.5**2


def test_a_long_dead_time_needs_no_states():
    model = fit_arx(lg.Trajectory(*simulate_first_order(noise=0.05, delay=60))).model_
    expected = np.append(np.zeros(61), 0.5 ** np.arange(19))
    np.testing.assert_allclose(model.impulse_response(80)[:, 0, 0], expected, atol=0.01)
    assert 45 <= model.input_delays[0] <= 60


def test_an_unstable_plant_under_feedback_keeps_its_pole():
    assert abs(fit_arx(simulate_closed_loop()).model_.poles[0]) == pytest.approx(1.2, abs=0.1)
