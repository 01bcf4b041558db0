import numpy as np
import pytest
from plants import make_binary_input, simulate_lag

import latentgym as lg
from latentgym.identification.data.clipping import find_clipped_samples


def simulate(seed=0, hold=20, time_constant=10, noise=0.02):
    rng = np.random.default_rng(seed)
    u = make_binary_input(rng, 3000, hold)
    return u, simulate_lag(u, time_constant) + noise * rng.standard_normal(3000)


@pytest.mark.parametrize(("low", "high"), [(-9, 0.7), (-0.7, 9), (-0.8, 0.6)])
@pytest.mark.parametrize("decimals", [12, 3, 2])
def test_exactly_the_samples_at_a_limit_are_found(low, high, decimals):
    y = simulate()[1].clip(low, high).round(decimals)
    y[100:110] = np.nan
    np.testing.assert_array_equal(find_clipped_samples(y), (y == low) | (y == high))


@pytest.mark.parametrize("time_constant", [0.5, 2, 10, 40])
@pytest.mark.parametrize(("noise", "decimals"), [(0, 1), (0, 2), (0, 3), (0, 6), (0, 16), (0.003, 2), (0.02, 2)])
def test_a_plateau_is_not_clipped(time_constant, noise, decimals):
    y = simulate(hold=300, time_constant=time_constant, noise=noise)[1]
    assert not find_clipped_samples(y.round(decimals)).any()


def test_a_clipped_sensor_gives_the_true_gain_and_a_note():
    u, y = simulate()
    data = lg.Trajectory(u, np.minimum(y, 0.6))
    estimator = lg.LearnedKalman().fit(data)
    assert estimator.compute_dc_gain().mean.item() == pytest.approx(1, abs=0.01)
    assert f"clipped at 0.6: its {np.sum(y > 0.6):,} samples" in estimator.summary()
    assert lg.LearnedKalman(remove_spikes=False).fit(data).compute_dc_gain().mean.item() < 0.95
