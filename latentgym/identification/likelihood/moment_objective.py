"""The prediction-error cost on the lagged moments, at a price that does not depend on the record's length.

Each row of the triangular factor acts as one short run, which is scored on its last sample alone. Its initial
state is fitted to its earlier samples, so the cost is exact up to F^(2 lags), where F = A - K C.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from latentgym.core.linalg import compute_triangular_factor, invert_triangular
from latentgym.core.recursion import propagate_batch
from latentgym.core.validation import Array
from latentgym.identification.budget import WorkBudget
from latentgym.identification.data.moments import LaggedMoments
from latentgym.identification.likelihood.directions import Directions
from latentgym.identification.likelihood.objective import Evaluation, Linearization, Objective
from latentgym.identification.likelihood.realization import (
    Realization,
    compute_whitened_predictor,
    normalize_basis,
    scale_noise,
)

MAX_TRUNCATION_BIAS = 0.5  # in standard errors of the parameters
BLAS_SPEEDUP = 3.0  # of a matrix product over the scalar loops by which work is counted


class _WindowSignals(NamedTuple):
    """Each is (lags + 1, size, rows)."""

    states: Array
    innovations: Array  # not whitened
    powers: Array  # F^0, ..., F^lags


class MomentObjective(Objective):
    def __init__(self, moments: LaggedMoments, budget: WorkBudget) -> None:
        self.count, self.lags, self.budget = moments.count, moments.lags, budget
        self.redundancy = moments.redundancy
        self._data = np.empty((moments.lags + 1, 1 + moments.channel_count, len(moments.factor)))  # (1, u, y)
        self._data[:, 0], self._data[:, 1:] = moments.constant.T, moments.samples.transpose(1, 2, 0)
        self._latest: tuple[Array, _WindowSignals] | None = None  # a linearisation usually follows an evaluation

    def evaluate(self, model: Realization) -> Evaluation:
        model = normalize_basis(model, self.count)
        signals = self._run_windows(model)
        root = compute_triangular_factor(signals.innovations[-1].T).T / self.count**0.5
        model = scale_noise(model, invert_triangular(model.root, lower=True).dot(root))
        self._latest = model.matrix, signals
        sample = np.concatenate((self._data[-1, :1], signals.states[-1], self._data[-1, 1 : 1 + model.p]))
        cost = 2 * self.count * float(np.log(np.abs(root.diagonal())).sum())
        return Evaluation(model, cost, sample.T / self.count**0.5)

    def linearize(self, directions: Directions) -> Linearization:
        model, data = directions.model, self._data
        n, p, m, (length, _, row_count) = model.order, model.p, model.m, data.shape
        cached = self._latest[1] if self._latest and self._latest[0] is model.matrix else None
        states, innovations, powers = cached or self._run_windows(model)
        whitening = invert_triangular(model.root, lower=True)
        noise = whitening @ innovations
        signals = np.concatenate((data[:, :1], states, data[:, 1 : 1 + p], noise), axis=1)
        # The effect on the last whitened prediction of a perturbation of (x[j+1], y[j]), for each position j.
        response: Array = np.zeros((length, m, n + m))
        response[:-1, :, :n] = whitening.dot(model.C) @ powers[-2::-1]
        response[:-1, :, n:] = response[:-1, :, :n] @ -model.noise[:n].dot(whitening)
        response[-1, :, n:] = whitening
        response = response.reshape(length * m, n + m)

        jacobian, start = np.empty((directions.size, m * row_count)), 0
        for left, right in directions.groups:
            stop = start + left.shape[1] * len(right)
            block = response.dot(left).reshape(length, -1).T @ (right @ signals).reshape(length, -1)
            block = block.reshape(m, left.shape[1], len(right), row_count).transpose(1, 2, 0, 3)
            jacobian[start:stop].reshape(block.shape)[:] = block
            start = stop
        self.budget.spend(jacobian.size * (len(jacobian) / 2 + length) / BLAS_SPEEDUP, n)
        return Linearization(directions, -jacobian.dot(noise[-1].ravel()), jacobian @ jacobian.T)

    def compute_residuals(self, model: Realization) -> Array:
        """Return the whitened innovation (rows, m) of each row of the factor."""
        return np.asarray(self._run_windows(model).innovations[-1].T @ invert_triangular(model.root, lower=True).T)

    def _run_windows(self, model: Realization) -> _WindowSignals:
        n, m, data = model.order, model.m, self._data
        self.budget.spend(data.size * (n + m) * (1 + n / data.shape[1]), n)
        whitening = invert_triangular(model.root, lower=True)
        K = model.noise[:n].dot(whitening)
        direct = np.concatenate((model.matrix[:, :1], model.matrix[:, 1 + n :]), axis=1)  # on (1, u, y)
        direct[:n, -m:], direct[n:, -m:] = 0.0, -np.eye(m)
        F = model.A - K.dot(model.C)
        states, powers = np.zeros((len(data), n, data.shape[2])), np.zeros((len(data), n, n))
        np.matmul(direct[:n] - K.dot(direct[n:]), data[:-1], out=states[1:])
        powers[0] = np.eye(n)
        propagate_batch(F, states)
        propagate_batch(F, powers)
        innovations = -direct[n:] @ data - model.C @ states
        response = model.C @ powers
        weighted = (whitening.T.dot(whitening) @ response[:-1]).reshape(-1, n).T
        gram = weighted.dot(response[:-1].reshape(-1, n)) + 1e-13 * powers[0]
        initial = lapack.dposv(gram, weighted @ innovations[:-1].reshape(-1, data.shape[2]))[1]
        states += (powers.reshape(-1, n) @ initial).reshape(states.shape)
        innovations -= (response.reshape(-1, n) @ initial).reshape(innovations.shape)
        return _WindowSignals(states, innovations, powers)


def count_required_lags(model: Realization, sample_count: int, maximum: int) -> int:
    """Return the lags at which truncation no longer biases an output-normal `model`; `maximum` + 1 if more."""
    powers = np.zeros((maximum + 1, model.order, model.order))
    powers[0] = np.eye(model.order)
    propagate_batch(compute_whitened_predictor(model)[1], powers)
    bias = (powers * powers).sum(axis=(1, 2)) * np.arange(1, maximum + 2) * sample_count**0.5
    return int(np.flatnonzero(bias > MAX_TRUNCATION_BIAS).max(initial=0)) + 1
