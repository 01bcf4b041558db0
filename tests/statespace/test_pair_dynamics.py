import control
import numpy as np
import pytest
from plants import make_binary_input, simulate_lag
from tapped_plants import make_estimator, make_tapped_model, make_uncertainty

import latentgym as lg


@pytest.mark.parametrize("seed", range(5))
def test_zeros_agree_with_the_polynomials_of_each_pair(seed):
    rng = np.random.default_rng(seed)
    zeros = rng.uniform(-2, 2, (2, 2))
    paths = [control.ss(control.zpk(each, rng.uniform(0.1, 0.9, 3), 1.0, dt=1)) for each in zeros]
    plant = control.append(*paths)
    found = lg.Kalman(lg.LinearSystem(plant.A, plant.B, plant.C, W=1.0, V=1.0)).compute_zeros()
    np.testing.assert_allclose(np.sort([found[0][0], found[1][1]]), np.sort(zeros), atol=1e-6)
    assert found[0][1].size == found[1][0].size == 0


def test_the_relative_gains_of_the_wood_berry_column_are_the_published_ones():
    gains = np.array([[12.8, -18.9], [6.6, -19.4]]) * [[1e-6], [1e3]]
    array = lg.Kalman(lg.LinearSystem(np.zeros((2, 2)), gains, np.eye(2), W=1.0, V=1.0)).compute_relative_gain_array()
    np.testing.assert_allclose(array.mean, [[2.01, -1.01], [-1.01, 2.01]], atol=0.005)
    assert not array.std.any()


def test_the_deviations_of_the_relative_gains_are_those_of_the_sampled_models():
    model = make_tapped_model("pairs")
    estimator = make_estimator(model, make_uncertainty(model, 1e-4))
    gains = np.array([each.frequency_response([0.0])[0].real for each in estimator.sample_models(400)])
    expected = (gains * np.linalg.inv(gains).mT).std(axis=0)
    np.testing.assert_allclose(estimator.compute_relative_gain_array().std, expected, rtol=0.15)


@pytest.mark.parametrize("seed", range(4))
def test_the_relative_gains_of_a_level_and_a_temperature_use_the_slopes(seed):
    rng = np.random.default_rng(seed)
    u1, u2 = make_binary_input(rng, 2000, 47), make_binary_input(rng, 2000, 61)
    y = np.column_stack(
        [0.02 * np.cumsum(simulate_lag(u1 - u2, 0.01, delay=2)), simulate_lag(u1 + 2 * u2, 10, delay=3)]
    )
    estimator = lg.LearnedKalman().fit(
        lg.Trajectory(np.column_stack([u1, u2]), y + 0.05 * rng.standard_normal(y.shape))
    )
    assert estimator.compute_dc_gain().is_slope.tolist() == [[True, True], [False, False]]
    assert estimator.compute_relative_gain_array().mean[0, 0] == pytest.approx(2 / 3, abs=0.015)


def test_relative_gains_need_a_square_regular_selection():
    estimator = lg.Kalman(lg.LinearSystem(np.zeros((2, 2)), [[1, 2, 1], [1, 2, 3]], np.eye(2), W=1.0, V=1.0))
    assert estimator.compute_relative_gain_array(inputs=["u1", 2]).mean[0, 0] == pytest.approx(1.5)
    with pytest.raises(ValueError, match="equally many inputs and outputs, not 3 and 2"):
        estimator.compute_relative_gain_array()
    with pytest.raises(ValueError, match="singular"):
        estimator.compute_relative_gain_array(inputs=[0, 1])
