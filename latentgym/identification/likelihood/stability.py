"""The stable version of an unstable model."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import compute_spectral_radius
from latentgym.identification.likelihood.bounds import linearize_bounds
from latentgym.identification.likelihood.levenberg_marquardt import MIN_DAMPING
from latentgym.identification.likelihood.objective import Objective
from latentgym.identification.likelihood.optimizer import (
    NEGLIGIBLE_COST,
    FitResult,
    minimize_prediction_error,
    step_to_stability,
)
from latentgym.identification.likelihood.work_limit import WorkLimit

# An instability is significant if a stable model adds more than this to -2 log-likelihood. A pole on the unit
# circle has no chi-squared statistic, hence the wide margin. Under feedback an unstable plant shows only weakly.
MAX_INSIGNIFICANT_COST = 25.0
MAX_INSIGNIFICANT_COST_UNDER_FEEDBACK = 6.0
CLEAR_INSTABILITY = 400.0  # a Wald statistic that needs no such comparison


class Version(NamedTuple):
    """A model, and what the user should know about its stability.

    Attributes:
        fit: the model.
        notes: about its poles.
        stabilize: if the model is significantly unstable, returns its stable version, or None if there is none.
    """

    fit: FitResult
    notes: tuple[str, ...] = ()
    stabilize: Callable[[], Version | None] | None = None


def settle_stability(
    objective: Objective, fit: FitResult, *, has_feedback: bool, polish: bool, work_limit: WorkLimit
) -> Version:
    """Return `fit`, or its stable version if the instability is not significant.

    Args:
        objective: the cost that `fit` minimises.
        fit: a model that may be unstable.
        has_feedback: whether the data come from a closed loop.
        polish: whether to refine the stable version.
        work_limit: bounds the search for it.
    """
    radius = compute_spectral_radius(fit.model.A)
    if radius <= 1:
        return Version(fit)

    def stabilize(work_limit: WorkLimit, target_cost: float = np.inf) -> Version | None:
        start = step_to_stability(objective, fit.evaluation, work_limit)
        if start is None:
            return None
        stable = fit._replace(evaluation=start)
        if polish and start.cost > fit.cost + NEGLIGIBLE_COST:
            stable = minimize_prediction_error(objective, start, target_cost, stable=True, work_limit=work_limit)
        note = (
            f"A pole at radius {radius:.6g} was moved onto the unit circle: the data cannot distinguish it from an "
            "integrator or an undamped mode."
        )
        return Version(stable, (note,))

    if _compute_wald_statistic(objective, fit) < CLEAR_INSTABILITY:
        max_cost = fit.cost + (MAX_INSIGNIFICANT_COST_UNDER_FEEDBACK if has_feedback else MAX_INSIGNIFICANT_COST)
        version = stabilize(work_limit, max_cost)
        if version and version.fit.cost < max_cost:
            return version
    note = f"The plant is unstable, with a pole at radius {radius:.6g}, so its free run diverges."
    total_work = work_limit.total
    return Version(fit, (note,), lambda: stabilize(WorkLimit(total_work)))


def _compute_wald_statistic(objective: Objective, fit: FitResult) -> float:
    """Return the largest squared distance of a pole outside the unit circle, in standard errors; 0 if unknown."""
    if fit.linearization is None:
        return 0.0
    directions, _, information = fit.linearization
    normals, slacks = linearize_bounds(directions, objective.count, stable=True)
    damped = information + MIN_DAMPING * objective.count * np.eye(len(information))
    variances = np.vecdot(normals, np.linalg.solve(damped, normals.T).T)
    return float(np.max(np.minimum(slacks, 0) ** 2 / variances.clip(1e-300), initial=0.0))
