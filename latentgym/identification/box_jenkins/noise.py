"""The noise model of one output: an autoregression on recent and on slow lags, reduced to a low order."""

from dataclasses import dataclass
from functools import cached_property
from math import log

import numpy as np

from latentgym.core.linalg import (
    compute_cholesky,
    compute_gramian,
    compute_triangular_factor,
    invert_triangular,
    solve_least_squares,
    solve_upper,
)
from latentgym.core.recursion import propagate_ranges
from latentgym.core.validation import Array, Indices
from latentgym.identification.box_jenkins.filters import filter_rows
from latentgym.identification.data.dataset import fill_ranges

DEFAULT_LAGS = 6
MAX_TIME_CONSTANT_SHARE = 1 / 30  # of the record, for the slowest lag
SKIPPED_ROWS = 4  # of each run, in which the predictor has too little past
FIRST_POLE = 0.9
FIRST_VARIANCE = 1e-3  # of the output's
MIN_VARIANCE = 1e-14


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """The predictor x[t+1] = F x[t] + K (v[t] - mean), which expects v[t] = mean + bias + C x[t].

    Attributes:
        variance: of its errors.
        cost: their -2 log-likelihood, up to a constant.
        score: that plus BIC's penalty, for a pole and a weight per state; lower is better.
    """

    F: Array
    K: Array
    C: Array
    mean: float = 0.0
    bias: float = 0.0
    variance: float = 1.0
    cost: float = 0.0
    score: float = 0.0

    @property
    def order(self) -> int:
        """The number of states."""
        return len(self.F)

    @cached_property
    def _polynomials(self) -> tuple[Array, Array]:
        """The numerator and the denominator of the filter from v to its prediction error, without their leading 1."""
        return np.poly(self.F + np.outer(self.K, self.C))[1:].real.copy(), np.poly(self.F)[1:].real.copy()

    def whiten(self, rows: Array, bounds: Indices) -> Array:
        """Return each of `rows` (k, T) less its prediction, from a zero state at each of `bounds`."""
        if not self.order:
            return rows
        whitened = np.empty(rows.shape)
        filter_rows(np.ascontiguousarray(rows), bounds, *self._polynomials, whitened)
        return whitened

    def compute_free_responses(self, bounds: Indices) -> Array:
        """Return (order, T): the predictions that each unit state at the start of a run would cause."""
        responses = np.zeros((bounds[-1], self.order))
        starts = np.tile(self.C, (len(bounds) - 1, 1))
        propagate_ranges(np.ascontiguousarray(self.F.T), responses, bounds[:-1], bounds[1:], starts)
        return np.where(np.abs(responses.T) > 1e-100, responses.T, 0.0)


def make_first_noise_model() -> NoiseModel:
    """Return the model of a random walk under white noise. Until a plant is known, it guards against drift."""
    return NoiseModel(np.array([[FIRST_POLE]]), np.array([1 - FIRST_POLE]), np.ones(1), variance=FIRST_VARIANCE)


def fit_noise_models(noise: Array, bounds: Indices, lags: int | None, max_order: int | None = None) -> list[NoiseModel]:
    """Return the models of `noise` (T,) of order 0, 1, 2 and so on.

    Args:
        noise: the output less the plant's response, in the measured rows.
        bounds: the first row of each run, and then the end.
        lags: the number of recent samples in the autoregression, beside its slow lags.
        max_order: the highest order to return. By default the list ends once no higher order can score better.
    """
    mean = float(noise.mean())
    centered = noise - mean
    is_scored = ~fill_ranges(len(noise), bounds[:-1], bounds[:-1] + min(SKIPPED_ROWS, np.diff(bounds).max() // 4))
    count = int(is_scored.sum())
    state_penalty = 2 * log(count)

    def factorize(F: Array, K: Array) -> Array:
        """Return the triangular factor of (1, the predictor's state, the noise)."""
        states = np.outer(centered, K)
        at_rest = np.outer(centered[bounds[:-1].clip(max=len(noise) - 1)], np.linalg.solve(np.eye(len(F)) - F, K))
        propagate_ranges(F, states, bounds[:-1], bounds[1:], at_rest)
        columns = np.empty((len(F) + 2, count))
        columns[0], columns[1:-1], columns[-1] = 1.0, states[is_scored].T, centered[is_scored]
        return compute_triangular_factor(columns.T)

    def fit_readout(F: Array, K: Array) -> NoiseModel:
        R = factorize(F, K)
        R[np.diag_indices(len(R))] += np.copysign(np.sqrt(MIN_VARIANCE * count), R.diagonal())
        weights = solve_upper(R[:-1, :-1], R[:-1, -1])
        variance = R[-1, -1] ** 2 / count
        cost = count * log(variance)
        return NoiseModel(F, K, weights[1:].copy(), mean, weights[0], variance, cost, cost + state_penalty * len(F))

    F, K = _make_lag_network(DEFAULT_LAGS if lags is None else lags, MAX_TIME_CONSTANT_SHARE * len(noise))
    factor = factorize(F, K)
    weights = solve_least_squares(factor[:, :-1], factor[:, -1], 1e-9)[0]
    lowest_cost = count * log(np.sum((factor @ np.append(weights, -1.0)) ** 2) / count + MIN_VARIANCE)
    F, K = _balance_predictor(F, K, weights[1:], factor[1:, 1:-1])

    models: list[NoiseModel] = []
    for order in range(len(F) + 1 if max_order is None else min(len(F), max_order) + 1):
        best_score = min((model.score for model in models), default=np.inf)
        if max_order is None and best_score < lowest_cost + state_penalty * order:
            break
        models.append(fit_readout(F[:order, :order].copy(), K[:order].copy()))
    return models


def _make_lag_network(lags: int, max_time_constant: float) -> tuple[Array, Array]:
    """Return F and K of orthonormal lags (Takenaka and Malmquist): pure delays, then time constants that double."""
    first = max(lags / 4, 1.5)
    time_constants = first * 2.0 ** np.arange(int(np.log2(max(max_time_constant / first, 1))) + 1)
    poles = np.append(np.zeros(lags), np.exp(-1 / time_constants))
    signals = np.eye(len(poles) + 1)  # the states, and then the input
    passed = signals[-1]  # what the earlier all-pass sections hand on
    rows = []
    for state, pole in zip(signals, poles, strict=False):
        gain = np.sqrt(1 - pole**2)
        rows.append(pole * state + gain * passed)
        passed = gain * state - pole * passed
    network = np.array(rows)
    return network[:, :-1].copy(), network[:, -1].copy()


def _balance_predictor(F: Array, K: Array, C: Array, states: Array) -> tuple[Array, Array]:
    """Return F and K in the basis whose leading states matter most, given rows `states` with the states' covariance.

    That basis is output-normal, so each truncation is stable.
    """
    gramian = compute_gramian(F, np.outer(C, C))
    root = compute_cholesky(gramian + (1e-13 * gramian.trace() + 1e-100) * np.eye(len(F)))
    axes = np.linalg.svd(states @ root.T)[2]
    forward = axes @ root
    return forward @ F @ invert_triangular(root) @ axes.T, forward @ K
