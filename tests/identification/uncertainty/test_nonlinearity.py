import numpy as np
import pytest
from plants import simulate_lag

import latentgym as lg


def apply_backlash(u, width):
    positions = [0.0]
    for value in u:
        positions.append(np.clip(positions[-1], value - width / 2, value + width / 2))
    return np.array(positions[1:])


def simulate_tank(u):
    levels = [1.0]
    for value in u[:-1]:
        levels.append(levels[-1] + 0.2 * (1 + 0.6 * value - np.sqrt(levels[-1])))
    return np.array(levels)


def run_test(simulate, seed=0):
    rng = np.random.default_rng(seed)
    u = np.repeat(rng.uniform(-1, 1, 100), 20)
    y = simulate(u) + 0.02 * rng.standard_normal(2000)
    checks = lg.LearnedKalman().fit(lg.Trajectory(u, y)).uncertainty_.checks
    return checks.nonlinearity_p_value, checks.nonlinear_share


@pytest.mark.parametrize(
    "simulate",
    [
        lambda u: simulate_lag(u + 0.2 * u**2, 10),
        lambda u: np.tanh(simulate_lag(u, 10)),
        lambda u: simulate_lag(apply_backlash(u, 0.2), 10),
        simulate_tank,
    ],
    ids=["actuator", "sensor", "backlash", "dynamics"],
)
def test_each_kind_of_nonlinearity_is_found(simulate):
    p_value, share = run_test(simulate)
    assert p_value < 1e-10
    assert 0.03 < share < 0.3


def test_a_linear_plant_has_unremarkable_p_values():
    p_values = [run_test(lambda u: simulate_lag(u, 10), seed)[0] for seed in range(10)]
    assert min(p_values) > 1e-3
    assert np.median(p_values) < 0.95
