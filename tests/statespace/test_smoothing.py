import gymnasium as gym
import numpy as np
import pytest
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import latentgym as lg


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
