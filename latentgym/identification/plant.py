"""The path from inputs to outputs alone: its simulation and its reduction."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, schur, solve_sylvester

from latentgym.core.linalg import compute_eigenvalues, compute_gramian, compute_triangular_factor, solve_least_squares
from latentgym.core.recursion import propagate_state
from latentgym.core.validation import Array
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.likelihood.bounds import clip_poles
from latentgym.identification.likelihood.realization import Realization

MAX_TRANSIENT_RUNS = 50  # with more runs, their initial transients are left in the residuals
MAX_TRANSIENT_ROWS = 3000


class Plant(NamedTuple):
    A: Array
    B: Array  # (n, 1 + p): on (1, u)
    C: Array
    D: Array

    def add(self, other: Plant) -> Plant:
        """Return the parallel connection."""
        A, B, C = block_diag(self.A, other.A), np.vstack([self.B, other.B]), np.hstack([self.C, other.C])
        return Plant(A, B, C, self.D + other.D)


def extract_plant(model: Realization) -> Plant:
    """Return the states that the inputs drive, with unstable poles moved onto the unit circle."""
    n = model.order if model.plant_order is None else model.plant_order
    return Plant(clip_poles(model.A[:n, :n]), np.hstack([model.matrix[:n, :1], model.B[:n]]), model.C[:, :n], model.D)


def compute_time_constants(model: Realization) -> Array:
    """Return, in samples, those of the modes that the inputs drive."""
    n = model.order if model.plant_order is None else model.plant_order
    return np.asarray(-1 / np.log(np.abs(compute_eigenvalues(model.A[:n, :n])).clip(1e-9, 1 - 1e-9)))


def simulate_states(plant: Plant, dataset: Dataset) -> Array:
    """Return the states (N, n) from zero in each run. The inputs must have no gaps."""
    states: Array = dataset.u @ plant.B[:, 1:].T + plant.B[:, 0]
    for start, stop in zip(dataset.run_starts, dataset.run_stops, strict=True):
        propagate_state(plant.A, states[start:stop], np.zeros(len(plant.A)))
    return states


def compute_output_error(plant: Plant, dataset: Dataset) -> Array:
    """Return y less the simulated outputs (N, m), with each run's initial state fitted."""
    errors: Array = dataset.y - simulate_states(plant, dataset) @ plant.C.T - dataset.u @ plant.D.T
    n, m = len(plant.A), dataset.m
    if not n or len(dataset.run_starts) > MAX_TRANSIENT_RUNS:
        return errors
    length = int((dataset.run_stops - dataset.run_starts).max())
    response = np.zeros((m, length, n))
    for output in range(m):
        propagate_state(plant.A.T, response[output], plant.C[output])
    regressors = np.concatenate((response.transpose(1, 0, 2), np.broadcast_to(np.eye(m), (length, m, m))), axis=2)
    for start, stop in zip(dataset.run_starts, dataset.run_stops, strict=True):
        head = errors[start:stop][:MAX_TRANSIENT_ROWS]
        if (observed := ~np.isnan(head)).sum() > 3 * (n + m):
            initial = solve_least_squares(regressors[: len(head)][observed], head[observed])[0][:n]
            errors[start:stop] -= regressors[: stop - start, :, :n] @ initial
    return errors


def balance_plant(plant: Plant, dataset: Dataset, whitening: Array, noise_correlation: float) -> Plant:
    """Return `plant` with its states in order of their effect on these data; see `truncate_plant`.

    The effect is measured after `whitening` (m, m) across the outputs, and after removing `noise_correlation`
    times the previous sample, so a slow mode counts for little where the noise drifts.
    """
    if not len(plant.A):
        return plant
    states = simulate_states(plant, dataset)
    filtered = states[1:] - noise_correlation * states[:-1]
    reachability = compute_triangular_factor(filtered - filtered.mean(axis=0))
    outputs = whitening @ plant.C
    values, vectors = np.linalg.eigh(compute_gramian(plant.A * (1 - 2 / len(dataset)), outputs.T @ outputs))
    observability = (vectors * np.sqrt(values.clip(0))).T
    left, singular_values, right = np.linalg.svd(observability @ reachability.T)
    kept = singular_values > 1e-9 * singular_values[0]
    forward = left[:, kept].T @ observability
    back = reachability.T @ right[kept].T / singular_values[kept]
    return Plant(forward @ plant.A @ back, forward @ plant.B, plant.C @ back, plant.D)


def drop_slow_modes(plant: Plant, radius: float) -> Plant:
    """Return the part of `plant` whose poles lie within `radius`."""
    A, basis, count = schur(plant.A, sort=lambda real, imaginary: np.hypot(real, imaginary) <= radius)
    coupling = (
        solve_sylvester(A[:count, :count], -A[count:, count:], A[:count, count:])
        if 0 < count < len(A)
        else A[:count, count:]
    )
    B = basis.T @ plant.B
    return Plant(A[:count, :count], B[:count] + coupling @ B[count:], plant.C @ basis[:, :count], plant.D)


def truncate_plant(balanced: Plant, order: int) -> Plant:
    return Plant(clip_poles(balanced.A[:order, :order]), balanced.B[:order], balanced.C[:, :order], balanced.D)
