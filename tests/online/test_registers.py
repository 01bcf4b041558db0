import numpy as np
import pytest
from plants import compute_gain
from tapped_plants import make_data

import latentgym as lg
from latentgym.identification.likelihood.realization import assemble_realization
from latentgym.online.registers import absorb_taps
from latentgym.statespace.delays import Taps

TAP_SETS = [([0, 1], [2, 0]), ([0, 0, 1], [3, 4, 0]), ([0, 0, 0, 1, 1], [0, 2, 7, 1, 5])]
INPUT_LEVELS = np.array([2.0, -1.0])
OUTPUT_LEVELS = np.array([5.0, 0.5])


@pytest.fixture(params=TAP_SETS, ids=["one tap each", "adjacent taps", "distant taps"])
def taps(request):
    return Taps(*np.array(request.param))


def make_model(taps, is_origin_fixed):
    rng, tap_count = np.random.default_rng(0), len(taps.lags)
    A, C = np.array([[0.6, 0.2], [-0.1, 0.5]]), rng.standard_normal((2, 2))
    B, D = rng.standard_normal((2, 2, tap_count))
    noise = np.vstack([rng.standard_normal((2, 2)), np.eye(2)])
    origin = np.append(INPUT_LEVELS[taps.channels], OUTPUT_LEVELS)
    model = assemble_realization(A, B, C, D * (taps.lags == 0), noise, taps.lags == 0, origin)
    return model if is_origin_fixed else model._replace(origin=None)


def compute_impulse_response(model, taps):
    """(30, m, p + m): from the inputs before their dead time, and from the noise."""
    drive = model.matrix[:, 1 + model.order :]
    powers = [np.linalg.matrix_power(model.A, power) for power in range(29)]
    markov = np.array([drive[model.order :], *(model.C @ power @ drive[: model.order] for power in powers)])
    response = np.zeros((30, 2, 2))
    for index, (channel, lag) in enumerate(zip(*taps, strict=True)):
        response[lag:, :, channel] += markov[: 30 - lag, :, index]
    return np.concatenate([response, markov[:, :, -2:]], axis=2)


@pytest.mark.parametrize("is_origin_fixed", [False, True])
def test_absorbing_taps_keeps_the_impulse_response(taps, is_origin_fixed):
    model = make_model(taps, is_origin_fixed)
    absorbed = absorb_taps(model, taps)
    assert (absorbed.p, absorbed.order) == (2, 2 + np.sum(taps.register_lengths - taps.delays))
    expected = compute_impulse_response(model, taps)
    np.testing.assert_allclose(compute_impulse_response(absorbed, Taps.from_delays(taps.delays)), expected, atol=1e-12)


@pytest.mark.parametrize("is_origin_fixed", [False, True])
def test_absorbing_taps_keeps_the_operating_point(taps, is_origin_fixed):
    model = absorb_taps(make_model(taps, is_origin_fixed), taps)
    drive = model.matrix[:, 0] + np.vstack([model.B, model.D]) @ INPUT_LEVELS
    state = np.linalg.solve(np.eye(model.order) - model.A, drive[: model.order])
    np.testing.assert_allclose(model.C @ state + drive[model.order :], OUTPUT_LEVELS)
    if is_origin_fixed:
        np.testing.assert_allclose(state, 0, atol=1e-12)
        np.testing.assert_array_equal(model.origin, np.append(INPUT_LEVELS, OUTPUT_LEVELS))


def test_adaptive_kalman_runs_on_a_log_with_a_dead_time_per_pair():
    data = make_data("fractional", 3000)
    tracker = lg.AdaptiveKalman().fit(data[:1000]).online()
    states = [tracker.step(u, y) for u, y in zip(data.u[1000:], data.y[1000:], strict=True)]
    assert np.isfinite(states).all()
    assert tracker.alarms == []
    np.testing.assert_allclose(compute_gain(tracker.model), [[2, -0.5], [0.5, 3]], atol=0.15)
    fresh = make_data("fractional", 2000, seed=1)
    np.testing.assert_allclose(np.std((fresh.y - tracker.model.predict(fresh))[100:], axis=0), 0.1, rtol=0.08)
