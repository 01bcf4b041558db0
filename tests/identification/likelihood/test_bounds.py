import numpy as np
import pytest

from latentgym.identification.likelihood.bounds import clip_poles, linearize_bounds, stabilize_filter
from latentgym.identification.likelihood.directions import make_directions
from latentgym.identification.likelihood.realization import assemble_realization


def compute_slow_radii(matrix):
    poles = np.linalg.eigvals(matrix)
    return np.sort(np.abs(poles[(np.abs(poles) > 0.9) & (poles.imag >= 0)]))


def test_a_stable_filter_is_unchanged(model):
    assert stabilize_filter(model, 1000) is model


def test_an_unstable_predictor_pole_is_mirrored():
    one = np.ones((1, 1))
    model = assemble_realization(0.5 * one, one, one, 0 * one, np.array([[-1.5], [1.0]]), np.array([False]), None)
    stable = stabilize_filter(model, 1000)
    assert (stable.A - stable.K @ stable.C).item() == pytest.approx(0.997**2 / 2)


def test_clipping_moves_only_the_poles_outside_the_radius():
    modes = np.random.default_rng(0).standard_normal((3, 3))
    A = modes @ np.diag([-1.5, 0.3, 1.2]) @ np.linalg.inv(modes)
    np.testing.assert_allclose(np.sort(np.linalg.eigvals(clip_poles(A, 0.9))), [-0.9, 0.3, 0.9])


def test_linear_bounds_match_finite_differences(model):
    rng = np.random.default_rng(1)
    directions = make_directions(model, rng.standard_normal((20, 5)), free_covariance=False)
    step = 1e-7 * rng.standard_normal(directions.size)
    moved = directions.apply_step(step)
    predictor_changes = compute_slow_radii(moved.A - moved.K @ moved.C) - compute_slow_radii(
        model.A - model.K @ model.C
    )
    plant_changes = compute_slow_radii(moved.A) - compute_slow_radii(model.A)
    bounds = linearize_bounds(directions, 1000, stable=True)
    np.testing.assert_allclose(np.sort(bounds.normals @ step), np.sort([*predictor_changes, *plant_changes]), rtol=1e-3)
    np.testing.assert_allclose(np.sort(bounds.slacks[:2]), [0.997 - 0.97, 0.997 - 0.9**0.5])
