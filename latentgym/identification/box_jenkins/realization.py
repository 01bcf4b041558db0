"""One output's paths and noise model as a state-space model, with the errors of its entries."""

from collections.abc import Callable
from math import floor

import numpy as np
from scipy.linalg import block_diag

from latentgym.core.linalg import compute_cholesky, compute_covariance_root, compute_gramian, invert_triangular
from latentgym.core.validation import Array
from latentgym.identification.box_jenkins.noise import NoiseModel
from latentgym.identification.box_jenkins.paths import Path
from latentgym.identification.box_jenkins.problem import Plant, Solution
from latentgym.identification.likelihood.bounds import project_stable
from latentgym.identification.likelihood.information import ParameterErrors
from latentgym.identification.likelihood.realization import Realization, change_basis, normalize_basis
from latentgym.statespace.delays import Taps

DIFFERENCE_STEP = 1e-6


def list_taps(plant: Plant) -> Taps:
    """Return one tap for each path with a whole delay, and two adjacent ones for each other path."""
    pairs = [(channel, floor(path.delay) + offset) for channel, path in plant.items() for offset in _list_offsets(path)]
    return Taps(*np.array(pairs, dtype=np.int64).reshape(-1, 2).T)


def realize_noise(noise: NoiseModel, spacing: float, sample_count: int) -> Realization:
    """Return the innovation form of `noise`, without inputs.

    Args:
        noise: fitted to the measured rows.
        spacing: the usual number of rows from one of those to the next. Above 1, `noise` has at most one state.
        sample_count: the rows of the record.
    """
    A = noise.F + np.outer(noise.K, noise.C)
    K, drift = noise.K, noise.K * noise.bias
    if spacing > 1:  # the same decay, variance and drift, spread over the rows in between
        A, K, drift = A.clip(0) ** (1 / spacing), K / np.sqrt(spacing), drift / spacing
    deviation = np.sqrt(noise.variance)
    matrix = np.vstack([np.column_stack([drift, A, K * deviation]), [noise.mean + noise.bias, *noise.C, deviation]])
    model = Realization(matrix, noise.order, np.zeros(0, dtype=bool), None, plant_order=0)
    return normalize_basis(project_stable(model, sample_count), sample_count)


def realize_output(
    solution: Solution,
    compute_covariance: Callable[[], Array],
    noise: Realization,
    input_levels: Array,
    sample_count: int,
) -> tuple[Realization, Callable[[], ParameterErrors]]:
    """Return the model whose inputs are `list_taps(solution.plant)`, and a function for its errors.

    Args:
        solution: the plant.
        compute_covariance: returns that of its parameters, in the order of `PlantProblem.differentiate`.
        noise: the noise model.
        input_levels: (p,) the inputs at which the plant's states are zero.
        sample_count: the rows of the record.
    """
    paths = list(solution.plant.values())
    plant_order = sum(path.pole_count for path in paths)
    levels = input_levels[list_taps(solution.plant).channels]
    feedthrough = np.array([path.has_feedthrough for path in paths for _ in _list_offsets(path)], dtype=bool)
    nonlinear = [value for path in paths for value in (*path.log_coefficients, path.delay)]
    parameters = np.concatenate([nonlinear, *solution.numerators.values()])

    def build_companion_form(values: Array) -> Realization:
        A, B, C, D = _connect_paths(paths, values)
        matrix = np.zeros((plant_order + noise.order + 1, 2 + plant_order + noise.order + len(levels)))
        model = Realization(matrix, plant_order + noise.order, feedthrough, None, plant_order)
        model.A[:] = block_diag(A, noise.A)
        model.B[:plant_order] = B
        model.C[:] = np.append(C, noise.C)
        model.D[:] = D
        matrix[plant_order:, [0, -1]] = noise.matrix[:, [0, -1]]
        matrix[:, 0] -= matrix[:, 1 + model.order : -1] @ levels
        return model

    companion = build_companion_form(parameters)
    forward = _compute_path_basis(companion, paths, sample_count)
    back = invert_triangular(forward) if len(forward) else forward
    model = change_basis(companion, forward, back)

    def build_matrix(values: Array) -> Array:
        return change_basis(build_companion_form(values), forward, back).matrix

    def estimate_errors() -> ParameterErrors:
        steps = DIFFERENCE_STEP * np.diag(
            np.append(np.ones(len(nonlinear)), np.abs(parameters[len(nonlinear) :]) + 1e-30)
        )
        changes = [
            (build_matrix(parameters + step) - build_matrix(parameters - step)) / (2 * step.sum()) for step in steps
        ]
        derivatives = np.reshape(changes, (-1, *model.matrix.shape))
        derivatives[:, :, 0] = 0.0
        rows, columns = np.nonzero(derivatives.any(axis=0))
        covariance = compute_covariance()[: len(steps), : len(steps)]
        root = derivatives[:, rows, columns].T @ compute_covariance_root(covariance)
        # The output's mean is known far better than any gain, so each error acts about the mean state and input.
        right = np.eye(model.matrix.shape[1])[:, columns]
        rest_state = np.linalg.solve(
            np.eye(plant_order) - model.A[:plant_order, :plant_order], model.matrix[:plant_order, 0]
        )
        right[0] = -rest_state @ right[1 : 1 + plant_order]
        level_error = model.root / np.sqrt(sample_count)
        left = np.eye(len(model.matrix))[:, [*rows, -1]]
        return ParameterErrors(left, np.column_stack([right, np.eye(len(right), 1)]), block_diag(root, level_error))

    return model, estimate_errors


def _list_offsets(path: Path) -> range:
    return range(2 if path.delay % 1 else 1)


def _connect_paths(paths: list[Path], parameters: Array) -> tuple[Array, Array, Array, Array]:
    """Return A, B, C and D of the sum of `paths`, at other values of their parameters. B has a column per tap."""
    order, tap_count = sum(path.pole_count for path in paths), sum(len(_list_offsets(path)) for path in paths)
    A, B, C, D = np.zeros((order, order)), np.zeros((order, tap_count)), np.zeros(order), np.zeros(tap_count)
    numerators = parameters[order + len(paths) :]
    first_state = first_tap = 0
    for index, path in enumerate(paths):
        n = path.pole_count
        own = parameters[first_state + index : first_state + index + n + 1]
        coefficients, fraction = np.exp(own[:-1]), own[-1] - floor(path.delay)
        tap_weights = np.array([1 - fraction, fraction] if path.delay % 1 else [1.0])
        numerator = np.pad(numerators[: path.zero_count + 1], (0, n - path.zero_count))
        states, taps = slice(first_state, first_state + n), slice(first_tap, first_tap + len(tap_weights))
        # State k is s^k / F(s) of the input, so it is the increment of state k - 1.
        is_last = np.arange(n) == n - 1
        A[states, states] = np.eye(n) + np.eye(n, k=1) - np.outer(is_last, coefficients)
        B[states, taps] = np.outer(is_last, tap_weights)
        C[states] = (numerator[:-1] - numerator[-1] * coefficients) @ np.linalg.matrix_power(
            A[states, states], path.lead
        )
        D[taps] = numerator[-1] * tap_weights
        numerators, first_state, first_tap = numerators[path.zero_count + 1 :], states.stop, taps.stop
    return A, B, C, D


def _compute_path_basis(model: Realization, paths: list[Path], sample_count: int) -> Array:
    """Return the upper-triangular change of basis that makes each path output-normal, and mixes no two."""
    forward = np.eye(model.order)
    start = 0
    for path in paths:
        states = slice(start, start + path.pole_count)
        start = states.stop
        if path.pole_count:
            whitened = model.C[:, states] / model.root
            gramian = compute_gramian(model.A[states, states] * (1 - 0.5 / sample_count), whitened.T @ whitened)
            forward[states, states] = compute_cholesky(gramian + np.diag(1e-13 * gramian.diagonal() + 1e-200))
    return forward
