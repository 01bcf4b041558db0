"""Bounds on the poles of the plant and of the predictor: the projection onto them, and their linearisation."""

from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import compute_spectral_radius, invert_triangular
from latentgym.core.riccati import solve_riccati
from latentgym.core.validation import Array
from latentgym.identification.likelihood.directions import Directions
from latentgym.identification.likelihood.realization import Realization, compute_whitened_predictor

# The filter must forget its start within the record: its poles stay this many times 1 / N inside the unit circle.
MIN_FILTER_DECAY = 3.0
# No input can stabilise a disturbance, so it needs a margin for the regulator's Riccati equation.
MIN_DISTURBANCE_DECAY = 0.01
NEAR_BOUND = 0.9  # poles within this radius cannot reach a bound in one step


class LinearBounds(NamedTuple):
    """normals @ step <= slacks."""

    normals: Array
    slacks: Array


def _get_filter_radius(sample_count: int) -> float:
    return 1 - min(MIN_FILTER_DECAY / sample_count, 0.1)


def _get_pole_radius(model: Realization, block: slice, sample_count: int) -> float:
    undriven = model.plant_order is not None and block == model.noise_states
    return 1 - MIN_DISTURBANCE_DECAY / sample_count if undriven else model.max_radius


def stabilize_filter(model: Realization, sample_count: int, state_noise: Array | float = 0.0) -> Realization:
    """Return `model` with a predictor that forgets its start within the record. Only K can change.

    The Kalman gain for the same noise mirrors unstable predictor poles into the unit circle; solving for
    A / radius mirrors them into that radius.
    """
    radius, block = _get_filter_radius(sample_count), model.noise_states
    whitened, F = compute_whitened_predictor(model)
    if compute_spectral_radius(F[block, block]) <= radius:
        return model
    model, noise = model.copy(), model.noise[block] / radius
    A, covariance = model.A[block, block] / radius, noise @ noise.T + state_noise / radius**2
    model.noise[block] = radius * solve_riccati(A.T, whitened[:, block].T, covariance, np.eye(model.m), noise).gain.T
    return model


def clip_poles(A: Array, radius: float = Realization._field_defaults["max_radius"]) -> Array:
    """Return A with each eigenvalue outside `radius` moved radially onto it."""
    if compute_spectral_radius(A) <= radius:
        return A
    poles, modes = np.linalg.eig(A)
    excess = poles * (1 - radius / np.abs(poles).clip(radius))
    return np.asarray(A - np.linalg.solve(modes.T, (modes * excess).T).T.real)


def project_stable(model: Realization, sample_count: int) -> Realization:
    """Return the nearby model with no unstable pole, and a stable filter."""
    model = model.copy()
    for block in model.blocks:
        model.A[block, block] = clip_poles(model.A[block, block], _get_pole_radius(model, block, sample_count))
    return stabilize_filter(model, sample_count)


def linearize_bounds(directions: Directions, sample_count: int, stable: bool) -> LinearBounds:
    """Return the bounds on the predictor's poles and, if `stable`, on the plant's, to first order in a step."""
    model = directions.model
    n, m, (whitened, F) = model.order, model.m, compute_whitened_predictor(model)
    bounded = [(F, model.noise_states, _get_filter_radius(sample_count))]
    bounded += [(model.A, block, _get_pole_radius(model, block, sample_count)) for block in model.blocks * stable]
    normals, slacks = [], []
    for matrix, block, radius in bounded:
        poles, modes = np.linalg.eig(matrix[block, block])
        inverse = np.linalg.pinv(modes) if len(poles) else modes
        for index in np.flatnonzero((np.abs(poles) > NEAR_BOUND) & (poles.imag >= 0)):
            left, right = np.zeros(n + m, dtype=complex), np.zeros(model.matrix.shape[1], dtype=complex)
            left[block], right[1:][block] = inverse[index], modes[:, index]
            if matrix is F:  # F = A - K C also changes with K and C
                left[n:] = -left[:n] @ model.noise[:n] @ invert_triangular(model.root, lower=True)
                right[-m:] = -whitened @ right[1 : 1 + n]
            derivative = (np.outer(left, right) * abs(poles[index]) / poles[index]).real
            normals.append(directions.project_gradient(derivative))
            slacks.append(radius - abs(poles[index]))
    return LinearBounds(np.reshape(normals, (-1, directions.size)), np.array(slacks))
