import numpy as np
import pytest

from latentgym.paper import beyond, landscape, published, theory
from latentgym.paper.protocol import Protocol, fit_log_slope

QUICK = Protocol(seeds=2)


def test_the_optimal_loss_never_rises_with_the_width():
    loss = published.run_width_experiment(QUICK).table["latentgym (exact)"]
    assert loss.is_monotonic_decreasing
    assert loss[3] == pytest.approx(0.511, abs=0.015)


def test_state_recovery_and_its_baseline():
    table = published.run_recovery_experiment(Protocol(seeds=3)).table.set_index(["model", "env"]).loc["H=5"]
    assert (table["latentgym, paper"] > [0.999, 0.99, 0.975]).all()
    assert (table["latentgym, held-out"] > table["untrained, held-out"]).all()


def test_state_error_falls_with_more_data():
    table = published.run_complexity_experiment(QUICK).table.set_index("steps")
    assert (table.loc[20_000] < table.loc[200] / 2).all()


def test_proposition_1():
    table = theory.run_truncation_experiment(QUICK).table
    ratio = table["rms error"] / table["rho^L"]
    assert ratio.max() < 2 * ratio.min()


def test_proposition_2():
    _, gap, saddles, gradient, curvature, at_optimum = landscape.run_landscape_experiment(QUICK).table["value"]
    assert (gap, gradient, at_optimum) == pytest.approx((0, 0, 0), abs=1e-8)
    assert saddles == 21
    assert curvature < -1e-3


def test_the_hessian_is_that_of_the_loss():
    rng = np.random.default_rng(0)
    z, future, point, direction = (rng.standard_normal(shape) for shape in ((50, 4), (50, 3), 14, 14))

    def loss(weights):
        return np.sum((z @ (weights[8:].reshape(3, 2) @ weights[:8].reshape(2, 4)).T - future) ** 2)

    G1, G2 = point[:8].reshape(2, 4), point[8:].reshape(3, 2)
    hessian = landscape._compute_hessian(G1, G2, z.T @ z, 2 * (G2 @ G1 @ z.T - future.T) @ z)
    measured = (loss(point + 1e-4 * direction) - 2 * loss(point) + loss(point - 1e-4 * direction)) / 1e-8
    assert direction @ hessian @ direction == pytest.approx(measured, rel=1e-5)


def test_theorems_2_3_and_4():
    table = theory.run_rates_experiment(QUICK).table.set_index("steps")
    assert [fit_log_slope(table[f"Theorem {number}"]) for number in (2, 3, 4)] == pytest.approx([-1] * 3, abs=0.2)
    assert table["condition"].iloc[-1] < 1 < table["condition"].iloc[0]


def test_persistence_of_excitation():
    smallest = theory.run_excitation_experiment(Protocol(seeds=1)).table.set_index("input")["smallest eigenvalue"]
    assert smallest["ramp-sine"] < 1e-12 < 0.01 < smallest["gaussian"]


def test_beyond_the_paper():
    errors = beyond.run_horizon_experiment(Protocol(seeds=1)).table.set_index("estimator")["random"]
    assert errors["automatic"] < errors["H=21"] / 2
    assert beyond.run_noise_experiment(Protocol(seeds=1)).table["LearnedKalman"].max() < 0.02
    assert (
        beyond.run_larger_experiment(Protocol(seeds=1)).table.query("estimator == 'LearnedKalman'")["error_ratio"].max()
        < 1.1
    )
