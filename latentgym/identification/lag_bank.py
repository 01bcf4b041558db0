"""A linear regression on the inputs passed through first-order lags of geometrically spaced time constants.

It needs no start and no stability constraint, so it finds dead time and slow dynamics globally. An
autoregressive filter on its residuals (Cochrane and Orcutt, 1949) keeps drift from biasing it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy import fft

from latentgym.core.linalg import compute_cholesky, replace_zero_scales, solve_least_squares, solve_upper
from latentgym.core.recursion import propagate_batch, view_windows
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification.data.dataset import Dataset, fill_ranges
from latentgym.identification.plant import Plant

MAX_ROWS = 20_000
MAX_REGRESSION_WORK = 2e8  # rows x outputs x regressors²
MIN_TIME_CONSTANT = 0.4
TIME_CONSTANT_RATIO = 2.0  # neighbours this close give any time constant between them within 1%
MIN_TIME_CONSTANTS_PER_RUN = 6
NOISE_LAGS = 12
PRIOR_STD = 3.0  # of each lag's contribution, relative to the output's


class BankFit(NamedTuple):
    weights: Array  # (m, p, lags)
    D: Array  # (m, p)
    noise_filters: Array  # (m, taps): each whitens one output's residuals
    filtered: list[Array]  # per output: the undelayed regressors, then the target, after its filter
    whitened_residuals: Array  # (m, N), 0 in rows that are not used
    costs: Array  # (m,): -2 log-likelihood


@dataclass(frozen=True, eq=False)
class LagBank:
    poles: Array  # (lags,)
    responses: Array  # (p, lags, N): each input through each lag; before its first sample, an input is constant
    u: Array  # (N, p)
    trends: Array  # (k, N): offset, ramp and initial transients
    used: Mask  # (N,)
    feedthrough: Mask

    def fit(self, y: Array, delays: Indices, noise_filters: Array | None = None) -> BankFit:
        """Regress `y` (N, m) after `noise_filters`, or as it is."""
        noise_filters = np.ones((y.shape[1], 1)) if noise_filters is None else noise_filters
        filtered = [
            apply_filter(taps, np.vstack([self.regressors, target]))
            for taps, target in zip(noise_filters, np.nan_to_num(y.T), strict=True)
        ]
        return self._solve(noise_filters, filtered, delays)

    def change_delays(self, fit: BankFit, delays: Indices) -> BankFit:
        return self._solve(fit.noise_filters, fit.filtered, delays)

    def refit(self, y: Array, delays: Indices, fit: BankFit) -> BankFit:
        """Regress again, with the noise filters that whiten the output error of `fit` at `delays`."""
        weights = fit.weights.reshape(len(fit.D), -1)
        errors = (
            np.nan_to_num(y.T) - weights @ self._delay(self.regressors, delays)[: weights.shape[1]] - fit.D @ self.u.T
        )
        lags, filters = min(NOISE_LAGS, max(int(self.used.sum()) // 20, 1)), []
        for error in errors:
            windows = view_windows(np.pad(error, (lags, 0))[:, None], lags + 1)[self.used]
            regressors = np.column_stack([windows[:, :-1], self.trends[:2].T[self.used]])
            filters.append(np.append(1.0, -solve_least_squares(regressors, windows[:, -1])[0][lags - 1 :: -1]))
        return self.fit(y, delays, np.array(filters))

    @cached_property
    def regressors(self) -> Array:
        return np.vstack([*self.responses, self.u.T[self.feedthrough], self.trends])

    @cached_property
    def _prior_weights(self) -> Array:
        return np.asarray(np.append(replace_zero_scales(np.mean(self.regressors**2, axis=1)), 0.0) / PRIOR_STD**2)

    def _delay(self, rows: Array, delays: Indices) -> Array:
        delayed = rows.copy()
        for channel in np.flatnonzero(delays):
            block = slice(channel * len(self.poles), (channel + 1) * len(self.poles))
            delayed[block, : delays[channel]], delayed[block, delays[channel] :] = 0.0, rows[block, : -delays[channel]]
        return delayed

    def _solve(self, noise_filters: Array, filtered: list[Array], delays: Indices) -> BankFit:
        m, p, count = len(filtered), len(delays), int(self.used.sum())
        coefficients, residuals, costs = np.empty((m, len(self.regressors))), np.empty((m, len(self.u))), np.empty(m)
        for output in range(m):
            rows = self._delay(filtered[output], delays)
            rows *= self.used
            gram = rows @ rows.T
            gram += np.diag(1e-12 * gram.diagonal() + 1e-300)
            variance = compute_cholesky(gram)[-1, -1] ** 2 / count
            R = compute_cholesky(gram + np.diag(variance * self._prior_weights))
            coefficients[output] = solve_upper(R[:-1, :-1], R[:-1, -1])
            residuals[output], costs[output] = (
                rows[-1] - coefficients[output] @ rows[:-1],
                2 * count * np.log(R[-1, -1]),
            )
        size, D = p * len(self.poles), np.zeros((m, p))
        D[:, self.feedthrough] = coefficients[:, size : size + self.feedthrough.sum()]
        return BankFit(coefficients[:, :size].reshape(m, p, -1), D, noise_filters, filtered, residuals, costs)

    def get_plant(self, fit: BankFit) -> Plant:
        p, lags = self.responses.shape[:2]
        B = np.kron(np.eye(p, 1 + p, 1), 1 - self.poles[:, None])
        return Plant(np.diag(np.tile(self.poles, p)), B, fit.weights.reshape(len(fit.D), p * lags), fit.D)

    def scan_delays(self, fit: BankFit, delays: Indices, channel: int, max_delay: int) -> Array:
        """Return (m, max_delay + 1): the gain in -2 log-likelihood from the best single lag of one input, at each
        delay, over no effect of that input."""
        length, count = len(self.u), int(self.used.sum())
        size = fft.next_fast_len(length + max_delay, real=True)
        gains, used_spectrum = np.empty((len(fit.D), max_delay + 1)), fft.rfft(self.used.astype(float), size)

        def correlate(spectrum: Array, rows: Array) -> Array:
            return np.asarray(fft.irfft(spectrum * rows, size)[:, : max_delay + 1])

        for output, rows in enumerate(fit.filtered):
            responses = rows[channel * len(self.poles) : (channel + 1) * len(self.poles)]
            current = np.pad(fit.weights[output, channel] @ responses, (delays[channel], 0))[:length]
            target = (fit.whitened_residuals[output] + current) * self.used
            target -= target.sum() / count * self.used
            spectra = fft.rfft(responses, size).conj()
            energy = correlate(used_spectrum, fft.rfft(responses**2, size).conj())
            variance = energy - correlate(used_spectrum, spectra) ** 2 / count + 1e-9 * energy.max() + 1e-300
            share = (correlate(fft.rfft(target, size), spectra) ** 2 / variance).max(axis=0) / (
                target @ target + 1e-300
            )
            gains[output] = -count * np.log1p(-share.clip(max=1 - 1e-12))
        return gains


def apply_filter(taps: Array, rows: Array) -> Array:
    """Return each row of `rows` (k, N) after the FIR filter `taps`."""
    return rows if len(taps) == 1 else np.array([np.convolve(row, taps)[: len(row)] for row in rows])


def make_lag_bank(dataset: Dataset, feedthrough: Mask, max_time_constant: float = np.inf) -> LagBank | None:
    """Return the bank on the first rows of `dataset`, whose inputs must have no gaps; None if they are too few."""
    longest = min(int((dataset.run_stops - dataset.run_starts).max()), MAX_ROWS)
    ratio = max(min(longest / MIN_TIME_CONSTANTS_PER_RUN, max_time_constant) / MIN_TIME_CONSTANT, 2.0)
    time_constants = MIN_TIME_CONSTANT * TIME_CONSTANT_RATIO ** np.arange(np.log(ratio) / np.log(TIME_CONSTANT_RATIO))
    time_constants *= ratio * MIN_TIME_CONSTANT / time_constants[-1]
    poles = np.append(0.0, np.exp(-1 / time_constants))
    affordable = int(MAX_REGRESSION_WORK / dataset.m / (dataset.p * len(poles)) ** 2)
    dataset = dataset.take_head(min(MAX_ROWS, max(affordable, 5000)))
    length = len(dataset)
    states = np.zeros((length, len(poles), dataset.p))
    states[1:] = (1 - poles[:, None]) * (dataset.u[:-1, None] - dataset.u[0])
    propagate_batch(np.diag(poles), states)
    responses = np.ascontiguousarray(states.transpose(2, 1, 0))
    age = np.arange(length) - np.repeat(dataset.run_starts, dataset.run_stops - dataset.run_starts)
    trends = np.vstack([np.ones(length), np.arange(length) / length, np.exp(-age / time_constants[2::2, None])])
    starts = np.flatnonzero(dataset.restarts | np.isnan(dataset.y).any(axis=1))
    used = ~fill_ranges(length, starts, starts + min(NOISE_LAGS, longest // 4) + 1)
    if used.sum() < 2 * (len(poles) * dataset.p + len(trends)):
        return None
    return LagBank(poles, responses, dataset.u, trends, used, feedthrough)
