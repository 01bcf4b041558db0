"""Estimates by which factor each input's gain has changed, where the dynamics have not.

At a constant set point, a load and a change of the gain both move the input to another level. Only the weak
excitation tells them apart. It cannot determine a whole model, but it can determine one number per input.
"""

from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import invert_triangular
from latentgym.core.validation import Array, Indices
from latentgym.online.moments import OnlineMoments

ITERATION_COUNT = 4
PRIOR_STD = 1.0  # of a factor, if the gain has changed
LOAD_LOG_ODDS = 3.0  # the prior odds of a load against a change of the gain
# A drift leaves the present gain twice as far from the first as its average, and is as probable as no drift.
DRIFT_STD_RATIO = 2 * 0.5**0.5


class GainChange(NamedTuple):
    """The `factors` (p,) on the gains, which are 1 unless the samples favour a change; and their relative `std`."""

    factors: Array
    std: Array


def estimate_gain_change(earlier: OnlineMoments, later: OnlineMoments, columns: Indices) -> GainChange:
    """Return the change from `earlier` to `later`, by the regression on `columns`. Their means are ignored."""
    factors, information = _fit_factors(earlier, later, columns)
    changes = factors - 1
    std = np.sqrt(np.linalg.inv(information).diagonal())

    # The log Bayes factor, by Laplace's approximation.
    evidence = (changes @ information @ changes - np.linalg.slogdet(information * PRIOR_STD**2)[1]) / 2
    if evidence > LOAD_LOG_ODDS:
        return GainChange(factors, std / np.abs(factors))
    return GainChange(np.ones(len(factors)), DRIFT_STD_RATIO * np.hypot(changes, std))


def _fit_factors(earlier: OnlineMoments, later: OnlineMoments, columns: Indices) -> tuple[Array, Array]:
    """Return the factors (p,) on the later inputs with which one regression fits both, and their information (p, p).

    These are Gauss-Newton steps with the regression's weights projected out (Kaufman, BIT 15, 1975).
    """
    m = earlier.m
    p = earlier.p
    earlier_rows = earlier.factor[1:, columns[1:]]  # without the first row and column, the rows are centred
    later_rows = later.factor[1:, columns[1:]]
    is_input = earlier.column_channels[columns[1:]] == np.arange(p)[:, None]
    # Entry j is the derivative of the stacked rows with respect to the factor on input j.
    input_rows = np.pad(np.where(is_input[:, None, :], later_rows, 0.0), ((0, 0), (len(earlier_rows), 0), (0, 0)))
    rows = np.vstack([earlier_rows, later_rows])
    scale = np.sqrt(earlier.count + later.count)

    changes = np.zeros(p)
    for _ in range(ITERATION_COUNT):
        Q, R = np.linalg.qr(rows + np.tensordot(changes, input_rows, 1))
        regressors = Q[:, :-m]
        residuals = scale * Q[:, -m:]
        derivatives = input_rows @ (scale * invert_triangular(R)[:, -m:])
        jacobian = (derivatives - regressors @ (regressors.T @ derivatives)).reshape(p, -1)
        information = jacobian @ jacobian.T + np.eye(p) / PRIOR_STD**2
        changes -= np.linalg.solve(information, jacobian @ residuals.ravel() + changes / PRIOR_STD**2)
    return 1 + changes, information
