"""The prediction-error cost on the lagged moments, at a price that does not depend on the record's length.

Each row of the triangular factor acts as one short run, which is scored on its last sample alone. Its initial
state is fitted to its earlier samples, so the cost is exact up to F^(2 lags), where F = A - K C.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from latentgym.core.linalg import compute_triangular_factor, invert_triangular
from latentgym.core.recursion import compute_powers, view_windows
from latentgym.core.validation import Array, Indices
from latentgym.identification.data.moments import LaggedMoments
from latentgym.identification.likelihood.directions import Directions
from latentgym.identification.likelihood.objective import Evaluation, Linearization, Objective
from latentgym.identification.likelihood.realization import (
    Realization,
    compute_whitened_predictor,
    normalize_basis,
    scale_noise,
)
from latentgym.identification.likelihood.window_information import (
    JacobianFactors,
    WindowSizes,
    compute_gradient,
    compute_information,
)

MAX_TRUNCATION_BIAS = 0.5  # in standard errors of the parameters
BLAS_SPEEDUP = 5.0  # of a matrix product over the scalar loops by which work is counted
INITIAL_STATE_RIDGE = 1e-13  # bounds the fit of a state that a window does not show


class _WindowFilter(NamedTuple):
    """The steady filter on one window of samples z = (1, u, y), with whitened innovations w.

        x[j+1] = F x[j] + to_state z[j]
        w[j]   = to_noise z[j] - whitened_C x[j]

    Attributes:
        powers: (lags + 1, n, n) F^0, ..., F^lags.
        whitened_C: (m, n).
        to_state: (n, 1 + p + m).
        to_noise: (m, 1 + p + m).
        to_initial_state: (n, lags (1 + p + m)) gives the x[0] that minimises w[0], ..., w[lags - 1].
        to_last_state: (n, lags (1 + p + m)) gives x[lags] from that start. Both act on z[0], ..., z[lags - 1].
    """

    powers: Array
    whitened_C: Array
    to_state: Array
    to_noise: Array
    to_initial_state: Array
    to_last_state: Array


class MomentObjective(Objective):
    """The cost of the last sample of every window behind `moments`."""

    def __init__(self, moments: LaggedMoments) -> None:
        self.count = moments.count
        self.lags = moments.lags
        self.redundancy = moments.redundancy
        self._p = moments.p
        # (lags + 1, 1 + p + m, rows): the samples (1, u, y) of each row of the factor, oldest first.
        self._data = np.empty((moments.lags + 1, 1 + moments.channel_count, len(moments.factor)))
        self._data[:, 0] = moments.constant.T
        self._data[:, 1:] = moments.samples.transpose(1, 2, 0)
        self._past = self._data[:-1].reshape(-1, len(moments.factor))

    def evaluate(self, model: Realization) -> Evaluation:
        """See `Objective.evaluate`."""
        model = normalize_basis(model, self.count)
        states, noise = self._predict_last_sample(model)
        noise_scale = compute_triangular_factor(noise.T).T / self.count**0.5
        model = scale_noise(model, noise_scale)
        cost = 2 * self.count * float(np.log(model.root.diagonal()).sum())
        last = self._data[-1]
        sample = np.concatenate((last[:1], states, last[1 : 1 + model.p]))
        return Evaluation(model, cost, sample.T / self.count**0.5)

    def linearize(self, directions: Directions) -> Linearization:
        """See `Objective.linearize`."""
        model = directions.model
        window_filter = _make_window_filter(model, self.lags)
        signals = self._compute_signals(window_filter)
        response = _compute_response(model, window_filter)
        groups = [JacobianFactors(response @ left, right @ signals) for left, right in directions.groups]
        gradient = compute_gradient(groups, signals[-1, -model.m :])
        return Linearization(directions, gradient, compute_information(groups))

    def estimate_step_work(self, order: int) -> float:
        """See `Objective.estimate_step_work`."""
        length, width, row_count = self._data.shape
        m = width - 1 - self._p
        size = order * (2 * m + self._p) + m
        evaluation_work = self._data.size * (order + m) * (1 + order / width)
        sizes = WindowSizes(length, row_count, m, size, width + order)
        information_work = min(sizes.jacobian_work, sizes.gram_work) + size**3 / 3
        return (2 * evaluation_work + information_work) / BLAS_SPEEDUP

    def compute_residuals(self, model: Realization) -> Array:
        """Return the whitened innovation (rows, m) of each row of the factor."""
        return self._predict_last_sample(model)[1].T

    def _predict_last_sample(self, model: Realization) -> tuple[Array, Array]:
        """Return the state (n, rows) and the whitened innovation (m, rows) at the last sample of each window."""
        window_filter = _make_window_filter(model, self.lags)
        states = window_filter.to_last_state.dot(self._past)
        noise = window_filter.to_noise.dot(self._data[-1]) - window_filter.whitened_C.dot(states)
        return states, noise

    def _compute_signals(self, window_filter: _WindowFilter) -> Array:
        """Return (1, x, u, w) at every position of every window, (lags + 1, 1 + n + p + m, rows)."""
        powers, whitened_C, to_state, to_noise, to_initial_state, _ = window_filter
        m, n = whitened_C.shape
        length, width, row_count = self._data.shape
        signals = np.empty((length, n + width, row_count))
        signals[:, 0] = self._data[:, 0]
        signals[:, 1 + n :] = self._data[:, 1:]
        signals[0, 1 : 1 + n] = to_initial_state.dot(self._past)
        transition = np.concatenate((to_state[:, :1], powers[1], to_state[:, 1:]), axis=1)
        for current, following_state in zip(signals, signals[1:, 1 : 1 + n], strict=False):
            transition.dot(current, out=following_state)
        # The outputs have driven the states, and now give way to the innovations.
        readout = np.concatenate((to_noise[:, :1], -whitened_C, to_noise[:, 1:]), axis=1)
        signals[:, -m:] = readout @ signals
        return signals


def _make_window_filter(model: Realization, lags: int) -> _WindowFilter:
    """Return the filter as maps of a whole window, so that one matrix product runs it on all rows of the factor."""
    n, m = model.order, model.m
    whitening = invert_triangular(model.root, lower=True)
    noise_gain = model.noise[:n]
    # The matrix without its state columns, and with y in place of w.
    direct = np.concatenate((model.matrix[:, :1], model.matrix[:, 1 + n :]), axis=1)
    direct[:, -m:] = 0.0
    to_noise = whitening.dot(-direct[n:])
    to_noise[:, -m:] = whitening
    to_state = direct[:n] + noise_gain.dot(to_noise)
    whitened_C = whitening.dot(model.C)
    powers = compute_powers(model.A - noise_gain.dot(whitened_C), lags + 1)
    width = to_noise.shape[1]
    if not n:
        no_map = np.zeros((0, lags * width))
        return _WindowFilter(powers, whitened_C, to_state, to_noise, no_map, no_map)

    # Block i is the effect of z[i] on x[lags], and row block j that of x[0] on -w[j].
    from_zero_state = (powers[-2::-1] @ to_state).transpose(1, 0, 2).reshape(n, lags * width)
    free_response = (whitened_C @ powers[:-1]).reshape(lags * m, n)
    # From x[0] = 0, the innovations are a block Toeplitz matrix times the window.
    impulse_response = np.zeros((m, 2 * lags - 1, width))
    impulse_response[:, : lags - 1] = -whitened_C.dot(from_zero_state).reshape(m, lags, width)[:, 1:]
    impulse_response[:, lags - 1] = to_noise
    shifts = view_windows(impulse_response.reshape(-1, width), lags)
    toeplitz = shifts[_get_toeplitz_rows(lags, m)]

    gram = free_response.T.dot(free_response) + INITIAL_STATE_RIDGE * powers[0]
    to_initial_state = lapack.dposv(gram, free_response.T.dot(toeplitz))[1]
    to_last_state = from_zero_state + powers[-1].dot(to_initial_state)
    return _WindowFilter(powers, whitened_C, to_state, to_noise, to_initial_state, to_last_state)


@cache
def _get_toeplitz_rows(lags: int, m: int) -> Indices:
    """Return, for each position and output, the shift of the padded impulse responses that gives its innovation."""
    return np.add.outer(np.arange(lags)[::-1], (2 * lags - 1) * np.arange(m)).ravel()


def _compute_response(model: Realization, window_filter: _WindowFilter) -> Array:
    """Return (lags + 1, m, n + m): the effect on the last whitened prediction of a change of (x[j+1], y[j])."""
    n, m = model.order, model.m
    whitening = invert_triangular(model.root, lower=True)
    from_state = window_filter.whitened_C @ window_filter.powers[-2::-1]
    response = np.zeros((len(from_state) + 1, m, n + m))
    response[:-1, :, :n] = from_state
    response[:-1, :, n:] = from_state @ -model.noise[:n].dot(whitening)
    response[-1, :, n:] = whitening
    return response


def count_required_lags(model: Realization, sample_count: int, maximum: int) -> int:
    """Return the lags at which truncation no longer biases an output-normal `model`; `maximum` + 1 if more."""
    F = compute_whitened_predictor(model)[1]
    powers = compute_powers(F, maximum + 1).reshape(maximum + 1, F.size)
    bias = np.vecdot(powers, powers) * np.arange(1, maximum + 2) * sample_count**0.5
    return int(np.flatnonzero(bias > MAX_TRUNCATION_BIAS).max(initial=0)) + 1
