from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

import latentgym as lg
from latentgym.identification.arx.regression import fit_weights
from latentgym.identification.data.preprocessing import preprocess_data

NO_FEEDTHROUGH = np.array([False])
TOLERANCE = 0.06  # about four standard errors of a weight


def simulate_signals(row_count=4000, direct=0.0, seed=0):
    """Columns u and y of y[t] = 0.6 y[t-1] + direct u[t] + u[t-1] - 0.4 u[t-2] + 0.5 + e[t], with std(e) = 0.3."""
    u, noise = np.random.default_rng(seed).standard_normal((2, row_count))
    drive = lfilter([direct, 1, -0.4], 1, u) + 0.5 + 0.3 * noise
    return np.column_stack([u, lfilter([1], [1, -0.6], drive)])


def make_dataset(*runs):
    """A dataset of one input, in the units of `runs`."""
    dataset = preprocess_data([lg.Trajectory(run[:, :1], run[:, 1:]) for run in runs]).dataset
    return replace(dataset, signals=np.vstack(runs))


@pytest.mark.parametrize("direct", [0.0, 0.7])
def test_the_weights_are_those_of_the_plant(direct):
    arx = fit_weights(make_dataset(simulate_signals(direct=direct)), 3, np.array([direct > 0]), None)
    np.testing.assert_allclose(arx.weights[0], [[direct, 0], [1, 0.6], [-0.4, 0], [0, 0]], atol=TOLERANCE)
    assert arx.constants[0] == pytest.approx(0.5, abs=0.1)
    assert arx.covariance[0, 0] == pytest.approx(0.09, rel=4 * np.sqrt(2 / 4000))


def test_the_current_sample_has_no_weight_without_feedthrough():
    arx = fit_weights(make_dataset(simulate_signals(direct=0.7)), 3, NO_FEEDTHROUGH, None)
    assert not arx.weights[:, 0].any()


def test_a_fixed_origin_is_an_equilibrium():
    origin = np.array([2.0, -1.0])
    arx = fit_weights(make_dataset(simulate_signals(500)), 3, NO_FEEDTHROUGH, origin)
    assert arx.constants + arx.weights.sum(axis=1) @ origin == pytest.approx(origin[1:])


def test_windows_with_a_gap_are_left_out():
    signals = simulate_signals()
    signals[100::200, 1] = np.nan
    arx = fit_weights(make_dataset(signals), 3, NO_FEEDTHROUGH, None)
    assert arx.row_count == 4000 - 3 - 20 * 4
    np.testing.assert_allclose(arx.weights[0, 1], [1, 0.6], atol=TOLERANCE)


def test_the_order_of_the_runs_has_no_effect():
    runs = [simulate_signals(200, seed=seed) for seed in range(3)]
    forward, backward = (fit_weights(make_dataset(*each), 6, NO_FEEDTHROUGH, None) for each in (runs, runs[::-1]))
    np.testing.assert_allclose(forward.weights, backward.weights, atol=1e-8)


def test_a_sparse_output_is_no_regressor():
    signals = np.column_stack([simulate_signals(), simulate_signals(seed=1)[:, 1]])
    signals[np.arange(4000) % 10 > 0, 2] = np.nan
    arx = fit_weights(make_dataset(signals), 3, NO_FEEDTHROUGH, None)
    assert not arx.weights[:, :, 2].any()
    np.testing.assert_allclose(arx.weights[0, 1, :2], [1, 0.6], atol=TOLERANCE)


def test_an_output_with_too_few_samples_is_refused():
    signals = simulate_signals(200)
    dataset = make_dataset(signals)
    with pytest.raises(ValueError, match="Too little data: output .* has 2 usable samples"):
        fit_weights(dataset.mask_outputs(np.arange(200)[:, None] < 198), 3, NO_FEEDTHROUGH, None)
