"""The two-layer optimum on whitened targets, and the state-space model of its hidden state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, svd

from latentgym.core.limits import MAX_ORDER
from latentgym.core.linalg import compute_ridge_factor, compute_triangular_factor, solve_upper
from latentgym.core.recursion import view_windows
from latentgym.core.validation import Array, Mask
from latentgym.identification.data.structure import ModelStructure
from latentgym.identification.likelihood.bounds import stabilize_filter
from latentgym.identification.likelihood.realization import Realization, anchor_to_origin

MAX_TARGETS = 240  # rows of the Hankel matrix
MIN_HORIZON = 40
SPARE_UNITS = 6  # beyond the significant ones, for the search upwards
MIN_PROMISING_SINGULAR_VALUE = 0.85  # relative to the noise level; a weaker unit does not pay its penalty
MAX_GRAM_TRACE = 1e11  # up to this, an eigendecomposition of the Gram matrix resolves the noise level


class PredictorHankel(NamedTuple):
    """The next outputs, less what future inputs and outputs add to them, as a map of the past.

    The one-step regression's weights at lags k, k + 1, ... are what the past adds to the k-th output ahead.
    Removing the rest keeps the map unbiased under feedback and leaves white residuals, so the one-step
    covariance whitens every block row (Chiuso, Automatica 43, 2007).

    Attributes:
        matrix: (horizon m, history (p + m)), newest sample first.
        past_factor: R of the past.
        feedthrough: (m, p) the regression's D.
    """

    matrix: Array
    past_factor: Array
    feedthrough: Array


class Encoder(NamedTuple):
    """The hidden state as a map of the past.

    Attributes:
        matrix: (units, history (p + m)), strongest unit first.
        singular_values: the strength of each unit.
        significant_order: the number of units that are stronger than noise alone would make them.
        promising_order: the number that are strong enough to be worth a trial.
    """

    matrix: Array
    singular_values: Array
    significant_order: int
    promising_order: int


def compute_predictor_hankel(structure: ModelStructure, min_horizon: int = 0) -> PredictorHankel:
    """Return the map to as many outputs ahead as is affordable, and at least `min_horizon` if the history allows."""
    moments = structure.moments.truncate(structure.history)
    history = structure.history
    p, d = moments.p, moments.channel_count
    m = d - p
    past_size = history * d
    is_column = np.concatenate((np.ones(past_size, dtype=bool), structure.feedthrough, np.ones(m, dtype=bool)))
    R = compute_triangular_factor(moments.center(structure.origin)[:, is_column])
    weights = solve_upper(R[:-m, :-m], R[:-m, -m:]).T
    D = np.zeros((m, p))
    D[:, structure.feedthrough] = weights[:, past_size:]

    # Block row k holds the whitened weights from lag k + 1 on, and then zeros.
    freedom = max(moments.count - len(R) + m, 1)
    padded = np.zeros((m, 2 * past_size))
    padded[:, :past_size] = solve_upper(R[-m:, -m:] / np.sqrt(freedom), weights[:, :past_size], transposed=True)
    horizon = min(history, max(MAX_TARGETS // m, MIN_HORIZON, min_horizon))
    shifts = np.add.outer(np.arange(horizon), 2 * history * np.arange(m)).ravel()
    matrix = view_windows(padded.reshape(-1, d), history)[shifts]
    return PredictorHankel(matrix, R[:past_size, :past_size], D)


def compute_encoder(structure: ModelStructure, min_horizon: int = 0) -> Encoder:
    """Return the reduced-rank regression of the Hankel targets on the past, for every rank at once."""
    hankel = compute_predictor_hankel(structure, min_horizon)
    fitted = hankel.matrix @ hankel.past_factor.T
    left, singular_values = _compute_left_singular_vectors(fitted)
    noise_level = fitted.shape[0] ** 0.5 + fitted.shape[1] ** 0.5  # the largest singular value of white noise
    strengths = singular_values / noise_level
    significant_order = min(max(int(np.count_nonzero(strengths > 1)), 1), MAX_ORDER)
    promising_order = max(int(np.count_nonzero(strengths > MIN_PROMISING_SINGULAR_VALUE)), 2)
    return Encoder(left.T @ hankel.matrix, strengths, significant_order, promising_order)


def _compute_left_singular_vectors(matrix: Array) -> tuple[Array, Array]:
    """Return the vectors, as columns, and the singular values, largest first."""
    gram = matrix @ matrix.T
    if gram.trace() < MAX_GRAM_TRACE:
        squares, vectors, _ = lapack.dsyevd(gram)
        return vectors[:, ::-1], np.sqrt(squares[::-1].clip(0))
    left, singular_values, _ = svd(matrix, full_matrices=False, check_finite=False, lapack_driver="gesvd")
    return left, singular_values


@dataclass(frozen=True, eq=False)
class StateMoments:
    """The moments of a hidden state x.

    Attributes:
        factor: R of the rows (1, u[t], y[t], x[t], x[t+1]), with u and y measured from `origin`.
        max_order: the size of x.
        count: the number of rows.
        feedthrough, origin: see `ModelStructure`.
    """

    factor: Array
    max_order: int
    count: int
    feedthrough: Mask
    origin: Array | None


def compute_state_moments(structure: ModelStructure, encoder: Array) -> StateMoments:
    """Return the moments of the state `encoder @ past`, where `past` has the newest sample first."""
    d = structure.moments.channel_count
    past_size = encoder.shape[1]
    moments = structure.moments.truncate(past_size // d)
    signals = moments.factor[:, 1:] if structure.origin is None else moments.center(structure.origin)
    past, current = signals[:, :past_size], signals[:, past_size:]
    states = past @ encoder.T
    next_states = current @ encoder[:, :d].T + past[:, :-d] @ encoder[:, d:].T
    factor = compute_triangular_factor(np.concatenate((moments.constant, current, states, next_states), axis=1))
    return StateMoments(factor, len(encoder), moments.count, structure.feedthrough, structure.origin)


def compute_subspace_model(states: StateMoments, order: int) -> Realization:
    """Return the model regressed on the first `order` units, with a stable filter.

    Raises:
        NotStabilisableError: if that model has an unstable mode that its outputs do not show.
    """
    R = states.factor
    feedthrough = states.feedthrough
    p = len(feedthrough)
    state_start = len(R) - 2 * states.max_order
    next_start = state_start + states.max_order
    m = state_start - 1 - p
    constant_count = 1 if states.origin is None else 0
    constant = R[:, :constant_count]
    u = R[:, 1 : 1 + p]
    y = R[:, 1 + p : state_start]
    x = R[:, state_start : state_start + order]
    next_x = R[:, next_start : next_start + order]

    # The outputs give C, D and the innovations, on which the next state is then regressed too.
    regressors = np.concatenate((constant, x, u[:, feedthrough]), axis=1)
    readout, output_residual = _regress(regressors, y)
    freedom = max(states.count - regressors.shape[1], 1)
    root = output_residual.T * np.copysign(freedom**-0.5, output_residual.diagonal())
    innovations = y - regressors.dot(readout.T)
    noise = solve_upper(root.T, innovations.T, transposed=True).T
    transition, state_residual = _regress(np.concatenate((constant, x, u, noise), axis=1), next_x)

    matrix = np.zeros((order + m, 1 + order + p + m))
    matrix[:order, 1 - constant_count :] = transition
    matrix[order:, 1 - constant_count : 1 + order] = readout[:, : constant_count + order]
    matrix[order:, 1 + order : -m][:, feedthrough] = readout[:, constant_count + order :]
    matrix[order:, -m:] = root
    model = anchor_to_origin(Realization(matrix, order, feedthrough, states.origin))
    return stabilize_filter(model, states.count, state_residual.T.dot(state_residual) / freedom)


def make_subspace_builder(
    structure: ModelStructure, encoder: Encoder, order: int
) -> tuple[Callable[[int], Realization], range]:
    """Return a function from an order to its subspace model, and the orders that it takes: a few past `order`."""
    states = compute_state_moments(structure, encoder.matrix[: min(order + SPARE_UNITS, MAX_ORDER)])
    return partial(compute_subspace_model, states), range(1, states.max_order + 1)


def _regress(regressors: Array, targets: Array) -> tuple[Array, Array]:
    """Return the coefficients, and R of the residuals. A tiny ridge bounds those of collinear regressors."""
    size = regressors.shape[1]
    R = compute_ridge_factor(np.concatenate((regressors, targets), axis=1), 1e-14)
    return solve_upper(R[:size, :size], R[:size, size:]).T, R[size:, size:]
