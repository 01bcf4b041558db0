"""Levenberg-Marquardt on the prediction error."""

from collections.abc import Callable
from dataclasses import dataclass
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
from latentgym.identification.likelihood.work_limit import WorkLimit

MAX_ITERATIONS = 40
ITERATION_OVERHEAD = 3e6  # multiplications that the interpreter's share of one iteration is worth
MAX_STABILIZING_STEPS = 3
NEGLIGIBLE_COST = 4.0  # two standard errors in one direction
MAX_SLOW_STEPS = 3
MAX_DAMPING = 1e12
MIN_DAMPING = 1e-7  # relative to the information of one well-determined direction
FIRST_DAMPING = 1e-4  # after a rejected step
MAX_PARAMETERS = 3000  # past this, one factorisation of the information matrix takes seconds
MAX_DECREASE_RATIO = 3.0  # the cost is assumed to fall by at most this many times what the quadratic model predicts
BASE_TOLERANCE = 0.1  # of the cost; with the next, a hundredth of the excess that estimation error causes anyway
TOLERANCE_PER_PARAMETER = 0.01


class Status(StrEnum):
    """Why the optimiser stopped."""

    CONVERGED = "converged"  # the predicted further decrease is within the tolerance
    STALLED = "stalled in a flat valley"
    ITERATION_LIMIT = "stopped at its iteration limit"
    WORK_LIMIT = "stopped at its work limit"
    ABANDONED = "abandoned, as another candidate is better"
    NOT_RUN = "off"


class FitResult(NamedTuple):
    """The end of a search.

    Attributes:
        evaluation: of the best model.
        status: why the search stopped.
        linearization: the last one, at most one step before that model.
    """

    evaluation: Evaluation
    status: Status = Status.NOT_RUN
    linearization: Linearization | None = None

    @property
    def model(self) -> Realization:
        """The best model."""
        return self.evaluation.model

    @property
    def cost(self) -> float:
        """-2 log-likelihood, up to a constant."""
        return self.evaluation.cost


class _Step(NamedTuple):
    """An accepted step."""

    evaluation: Evaluation
    predicted_decrease: float
    reachable_decrease: float  # what the quadratic model predicts without damping


@dataclass
class _StepSearch:
    """Finds a step that lowers the cost. The last two attributes carry over from one iteration to the next.

    Attributes:
        objective, target_cost, stable, constrain: see `minimize_prediction_error`.
        damping: relative to the information of one well-determined direction.
        is_near_bound: whether a trial has crossed a bound on the poles. Only then are the bounds linearised.
    """

    objective: Objective
    target_cost: float
    stable: bool
    constrain: Callable[[Realization], Realization] | None
    damping: float = MIN_DAMPING
    is_near_bound: bool = False

    def find_step(self, cost: float, linearization: Linearization, tolerance: float) -> _Step | Status:
        """Raise the damping until a step lowers `cost`. Return that step, or the reason to stop."""
        objective = self.objective
        directions = linearization.directions
        bounds = linearize_bounds(directions, objective.count, self.stable) if self.is_near_bound else None
        step, reachable = _solve_step(objective, linearization, MIN_DAMPING, bounds)
        if reachable < tolerance:
            return Status.CONVERGED
        if cost - MAX_DECREASE_RATIO * reachable > self.target_cost:
            return Status.ABANDONED
        predicted = reachable
        while True:
            if self.damping > MIN_DAMPING:
                step, predicted = _solve_step(objective, linearization, self.damping, bounds)
            trial = objective.try_evaluate(self._take_step, directions, step)
            if trial is not None and trial.cost < cost:
                return _Step(trial, predicted, reachable)
            if self.is_near_bound and bounds is None:  # this trial was the first to cross a bound
                return self.find_step(cost, linearization, tolerance)
            if not predicted > tolerance / 2 or self.damping > MAX_DAMPING:  # `predicted` may be NaN
                return Status.STALLED
            self.damping = max(10 * self.damping, FIRST_DAMPING)

    def adapt_damping(self, decrease_ratio: float) -> None:
        """Adapt the damping to the ratio of the last step's actual to its predicted decrease."""
        if decrease_ratio > 0.7:
            self.damping = max(0.1 * self.damping, MIN_DAMPING)
        elif decrease_ratio < 0.3:
            self.damping *= 3

    def _take_step(self, directions: Directions, step: Array) -> Realization:
        count = self.objective.count
        free = directions.apply_step(step)
        projected = project_stable(free, count) if self.stable else stabilize_filter(free, count)
        if projected is not free and not np.array_equal(projected.matrix, free.matrix):
            self.is_near_bound = True
        return projected if self.constrain is None else stabilize_filter(self.constrain(projected), count)


def minimize_prediction_error(
    objective: Objective,
    start: Evaluation,
    target_cost: float = np.inf,
    *,
    stable: bool = False,
    max_iterations: int = MAX_ITERATIONS,
    constrain: Callable[[Realization], Realization] | None = None,
    work_limit: WorkLimit | None = None,
) -> FitResult:
    """Return the local optimum near `start`, with a stable predictor.

    Args:
        objective: the cost.
        start: an evaluation by `objective`.
        target_cost: the search is abandoned as soon as this is out of reach.
        stable: whether the plant stays stable too.
        max_iterations: the most accepted steps.
        constrain: projects each trial model further.
        work_limit: is charged for each iteration, and ends the search.
    """
    search = _StepSearch(objective, target_cost, stable, constrain)
    current = start
    linearization = None
    slow_step_count = 0
    for iteration in range(max_iterations):
        if not _take_step_work(objective, current.model, work_limit):
            return FitResult(current, Status.WORK_LIMIT, linearization)
        directions = make_directions(current.model, current.sample, objective.has_free_covariance)
        if not directions.groups:
            return FitResult(current, Status.CONVERGED)
        with np.errstate(over="ignore", invalid="ignore"):  # no step follows from that, so the fit stalls
            linearization = objective.linearize(directions)
        tolerance = BASE_TOLERANCE + TOLERANCE_PER_PARAMETER * directions.size
        step = search.find_step(current.cost, linearization, tolerance)
        if isinstance(step, Status):
            return FitResult(current, step, linearization)

        decrease = current.cost - step.evaluation.cost
        current = step.evaluation
        # A step that gains just what the undamped quadratic model predicted has landed on its minimum.
        if abs(step.reachable_decrease - decrease) < tolerance / 2:
            return FitResult(current, Status.CONVERGED, linearization)
        slow_step_count = slow_step_count + 1 if decrease < tolerance else 0
        if slow_step_count == MAX_SLOW_STEPS:
            return FitResult(current, Status.STALLED, linearization)
        if iteration >= 2 and current.cost - MAX_DECREASE_RATIO**2 * decrease > target_cost:
            return FitResult(current, Status.ABANDONED, linearization)
        search.adapt_damping(decrease / step.predicted_decrease)
    return FitResult(current, Status.ITERATION_LIMIT, linearization)


def _take_step_work(objective: Objective, model: Realization, work_limit: WorkLimit | None) -> bool:
    """Return whether one more iteration is allowed, and if so count its work."""
    if model.parameter_count > MAX_PARAMETERS:
        return False
    return work_limit is None or work_limit.try_spend(objective.estimate_step_work(model.order) + ITERATION_OVERHEAD)


def step_to_stability(
    objective: Objective, start: Evaluation, work_limit: WorkLimit | None = None
) -> Evaluation | None:
    """Return a stable model near an unstable `start`, or None if none has a working filter.

    Moving the poles alone can ruin the predictions, so the other parameters compensate, to first order.
    """
    compute_score = objective.compute_score
    acceptable_score = compute_score(start) + NEGLIGIBLE_COST
    best = objective.try_evaluate(project_stable, start.model, objective.count)
    current = start
    for _ in range(MAX_STABILIZING_STEPS):
        if compute_score(best) < acceptable_score or not _take_step_work(objective, start.model, work_limit):
            break
        directions = make_directions(current.model, current.sample, objective.has_free_covariance)
        bounds = linearize_bounds(directions, objective.count, stable=True)
        step = _solve_step(objective, objective.linearize(directions), FIRST_DAMPING, bounds)[0]
        moved = directions.apply_step(step)
        projected = objective.try_evaluate(project_stable, moved, objective.count)
        best = min(best, projected, key=compute_score)
        if compute_score(best) < acceptable_score:
            break
        # A further step helps only if the projection, and not the step, has cost much.
        unprojected = objective.try_evaluate(stabilize_filter, moved, objective.count)
        if unprojected is None or compute_score(projected) < compute_score(unprojected) + NEGLIGIBLE_COST:
            break
        current = unprojected
    return best


def _solve_step(
    objective: Objective, linearization: Linearization, damping: float, bounds: LinearBounds | None
) -> tuple[Array, float]:
    """Return the damped Gauss-Newton step within `bounds`, and the decrease of the cost that it predicts."""
    _, gradient, information = linearization
    damped = information.copy()
    damped.flat[:: len(damped) + 1] = information.diagonal() * (1 + 1e-12) + damping * objective.count
    # The transpose has LAPACK's layout, which saves a copy.
    factor, step, failed = lapack.dposv(damped.T, -gradient, overwrite_a=True)
    if failed:
        return np.zeros_like(gradient), np.nan
    if bounds is not None and (bounds.normals @ step > bounds.slacks + 1e-12).any():
        step = _project_step(step, factor, bounds)
    return step, float(-step.dot(2 * gradient + information.dot(step)))


def _project_step(step: Array, factor: Array, bounds: LinearBounds) -> Array:
    """Return the point within `bounds` that is nearest to `step` in the norm |factor @ x|."""
    # The dual of this quadratic program is a non-negative least-squares problem in the multipliers.
    normals = solve_upper(factor, bounds.normals.T, transposed=True)
    scale = replace_zero_scales(np.linalg.norm(normals, axis=0))
    normals = normals / scale
    violations = (bounds.normals @ step - bounds.slacks) / scale
    root = compute_cholesky(normals.T @ normals + 1e-10 * np.eye(len(scale)))
    multipliers = nnls(root, solve_upper(root, violations, transposed=True))[0]
    return np.asarray(step - solve_upper(factor, normals @ multipliers))
