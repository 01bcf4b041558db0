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
        earlier, later: from before and after an alarm.
        noise: the last arguments of `combine_moments`.
        feedthrough: (p,) the inputs that act within the sample.
    """
    alone = combine_moments(later, *noise)
    columns = _select_columns(earlier, feedthrough, noise[0])
    for each in (earlier, move_mean(earlier, alone)):
        pooled = combine_moments(later, *noise, each.factor)
        if not _have_different_dynamics(earlier, alone, pooled, columns):
            return Pooling(each, pooled)
    return Pooling(earlier, None)


def pool_at_set_point(
    earlier: OnlineMoments, later: OnlineMoments, noise: tuple[Array, Array], feedthrough: Mask
) -> Pooling:
    """Like `pool_moments`, but the inputs' gains may differ too. The means of `later` are taken for loads."""
    alone = combine_moments(later, *noise)
    columns = _select_columns(earlier, feedthrough, noise[0])
    change = estimate_gain_change(earlier, alone, columns)
    adjusted = move_mean(scale_inputs(earlier, 1 / change.factors), alone)
    pooled = combine_moments(later, *noise, adjusted.factor)
    if _have_different_dynamics(adjusted, alone, pooled, columns):
        return Pooling(adjusted, None)
    return Pooling(adjusted, pooled, change.std)


def _select_columns(moments: OnlineMoments, feedthrough: Mask, resolution: Array) -> Indices:
    """Return the columns of a regression that is too rich to owe its misfit to a low order. The outputs are last."""
    width = moments.p + moments.m
    affordable = int(np.clip(moments.count // (4 * width) - POLE_COUNT, 1, moments.lags))
    lags = min(2 * find_best_history(moments.lagged.truncate(affordable), resolution), affordable)
    slow_start = len(moments.lagged.factor)
    current_inputs = slow_start - width + np.flatnonzero(feedthrough)
    outputs = np.arange(slow_start - moments.m, slow_start)
    past = np.arange(1 + lags * width)
    return np.concatenate([past, np.arange(slow_start, len(moments.factor)), current_inputs, outputs])


def _compute_residual_root(moments: OnlineMoments, columns: Indices) -> Array:
    return compute_triangular_factor(moments.factor[:, columns])[-moments.m :, -moments.m :]


def _have_different_dynamics(
    earlier: OnlineMoments, later: OnlineMoments, pooled: OnlineMoments, columns: Indices
) -> bool:
    """Chow's test (Econometrica 28, 1960). `pooled` is the sum of the other two. A rise of the noise counts as well."""
    m = earlier.m
    regressor_count = len(columns) - m
    freedom = max(earlier.count - regressor_count - m - 1, 1)
    whitening = invert_triangular(_compute_residual_root(earlier, columns)) * freedom**0.5
    later_squares = np.sum((_compute_residual_root(later, columns) @ whitening) ** 2)
    added_squares = np.sum((_compute_residual_root(pooled, columns) @ whitening) ** 2) - m * freedom

    tests = [(added_squares, later.count)]  # do the earlier samples predict the later ones?
    if later.count > MIN_WINDOWS_PER_WEIGHT * regressor_count:  # do the later ones have other weights?
        tests.append(((added_squares - later_squares) / MIN_WEIGHT_CHANGE, regressor_count))
    return any(fdtrc(m * count, m * freedom, squares / (m * count)) < CHANGE_LEVEL for squares, count in tests)
