import numpy as np
import pytest

import latentgym as lg


def simulate_falls(nonlinearity, second_mode_drive=0.0):
    """Episodes of x[t+1] = 1.2 x + u + nonlinearity x^2, each until it diverges, beside a second mode at 1.1."""
    rng = np.random.default_rng(0)
    runs = []
    for _ in range(200):
        u = 0.01 * rng.standard_normal(60)
        x, z = [0.0], [0.0]
        while abs(x[-1]) < 1 and len(x) < len(u):
            action = u[len(x) - 1]
            x.append(1.2 * x[-1] + action + nonlinearity * x[-1] ** 2)
            z.append(1.1 * z[-1] + second_mode_drive * action)
        runs.append(lg.Trajectory(u[: len(x)], np.add(x, z) + 1e-5 * rng.standard_normal(len(x))))
    return runs


def find_fast_poles(runs):
    poles = lg.LearnedKalman(method="state-space").fit(runs).model_.poles
    return np.sort(np.abs(poles[np.abs(poles) > 1.05]))


def test_the_square_of_an_unstable_mode_is_no_further_mode():
    assert find_fast_poles(simulate_falls(nonlinearity=1e-4)) == pytest.approx([1.2], abs=0.01)


def test_a_weakly_driven_mode_that_the_prediction_needs_is_kept():
    assert find_fast_poles(simulate_falls(0.0, second_mode_drive=0.008)) == pytest.approx([1.1, 1.2], abs=0.02)
