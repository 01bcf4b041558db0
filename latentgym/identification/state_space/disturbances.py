"""Takes a slow mode of a joint model for a disturbance that the inputs do not drive, unless the data contradict that.

The one-step likelihood is nearly blind to the difference, but a free run or a controller is not.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import chdtri

from latentgym.core.linalg import compute_spectral_radius
from latentgym.core.validation import Array
from latentgym.identification.likelihood.bounds import stabilize_filter
from latentgym.identification.likelihood.levenberg_marquardt import Status
from latentgym.identification.likelihood.objective import Objective
from latentgym.identification.likelihood.optimizer import NEGLIGIBLE_COST, FitResult, minimize_prediction_error
from latentgym.identification.likelihood.realization import Realization, anchor_to_origin
from latentgym.identification.likelihood.work_limit import WorkLimit

MIN_DISTURBANCE_RADIUS = 0.95  # a faster mode cannot distort the steady-state gain much
CLEAR_COUPLING = 150.0  # an approximate chi-squared statistic
COUPLING_LEVEL = 1e-3
MAX_DECOUPLING_EXCESS = 8.0  # times the allowance: a decoupled start that is further behind is not refined


def decouple_disturbances(
    objective: Objective, fit: FitResult, work_limit: WorkLimit | None = None
) -> tuple[FitResult, list[str]]:
    """Remove the inputs' effect on each slow mode where it is not significant.

    Args:
        objective: the cost that `fit` minimises.
        fit: the model.
        work_limit: for refining each decoupled model. Without one, none is refined.

    Returns:
        The model, and a note if it has changed.
    """
    undriven: list[complex] = []
    for pole in _find_weakly_driven_poles(objective, fit):
        if work_limit and not work_limit.try_spend(objective.estimate_step_work(fit.model.order)):
            break
        allowance = float(chdtri(fit.model.p * (1 + bool(pole.imag)), COUPLING_LEVEL))
        constrain = partial(_decouple_modes, poles=np.array([*undriven, pole]))
        decoupled = _impose_constraint(objective, fit, constrain, allowance, work_limit)
        if decoupled:
            fit = decoupled
            undriven.append(pole)
    if not undriven:
        return fit, []
    radii = ", ".join(f"{abs(pole):.6g}" for pole in undriven)
    return fit, [f"The inputs do not significantly drive the mode(s) at radius {radii}, which count as a disturbance."]


def _impose_constraint(
    objective: Objective,
    fit: FitResult,
    constrain: Callable[[Realization], Realization],
    allowance: float,
    work_limit: WorkLimit | None,
) -> FitResult | None:
    """Return the best fit under `constrain`; None if it adds over `allowance` to the cost."""
    start = objective.try_evaluate(lambda: stabilize_filter(constrain(fit.model), objective.count))
    if start is None or start.cost - fit.cost > MAX_DECOUPLING_EXCESS * allowance:
        return None
    result = fit._replace(evaluation=start)
    if work_limit and start.cost > fit.cost + NEGLIGIBLE_COST:
        is_stable = compute_spectral_radius(fit.model.A) <= 1
        result = minimize_prediction_error(
            objective, start, fit.cost + allowance, stable=is_stable, constrain=constrain, work_limit=work_limit
        )
        result = result._replace(status=Status.STALLED) if result.status == Status.ABANDONED else result
    return result if result.cost < fit.cost + allowance else None


def _count_driven_states(model: Realization) -> int:
    return model.order if model.plant_order is None else model.plant_order


def _find_weakly_driven_poles(objective: Objective, fit: FitResult) -> Array:
    """Return the slow, stable poles whose drive from the inputs needs a test, slowest first, without conjugates."""
    model = fit.model
    size = _count_driven_states(model)
    if not model.p or compute_spectral_radius(model.A[:size, :size]) <= MIN_DISTURBANCE_RADIUS:
        return np.zeros(0)
    poles, modes = np.linalg.eig(model.A[:size, :size])
    coordinates = np.linalg.lstsq(modes, model.matrix[:size, 1 + model.order :])[0]
    inputs = fit.evaluation.sample[:, 1 + model.order :]
    drives = np.sum(np.abs(coordinates[:, : model.p] @ inputs.T) ** 2, axis=1)
    visibility = np.sum(np.abs(np.linalg.solve(model.root, model.C[:, :size] @ modes)) ** 2, axis=0)
    noise = np.sum(np.abs(coordinates[:, model.p :]) ** 2, axis=1) + 1 / visibility.clip(1e-300)
    # A mode whose drive stands far above both the process noise and the sensor noise needs no test.
    needs_test = (drives * objective.count < CLEAR_COUPLING * noise) | (model.plant_order is not None)
    radii = np.abs(poles)
    slow = poles[needs_test & (radii > MIN_DISTURBANCE_RADIUS) & (radii <= 1) & (poles.imag >= 0)]
    return np.asarray(slow[np.argsort(-np.abs(slow))])


def _decouple_modes(model: Realization, poles: Array) -> Realization:
    """Return `model` without input coupling to the input-driven modes nearest `poles` and their conjugates."""
    model = model.copy()
    size = _count_driven_states(model)
    values, modes = np.linalg.eig(model.A[:size, :size])
    is_chosen = np.isin(values.real, values.real[np.abs(values - poles[:, None]).argmin(axis=1)])
    model.B[:size] -= (modes[:, is_chosen] @ np.linalg.solve(modes, model.B[:size])[is_chosen]).real
    return anchor_to_origin(model)
