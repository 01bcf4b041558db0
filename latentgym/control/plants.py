"""The plants that the data allow, as stacks of matrices on which a loop can be closed."""

from typing import NamedTuple

import numpy as np

from latentgym.control.problem import ControlProblem
from latentgym.core.validation import Array, Indices
from latentgym.statespace.delays import Taps, append_delay_states
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.modes import find_driven_subspace
from latentgym.statespace.uncertainty import ModelError, ModelUncertainty, draw_errors

MAX_STACK_VALUES = 2**19
MAX_SAMPLE_COUNT = 100
MIN_SAMPLE_COUNT = 20
MAX_CHECK_WORK = 2e8  # sampled loops x their size cubed


class Plants(NamedTuple):
    """A stack of plants of one order, with an input for each of the `taps`."""

    A: Array
    B: Array
    C: Array
    D: Array
    taps: Taps


def sample_plants(
    problem: ControlProblem, model: InnovationModel, uncertainty: ModelUncertainty | None
) -> list[Plants]:
    """Return the plants of `sample_models`, if known. Disturbance modes are left out, as no loop can move them."""
    if uncertainty is None:
        return []
    loop_size = problem.model.order + model.core.order + 3 * len(model.C)
    count = int(np.clip(MAX_CHECK_WORK / loop_size**3, MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT))
    rng = np.random.default_rng(0)
    plants = []
    for draws in draw_errors(model, uncertainty, count, rng):
        stack_count = min(1 + len(draws.noise) * loop_size**2 // MAX_STACK_VALUES, len(draws.noise))
        for noise in np.array_split(draws.noise, stack_count):
            stack, noise_gain = make_plants(problem, draws.model, draws.uncertainty.compute_changes(noise))
            if error := draws.uncertainty.model_error:
                stack = _add_model_error(stack, noise_gain, error, rng)
            plants.append(_absorb_long_lags(stack, problem.model.taps.register_lengths))
    return plants


def make_plants(problem: ControlProblem, model: InnovationModel, changes: Array | None = None) -> tuple[Plants, Array]:
    """Return the states of the core that the action reaches, once for each of the `changes`, if any; and their K."""
    core = model.core
    n = model.core.order
    is_manipulated_tap = problem.manipulated[model.taps.channels]
    basis = find_driven_subspace(core.A, core.B[:, is_manipulated_tap])
    matrix = np.block([[core.A, core.B], [core.C, core.D]])[None]
    if changes is not None:
        matrix = matrix + changes[:, :, 1 : -len(core.C)]
    A = matrix[:, :n, :n]
    B = matrix[:, :n, n:]
    C = matrix[:, n:, :n]
    D = matrix[:, n:, n:]
    plants = Plants(basis.T @ A @ basis, basis.T @ B, C @ basis, D * core.D.any(axis=0), model.taps)
    return plants, basis.T @ core.K


def _absorb_long_lags(plants: Plants, register_lengths: Indices) -> Plants:
    """Return `plants` with states of their own for the dead time beyond the controller's `register_lengths` (p,)."""
    channels, lags = plants.taps
    reachable_lags = np.minimum(lags, register_lengths[channels])
    if (reachable_lags == lags).all():
        return plants
    sources, source_indices = np.unique(np.column_stack([channels, reachable_lags]), axis=0, return_inverse=True)
    remaining = Taps(source_indices, lags - reachable_lags)
    matrices = [append_delay_states(A, B, remaining) for A, B in zip(plants.A, plants.B, strict=True)]
    A, B = (np.array(stack) for stack in zip(*matrices, strict=True))
    C = np.pad(plants.C, ((0, 0), (0, 0), (0, A.shape[1] - plants.A.shape[1])))
    return Plants(A, B, C, plants.D[..., remaining.first_indices], Taps(*sources.T))


def _add_model_error(plants: Plants, K: Array, error: ModelError, rng: np.random.Generator) -> Plants:
    """Return `plants`, each with further states for a draw of `error`."""
    A, B, C, D, *_ = plants
    m, r = error.to_outputs.shape
    pole_count = len(error.poles)
    draws = error.mean + error.root @ rng.standard_normal((len(A), error.root.shape[1], r))
    draws = draws.reshape(len(A), pole_count, -1, r).mT.reshape(len(A), pole_count * r, -1)
    n = A.shape[1]
    to_outputs = np.tile(error.to_outputs, pole_count)
    C = np.concatenate([C, np.broadcast_to(to_outputs, (len(A), *to_outputs.shape))], axis=2)
    extended = np.pad(draws[..., -m:] @ C, ((0, 0), (n, 0), (0, 0)))
    extended[:, :n, :n] = A
    extended[:, :n, n:] = K @ to_outputs
    extended[:, n:, n:] += np.diag(np.repeat(error.poles, r))
    return plants._replace(A=extended, B=np.concatenate([B, draws[..., :-m] + draws[..., -m:] @ D], axis=1), C=C)
