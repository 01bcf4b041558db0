"""Simpler readings of a fitted model, each adopted unless the data contradict it.

A pole is not unstable, a slow mode is a disturbance that the inputs do not drive, and the operating point is
zero. One-step likelihood is nearly blind to all three, but a free run or a controller is not.
"""

from collections.abc import Callable
from functools import partial
from math import log

import numpy as np
from scipy.special import chdtri

from latentgym.core.linalg import compute_spectral_radius
from latentgym.core.validation import Array
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.likelihood.bounds import stabilize_filter
from latentgym.identification.likelihood.criterion import SIGNIFICANCE_LEVEL
from latentgym.identification.likelihood.objective import Objective
from latentgym.identification.likelihood.optimizer import (
    NEGLIGIBLE_COST,
    FitResult,
    Status,
    minimize_prediction_error,
    step_to_stability,
)
from latentgym.identification.likelihood.realization import Realization, anchor_to_origin

# The cost that stability may add. Under feedback an unstable plant shows only weakly, so less is granted.
STABILITY_ALLOWANCE = 25.0
STABILITY_ALLOWANCE_UNDER_FEEDBACK = 6.0
MISSPECIFIED_ALLOWANCE = 0.05  # per measured value, where the residuals show that the likelihood is not exact
MAX_OPEN_LOOP_GROWTH = 100.0  # times the ratio of signal to noise: a faster mode would have left the range of the data
MIN_DISTURBANCE_RADIUS = 0.95  # a faster mode cannot distort the steady-state gain much
CLEAR_COUPLING = 150.0  # an approximate chi-squared statistic
COUPLING_LEVEL = 1e-3
MAX_DECOUPLING_EXCESS = 8.0  # times the allowance: a decoupled start that is further behind is not refined
MIN_TRANSIENT_DECAY = 0.005  # of the outputs' level over the record, towards zero


def impose_constraint(
    objective: Objective,
    fit: FitResult,
    allowance: float,
    polish: bool,
    constrain: Callable[[Realization], Realization] | None = None,
    max_start_excess: float = np.inf,
) -> FitResult | None:
    """Return the best fit under `constrain`, or else the best stable one; None if it costs over `allowance`."""
    stable = constrain is None or compute_spectral_radius(fit.model.A) <= 1
    if constrain is None:
        start = step_to_stability(objective, fit.evaluation)
    else:
        start = objective.try_evaluate(lambda: stabilize_filter(constrain(fit.model), objective.count))
    if start is None or start.cost - fit.cost > max_start_excess:
        return None
    result = fit._replace(evaluation=start)
    if polish and (start.cost > fit.cost + NEGLIGIBLE_COST or start.model.origin is not fit.model.origin):
        result = minimize_prediction_error(objective, start, fit.cost + allowance, stable, constrain=constrain)
        result = result._replace(status=Status.STALLED) if result.status == Status.ABANDONED else result
    return result if result.cost < fit.cost + allowance else None


def enforce_stability(
    dataset: Dataset,
    objective: Objective,
    fit: FitResult,
    feedback: bool,
    polish: bool,
    is_misspecified: Callable[[], bool],
) -> tuple[FitResult, list[str]]:
    """Move unstable poles onto the unit circle, unless the data demand them."""
    if (radius := compute_spectral_radius(fit.model.A)) <= 1:
        return fit, []
    allowance = STABILITY_ALLOWANCE_UNDER_FEEDBACK if feedback else STABILITY_ALLOWANCE
    growth = log(radius) * np.median(dataset.run_stops - dataset.run_starts)
    if not feedback and growth > log(MAX_OPEN_LOOP_GROWTH / np.abs(fit.model.root.diagonal()).min()):
        allowance = np.inf
    stable = impose_constraint(objective, fit, allowance, polish)
    if stable is None and is_misspecified():
        allowance = MISSPECIFIED_ALLOWANCE * objective.count * dataset.m
        stable = impose_constraint(objective, fit, allowance, polish)
    if stable is None:
        return fit, [f"The plant is unstable, with a pole at radius {radius:.6g}, so its free run diverges."]
    note = (
        f"A pole at radius {radius:.6g} was moved onto the unit circle: the data cannot distinguish it from an "
        "integrator or an undamped mode."
    )
    return stable, [note]


def decouple_modes(model: Realization, poles: Array) -> Realization:
    """Return `model` without input coupling to the input-driven modes nearest `poles` and their conjugates."""
    model, size = model.copy(), model.order if model.plant_order is None else model.plant_order
    values, modes = np.linalg.eig(model.A[:size, :size])
    chosen = np.isin(values.real, values.real[np.abs(values - poles[:, None]).argmin(axis=1)])
    model.B[:size] -= (modes[:, chosen] @ np.linalg.solve(modes, model.B[:size])[chosen]).real
    return anchor_to_origin(model)


def decouple_disturbances(objective: Objective, fit: FitResult, polish: bool) -> tuple[FitResult, list[str]]:
    """Remove the inputs' effect on each slow mode where it is not significant."""
    model = fit.model
    size = model.order if model.plant_order is None else model.plant_order
    if not model.p or compute_spectral_radius(model.A[:size, :size]) <= MIN_DISTURBANCE_RADIUS:
        return fit, []
    poles, modes = np.linalg.eig(model.A[:size, :size])
    # A mode whose drive from the inputs stands far above both kinds of noise needs no test.
    coordinates = np.linalg.lstsq(modes, model.matrix[:size, 1 + model.order :])[0]
    drives = np.sum(np.abs(coordinates[:, : model.p] @ fit.evaluation.sample[:, 1 + model.order :].T) ** 2, axis=1)
    visibility = np.sum(np.abs(np.linalg.solve(model.root, model.C[:, :size] @ modes)) ** 2, axis=0)
    noise = np.sum(np.abs(coordinates[:, model.p :]) ** 2, axis=1) + 1 / visibility.clip(1e-300)
    doubtful = (drives * objective.count < CLEAR_COUPLING * noise) | (model.plant_order is not None)
    slow = poles[doubtful & (np.abs(poles) > MIN_DISTURBANCE_RADIUS) & (poles.imag >= 0) & (np.abs(poles) <= 1)]
    undriven = slow[:0]
    for pole in slow[np.argsort(-np.abs(slow))]:
        if objective.budget.remaining <= 0:
            break
        trial, allowance = np.append(undriven, pole), float(chdtri(model.p * (1 + bool(pole.imag)), COUPLING_LEVEL))
        constrain = partial(decouple_modes, poles=trial)
        if decoupled := impose_constraint(
            objective, fit, allowance, polish, constrain, MAX_DECOUPLING_EXCESS * allowance
        ):
            fit, undriven = decoupled, trial
    if not len(undriven):
        return fit, []
    radii = ", ".join(f"{radius:.6g}" for radius in np.abs(undriven))
    return fit, [f"The inputs do not significantly drive the mode(s) at radius {radii}, which count as a disturbance."]


def may_rest_at_zero(dataset: Dataset, model: Realization) -> bool:
    """Return whether the operating point may be zero: each channel comes near zero, or decays towards it."""
    p, length = dataset.p, int(dataset.run_stops[0])
    if dataset.spans_zero.all() or not dataset.spans_zero[:p].all():
        return bool(dataset.spans_zero.all())
    if compute_spectral_radius(model.A) ** length < 0.05:
        return False
    far = dataset.y[:length, ~dataset.spans_zero[p:]] - dataset.origin[p:][~dataset.spans_zero[p:]]
    early, late = (np.nansum(part**2) / max(np.sum(~np.isnan(part)), 1) for part in np.array_split(far, 2))
    return bool(late < (1 - MIN_TRANSIENT_DECAY) * early or len(dataset.run_starts) > 1)


def remove_offsets(dataset: Dataset, objective: Objective, fit: FitResult, required: bool) -> FitResult:
    """Return the fit with its operating point at zero, if that is `required` or its offsets are not significant."""
    allowance = np.inf if required else float(chdtri(dataset.m, SIGNIFICANCE_LEVEL))

    def constrain(model: Realization) -> Realization:
        return anchor_to_origin(model._replace(origin=dataset.origin))

    return impose_constraint(objective, fit, allowance, True, constrain) or fit
