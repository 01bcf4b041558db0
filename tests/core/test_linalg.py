import numpy as np
import pytest
import scipy.linalg

from latentgym.core import linalg

ROWS = np.random.default_rng(0).normal(size=(12, 4))


@pytest.mark.parametrize("is_triangular", [False, True])
def test_an_extended_factor_has_the_gram_matrix_of_all_rows(is_triangular):
    added = linalg.compute_triangular_factor(ROWS[6:]) if is_triangular else ROWS[6:]
    R = linalg.extend_triangular_factor(linalg.compute_triangular_factor(ROWS[:6]), added, is_triangular=is_triangular)
    np.testing.assert_allclose(R.T @ R, ROWS.T @ ROWS)


def test_signed_factors_rebuild_an_indefinite_matrix():
    matrix = ROWS[:2].T @ ROWS[:2] - ROWS[2:3].T @ ROWS[2:3]
    positive, negative = linalg.compute_signed_factors(matrix)
    np.testing.assert_allclose(positive.T @ positive - negative.T @ negative, matrix)


def test_a_covariance_root_is_accurate_in_any_units():
    scaled = ROWS[:2] * [1e-8, 1.0, 1e8, 1.0]
    root = linalg.compute_covariance_root(scaled.T @ scaled)
    np.testing.assert_allclose(root @ root.T, scaled.T @ scaled)


def test_the_gramian_matches_scipy():
    F = 0.9 * ROWS[:4] / linalg.compute_spectral_radius(ROWS[:4])
    np.testing.assert_allclose(
        linalg.compute_gramian(F, np.eye(4)), scipy.linalg.solve_discrete_lyapunov(F.T, np.eye(4))
    )
