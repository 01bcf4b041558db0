"""A score test for nonlinearity: whether nonlinear functions of the signals predict the residuals.

Reference: Luukkonen, Saikkonen and Teräsvirta (Biometrika 75, 1988), whose test likewise adds squares and cubes.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from latentgym.core.validation import Array
from latentgym.identification.assessment import Assessment
from latentgym.statespace.missing_inputs import find_last_observed

MAX_CHANNELS = 6  # of each kind; the first ones are tested
MAX_SCORE = 4.0  # standard deviations; a cube would otherwise follow a few extreme samples
MIN_VALUES_PER_TERM = 5
RANK_TOLERANCE = 1e-6  # a term with less independent energy repeats others, as each power of a two-level input does


class NonlinearityTest(NamedTuple):
    """The outcome.

    Attributes:
        p_value: of the hypothesis that the plant is linear. NaN if the record is too short.
        share: the RMS effect of the nonlinear terms beyond chance, relative to that of the inputs and the noise.
    """

    p_value: float
    share: float


def run_nonlinearity_test(assessment: Assessment) -> NonlinearityTest:
    """Test for a curved actuator or sensor, for backlash, and for dynamics that vary with the operating point."""
    linear, nonlinear = _list_terms(assessment)
    jacobian = _compute_jacobian(assessment, linear + nonlinear)
    residuals = assessment.scored_residuals[: len(jacobian)]
    value_count = np.count_nonzero(residuals)
    if value_count < MIN_VALUES_PER_TERM * jacobian.shape[2]:
        return NonlinearityTest(np.nan, np.nan)

    regressors = jacobian.reshape(residuals.size, -1)
    gram = regressors.T @ regressors
    correlations = regressors.T @ residuals.ravel()
    linear_energy, linear_rank = _explain_residuals(gram[: len(linear), : len(linear)], correlations[: len(linear)])
    energy, rank = _explain_residuals(gram, correlations)
    residual_energy = float(np.sum(residuals**2))
    variance = max(residual_energy - energy, 1e-12 * residual_energy) / (value_count - rank)
    statistic, freedom = (energy - linear_energy) / variance, max(rank - linear_rank, 1)

    # The leading terms are the inputs' own effects.
    input_count = min(assessment.dataset.p, MAX_CHANNELS)
    total_energy = gram[:input_count, :input_count].trace() + residual_energy
    share = np.sqrt(max(statistic - freedom, 0.0) * variance / total_energy)
    return NonlinearityTest(float(chdtrc(freedom, max(statistic, 0.0))), float(share))


class _Term(NamedTuple):
    """Adds `left @ signals[t]` to (x[t+1], y[t])."""

    left: Array  # (n + m, k)
    signals: Array  # (T, k)


def _list_terms(assessment: Assessment) -> tuple[list[_Term], list[_Term]]:
    """Return the linear terms, which take up what a change of the model's own parameters would, and the others."""
    model, regressors = assessment.fit.model, assessment.segment.regressors
    n = model.order
    predictions = (regressors @ model.matrix[n:, : -model.m].T)[:, :MAX_CHANNELS].clip(-MAX_SCORE, MAX_SCORE)
    linear, nonlinear = [], []
    for channel in range(min(assessment.dataset.p, MAX_CHANNELS)):
        columns = 1 + n + np.flatnonzero(assessment.fit.taps.channels == channel)
        left, u = model.matrix[:, columns], regressors[:, columns]
        linear.append(_Term(left, u))
        u = u.clip(-MAX_SCORE, MAX_SCORE)
        nonlinear += [_Term(left, signal) for signal in (u**2, u**3, _find_directions(u))]
    for output, y in enumerate(predictions.T[:, :, None]):
        at_sensor, as_innovation = np.eye(n + model.m)[:, [n + output]], model.noise[:, [output]]
        for left in (at_sensor, as_innovation):
            linear += [_Term(left, np.ones(y.shape)), _Term(left, y)]
            nonlinear += [_Term(left, y**2), _Term(left, y**3)]
    return linear, nonlinear


def _find_directions(u: Array) -> Array:
    """Return the sign (T, k) of each signal's latest move. Backlash subtracts a multiple of it."""
    signs = np.sign(np.diff(u, axis=0, prepend=u[:1]))
    signs[0] = -signs[np.abs(signs).argmax(axis=0), np.arange(u.shape[1])]  # as if it had come from the other side
    return find_last_observed(np.where(signs == 0, np.nan, signs))[0]


def _compute_jacobian(assessment: Assessment, terms: list[_Term]) -> Array:
    """Return the change (T, m, terms) of the whitened predictions with each term."""
    left = np.hstack([term.left for term in terms])
    row_count = assessment.count_affordable_rows(left.shape[1])
    jacobian = assessment.compute_sensitivities(left, np.hstack([term.signals[:row_count] for term in terms]))
    widths = np.array([term.left.shape[1] for term in terms])
    return np.add.reduceat(jacobian, np.cumsum(widths) - widths, axis=2)


def _explain_residuals(gram: Array, correlations: Array) -> tuple[float, int]:
    """Return the energy that a regression with these normal equations explains, and its rank."""
    scales = np.sqrt(gram.diagonal()) + 1e-150
    values, vectors = np.linalg.eigh(gram / np.outer(scales, scales))
    is_independent = values > RANK_TOLERANCE
    projections = (correlations / scales) @ vectors[:, is_independent]
    return float(np.sum(projections**2 / values[is_independent])), int(is_independent.sum())
