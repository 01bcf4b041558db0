"""Removes the unstable modes that are only harmonics of the plant's own.

Where episodes diverge, a nonlinear term grows like a power of the unstable mode, and a linear model takes it for a
further mode. That improves the prediction, but the inputs do not drive it, so no controller could stabilise the model.
"""

from functools import partial
from math import log

import numpy as np

from latentgym.core.linalg import compute_spectral_radius
from latentgym.core.validation import Array, Mask
from latentgym.identification.likelihood.bounds import stabilize_filter
from latentgym.identification.likelihood.objective import Objective
from latentgym.identification.likelihood.optimizer import FitResult, minimize_prediction_error
from latentgym.identification.likelihood.realization import Realization, change_basis
from latentgym.identification.likelihood.work_limit import WorkLimit
from latentgym.statespace.modes import make_real_basis

MIN_FAST_GROWTH = 1.05  # per sample
MAX_HARMONIC_RESIDUE = 0.01  # relative to that of the fast unstable mode that the inputs drive most
MAX_ERROR_RATIO = 2.0  # at one step; a mode whose removal costs more is the plant's own
REFINEMENT_WORK = 1e9  # multiplications


def remove_harmonics(objective: Objective, fit: FitResult) -> FitResult:
    """Return the joint model `fit` without the fast unstable modes that the inputs hardly drive beside another one.

    The model is refined under `objective` after each removal, which may bring up a further harmonic.
    """
    max_cost = fit.cost + 2 * objective.count * fit.model.m * log(MAX_ERROR_RATIO)
    while fit.model.p and compute_spectral_radius(fit.model.A) >= MIN_FAST_GROWTH:
        poles, modes = np.linalg.eig(fit.model.A)
        is_harmonic = _find_harmonics(fit.model, poles, modes)
        if not is_harmonic.any():
            break
        start = objective.try_evaluate(partial(_keep_modes, fit.model, modes, ~is_harmonic, objective.count))
        if start is None:
            break
        reduced = minimize_prediction_error(objective, start, work_limit=WorkLimit(REFINEMENT_WORK))
        if reduced.cost > max_cost:
            break
        fit = reduced
    return fit


def _find_harmonics(model: Realization, poles: Array, modes: Array) -> Mask:
    """Return (n,) which of the `poles`, whose eigenvectors are the columns of `modes`, are harmonics."""
    drives = np.linalg.norm(np.linalg.pinv(modes) @ model.B, axis=1)
    residues = drives * np.linalg.norm(model.C @ modes, axis=0)
    is_fast = np.abs(poles) >= MIN_FAST_GROWTH
    return np.asarray(is_fast & (residues < MAX_HARMONIC_RESIDUE * residues[is_fast].max()))


def _keep_modes(model: Realization, modes: Array, is_kept: Mask, sample_count: int) -> Realization:
    """Return the modal truncation of `model` to the columns of `modes` (n, n) that `is_kept` marks."""
    basis = make_real_basis(modes.T[is_kept])
    projection = (modes[:, is_kept] @ np.linalg.pinv(modes)[is_kept]).real
    return stabilize_filter(change_basis(model, basis.T @ projection, basis), sample_count)
