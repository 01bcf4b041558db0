"""Local coordinates of a model: the changes that are not mere changes of state basis.

In output-normal form [F; C] has orthonormal columns, and perturbing it only within their orthogonal complement
leaves n m parameters (Hanzon, Olivi and Peeters, Linear Algebra Appl. 418, 2006). Each direction acts on a
whitened signal, so it disturbs the predictions by about one noise deviation. That keeps the normal equations well
conditioned when one mode is 1e7 times the others, and makes the damping independent of units.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from latentgym.core.linalg import (
    compute_spectral_radius,
    compute_triangular_factor,
    invert_triangular,
)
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
        return sum(left.shape[1] * len(right) for left, right in self.groups)

    def flatten(self) -> tuple[Array, Array]:
        """Return `left` (n + m, k) and `right` (1 + n + p + m, k): direction j is the outer product of columns j."""
        lefts = [np.repeat(left, len(right), axis=1) for left, right in self.groups]
        rights = [np.tile(right.T, left.shape[1]) for left, right in self.groups]
        return np.ascontiguousarray(np.hstack(lefts)), np.ascontiguousarray(np.hstack(rights))

    def project_gradient(self, gradient: Array) -> Array:
        """Return the gradient (k,) in these coordinates, from that in the entries of the matrix."""
        return np.concatenate([(left.T @ gradient @ right.T).ravel() for left, right in self.groups])

    def apply_step(self, step: Array) -> Realization:
        model, start = self.model.copy(), 0
        for left, right in self.groups:
            stop = start + left.shape[1] * len(right)
            model.matrix[:] += left.dot(step[start:stop].reshape(-1, len(right))).dot(right)
            start = stop
        if model.m > 1 and model.root[0, 1]:  # a step in the noise covariance
            model = scale_noise(model, np.linalg.qr(model.root.T)[0])
            model.root[:] = np.tril(model.root)
        return model


def make_directions(model: Realization, sample: Array, free_covariance: bool, free_plant: bool = True) -> Directions:
    """Return the directions at an output-normal `model`.

    `sample` (rows, 1 + n + p) has the second moments of (1, x, u) on the data. `free_covariance` adds the
    innovation covariance. Without `free_plant`, only the noise dynamics of a Box-Jenkins model change.
    """
    n, p, m = model.order, model.p, model.m
    width, constants = model.matrix.shape[1], int(model.origin is None and free_plant)
    identity, signals = np.eye(n + m), np.eye(width)
    whitened, F = compute_whitened_predictor(model)
    # Without this discount the coordinates are singular where a predictor pole mirrors an unstable pole.
    F /= max(compute_spectral_radius(model.A), 1.0) ** 2

    def whiten(rows: Array, floors: list[float]) -> Array:
        factor = compute_triangular_factor(np.concatenate((sample.dot(rows[:, :-m].T), np.diag(floors))))
        return np.asarray(invert_triangular(factor).T.dot(rows))

    inputs = signals[1 + n : 1 + n + p].copy()
    if model.origin is not None:
        inputs[:, 0] = -model.origin[:p]
    output_change = np.concatenate((np.zeros((n, m)), model.root))
    groups = []
    for block in model.blocks:
        size, is_plant = block.stop - block.start, block != model.noise_states
        if is_plant and not free_plant:
            continue
        if size + constants:
            complement = _find_complement(np.concatenate((F[block, block], whitened[:, block])))
            left = (output_change if is_plant else model.noise).dot(complement[size:])
            left[block] += complement[:size]
            rows = np.concatenate((signals[:constants], signals[1:][block]))
            groups.append((left, whiten(rows, [0.0] * constants + [STATE_FLOOR] * size)))
        drivers = [] if is_plant else [signals[-m:]]
        if p and (is_plant or model.plant_order is None):
            drivers.append(whiten(inputs, [INPUT_FLOOR] * p))
        if size:
            groups.append((identity[:, block], np.concatenate(drivers)))
    if free_plant and (count := int(model.feedthrough.sum())):
        groups.append((output_change, whiten(inputs[model.feedthrough], [INPUT_FLOOR] * count)))
    if free_covariance:
        groups.append((model.noise, signals[-m:]))
    return Directions(model, groups)


def _find_complement(columns: Array) -> Array:
    """Return an orthonormal basis of the vectors that are orthogonal to `columns`."""
    row_count, width = columns.shape
    if not width:
        return np.eye(row_count)
    padded = np.zeros((row_count, row_count), order="F")
    padded[:, :width], reflectors, _, _ = lapack.dgeqrf(columns)
    return np.asarray(lapack.dorgqr(padded, reflectors)[0][:, width:])
