import gymnasium as gym
import numpy as np
import pytest
from reference_filter import PRIORS, make_test_model, make_test_signals, run_reference_smoother
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import latentgym as lg
from latentgym.statespace.smoothing import smooth_outputs


@pytest.mark.parametrize(("share", "initial_cov", "length"), [(0, 2.0, 300), (0.3, 1e-3, 300), (0.01, 2.0, 12_000)])
def test_smoothing_matches_statsmodels(share, initial_cov, length):
    env = gym.make("latentgym/RandomLDS-v0")
    system, data = env.unwrapped.system, lg.collect(env, length)
    data.y[np.random.default_rng(0).random(data.y.shape) < share] = np.nan
    (m, n), missing = system.C.shape, np.isnan(data.y)
    peer = KalmanSmoother(
        m,
        n,
        design=system.C,
        obs_cov=system.V,
        transition=system.A,
        selection=np.eye(n),
        state_cov=system.W,
        tolerance=0,
    )
    peer.bind(data.y.copy())
    peer["state_intercept"] = system.B @ data.u.T
    peer.initialize_known(np.zeros(n), initial_cov * np.eye(n))
    result, estimator = peer.smooth(), lg.Kalman(system, initial_cov=initial_cov)
    states, outputs, covariances = (
        estimator.smooth_states(data),
        estimator.smooth_outputs(data),
        result.smoothed_state_cov.T,
    )
    np.testing.assert_allclose(states.mean, result.smoothed_state.T, atol=1e-4)
    np.testing.assert_allclose(states.std**2, covariances.diagonal(axis1=1, axis2=2), atol=1e-6)
    np.testing.assert_allclose(outputs.mean, np.where(missing, result.smoothed_state.T @ system.C.T, data.y), atol=1e-4)
    variances = (system.C @ covariances @ system.C.T + system.V).diagonal(axis1=1, axis2=2)
    np.testing.assert_allclose(outputs.std**2, variances * missing, atol=1e-6)


@pytest.mark.parametrize("initial_cov", [1e6, 1e14, [1e10, 1e-6]])
def test_a_wide_prior_gives_the_posterior_of_a_regression_on_all_states(initial_cov):
    A, length = np.array([[1, 0.1], [0, 0.9]]), 30
    y = np.cumsum(np.random.default_rng(0).normal(0, 0.1, length))
    y[1] = np.nan
    estimator = lg.Kalman(lg.LinearSystem(A, None, [[1, 0]], W=1e-3, V=1e-4), initial_cov=initial_cov)
    prior_rows = np.eye(2, 2 * length) / np.sqrt(np.reshape(initial_cov, (-1, 1)))
    process_rows = (np.eye(2 * length)[2:] - np.kron(np.eye(length - 1, length), A)) / np.sqrt(1e-3)
    sensor_rows = np.eye(2 * length)[::2][~np.isnan(y)] / 0.01
    covariance = np.linalg.inv(sum(rows.T @ rows for rows in (prior_rows, process_rows, sensor_rows)))
    expected_mean = (covariance @ sensor_rows.T @ y[~np.isnan(y)] / 0.01).reshape(length, 2)
    expected_std = np.sqrt(covariance.diagonal()).reshape(length, 2)
    states, outputs = estimator.smooth_states(lg.Trajectory(y=y)), estimator.smooth_outputs(lg.Trajectory(y=y))
    np.testing.assert_allclose(states.mean, expected_mean, atol=1e-6)
    np.testing.assert_allclose(states.std, expected_std, rtol=1e-3)
    assert outputs.std[1, 0] == pytest.approx(np.hypot(expected_std[1, 0], 0.01), rel=1e-3)


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("gap_share", [0.02, 0.4])
def test_smoothed_outputs_match_the_reference(prior, gap_share):
    model = make_test_model(prior)
    u, y = make_test_signals(80, gap_share)
    expected_mean, expected_std = run_reference_smoother(model, u, y)
    outputs = smooth_outputs(model, lg.Trajectory(u, y))
    np.testing.assert_allclose(outputs.mean, expected_mean, atol=1e-6)
    np.testing.assert_allclose(outputs.std**2, expected_std**2, atol=1e-7)
