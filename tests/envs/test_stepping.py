import numpy as np
import pytest

import latentgym as lg
from latentgym.envs.stepping import advance_signals, make_transition
from latentgym.statespace.regulator import Cost


def test_kernel_matches_the_state_space_equations():
    n, m, p, k = 4, 3, 2, 5
    rng = np.random.default_rng(0)
    A, B, C, Q, R, S = (rng.normal(size=shape) for shape in [(n, n), (n, p), (m, n), (n, n), (p, p), (n, p)])
    noise_map = rng.normal(size=(n + m, k))
    x, noise, next_noise = (rng.normal(size=size) for size in (n, k, k))
    transition = make_transition(lg.LinearSystem(A, B, C, 1.0, 1.0), noise_map, Cost(Q, R, S))
    bounds = np.array([[-1.0, -1.0], [1.0, 1.0]])
    signals = np.concatenate([x, np.zeros(p), noise, noise])
    state = np.empty(n)
    y = np.empty(m)

    cost = advance_signals(transition, bounds, signals, np.array([3.0, -0.5]), next_noise, state, y)

    u = np.array([1.0, -0.5])
    expected_state = A @ x + B @ u + noise_map[:n] @ noise
    np.testing.assert_allclose(state, expected_state)
    np.testing.assert_allclose(y, C @ expected_state + noise_map[n:] @ next_noise)
    np.testing.assert_allclose(signals, np.concatenate([expected_state, u, next_noise, next_noise]))
    assert cost == pytest.approx(x @ Q @ x + u @ R @ u + 2 * x @ S @ u)
