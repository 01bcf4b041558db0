import numpy as np
import pytest
from scipy.linalg import solve_discrete_lyapunov

from latentgym.identification.likelihood.realization import (
    anchor_to_origin,
    change_basis,
    find_principal_axes,
    normalize_basis,
    scale_noise,
)


def compute_response(model, z=1.5):
    return model.C @ np.linalg.solve(z * np.eye(model.order) - model.A, np.hstack([model.B, model.K]))


def test_the_normal_form_has_a_unit_gramian_and_the_same_response(model):
    forward = np.random.default_rng(1).standard_normal((3, 3))
    normal = normalize_basis(change_basis(model, forward, np.linalg.inv(forward)), 10**12)
    whitened_C = np.linalg.solve(normal.root, normal.C)
    gramian = solve_discrete_lyapunov((normal.A - normal.K @ normal.C).T, whitened_C.T @ whitened_C)
    np.testing.assert_allclose(gramian, np.eye(3), atol=1e-8)
    np.testing.assert_allclose(compute_response(normal), compute_response(model))


def test_an_unstable_predictor_has_no_normal_form(model):
    model.A[:] += np.eye(3)
    with pytest.raises(np.linalg.LinAlgError):
        normalize_basis(model, 1000)


def test_scaling_the_noise_keeps_the_gain(model):
    scaled = scale_noise(model, np.array([[-2.0, 0.0], [1.0, 3.0]]))
    np.testing.assert_allclose(scaled.K, model.K)
    assert (scaled.root.diagonal() > 0).all()


def test_an_anchored_model_rests_at_its_origin(model):
    anchored = anchor_to_origin(model._replace(origin=np.array([2.0, -1.0, 4.0])))
    np.testing.assert_allclose(anchored.matrix @ [1, 0, 0, 0, 2, 0, 0], [0, 0, 0, -1, 4], atol=1e-12)


def test_principal_axes_diagonalize_the_states(model):
    states = np.random.default_rng(1).standard_normal((50, 3))
    rotated = states @ find_principal_axes(model, states).T
    np.testing.assert_allclose(rotated.T @ rotated, np.diag(np.linalg.svdvals(states) ** 2), atol=1e-10)
