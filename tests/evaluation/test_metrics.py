import numpy as np
import pytest
from scipy.spatial.distance import mahalanobis

from latentgym.evaluation.metrics import apply_alignment, compute_excess_error, compute_r_squared, fit_alignment


def test_the_alignment_recovers_an_affine_map():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(50, 3))
    expected = rng.normal(size=(4, 2))
    reference = states @ expected[:3] + expected[3]
    np.testing.assert_allclose(fit_alignment(states, reference), expected)
    np.testing.assert_allclose(apply_alignment(states, expected), reference)
    assert not fit_alignment(states, reference, intercept=False)[-1].any()


def test_r_squared_is_nan_for_a_constant_column():
    reference = np.array([[-1.0, 2.0], [1.0, 2.0]])
    np.testing.assert_allclose(compute_r_squared(reference, reference / 2), [0.75, np.nan])


def test_the_excess_error_is_the_mean_squared_mahalanobis_distance():
    predictions, optimal = np.random.default_rng(0).normal(size=(2, 20, 2))
    covariance = np.array([[2.0, 0.5], [0.5, 1.0]])
    distances = [mahalanobis(*pair, np.linalg.inv(covariance)) for pair in zip(predictions, optimal, strict=True)]
    assert compute_excess_error(predictions, optimal, covariance) == pytest.approx(np.mean(np.square(distances)))
