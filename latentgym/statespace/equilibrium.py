"""Equilibria of a model: the steady-state target, and the operating point."""

from dataclasses import replace

import numpy as np
from scipy.linalg import null_space

from latentgym.core.linalg import replace_zero_scales
from latentgym.core.validation import Array
from latentgym.statespace.delays import get_register_layout
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.modes import REST_POINT

RANK_TOLERANCE = 1e-10


def solve_steady_state(dynamics: Array, drift: Array, weight: Array, target: Array) -> Array:
    """Return the (x, u) with x = A x + B u + drift that minimises |weight @ ((C x + D u, u) - target)|.

    `dynamics` is [A B; C D]. `drift` (n, k) and `target` (m + p, k) hold k problems; the result is (n + p, k).
    Where no equilibrium exists, the equation holds in the least-squares sense.
    """
    point, free, signals = _parametrize_equilibria(dynamics, drift, weight)
    point += free @ np.linalg.lstsq(signals @ free, weight @ target - signals @ point, rcond=RANK_TOLERANCE)[0]
    return point


def find_free_equilibria(dynamics: Array, n: int, weight: Array) -> Array:
    """Return columns (n + p, k) for the changes of (x, u) at rest that `weight` does not see."""
    _, free, signals = _parametrize_equilibria(dynamics, np.zeros((n, 0)), weight)
    return np.asarray(free @ null_space(signals @ free, RANK_TOLERANCE))


def _parametrize_equilibria(dynamics: Array, drift: Array, weight: Array) -> tuple[Array, Array, Array]:
    """Return an equilibrium per column of `drift`, the directions to all others, and the map to weighted (y, u)."""
    n = len(drift)
    p = dynamics.shape[1] - n
    scale = np.concatenate([np.ones(n), 1 / replace_zero_scales(np.linalg.norm(dynamics[:n, n:], axis=0))])
    left, singular_values, right = np.linalg.svd((dynamics[:n] - np.eye(n, n + p)) * scale)
    rank = int(np.sum(singular_values > 1e-14 * singular_values[0]))
    right = right.T * scale[:, None]
    point = -right[:, :rank] @ (left[:, :rank].T @ drift / singular_values[:rank, None])
    return point, right[:, rank:], weight @ np.vstack([dynamics[n:], np.eye(p, n + p, n)])


def compute_rest_map(model: InnovationModel) -> Array:
    """Return the state (n, p + m + 1) at which the steady filter rests, from (u - u_offset, y - y_offset, 1)."""
    core = model.core
    taps = model.taps
    F, from_taps, K, _ = core.get_predictor()
    drive = np.column_stack([taps.sum_by_input(from_taps), K, core.drift])
    registers = np.eye(drive.shape[1])[get_register_layout(taps)[0]]
    return np.vstack([np.linalg.solve(REST_POINT * np.eye(core.order) - F, drive), registers])


def shift_to_equilibrium(model: InnovationModel, weight: Array) -> InnovationModel:
    """Return `model` measured from the equilibrium with the least `|weight @ (y, u)|`; unchanged if it has none."""
    core = model.core
    taps = model.taps
    n = core.order
    # At rest, all taps of an input carry the same value.
    dynamics = np.block([[core.A, taps.sum_by_input(core.B)], [core.C, model.D]])
    offsets = np.concatenate([model.y_offset, model.u_offset])
    shift = solve_steady_state(dynamics, core.drift[:, None], weight, -offsets[:, None])[:, 0]
    moved = dynamics @ shift
    if np.abs(moved[:n] - shift[:n] + core.drift).max() > 1e-6 * np.abs(core.drift).max() > 0:
        return model
    u_offset = model.u_offset + shift[n:]
    shifted = replace(core, y_offset=core.y_offset + moved[n:], u_offset=u_offset[taps.channels], drift=np.zeros(n))
    return model.with_core(shifted)
