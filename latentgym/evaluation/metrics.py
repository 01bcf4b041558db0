"""Error metrics for predictions and states, and the linear alignment of two state bases."""

import numpy as np

from latentgym.core.linalg import solve_least_squares
from latentgym.core.validation import Array
from latentgym.statespace.model import InnovationModel


def fit_alignment(states: Array, reference: Array, *, intercept: bool = True) -> Array:
    """Return the least-squares map (h + 1, n) from `states` (T, h) to `reference` (T, n). Row h is the offset."""
    state_mean = states.mean(axis=0) if intercept else np.zeros(states.shape[1])
    reference_mean = reference.mean(axis=0) if intercept else np.zeros(reference.shape[1])
    weights = solve_least_squares(states - state_mean, reference - reference_mean)[0].T
    offset = reference_mean - state_mean @ weights
    return np.vstack([weights, offset])


def apply_alignment(states: Array, alignment: Array) -> Array:
    """Return `states` (T, h) in the reference basis, (T, n), given the `alignment` from `fit_alignment`."""
    return np.asarray(states @ alignment[:-1] + alignment[-1])


def compute_r_squared(reference: Array, estimate: Array) -> Array:
    """Return the R² (n,) of each column of `estimate` (T, n). It is NaN where `reference` is constant."""
    total_squares = ((reference - reference.mean(axis=0)) ** 2).sum(axis=0)
    residual_squares = ((reference - estimate) ** 2).sum(axis=0)
    return np.asarray(1 - residual_squares / np.where(total_squares > 0, total_squares, np.nan))


def compute_mean_squared_norm(errors: Array) -> float:
    """Return the mean over the rows of `errors` (T, n) of their squared Euclidean norm."""
    return float(np.mean(np.sum(errors**2, axis=1)))


def compute_excess_error(predictions: Array, optimal: Array, innovation_cov: Array) -> float:
    """Return the mean squared distance of `predictions` from `optimal` (T, m), whitened by `innovation_cov`."""
    return compute_mean_squared_norm(whiten_errors(predictions - optimal, innovation_cov))


def whiten_errors(errors: Array, innovation_cov: Array) -> Array:
    """Return L⁻¹ e for each row e of `errors` (T, m), where L L' = `innovation_cov` (m, m)."""
    return np.linalg.solve(np.linalg.cholesky(innovation_cov), errors.T).T


def count_parameters(model: InnovationModel) -> int:
    """Return d = n (2 m + p) + m. An efficient estimator has the excess error d / T."""
    output_count, input_count = model.D.shape
    return int(model.order * (2 * output_count + input_count) + output_count)
