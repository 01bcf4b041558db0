"""Lagged moments that take further windows, and add up with weights."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import fdtrc

from latentgym.core.linalg import compute_triangular_factor, extend_triangular_factor, invert_triangular
from latentgym.core.recursion import view_windows
from latentgym.core.validation import Array, Mask
from latentgym.identification import LaggedMoments, filter_through_lags, find_best_history

POLE_COUNT = 3  # each costs as much per sample as a further lag
CHANGE_LEVEL = 1e-3
MIN_WINDOWS_PER_WEIGHT = 4  # with fewer, an autoregression overfits by more than its degrees of freedom
MIN_WEIGHT_CHANGE = 1.3  # a margin for what remains of that


@dataclass(frozen=True, eq=False)
class OnlineMoments:
    """R of the rows of `LaggedMoments`, each followed by the slow lags from which the model error is estimated."""

    factor: Array
    count: int
    lags: int
    p: int
    m: int
    redundancy: float
    lag_state: Array  # those slow lags, for the next window

    @cached_property
    def lagged(self) -> LaggedMoments:
        size = len(self.factor) - len(self.lag_state)
        return LaggedMoments(
            np.array(self.factor[:size, :size], order="C"), self.count, self.lags, self.p, self.redundancy
        )


def make_empty_moments(lags: int, p: int, m: int, redundancy: float) -> OnlineMoments:
    size = 1 + (lags + 1 + POLE_COUNT) * (p + m)
    return OnlineMoments(np.zeros((size, size)), 0, lags, p, m, redundancy, np.zeros(POLE_COUNT * (p + m)))


def add_windows(moments: OnlineMoments, signals: Array, is_usable: Mask) -> OnlineMoments:
    """Return `moments` with the windows of `signals` (lags + T, p + m) for which `is_usable` (T,) holds."""
    lags, ends = moments.lags, np.flatnonzero(is_usable)
    slow, lag_state = filter_through_lags(signals[lags:], moments.lag_state)
    past = view_windows(signals[::-1], lags)[len(signals) - lags - ends]
    rows = np.empty((len(ends), len(moments.factor)), order="F")  # as LAPACK takes it
    np.concatenate((np.ones((len(ends), 1)), past, signals[lags + ends], slow[ends]), axis=1, out=rows)
    return replace(
        moments,
        factor=extend_triangular_factor(moments.factor, rows),
        count=moments.count + len(ends),
        lag_state=lag_state,
    )


def move_mean(moments: OnlineMoments, target: OnlineMoments) -> OnlineMoments:
    """Return `moments` as if a constant had been added to each column, so that its mean is that of `target`."""
    factor = moments.factor.copy(order="K")
    factor[0] = target.factor[0] * factor[0, 0] / target.factor[0, 0]  # this row holds the means
    return replace(moments, factor=factor)


def combine_moments(moments: OnlineMoments, resolution: Array, ridge: Array, *others: Array) -> OnlineMoments:
    """Return `moments` with the triangular factors `others`, and with white noise in each channel.

    That noise has the deviation `resolution` (p + m,) in every window, and `ridge` (p + m,) in one.
    """
    noise, factor = np.hypot(resolution * moments.count**0.5, ridge), moments.factor
    for other in (*others, np.diag(np.append(0.0, np.tile(noise, len(factor) // len(noise))[: len(factor) - 1]))):
        factor = extend_triangular_factor(factor, other, is_triangular=True)
    count = max(round(factor[0, 0] ** 2), 1)
    return replace(moments, factor=factor * (count**0.5 / abs(factor[0, 0])), count=count)


def pool_moments(
    earlier: OnlineMoments, later: OnlineMoments, noise: tuple[Array, Array], feedthrough: Mask
) -> OnlineMoments | None:
    """Return the sum of the moments if one model holds for both, or for both but for an offset; else None."""
    alone = combine_moments(later, *noise)
    for factor in (earlier.factor, move_mean(earlier, alone).factor):
        if not _have_different_dynamics(
            earlier, alone, pooled := combine_moments(later, *noise, factor), feedthrough, noise[0]
        ):
            return pooled
    return None


def _have_different_dynamics(
    earlier: OnlineMoments, later: OnlineMoments, pooled: OnlineMoments, feedthrough: Mask, resolution: Array
) -> bool:
    """Chow's test (Econometrica 28, 1960), on a regression that is too rich to owe its misfit to a low order.

    `pooled` is the sum of the other two. A rise of the noise counts as well.
    """
    m, d, lagged = earlier.m, earlier.p + earlier.m, earlier.lagged
    affordable = int(np.clip(earlier.count // (4 * d) - POLE_COUNT, 1, earlier.lags))
    lags, size = min(2 * find_best_history(lagged.truncate(affordable), resolution), affordable), len(lagged.factor)
    columns = np.r_[: 1 + lags * d, size : len(earlier.factor), size - d + np.flatnonzero(feedthrough), size - m : size]
    roots = [compute_triangular_factor(each.factor[:, columns])[-m:, -m:] for each in (earlier, later, pooled)]
    width = len(columns) - m
    freedom = max(earlier.count - width - m - 1, 1)
    later_squares, pooled_squares = (np.sum((root @ invert_triangular(roots[0])) ** 2) * freedom for root in roots[1:])
    tests = [(pooled_squares - m * freedom, later.count)]  # do the earlier samples predict the later ones?
    if later.count > MIN_WINDOWS_PER_WEIGHT * width:  # do the later ones have other weights?
        tests.append(((pooled_squares - m * freedom - later_squares) / MIN_WEIGHT_CHANGE, width))
    return any(fdtrc(m * count, m * freedom, squares / (m * count)) < CHANGE_LEVEL for squares, count in tests)
