"""The errors of a model's parameters, from the inverse of Fisher's information (Ljung, 1999, chapter 9)."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space

from latentgym.core.validation import Array
from latentgym.identification.likelihood.directions import make_directions
from latentgym.identification.likelihood.objective import Evaluation, Objective
from latentgym.identification.likelihood.optimizer import MAX_PARAMETERS
from latentgym.identification.likelihood.realization import Realization
from latentgym.statespace.modes import find_undriven_modes

RIDGE = 1e-9  # relative to the information of a well-determined direction; it keeps the others finite


class ParameterErrors(NamedTuple):
    """The error of `Realization.matrix` is `(left * (root @ z)) @ right.T`, for standard normal z.

    Attributes:
        left: (n + m, k).
        right: (1 + n + p + m, k).
        root: (k, rank).
    """

    left: Array
    right: Array
    root: Array


def exceeds_parameter_limit(order: int, p: int, m: int) -> bool:
    """Return whether a model of these sizes has too many parameters for its information matrix to be inverted."""
    return order * (2 * m + p) > MAX_PARAMETERS


def invert_information(objective: Objective, evaluation: Evaluation) -> ParameterErrors | None:
    """Return the errors of `evaluation.model` as an estimate under `objective`; None past `MAX_PARAMETERS`."""
    model = evaluation.model
    if exceeds_parameter_limit(model.order, model.p, model.m):
        return None
    directions = make_directions(model, evaluation.sample, objective.has_free_covariance)
    information = objective.linearize(directions).information
    left, right = directions.flatten()
    free = _find_free_directions(model, left, right)
    values, vectors = np.linalg.eigh(free.T @ information @ free)
    # Repeated values of a quantised sensor are no new evidence.
    precisions = values.clip(0) / objective.redundancy + RIDGE * objective.count
    if objective.has_free_covariance:  # these directions change the innovation covariance, and not K
        right[:, -(model.m**2) :] = 0.0
    return ParameterErrors(left, right, free @ vectors / np.sqrt(precisions))


def _find_free_directions(model: Realization, left: Array, right: Array) -> Array:
    """Return the combinations of directions (k, k') that leave a joint model's disturbance modes undriven."""
    n = model.order
    constraints = []
    if model.plant_order is None and model.B.any():
        for pole, mode in zip(*find_undriven_modes(model.A, model.B), strict=True):
            response = np.linalg.pinv(pole * np.eye(n) - model.A, rcond=1e-12) @ model.B
            change = (mode @ left[:n]) * (response.T @ right[1 : 1 + n] + right[1 + n : -model.m])
            constraints += [change.real, change.imag]
    return null_space(np.vstack(constraints), 1e-12) if constraints else np.eye(left.shape[1])
