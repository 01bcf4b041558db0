"""Lagged moments that can be extended by further windows, and summed with weights."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from latentgym.core.linalg import extend_triangular_factor
from latentgym.core.recursion import view_windows
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification import LaggedMoments, filter_through_lags

POLE_COUNT = 3  # each costs as much per sample as a further lag


@dataclass(frozen=True, eq=False)
class OnlineMoments:
    """The triangular factor of the rows of `LaggedMoments`, each extended by the outputs of slow lag filters.

    A row is (1, the `lags` past samples with the newest first, the current sample, the slow lags), where a sample is
    (u, y). The model error is estimated from the slow lags.

    Attributes:
        factor: The upper triangular R, with R'R the weighted sum of the rows' outer products.
        count: The weighted number of rows.
        lags: The number of past samples in a row.
        p: The number of inputs.
        m: The number of outputs.
        redundancy: As in `LaggedMoments`.
        lag_state: The slow lags for the next row, (`POLE_COUNT` (p + m),).
    """

    factor: Array
    count: int
    lags: int
    p: int
    m: int
    redundancy: float
    lag_state: Array

    @cached_property
    def lagged(self) -> LaggedMoments:
        """The moments without the slow lags."""
        size = len(self.factor) - len(self.lag_state)
        factor = np.array(self.factor[:size, :size], order="C")
        return LaggedMoments(factor, self.count, self.lags, self.p, self.redundancy)

    @property
    def column_channels(self) -> Indices:
        """The channel of (u, y) in each column; -1 for the constant."""
        return np.append(-1, np.arange(len(self.factor) - 1) % (self.p + self.m))


def make_empty_moments(lags: int, p: int, m: int, redundancy: float) -> OnlineMoments:
    """Return the moments of no windows, for `p` inputs and `m` outputs."""
    size = 1 + (lags + 1 + POLE_COUNT) * (p + m)
    return OnlineMoments(np.zeros((size, size)), 0, lags, p, m, redundancy, np.zeros(POLE_COUNT * (p + m)))


def add_windows(moments: OnlineMoments, signals: Array, is_usable: Mask) -> OnlineMoments:
    """Return `moments` with the windows of `signals` (lags + T, p + m) for which `is_usable` (T,) holds."""
    lags = moments.lags
    ends = np.flatnonzero(is_usable)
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


def scale_inputs(moments: OnlineMoments, factors: Array) -> OnlineMoments:
    """Return `moments` as if the inputs had been multiplied by `factors` (p,)."""
    scales = np.append(factors, np.ones(moments.m))[moments.column_channels]  # the constant takes an output's 1
    return replace(moments, factor=moments.factor * scales)


def combine_moments(moments: OnlineMoments, resolution: Array, ridge: Array, *others: Array) -> OnlineMoments:
    """Return `moments` with the triangular factors `others`, and with white noise in each channel.

    That noise has the deviation `resolution` (p + m,) in every window, and `ridge` (p + m,) in one.
    """
    channel_std = np.hypot(resolution * moments.count**0.5, ridge)
    noise_factor = np.diag(np.append(0.0, channel_std[moments.column_channels[1:]]))
    factor = moments.factor
    for other in (*others, noise_factor):
        factor = extend_triangular_factor(factor, other, is_triangular=True)
    # The first column is the constant, so its squared norm is the weighted count, which is rounded to an integer.
    count = max(round(factor[0, 0] ** 2), 1)
    return replace(moments, factor=factor * (count**0.5 / abs(factor[0, 0])), count=count)
