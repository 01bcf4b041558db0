"""Linear regression under a Gaussian prior whose level and decay maximise the marginal likelihood.

The weights of each block of lags have the prior variance `noise_variance * exp(level - decay * lag)`: the diagonal
kernel of Chen, Ohlsson and Ljung (Automatica 48, 2012). A block that tells nothing gets a low level and drops out,
and the decay does the work of a choice of order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import extend_triangular_factor, invert_triangular
from latentgym.core.validation import Array

INITIAL_HYPERPARAMETERS = (1.0, 3.0)  # each level and decay; also the mean of their own weak prior
HYPERPRIOR_PRECISIONS = (0.05, 0.5)  # a short record says little about a decay
DECAY_LAGS = 4.0  # the decay is per this many lags, which gives it the scale of the level
MAX_LOG_VARIANCE = 60.0
MAX_ITERATIONS = 25
MAX_STEP = 4.0  # in any hyperparameter
STEP_FRACTIONS = (1.0, 0.4, 0.1)
TOLERANCE = 0.2  # of -2 log marginal likelihood
MIN_SIGNAL_TO_NOISE = 1e-5  # a regressor whose prior effect is smaller is left out of the factorisation


class Posterior(NamedTuple):
    """The regression at the best prior.

    Attributes:
        weights: (k,) the posterior mean.
        hyperparameters: the level and the decay of each block.
        parameter_count: the effective number of weights, which is the trace of the hat matrix.
    """

    weights: Array
    hyperparameters: Array
    parameter_count: float


class _Solution(NamedTuple):
    """The regression on the `active` regressors, each scaled by its prior deviation."""

    cost: float
    active: Array
    deviations: Array
    factor: Array


def maximize_evidence(
    factor: Array, row_count: int, block_sizes: Sequence[int], start: Array | None = None
) -> Posterior:
    """Return the posterior at the hyperparameters that Fisher scoring finds.

    Args:
        factor: (k + 1, k + 1) the triangular factor of the rows (regressors, target). Its Gram matrix is never
            formed, as that would lose half the digits on nearly noise-free data.
        row_count: the number of those rows.
        block_sizes: the number of regressors in each block, in order of lag. They sum to k.
        start: hyperparameters to start from, such as those of fewer rows.
    """
    design = _make_design(block_sizes)
    initial = np.tile(INITIAL_HYPERPARAMETERS, len(block_sizes))
    precisions = np.tile(HYPERPRIOR_PRECISIONS, len(block_sizes))
    column_norms = np.linalg.norm(factor[:, :-1], axis=0)

    def solve(hyperparameters: Array) -> _Solution:
        deviations = np.exp((design @ hyperparameters).clip(-MAX_LOG_VARIANCE, MAX_LOG_VARIANCE) / 2)
        active = np.flatnonzero((deviations * column_norms) ** 2 > MIN_SIGNAL_TO_NOISE)
        rows = factor[:, np.append(active, -1)] * np.append(deviations[active], 1.0)
        prior_rows = np.diag(np.append(np.ones(len(active)), 1e-150))
        regularized = extend_triangular_factor(prior_rows, rows)
        log_pivots = np.log(np.abs(regularized.diagonal()))
        cost = 2 * (row_count * log_pivots[-1] + log_pivots[:-1].sum())
        cost += precisions @ (hyperparameters - initial) ** 2
        return _Solution(float(cost), active, deviations[active], regularized)

    hyperparameters = initial if start is None else start
    solution = solve(hyperparameters)
    for _ in range(MAX_ITERATIONS):
        step = _compute_scoring_step(
            solution, design[solution.active], hyperparameters - initial, precisions, row_count
        )
        for fraction in STEP_FRACTIONS:
            trial = solve(hyperparameters + fraction * step)
            if trial.cost < solution.cost:
                break
        else:
            break
        decrease = solution.cost - trial.cost
        hyperparameters = hyperparameters + fraction * step
        solution = trial
        if decrease < TOLERANCE:
            break

    scaled_weights, hat = _compute_posterior(solution.factor)
    weights = np.zeros(len(design))
    weights[solution.active] = solution.deviations * scaled_weights
    return Posterior(weights, hyperparameters, float(hat.trace()))


def _make_design(block_sizes: Sequence[int]) -> Array:
    """Return the matrix (k, 2 blocks) from the hyperparameters to the log prior variances."""
    blocks = np.repeat(np.arange(len(block_sizes)), block_sizes)
    lags = np.concatenate([np.arange(size) for size in block_sizes])
    design = np.zeros((len(blocks), len(block_sizes), 2))
    design[np.arange(len(blocks)), blocks] = np.column_stack([np.ones(len(lags)), -lags / DECAY_LAGS])
    return design.reshape(len(blocks), -1)


def _compute_posterior(factor: Array) -> tuple[Array, Array]:
    """Return the mean of the scaled weights, and the identity minus their covariance."""
    inverse = invert_triangular(factor[:-1, :-1]) if len(factor) > 1 else np.zeros((0, 0))
    return inverse @ factor[:-1, -1], np.eye(len(inverse)) - inverse @ inverse.T


def _compute_scoring_step(
    solution: _Solution, design: Array, offsets: Array, precisions: Array, row_count: int
) -> Array:
    """Return the Newton step on the cost, with the mean of the expected and the average information as its Hessian."""
    weights, hat = _compute_posterior(solution.factor)
    noise_variance = solution.factor[-1, -1] ** 2 / row_count
    gradient = design.T @ (hat.diagonal() - weights**2 / noise_variance)
    gradient += 2 * precisions * offsets
    # The expected Hessian alone is far too flat where a prior variance is too small for the data.
    information = hat * (hat + np.outer(weights, weights) / noise_variance) / 2
    hessian = design.T @ information @ design + np.diag(2 * precisions)
    step = -np.linalg.solve(hessian, gradient)
    return np.asarray(step * MAX_STEP / max(np.abs(step).max(), MAX_STEP))
