"""Minimises the prediction error of a linear model, and keeps its filter stable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np

from latentgym.core.validation import Array
from latentgym.identification.likelihood.bounds import linearize_bounds, project_stable, stabilize_filter
from latentgym.identification.likelihood.directions import Directions, make_directions
from latentgym.identification.likelihood.levenberg_marquardt import (
    FIRST_DAMPING,
    MAX_ITERATIONS,
    LinearBounds,
    Problem,
    Status,
    minimize_cost,
    solve_step,
)
from latentgym.identification.likelihood.objective import Evaluation, Linearization, Objective
from latentgym.identification.likelihood.realization import Realization
from latentgym.identification.likelihood.work_limit import WorkLimit

ITERATION_OVERHEAD = 3e6  # multiplications that the interpreter's share of one iteration is worth
MAX_STABILIZING_STEPS = 3
NEGLIGIBLE_COST = 4.0  # two standard errors in one direction
MAX_PARAMETERS = 3000  # past this, one factorisation of the information matrix takes seconds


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


@dataclass
class _PredictionErrorProblem(Problem[Evaluation, Linearization]):
    """See `minimize_prediction_error` for the attributes."""

    objective: Objective
    stable: bool
    constrain: Callable[[Realization], Realization] | None
    work_limit: WorkLimit | None

    def __post_init__(self) -> None:
        self.count = self.objective.count

    @override
    def linearize(self, point: Evaluation) -> Linearization | Status:
        if not _take_step_work(self.objective, point.model, self.work_limit):
            return Status.WORK_LIMIT
        directions = make_directions(point.model, point.sample, self.objective.has_free_covariance)
        return self.objective.linearize(directions) if directions.groups else Status.CONVERGED

    @override
    def try_step(self, quadratic: Linearization, step: Array) -> Evaluation | None:
        return self.objective.try_evaluate(self._take_step, quadratic.directions, step)

    @override
    def linearize_bounds(self, quadratic: Linearization) -> LinearBounds:
        return linearize_bounds(quadratic.directions, self.count, self.stable)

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
    problem = _PredictionErrorProblem(objective, stable, constrain, work_limit)
    return FitResult(*minimize_cost(problem, start, target_cost, max_iterations=max_iterations))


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
        step = solve_step(objective.linearize(directions), FIRST_DAMPING * objective.count, bounds)[0]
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
