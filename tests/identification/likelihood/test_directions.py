import numpy as np
import pytest

from latentgym.identification.likelihood.directions import make_directions


@pytest.fixture
def directions(model):
    return make_directions(model, np.random.default_rng(1).standard_normal((20, 5)), free_covariance=False)


def test_there_is_one_direction_per_parameter(model, directions):
    assert directions.size == model.parameter_count == 3 * (2 * 2 + 1) + 2 + 2


def test_no_direction_is_a_change_of_basis(model, directions):
    left, right = directions.flatten()
    changes = [np.outer(left[:, index], right[:, index]).ravel() for index in range(directions.size)]
    for generator in np.eye(9).reshape(9, 3, 3):
        change = np.zeros(model.matrix.shape)
        change[:3] += generator @ model.matrix[:3]
        change[:, 1:4] -= model.matrix[:, 1:4] @ generator
        changes.append(change.ravel())
    assert np.linalg.matrix_rank(changes) == directions.size + 9


def test_the_projection_is_the_adjoint_of_a_step(model, directions):
    rng = np.random.default_rng(2)
    step = rng.standard_normal(directions.size)
    gradient = rng.standard_normal(model.matrix.shape)
    change = directions.apply_step(step).matrix - model.matrix
    assert directions.project_gradient(gradient) @ step == pytest.approx(np.vdot(gradient, change))
