"""Compares the moments from before and after an alarm, and adds them up if one model holds for both."""

from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from latentgym.core.linalg import compute_triangular_factor, invert_triangular
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification import find_best_history
from latentgym.online.gain_change import estimate_gain_change
from latentgym.online.moments import POLE_COUNT, OnlineMoments, combine_moments, move_mean, scale_inputs

CHANGE_LEVEL = 1e-3
MIN_WINDOWS_PER_WEIGHT = 4  # with fewer, an autoregression overfits by more than its degrees of freedom
MIN_WEIGHT_CHANGE = 1.3  # a margin for what remains of that


class Pooling(NamedTuple):
    """The comparison of earlier with later moments.

    Attributes:
        earlier: adjusted to the offset or the gain of the later ones.
        pooled: the sum of both, or None if their dynamics differ.
        gain_std: (p,) the relative error of each input's gain that the sum does not show, if any.
    """

    earlier: OnlineMoments
    pooled: OnlineMoments | None
    gain_std: Array | None = None


def pool_moments(
    earlier: OnlineMoments, later: OnlineMoments, noise: tuple[Array, Array], feedthrough: Mask
) -> Pooling:
    """Return the sum of the moments if one model holds for both, or for both but for an offset.

    Args:
        earlier: The moments from before an alarm.
        later: The moments from after it.
        noise: The `resolution` and `ridge` of `combine_moments`.
        feedthrough: The inputs (p,) that act within the sample.
    """
    regularized = combine_moments(later, *noise)
    columns = _select_columns(earlier, feedthrough, noise[0])
    for candidate in (earlier, move_mean(earlier, regularized)):
        pooled = combine_moments(later, *noise, candidate.factor)
        if not _have_different_dynamics(earlier, regularized, pooled, columns):
            return Pooling(candidate, pooled)
    return Pooling(earlier, None)


def pool_at_set_point(
    earlier: OnlineMoments, later: OnlineMoments, noise: tuple[Array, Array], feedthrough: Mask
) -> Pooling:
    """Return `pool_moments` where the inputs' gains may differ too. The means of `later` are treated as loads."""
    regularized = combine_moments(later, *noise)
    columns = _select_columns(earlier, feedthrough, noise[0])
    change = estimate_gain_change(earlier, regularized, columns)
    adjusted = move_mean(scale_inputs(earlier, 1 / change.factors), regularized)
    pooled = combine_moments(later, *noise, adjusted.factor)
    if _have_different_dynamics(adjusted, regularized, pooled, columns):
        return Pooling(adjusted, None)
    return Pooling(adjusted, pooled, change.std)


def _select_columns(moments: OnlineMoments, feedthrough: Mask, resolution: Array) -> Indices:
    """Return the columns of a regression with enough lags that truncation causes no misfit. The outputs are last."""
    width = moments.p + moments.m
    max_lags = int(np.clip(moments.count // (4 * width) - POLE_COUNT, 1, moments.lags))
    lags = min(2 * find_best_history(moments.lagged.truncate(max_lags), resolution), max_lags)
    slow_start = len(moments.lagged.factor)
    current_inputs = slow_start - width + np.flatnonzero(feedthrough)
    outputs = np.arange(slow_start - moments.m, slow_start)
    past = np.arange(1 + lags * width)
    return np.concatenate([past, np.arange(slow_start, len(moments.factor)), current_inputs, outputs])


def _compute_residual_root(moments: OnlineMoments, columns: Indices) -> Array:
    """Return the triangular root (m, m) of the residual sum of squares of the regression on `columns`."""
    return compute_triangular_factor(moments.factor[:, columns])[-moments.m :, -moments.m :]


def _have_different_dynamics(
    earlier: OnlineMoments, later: OnlineMoments, pooled: OnlineMoments, columns: Indices
) -> bool:
    """Return whether Chow's tests (Econometrica 28, 1960) reject one regression for `earlier` and `later`.

    `pooled` is the sum of those two. An increase of the noise also counts as a difference.
    """
    m = earlier.m
    regressor_count = len(columns) - m
    residual_dof = max(earlier.count - regressor_count - m - 1, 1)
    whitening = invert_triangular(_compute_residual_root(earlier, columns)) * residual_dof**0.5
    later_squares = np.sum((_compute_residual_root(later, columns) @ whitening) ** 2)
    added_squares = np.sum((_compute_residual_root(pooled, columns) @ whitening) ** 2) - m * residual_dof

    tests = [(added_squares, later.count)]  # the predictive test
    if later.count > MIN_WINDOWS_PER_WEIGHT * regressor_count:  # the test for equal weights
        tests.append(((added_squares - later_squares) / MIN_WEIGHT_CHANGE, regressor_count))
    p_values = [fdtrc(m * dof, m * residual_dof, squares / (m * dof)) for squares, dof in tests]
    return any(p_value < CHANGE_LEVEL for p_value in p_values)
