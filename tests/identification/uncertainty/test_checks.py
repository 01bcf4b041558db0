import numpy as np
import pytest
from plants import make_binary_input, simulate_first_order, simulate_lag

import latentgym as lg


def get_checks(u, y):
    return lg.LearnedKalman().fit(lg.Trajectory(u, y)).uncertainty_.checks


def test_the_persistence_ratio_has_its_closed_form():
    """y[t+1] = 0.5 y[t] + u[t] has changes of variance 4/3, and the noise counts twice in them."""
    checks = get_checks(*simulate_first_order(20_000, noise=0.5))
    assert checks.persistence_ratios == pytest.approx([0.5 / np.sqrt(4 / 3 + 0.5)], rel=0.03)


def test_inputs_are_classified():
    rng = np.random.default_rng(0)
    u = np.column_stack([3 * make_binary_input(rng, 3000, 20), np.arange(3000) // 70 % 2, rng.standard_normal(3000)])
    checks = get_checks(u, simulate_lag(u.sum(axis=1), 8) + 0.05 * rng.standard_normal(3000))
    np.testing.assert_allclose(checks.step_sizes, [6, 1, np.nan])
    assert checks.periodic_inputs == (1,)


def test_noise_that_grows_near_the_end_shows_in_the_held_out_ratio():
    rng = np.random.default_rng(0)
    u = make_binary_input(rng, 2000, 20)
    noise = np.repeat([0.02, 0.06], [1500, 500]) * rng.standard_normal(2000)
    assert get_checks(u, simulate_lag(u, 15) + noise).held_out_ratios == pytest.approx([3], rel=0.15)
