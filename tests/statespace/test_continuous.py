import numpy as np
import pytest
from plants import make_binary_input
from scipy.signal import lfilter, tf2ss

import latentgym as lg


def sample_delayed_lag(delay):
    """The exact zero-order-hold polynomials of exp(-delay s) / (10 s + 1)."""
    whole, fraction = divmod(delay, 1)
    pole, first = np.exp(-0.1), -np.expm1((fraction - 1) / 10)
    return np.pad([first, 1 - pole - first], (int(whole) + 1, 0)), [1, -pole]


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.9])
def test_a_pole_at_zero_becomes_a_fraction_of_dead_time(fraction):
    numerator, denominator = sample_delayed_lag(fraction)
    A, B, C, _ = tf2ss(numerator[1:], [*denominator, 0])
    plant = lg.InnovationModel(A, B, C, None, np.zeros((2, 1)), dt=2).with_input_delays(3).to_continuous()
    assert plant.poles() == pytest.approx([-0.05])
    assert plant.dcgain() == pytest.approx(1)
    assert plant.D.item() == pytest.approx(0, abs=1e-5)
    assert plant.dead_time.item() == pytest.approx(2 * (3 + fraction), abs=1e-3)


@pytest.mark.parametrize("noise", [0.0, 0.02])
def test_a_fitted_fractional_dead_time_gives_one_state(noise):
    rng = np.random.default_rng(0)
    u = make_binary_input(rng, 2000, 10)
    y = lfilter(*sample_delayed_lag(3.5), u) + noise * rng.standard_normal(2000)
    estimator = lg.LearnedKalman().fit(lg.Trajectory(u, y))
    plant = estimator.model_.to_continuous()
    assert plant.poles() == pytest.approx([-0.1], rel=0.01)
    assert [plant.dead_time.item(), estimator.compute_dead_time().mean.item()] == pytest.approx([3.5, 3.5], abs=0.05)
