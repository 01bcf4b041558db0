"""Equilibria of a model: the steady-state target, and the operating point."""

from dataclasses import replace

import numpy as np

from latentgym.core.linalg import replace_zero_scales
from latentgym.core.validation import Array
from latentgym.statespace.model import InnovationModel


def solve_steady_state(dynamics: Array, drift: Array, weight: Array, target: Array) -> Array:
    """Return the (x, u) with x = A x + B u + drift that minimises |weight @ ((C x + D u, u) - target)|.

    `dynamics` is [A B; C D]. `drift` (n, k) and `target` (m + p, k) hold k problems; the result is (n + p, k).
    Where no equilibrium exists, the equation holds in the least-squares sense.
    """
    n = len(drift)
    p = dynamics.shape[1] - n
    scale = np.concatenate([np.ones(n), 1 / replace_zero_scales(np.linalg.norm(dynamics[:n, n:], axis=0))])
    left, singular_values, right = np.linalg.svd((dynamics[:n] - np.eye(n, n + p)) * scale)
    rank = int(np.sum(singular_values > 1e-14 * singular_values[0]))
    right = right.T * scale[:, None]
    point = -right[:, :rank] @ (left[:, :rank].T @ drift / singular_values[:rank, None])
    signals = weight @ np.vstack([dynamics[n:], np.eye(p, n + p, n)])
    free = right[:, rank:]
    point += free @ np.linalg.lstsq(signals @ free, weight @ target - signals @ point, rcond=1e-10)[0]
    return np.asarray(point)


def shift_to_equilibrium(model: InnovationModel, weight: Array) -> InnovationModel:
    """Return `model` measured from the equilibrium with the least `|weight @ (y, u)|`; unchanged if it has none."""
    core, taps = model.core, model.taps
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
