"""Stage 4: the two-layer optimum on whitened targets, and the state-space model of its hidden state."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, svd

from latentgym.core.limits import MAX_ORDER
from latentgym.core.linalg import compute_triangular_factor, solve_upper
from latentgym.core.recursion import view_windows
from latentgym.core.validation import Array, Mask
from latentgym.identification.data.structure import ModelStructure
from latentgym.identification.likelihood.bounds import stabilize_filter
from latentgym.identification.likelihood.realization import Realization, anchor_to_origin

MAX_TARGETS = 240  # rows of the Hankel matrix
MIN_HORIZON = 40
MAX_GRAM_TRACE = 1e11  # up to this, an eigendecomposition of the Gram matrix resolves the noise level


class PredictorHankel(NamedTuple):
    """The next outputs, less what future inputs and outputs add to them, as a map of the past.

    The one-step regression's weights at lags k, k + 1, ... are what the past adds to the k-th output ahead.
    Removing the rest keeps the map unbiased under feedback and leaves white residuals, so the one-step
    covariance whitens every block row (Chiuso, Automatica 43, 2007).
    """

    matrix: Array  # (horizon m, history (p + m)), newest sample first
    past_factor: Array  # R of the past
    feedthrough: Array  # (m, p): the regression's D


class Encoder(NamedTuple):
    matrix: Array  # (units, history (p + m)): the hidden state as a map of the past, strongest unit first
    singular_values: Array  # relative to the level that noise alone reaches

    @property
    def significant_order(self) -> int:
        return min(max(int((self.singular_values > 1).sum()), 1), MAX_ORDER)


def compute_predictor_hankel(structure: ModelStructure, min_horizon: int = 0) -> PredictorHankel:
    moments, history, feedthrough = structure.moments, structure.history, structure.coupling.feedthrough
    p, d = moments.p, moments.channel_count
    m, size = d - p, history * d
    columns = np.concatenate((np.ones(size, dtype=bool), feedthrough, np.ones(m, dtype=bool)))
    R = compute_triangular_factor(moments.truncate(history).center(structure.origin)[:, columns])
    weights, D = solve_upper(R[:-m, :-m], R[:-m, -m:]).T, np.zeros((m, p))
    D[:, feedthrough] = weights[:, size:]
    horizon = min(history, max(MAX_TARGETS // m, MIN_HORIZON, min_horizon))
    padded = np.zeros((m, 2 * size))
    residual = R[-m:, -m:] / np.sqrt(max(moments.count - len(R) + m, 1))
    padded[:, :size] = solve_upper(residual, weights[:, :size], transposed=True)
    shifted = view_windows(padded.reshape(-1, d), history)[np.arange(horizon)[:, None] + 2 * history * np.arange(m)]
    return PredictorHankel(shifted.reshape(horizon * m, size), R[:size, :size], D)


def compute_encoder(hankel: PredictorHankel) -> Encoder:
    """Return the reduced-rank regression of the Hankel targets on the past, for every rank at once."""
    fitted = hankel.matrix @ hankel.past_factor.T
    gram = fitted @ fitted.T
    if gram.trace() < MAX_GRAM_TRACE:
        squares, left, _ = lapack.dsyevd(gram)
        left, singular_values = left[:, ::-1], np.sqrt(squares[::-1].clip(0))
    else:
        left, singular_values, _ = svd(fitted, full_matrices=False, check_finite=False, lapack_driver="gesvd")
    return Encoder(left.T @ hankel.matrix, singular_values / (len(fitted) ** 0.5 + fitted.shape[1] ** 0.5))


@dataclass(frozen=True, eq=False)
class StateMoments:
    """R of the rows (1, u[t], y[t], x[t], x[t+1]) of a hidden state x; u and y are measured from `origin`."""

    factor: Array
    max_order: int
    count: int
    feedthrough: Mask
    origin: Array | None


def compute_state_moments(structure: ModelStructure, encoder: Array) -> StateMoments:
    """Return the moments of the state `encoder @ past`, where `past` has the newest sample first."""
    d, size = structure.moments.channel_count, encoder.shape[1]
    moments = structure.moments.truncate(size // d)
    signals = moments.factor[:, 1:] if structure.origin is None else moments.center(structure.origin)
    states = signals[:, :size] @ encoder.T
    following = signals[:, size:] @ encoder[:, :d].T + signals[:, : size - d] @ encoder[:, d:].T
    factor = compute_triangular_factor(np.concatenate((moments.constant, signals[:, size:], states, following), axis=1))
    return StateMoments(factor, len(encoder), moments.count, structure.coupling.feedthrough, structure.origin)


def compute_subspace_model(states: StateMoments, order: int) -> Realization:
    """Return the model regressed on the first `order` units, with a stable filter."""
    R, p, feedthrough = states.factor, len(states.feedthrough), states.feedthrough
    first = len(R) - 2 * states.max_order
    m, constants = first - 1 - p, int(states.origin is None)
    shared = np.concatenate((R[:, :constants], R[:, first : first + order]), axis=1)
    u, y, following = R[:, 1 : 1 + p], R[:, 1 + p : first], R[:, first + states.max_order :][:, :order]

    regressors = np.concatenate((shared, u[:, feedthrough]), axis=1)
    readout, residual = _regress(regressors, y)
    freedom = max(states.count - regressors.shape[1], 1) ** 0.5
    root = residual.T * np.copysign(1 / freedom, residual.diagonal())
    noise = solve_upper(root.T, (y - regressors.dot(readout.T)).T, transposed=True).T
    transition, residual = _regress(np.concatenate((shared, u, noise), axis=1), following)

    matrix = np.zeros((order + m, 1 + order + p + m))
    matrix[:order, 1 - constants :] = transition
    matrix[order:, 1 - constants : 1 + order] = readout[:, : constants + order]
    matrix[order:, 1 + order : -m][:, feedthrough] = readout[:, constants + order :]
    matrix[order:, -m:] = root
    model = anchor_to_origin(Realization(matrix, order, feedthrough, states.origin))
    return stabilize_filter(model, states.count, residual.T.dot(residual) / freedom**2)


def _regress(regressors: Array, targets: Array) -> tuple[Array, Array]:
    """Return the coefficients, and R of the residuals. A tiny ridge bounds those of collinear regressors."""
    size, rows = regressors.shape[1], np.concatenate((regressors, targets), axis=1)
    ridge = np.diag(1e-14 * np.abs(rows).max(axis=0) + 1e-150)
    R = compute_triangular_factor(np.concatenate((rows, ridge)))
    return solve_upper(R[:size, :size], R[:size, size:]).T, R[size:, size:]
