import numpy as np
import pytest
from nonlinear_plants import make_random_network

from latentgym.nonlinear.network import differentiate_predictions, run_ahead, run_network
from latentgym.nonlinear.training import flatten_weights, replace_weights


@pytest.fixture(params=range(3))
def case(request):
    rng = np.random.default_rng(request.param)
    u, y = rng.standard_normal((2, 40, 2))
    y[rng.random(y.shape) < 0.3] = np.nan
    return make_random_network(rng), u, y, np.arange(40) % 25 == 0


def test_the_kernel_follows_the_equations(case):
    network, u, y, is_start = case
    expected = []
    for t in range(len(y)):
        if is_start[t]:
            state = np.zeros(3)
        z = np.concatenate([state, u[t], [1]])
        result = network.M @ z + network.W2 @ np.tanh(network.W1 @ z)
        state = result[:3] + network.K @ np.nan_to_num(y[t] - result[3:])
        expected.append(result[3:])
    np.testing.assert_allclose(run_network(*case)[1], expected, atol=1e-12)


def test_the_jacobian_equals_finite_differences(case):
    network, *signals = case
    weights = flatten_weights(network)
    jacobian = differentiate_predictions(*case, np.ones((40, 2)), np.arange(len(weights)))
    for index, change in enumerate(1e-6 * np.eye(len(weights))):
        above, below = (run_network(replace_weights(network, weights + sign * change), *signals)[1] for sign in (1, -1))
        np.testing.assert_allclose(jacobian[:, :, index], (above - below) / 2e-6, atol=1e-7)


def test_a_free_run_is_the_filter_without_measurements(case):
    network, u, y, _ = case
    y[10:] = np.nan
    states, expected = run_network(network, u, y, np.zeros(40, dtype=bool))
    actual = run_ahead(network, states[10:11], u, np.array([10]), np.full((1, 35, 2), np.nan))[0]
    np.testing.assert_allclose(actual[:30], expected[10:], atol=1e-12)
    assert np.isnan(actual[30:]).all()


def test_an_unstable_network_stays_within_its_limits(case):
    network, u, y, is_start = case
    unstable = network._replace(M=20 * network.M, state_limits=np.full(3, 2.0))
    assert np.abs(run_network(unstable, u.clip(-1, 1), np.nan * y, is_start)[0]).max() == 2
    assert np.abs(run_network(unstable, 3 * np.sign(u), np.nan * y, is_start)[0]).max() == 6
