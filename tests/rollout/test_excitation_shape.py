import gymnasium as gym
import numpy as np
import pytest

import latentgym as lg


def test_prbs_holds_each_sign():
    u = lg.collect("random", 1003, excitation="prbs", hold=10).u
    assert np.gcd.reduce(np.flatnonzero(np.diff(u[:, 0])) + 1) == 10


def test_a_multisine_has_its_usual_power_within_the_band():
    env = gym.make("latentgym/umv-v0")
    run = lg.collect(env, 1000, excitation="multisine", band=(0.5, 2.0))
    omega = 2 * np.pi * np.fft.rfftfreq(1000, run.dt)
    np.testing.assert_array_equal(np.abs(np.fft.rfft(run.u[:, 0])) > 1e-6, (omega >= 0.5) & (omega <= 2))
    assert run.u.var(axis=0).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hold": 5}, "hold applies only"),
        ({"excitation": "prbs", "band": (0, 1)}, "band applies only"),
        ({"excitation": "prbs", "hold": 0}, "hold"),
        ({"excitation": "multisine", "band": (2, 1)}, "low < high"),
        ({"excitation": "multisine", "band": (0, 1e-6)}, "No frequency"),
    ],
)
def test_a_shape_that_cannot_apply_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        lg.collect("random", 100, **settings)
