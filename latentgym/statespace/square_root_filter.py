"""Exact time-varying gains for a filter with missing samples or an uncertain start.

The state covariance in excess of its steady value is carried as square-root factors, whose rank grows only
with what was missed, until it has decayed. Fitting, batch filtering and the tracker all use these gains.
`gain_kernel` has the equations of one step.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from latentgym.core.validation import Array, Indices, Mask
from latentgym.statespace.gain_kernel import NEGATIVE, POSITIVE, fill_gain_tables

NEGLIGIBLE_STATE_ERROR = 1e-5  # relative to one step's noise; the gain changes by its square
NEGLIGIBLE_OUTPUT_ERROR = 1e-9  # relative to the output's noise; with less, it follows from the other outputs
MAX_TRANSIENT_WORK = 5e8  # a time-varying step costs the cube of the order: this allows 4,000 of them at 50 states
MIN_TRANSIENT_ROWS = 200


class Gains(NamedTuple):
    """Gains on the innovation, as tables whose entry 0 is the steady state.

    Attributes:
        indices: (T,) the entry that each sample uses.
        matrices: (entries, n + m, m) from the innovation to the next state, then to uncorrelated unit residuals. With
            `corrections`, n + m further rows lead to the expected state error and the expected steady innovation.
        log_dets: (entries,) the log determinant of the covariance of the observed outputs.
        covariances: (entries, n, n) the excess covariance, if requested.
    """

    indices: Indices
    matrices: Array
    log_dets: Array
    covariances: Array

    def count_varying_rows(self) -> int:
        """Return the number of samples up to the last one whose gain is not the steady one."""
        return int(np.flatnonzero(self.indices).max(initial=-1)) + 1


class ExcessCovariance(NamedTuple):
    """The state covariance minus its steady value, as P'P - N'N. `plan_gains` updates it in place.

    Attributes:
        factors: (2, n, n), whose leading rows are P and N.
        counts: (4,) the two ranks, the consecutive steps at a constant gain, and the consecutive complete samples.
    """

    factors: Array
    counts: Indices

    @property
    def is_zero(self) -> bool:
        """Whether the filter is at its steady covariance."""
        return not (self.counts[POSITIVE] or self.counts[NEGATIVE])

    @property
    def positive_factor(self) -> Array:
        """P, (rank, n)."""
        return self.factors[POSITIVE, : self.counts[POSITIVE]]

    @property
    def negative_factor(self) -> Array:
        """N, (rank, n)."""
        return self.factors[NEGATIVE, : self.counts[NEGATIVE]]

    def copy(self) -> ExcessCovariance:
        """Return a copy that shares no memory."""
        return ExcessCovariance(self.factors.copy(), self.counts.copy())

    def clear(self) -> None:
        """Set the excess to zero, in place."""
        self.counts[POSITIVE] = 0
        self.counts[NEGATIVE] = 0

    def transform(self, matrix: Array) -> Array:
        """Return the excess covariance (k, k) of `matrix @ x`."""
        positive = matrix @ self.positive_factor.T
        negative = matrix @ self.negative_factor.T
        return np.asarray(positive @ positive.T - negative @ negative.T)

    def compute_variances(self, readout: Array) -> Array:
        """Return the excess variance of each entry of `readout @ x`, for `readout` (..., n)."""
        positive = np.sum((readout @ self.positive_factor.T) ** 2, axis=-1)
        negative = np.sum((readout @ self.negative_factor.T) ** 2, axis=-1)
        variances: Array = positive - negative
        return variances


def make_excess_covariance(positive: Array, negative: Array | None = None) -> ExcessCovariance:
    """Return P'P - N'N for the factors P = `positive` and N = `negative`, each (rank, n)."""
    n = positive.shape[1]
    factors = np.zeros((2, n, n))
    counts = np.zeros(4, dtype=np.int64)
    factors[POSITIVE, : len(positive)] = positive
    counts[POSITIVE] = len(positive)
    if negative is not None:
        factors[NEGATIVE, : len(negative)] = negative
        counts[NEGATIVE] = len(negative)
    return ExcessCovariance(factors, counts)


def count_transient_rows(size: int, work: float) -> int:
    """Return the most time-varying steps after a start or a gap, for `size` states and outputs."""
    return max(int(work / size**3), MIN_TRANSIENT_ROWS)


class GainPlanner:
    """Plans the gains of `(x[t+1], y[t]) = dynamics @ (x[t], u[t]) + noise @ w[t]`, where w is unit white noise.

    Args:
        dynamics: `[A B; C D]`, (n + m, n + p).
        noise: `[K L; L]`, (n + m, m), for a root L of the innovation covariance.
        start: the excess covariance at the first sample of a run.
        corrections: whether the gains also give the expected state error and steady innovation.
        transient_work: the multiplications on consecutive complete samples after which any excess is dropped.
        state_tolerance: a source of error that moves no state by more than this is dropped. It needs a basis in
            which the states are comparable.
    """

    def __init__(
        self,
        dynamics: Array,
        noise: Array,
        start: ExcessCovariance,
        corrections: bool = False,
        transient_work: float = MAX_TRANSIENT_WORK,
        state_tolerance: float = 0.0,
    ) -> None:
        size, m = noise.shape
        n = size - m
        # Each row is one source of error, by its effect on the next state and the outputs.
        effects = np.concatenate((dynamics, noise), axis=1).T
        if corrections:
            effects = np.hstack([effects, np.zeros((len(effects), size))])
            effects[:n, size : size + n] = np.eye(n)
            effects[-m:, size + n :] = noise[n:].T
        self._effects = np.ascontiguousarray(effects)
        self._output_count = m
        noise_std = np.sqrt((noise * noise).sum(axis=1))
        self._negligible = noise_std * np.repeat((NEGLIGIBLE_STATE_ERROR, NEGLIGIBLE_OUTPUT_ERROR), (n, m))
        self._negligible[:n] += state_tolerance
        self._max_transient = count_transient_rows(size, transient_work)
        self.start = start

    @cached_property
    def steady_gains(self) -> Array:
        """Entry 0 of `Gains.matrices`."""
        no_samples = np.zeros((0, self._output_count))
        return np.asarray(self.plan_gains(self.start.copy(), no_samples).matrices[0])

    def plan_gains(
        self,
        excess: ExcessCovariance,
        y: Array,
        input_std: Array | None = None,
        restarts: Mask | None = None,
        covariances: bool = False,
    ) -> Gains:
        """Return the gains for the next samples, and advance `excess` past them.

        Args:
            excess: the excess covariance at the first sample.
            y: (T, m) the outputs. Only their pattern of NaN is read.
            input_std: (T, p) the error of each imputed input. With None or no rows, all inputs are known.
            restarts: (T,) whether a new run begins; by default, none does.
            covariances: whether to fill `Gains.covariances`.
        """
        if input_std is None:
            input_std = np.zeros((0, 0))
        if restarts is None:
            restarts = np.zeros(len(y), dtype=bool)
        gains = self.allocate_gains(len(y), covariances=covariances)
        used = self.fill_gains(gains, excess, np.isnan(y, order="C"), input_std, restarts)
        return Gains(gains.indices, gains.matrices[:used], gains.log_dets[:used], gains.covariances[:used])

    def allocate_gains(self, length: int, *, covariances: bool = False) -> Gains:
        """Return unfilled tables for `length` samples."""
        n = self.start.factors.shape[1]
        entry_count = length + 1
        return Gains(
            np.zeros(length, dtype=np.int64),
            np.empty((entry_count, self._effects.shape[1], self._output_count)),
            np.empty(entry_count),
            np.empty((entry_count if covariances else 0, n, n)),
        )

    def fill_gains(
        self, gains: Gains, excess: ExcessCovariance, missing: Mask, input_std: Array, restarts: Mask
    ) -> int:
        """Run `plan_gains` into existing tables, and return the number of their entries that it used."""
        return fill_gain_tables(
            self._effects,
            self._negligible,
            self._max_transient,
            *self.start,
            *excess,
            missing,
            input_std,
            restarts,
            *gains,
        )
