import numpy as np
import pytest
from plants import make_binary_input, simulate_lag

import latentgym as lg


@pytest.mark.parametrize("seed", range(3))
def test_a_sine_test_does_not_pin_the_gain_of_a_slow_plant(seed):
    u = np.sin(2 * np.pi * np.arange(3000) / 40)
    y = simulate_lag(u, 3) + simulate_lag(u, 200) + 0.01 * np.random.default_rng(seed).standard_normal(3000)
    estimator = lg.LearnedKalman().fit(lg.Trajectory(u[1500:], y[1500:]))
    assert not estimator.compute_verdict().is_trusted
    response = estimator.compute_frequency_response([0.0, 2 * np.pi / 40])
    assert response.magnitude_std[0] > 0.2 > 0.01 > response.magnitude_std[1]


def test_a_missing_path_has_the_interval_of_its_regression():
    rng = np.random.default_rng(0)
    u = np.column_stack([make_binary_input(rng, 3000, 20) for _ in range(2)])
    data = lg.Trajectory(u, simulate_lag(u[:, 0], 10) + 0.1 * rng.standard_normal(3000))
    gain = lg.LearnedKalman(method="box-jenkins").fit(data).compute_dc_gain()
    assert gain.mean[0, 1] == 0
    assert 0.2 * gain.std[0, 0] < gain.std[0, 1] < 2 * gain.std[0, 0]
    assert lg.LearnedKalman(gain_signs=[[1, 0]]).fit(data).compute_dc_gain().std[0, 1] == 0


def test_the_terms_find_what_too_low_an_order_leaves_out():
    rng = np.random.default_rng(0)
    u = 3 * make_binary_input(rng, 4000, 10)
    y = 50 * simulate_lag(u, 5) + 4 * simulate_lag(u, 27) + rng.standard_normal(4000)
    estimator = lg.LearnedKalman(order=1, method="box-jenkins").fit(lg.Trajectory(u, y))
    extension = estimator.uncertainty_.alternatives[-1]
    assert estimator.compute_dc_gain().mean.item() < 53.3
    assert extension.weight > 0.3
    assert extension.model.frequency_response([0.0]).real.item() == pytest.approx(54, abs=0.2)
