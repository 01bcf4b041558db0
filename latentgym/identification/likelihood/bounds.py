"""Bounds on the poles of the plant and of the predictor: the projection onto them, and their linearisation."""

from contextlib import suppress

import numpy as np

from latentgym.core.linalg import invert_triangular, is_within_radius
from latentgym.core.riccati import solve_riccati
from latentgym.core.validation import Array
from latentgym.identification.likelihood.directions import Directions
from latentgym.identification.likelihood.levenberg_marquardt import LinearBounds
from latentgym.identification.likelihood.realization import Realization, compute_whitened_predictor

# The filter must forget its start within the record: its poles stay this many times 1 / N inside the unit circle.
MIN_FILTER_DECAY = 3.0
# No input can stabilise a disturbance, so it needs a margin for the regulator's Riccati equation.
MIN_DISTURBANCE_DECAY = 0.01
MAX_STABLE_RADIUS = 1 - 1e-9  # this is stable in floating point
MAX_MODE_CONDITION = 1e12
NEAR_BOUND = 0.9  # poles within this radius cannot reach a bound in one step


def _get_filter_radius(sample_count: int) -> float:
    return 1 - min(MIN_FILTER_DECAY / sample_count, 0.1)


def _get_pole_radius(model: Realization, block: slice, sample_count: int) -> float:
    is_disturbance = model.plant_order is not None and block == model.noise_states
    return 1 - MIN_DISTURBANCE_DECAY / sample_count if is_disturbance else MAX_STABLE_RADIUS


def stabilize_filter(model: Realization, sample_count: int, state_noise: Array | float = 0.0) -> Realization:
    """Return `model` with a predictor that forgets its start within the record. Only K can change.

    The Kalman gain for the same noise mirrors unstable predictor poles into the unit circle; solving for
    A / radius mirrors them into that radius.

    Args:
        model: is returned itself if its predictor is fast enough.
        sample_count: the length of the record.
        state_noise: the covariance of further noise on the noise-driven states, which the outputs do not show.

    Raises:
        NotStabilisableError: if a mode outside that radius is unobservable.
    """
    radius = _get_filter_radius(sample_count)
    block = model.noise_states
    whitened_C, F = compute_whitened_predictor(model)
    if is_within_radius(F[block, block], radius):
        return model
    A = model.A[block, block] / radius
    noise_gain = model.noise[block] / radius
    covariance = noise_gain @ noise_gain.T + state_noise / radius**2
    solution = solve_riccati(A.T, whitened_C[:, block].T, covariance, np.eye(model.m), noise_gain)
    model = model.copy()
    model.noise[block] = radius * solution.gain.T
    return model


def clip_poles(A: Array, radius: float = MAX_STABLE_RADIUS) -> Array:
    """Return A with each eigenvalue outside `radius` moved radially onto it."""
    if is_within_radius(A, radius):
        return A
    poles, modes = np.linalg.eig(A)
    excess = poles * (1 - radius / np.abs(poles).clip(radius))
    correction = np.linalg.solve(modes.T, (modes * excess).T).T
    return np.asarray(A - correction.real)


def project_stable(model: Realization, sample_count: int) -> Realization:
    """Return the nearby model with no unstable pole, and a stable filter."""
    model = model.copy()
    for block in model.blocks:
        model.A[block, block] = clip_poles(model.A[block, block], _get_pole_radius(model, block, sample_count))
    return stabilize_filter(model, sample_count)


def linearize_bounds(directions: Directions, sample_count: int, stable: bool) -> LinearBounds:
    """Return the bounds on the predictor's poles and, if `stable`, on the plant's, to first order in a step."""
    model = directions.model
    F = compute_whitened_predictor(model)[1]
    bounds = [_linearize_poles(directions, F, model.noise_states, _get_filter_radius(sample_count), is_predictor=True)]
    if stable:
        for block in model.blocks:
            radius = _get_pole_radius(model, block, sample_count)
            bounds.append(_linearize_poles(directions, model.A, block, radius, is_predictor=False))
    normals, slacks = zip(*bounds, strict=True)
    return LinearBounds(np.concatenate(normals), np.concatenate(slacks))


def _linearize_poles(
    directions: Directions, dynamics: Array, block: slice, radius: float, *, is_predictor: bool
) -> LinearBounds:
    """Return the bounds that keep within `radius` the slow poles of one `block` of `dynamics`, which is A or F."""
    model = directions.model
    n, m = model.order, model.m
    poles, modes = np.linalg.eig(dynamics[block, block])
    is_bounded = (np.abs(poles) > NEAR_BOUND) & (poles.imag >= 0)  # one of a conjugate pair stands for both
    poles = poles[is_bounded]
    if not len(poles):
        return LinearBounds(np.zeros((0, directions.size)), np.zeros(0))

    # A change X of `model.matrix` moves pole i by left[i] @ X @ right[i].
    left = np.zeros((len(poles), n + m), dtype=complex)
    right = np.zeros((len(poles), model.matrix.shape[1]), dtype=complex)
    left[:, block] = _invert_modes(modes)[is_bounded]
    right[:, 1:][:, block] = modes.T[is_bounded]
    if is_predictor:  # F = A - K C also changes with K and C
        whitened_C = invert_triangular(model.root, lower=True).dot(model.C)
        left[:, n:] = -left[:, :n] @ model.K
        right[:, -m:] = -right[:, 1 : 1 + n] @ whitened_C.T
    left *= (np.abs(poles) / poles)[:, None]  # the real part is then the radial move
    return LinearBounds(directions.project_outer_products(left, right).real, radius - np.abs(poles))


def _invert_modes(modes: Array) -> Array:
    """Return the left eigenvectors, as rows. Those of a defective matrix come from the slower pseudo-inverse."""
    with suppress(np.linalg.LinAlgError):
        inverse = np.linalg.inv(modes)
        if np.abs(inverse).max() < MAX_MODE_CONDITION:
            return inverse
    return np.linalg.pinv(modes)
