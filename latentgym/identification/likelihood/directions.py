"""Local coordinates of a model: the changes that are not mere changes of state basis.

In output-normal form [F; C] has orthonormal columns, and perturbing it only within their orthogonal complement
leaves n m parameters (Hanzon, Olivi and Peeters, Linear Algebra Appl. 418, 2006). Each direction acts on a
whitened signal, so it disturbs the predictions by about one noise deviation. That keeps the normal equations well
conditioned when one mode is 1e7 times the others, and makes the damping independent of units.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from latentgym.core.linalg import compute_spectral_radius, compute_triangular_factor, invert_triangular
from latentgym.core.validation import Array
from latentgym.identification.likelihood.realization import Realization, compute_whitened_predictor, scale_noise

STATE_FLOOR = 1e-3  # the least deviation assumed for a state, in noise units, so that a dead one gets finite steps
INPUT_FLOOR = 1e-2  # likewise for a combination of standardised inputs


class Directions(NamedTuple):
    """Parameters X_g change `model.matrix` by the sum over the groups g of left_g @ X_g @ right_g."""

    model: Realization
    groups: list[tuple[Array, Array]]

    @property
    def size(self) -> int:
        """The number k of directions."""
        return sum(left.shape[1] * len(right) for left, right in self.groups)

    def flatten(self) -> tuple[Array, Array]:
        """Return `left` (n + m, k) and `right` (1 + n + p + m, k): direction j is the outer product of columns j."""
        lefts = [np.repeat(left, len(right), axis=1) for left, right in self.groups]
        rights = [np.tile(right.T, left.shape[1]) for left, right in self.groups]
        return np.ascontiguousarray(np.hstack(lefts)), np.ascontiguousarray(np.hstack(rights))

    def project_gradient(self, gradient: Array) -> Array:
        """Return the gradient (k,) in these coordinates, from that in the entries of the matrix."""
        return np.concatenate([(left.T @ gradient @ right.T).ravel() for left, right in self.groups])

    def project_outer_products(self, columns: Array, rows: Array) -> Array:
        """Return (count, k): `project_gradient` of the outer product of each `columns[i]` with `rows[i]`."""
        blocks = [(columns @ left)[:, :, None] * (rows @ right.T)[:, None, :] for left, right in self.groups]
        return np.concatenate([block.reshape(len(rows), -1) for block in blocks], axis=1)

    def apply_step(self, step: Array) -> Realization:
        """Return the model at the coordinates `step` (k,)."""
        model = self.model.copy()
        start = 0
        for left, right in self.groups:
            stop = start + left.shape[1] * len(right)
            model.matrix[:] += left.dot(step[start:stop].reshape(-1, len(right))).dot(right)
            start = stop
        if model.m > 1 and model.root[0, 1]:  # a step in the noise covariance: a rotation restores the triangle
            rotation = np.linalg.qr(model.root.T)[0]
            model = scale_noise(model, rotation)
            model.root[:] = np.tril(model.root)
        return model


def make_directions(model: Realization, sample: Array, free_covariance: bool) -> Directions:
    """Return the directions at `model`.

    Args:
        model: in output-normal form.
        sample: (rows, 1 + n + p), whose Gram matrix is the second moment of (1, x, u) on the data.
        free_covariance: whether the last m^2 directions change the innovation covariance.
    """
    n, p, m = model.order, model.p, model.m
    constant_count = 1 if model.origin is None else 0
    whitened_C, F = compute_whitened_predictor(model)
    # Without this discount the coordinates are singular where a predictor pole mirrors an unstable pole.
    F /= max(compute_spectral_radius(model.A), 1.0) ** 2

    # Each row of these picks one signal out of (1, x, u, w).
    signals = np.eye(model.matrix.shape[1])
    constants = signals[:constant_count]
    states = signals[1 : 1 + n]
    inputs = signals[1 + n : -m]
    noise = signals[-m:]
    if model.origin is not None:
        inputs[:, 0] = -model.origin[:p]
    output_change = np.concatenate((np.zeros((n, m)), model.root))

    groups = []
    for block in model.blocks:
        size = block.stop - block.start
        is_plant = block != model.noise_states
        if size or constant_count:  # the columns of A and C, and the constants
            complement = _find_complement(np.concatenate((F[block, block], whitened_C[:, block])))
            left = (output_change if is_plant else model.noise).dot(complement[size:])
            left[block] += complement[:size]
            floors = [0.0] * constant_count + [STATE_FLOOR] * size
            groups.append((left, _whiten_signals(np.concatenate((constants, states[block])), sample, floors)))
        if size:  # the rows of K and B
            drivers = [] if is_plant else [noise]
            if p and (is_plant or model.plant_order is None):
                drivers.append(_whiten_signals(inputs, sample, [INPUT_FLOOR] * p))
            groups.append((np.eye(n + m, size, -block.start), np.concatenate(drivers)))
    direct_inputs = inputs[model.feedthrough]
    if len(direct_inputs):
        groups.append((output_change, _whiten_signals(direct_inputs, sample, [INPUT_FLOOR] * len(direct_inputs))))
    if free_covariance:
        groups.append((model.noise, noise))
    return Directions(model, groups)


def _whiten_signals(signals: Array, sample: Array, floors: list[float]) -> Array:
    """Return combinations of the rows of `signals` that are white on `sample`, with noise of deviation `floors`."""
    values = sample.dot(signals[:, : sample.shape[1]].T)
    factor = compute_triangular_factor(np.concatenate((values, np.diag(floors))))
    return np.asarray(invert_triangular(factor).T.dot(signals))


def _find_complement(columns: Array) -> Array:
    """Return an orthonormal basis of the vectors that are orthogonal to `columns`."""
    row_count, width = columns.shape
    if not width:
        return np.eye(row_count)
    padded = np.zeros((row_count, row_count), order="F")
    reflectors, scales = lapack.dgeqrf(columns)[:2]
    padded[:, :width] = reflectors
    orthogonal = lapack.dorgqr(padded, scales)[0]
    return np.asarray(orthogonal[:, width:])
