"""Scores."""

import numpy as np

from latentgym.core.linalg import solve_least_squares
from latentgym.core.validation import Array
from latentgym.statespace.model import InnovationModel


def fit_alignment(states: Array, reference: Array, intercept: bool = True) -> Array:
    """The least-squares map (h + 1, n) from `states` (T, h) to `reference` (T, n); its last row is the offset."""
    mean, target = (states.mean(axis=0), reference.mean(axis=0)) if intercept else (0 * states[0], 0 * reference[0])
    weights = solve_least_squares(states - mean, reference - target)[0].T
    return np.vstack([weights, target - mean @ weights])


def apply_alignment(states: Array, alignment: Array) -> Array:
    return np.asarray(states @ alignment[:-1] + alignment[-1])


def compute_r_squared(reference: Array, estimate: Array) -> Array:
    """Per column (n,); NaN for a column that never moves."""
    spread = ((reference - reference.mean(axis=0)) ** 2).sum(axis=0)
    return np.asarray(1 - ((reference - estimate) ** 2).sum(axis=0) / np.where(spread > 0, spread, np.nan))


def compute_excess_error(predictions: Array, optimal: Array, innovation_cov: Array) -> float:
    """The mean of |yhat - yhat_kalman|², whitened by the true innovation covariance."""
    return float(np.mean(np.sum(whiten_errors(predictions - optimal, innovation_cov) ** 2, axis=1)))


def whiten_errors(errors: Array, innovation_cov: Array) -> Array:
    return np.linalg.solve(np.linalg.cholesky(innovation_cov), errors.T).T


def count_parameters(model: InnovationModel) -> int:
    """Return d = n (2 m + p) + m. An efficient estimator has the excess error d / T."""
    m, p = model.D.shape
    return int(model.order * (2 * m + p) + m)
