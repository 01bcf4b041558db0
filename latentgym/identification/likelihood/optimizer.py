"""Stage 5: Levenberg-Marquardt on the prediction error."""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
lazy from scipy.optimize import nnls

from latentgym.core.linalg import compute_cholesky, replace_zero_scales, solve_upper
from latentgym.core.validation import Array
from latentgym.identification.likelihood.bounds import LinearBounds, linearize_bounds, project_stable, stabilize_filter
from latentgym.identification.likelihood.directions import Directions, make_directions
from latentgym.identification.likelihood.objective import Evaluation, Linearization, Objective
from latentgym.identification.likelihood.realization import Realization

MAX_ITERATIONS = 40
MAX_STABILIZING_STEPS = 3
NEGLIGIBLE_COST = 4.0  # two standard errors in one direction
MAX_SLOW_STEPS = 3
MAX_DAMPING = 1e12
MIN_DAMPING = 1e-7  # relative to the information of one well-determined direction
FIRST_DAMPING = 1e-4  # after a rejected step
MAX_PARAMETERS = 3000  # past this, one factorisation of the information matrix takes seconds
OPTIMISM = 3.0  # the cost is assumed to fall by at most this many times what the quadratic model predicts
BASE_TOLERANCE = 0.1  # of the cost; with the next, a hundredth of the excess that estimation error causes anyway
TOLERANCE_PER_PARAMETER = 0.01


class Status(StrEnum):
    CONVERGED = "converged"  # the predicted further decrease is within the tolerance
    STALLED = "stalled in a flat valley"
    ITERATION_LIMIT = "stopped at its iteration limit"
    WORK_LIMIT = "stopped at its work limit"
    ABANDONED = "abandoned, as another candidate is better"
    NOT_RUN = "off"


class FitResult(NamedTuple):
    evaluation: Evaluation
    status: Status = Status.NOT_RUN
    linearization: Linearization | None = None  # the last one, at most one step before `model`

    @property
    def model(self) -> Realization:
        return self.evaluation.model

    @property
    def cost(self) -> float:
        """-2 log-likelihood, up to a constant."""
        return self.evaluation.cost


def minimize_prediction_error(
    objective: Objective,
    start: Evaluation,
    target_cost: float = np.inf,
    stable: bool = False,
    max_iterations: int = MAX_ITERATIONS,
    free_plant: bool = True,
    constrain: Callable[[Realization], Realization] | None = None,
) -> FitResult:
    """Return the local optimum near `start`, or stop as soon as `target_cost` is out of reach.

    The predictor stays stable and, with `stable`, so does the plant. `constrain` projects each trial further.
    """
    current, damping, linearization, slow_steps, near_bound = start, MIN_DAMPING, None, 0, False

    def take_step(directions: Directions, step: Array) -> Realization:
        nonlocal near_bound
        free = directions.apply_step(step)
        projected = (project_stable if stable else stabilize_filter)(free, objective.count)
        near_bound |= projected is not free and not np.array_equal(projected.matrix, free.matrix)
        return projected if constrain is None else stabilize_filter(constrain(projected), objective.count)

    for iteration in range(max_iterations):
        if objective.budget.remaining <= 0 or current.model.parameter_count > MAX_PARAMETERS:
            return FitResult(current, Status.WORK_LIMIT, linearization)
        directions = make_directions(current.model, current.sample, objective.has_free_covariance, free_plant)
        if not directions.groups:
            return FitResult(current, Status.CONVERGED)
        with np.errstate(over="ignore", invalid="ignore"):  # no step follows from that, so the fit stalls
            linearization, bounds = objective.linearize(directions), None
        tolerance, reachable = BASE_TOLERANCE + TOLERANCE_PER_PARAMETER * directions.size, None
        while True:
            if near_bound and bounds is None:
                bounds, reachable = linearize_bounds(directions, objective.count, stable), None
            if reachable is None or damping > MIN_DAMPING:
                step, predicted = _solve_step(objective, linearization, damping, bounds)
            if reachable is None:
                reachable = (
                    predicted
                    if damping <= MIN_DAMPING
                    else _solve_step(objective, linearization, MIN_DAMPING, bounds)[1]
                )
                if reachable < tolerance:
                    return FitResult(current, Status.CONVERGED, linearization)
                if current.cost - OPTIMISM * reachable > target_cost:
                    return FitResult(current, Status.ABANDONED, linearization)
            trial = objective.try_evaluate(take_step, directions, step)
            if trial is not None and trial.cost < current.cost:
                break
            if near_bound and bounds is None:
                continue
            if not predicted > tolerance / 2 or objective.budget.remaining <= 0 or damping > MAX_DAMPING:
                status = Status.STALLED if objective.budget.remaining > 0 else Status.WORK_LIMIT
                return FitResult(current, status, linearization)
            damping = max(10 * damping, FIRST_DAMPING)
        decrease, current = current.cost - trial.cost, trial
        # A step that gains just what the undamped quadratic model predicted has landed on its minimum.
        if abs(reachable - decrease) < tolerance / 2:
            return FitResult(current, Status.CONVERGED, linearization)
        slow_steps = slow_steps + 1 if decrease < tolerance else 0
        if slow_steps == MAX_SLOW_STEPS:
            return FitResult(current, Status.STALLED, linearization)
        if iteration >= 2 and current.cost - OPTIMISM**2 * decrease > target_cost:
            return FitResult(current, Status.ABANDONED, linearization)
        ratio = decrease / predicted
        damping = max(damping * (0.1 if ratio > 0.7 else 3.0 if ratio < 0.3 else 1.0), MIN_DAMPING)
    return FitResult(current, Status.ITERATION_LIMIT, linearization)


def step_to_stability(objective: Objective, start: Evaluation) -> Evaluation | None:
    """Return a stable model near an unstable `start`.

    Moving the poles alone can ruin the predictions, so the other parameters compensate, to first order.
    """
    best, current = objective.try_evaluate(project_stable, start.model, objective.count), start
    for _ in range(MAX_STABILIZING_STEPS):
        if (
            objective.compute_score(best) < objective.compute_score(start) + NEGLIGIBLE_COST
            or start.model.parameter_count > MAX_PARAMETERS
            or objective.budget.remaining <= 0
        ):
            break
        directions = make_directions(current.model, current.sample, objective.has_free_covariance)
        bounds = linearize_bounds(directions, objective.count, stable=True)
        moved = directions.apply_step(_solve_step(objective, objective.linearize(directions), FIRST_DAMPING, bounds)[0])
        stable = objective.try_evaluate(project_stable, moved, objective.count)
        best = min(best, stable, key=objective.compute_score)
        if objective.compute_score(best) < objective.compute_score(start) + NEGLIGIBLE_COST:
            break
        following = objective.try_evaluate(stabilize_filter, moved, objective.count)
        if following is None or objective.compute_score(stable) < objective.compute_score(following) + NEGLIGIBLE_COST:
            break
        current = following
    return best


def _solve_step(
    objective: Objective, linearization: Linearization, damping: float, bounds: LinearBounds | None
) -> tuple[Array, float]:
    """Return the damped Gauss-Newton step within `bounds`, and the decrease of the cost that it predicts."""
    _, gradient, information = linearization
    damped = information.copy()
    damped.flat[:: len(damped) + 1] = information.diagonal() * (1 + 1e-12) + damping * objective.count
    factor, step, failed = lapack.dposv(damped, -gradient, overwrite_a=True)
    objective.budget.remaining -= len(damped) ** 3 / 10
    if failed:
        return 0 * gradient, np.nan
    if bounds is not None and (bounds.normals @ step > bounds.slacks + 1e-12).any():
        # The dual of this quadratic program is a non-negative least-squares problem in the multipliers.
        whitened = solve_upper(factor, bounds.normals.T, transposed=True)
        scale = replace_zero_scales(np.linalg.norm(whitened, axis=0))
        root = compute_cholesky((whitened / scale).T @ (whitened / scale) + 1e-10 * np.eye(len(scale)))
        violations = solve_upper(root, (bounds.normals @ step - bounds.slacks) / scale, transposed=True)
        step = step - solve_upper(factor, whitened @ (nnls(root, violations)[0] / scale))
    return step, float(-step.dot(2 * gradient + information.dot(step)))
