from dataclasses import replace

import numpy as np
import pytest

import latentgym as lg
from latentgym.statespace.basis import express_in_basis, make_state_basis


@pytest.mark.parametrize("seed", range(5))
def test_a_nearly_unobservable_state_with_a_large_variance_keeps_the_response(seed):
    rotation = np.linalg.qr(np.random.default_rng(seed).standard_normal((3, 3)))[0]

    def make_model(weight):
        A, B, C = np.diag([0.9, 0.5, -0.3]), np.ones((3, 1)), np.array([[1.0, 1.0, weight]])
        return lg.InnovationModel(
            rotation @ A @ rotation.T, rotation @ B, C @ rotation.T, [[0.0]], 0.1 * rotation @ B, 1.0
        )

    model = replace(make_model(1e-6), initial_excess_cov=rotation @ np.diag([1.0, 1.0, 1e13]) @ rotation.T)
    expressed, _ = express_in_basis(model, make_state_basis(make_model(1.0), 3, 10))
    response = [(expressed.C @ np.linalg.matrix_power(expressed.A, k) @ expressed.B).item() for k in range(5)]
    np.testing.assert_allclose(response, 0.9 ** np.arange(5) + 0.5 ** np.arange(5), atol=1e-5)
