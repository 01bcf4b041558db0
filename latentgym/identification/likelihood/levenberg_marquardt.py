"""The one optimiser: Levenberg-Marquardt steps on a cost that is -2 log-likelihood, within optional linear bounds."""

from abc import ABC, abstractmethod
from enum import StrEnum
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import lapack
lazy from scipy.optimize import nnls

from latentgym.core.linalg import compute_cholesky, replace_zero_scales, solve_upper
from latentgym.core.validation import Array

MAX_ITERATIONS = 40
MAX_SLOW_STEPS = 3
MAX_DAMPING = 1e12
MIN_DAMPING = 1e-7  # relative to the information of one well-determined direction
FIRST_DAMPING = 1e-4  # after a rejected step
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


class LinearBounds(NamedTuple):
    """The steps with `normals @ step <= slacks`."""

    normals: Array
    slacks: Array


class Point(Protocol):
    """A candidate, with its cost."""

    @property
    def cost(self) -> float:
        """-2 log-likelihood, up to a constant."""


class Quadratic(Protocol):
    """Near a point, cost(step) is about cost + 2 gradient' step + step' information step."""

    @property
    def gradient(self) -> Array:
        """Half the cost's gradient, (k,)."""

    @property
    def information(self) -> Array:
        """Fisher's information, (k, k)."""


class Problem[P: Point, Q: Quadratic](ABC):
    """What `minimize_cost` minimises.

    Attributes:
        count: the number of samples, which is the information of one well-determined direction.
        is_near_bound: whether a trial has crossed a bound. Only then are the bounds linearised.
    """

    count: int
    is_near_bound = False

    @abstractmethod
    def linearize(self, point: P) -> Q | Status:
        """Return the quadratic model at `point`, or the reason to stop there."""

    @abstractmethod
    def try_step(self, quadratic: Q, step: Array) -> P | None:
        """Return the point at `step` (k,) from that of `quadratic`; None if it is not valid."""

    def linearize_bounds(self, quadratic: Q) -> LinearBounds | None:
        """Return the bounds on a step, if there are any."""
        return None


class _Step[P](NamedTuple):
    """An accepted step, and the damping that gave it."""

    point: P
    damping: float
    predicted_decrease: float
    reachable_decrease: float  # what the quadratic model predicts without damping


def minimize_cost[P: Point, Q: Quadratic](
    problem: Problem[P, Q], start: P, target_cost: float = np.inf, *, max_iterations: int = MAX_ITERATIONS
) -> tuple[P, Status, Q | None]:
    """Return the local optimum near `start`, why the search stopped, and the last quadratic model.

    Args:
        problem: the cost.
        start: a point of `problem`.
        target_cost: the search is abandoned as soon as this is out of reach.
        max_iterations: the most accepted steps.
    """
    current = start
    quadratic = None
    damping = MIN_DAMPING
    slow_step_count = 0
    for iteration in range(max_iterations):
        with np.errstate(over="ignore", invalid="ignore"):  # no step follows from that, so the fit stalls
            result = problem.linearize(current)
        if isinstance(result, Status):
            return current, result, quadratic
        quadratic = result
        tolerance = BASE_TOLERANCE + TOLERANCE_PER_PARAMETER * len(quadratic.gradient)
        step = _find_step(problem, quadratic, current.cost, target_cost, tolerance, damping)
        if isinstance(step, Status):
            return current, step, quadratic

        decrease = current.cost - step.point.cost
        current = step.point
        # A step that gains just what the undamped quadratic model predicted has landed on its minimum.
        if abs(step.reachable_decrease - decrease) < tolerance / 2:
            return current, Status.CONVERGED, quadratic
        slow_step_count = slow_step_count + 1 if decrease < tolerance else 0
        if slow_step_count == MAX_SLOW_STEPS:
            return current, Status.STALLED, quadratic
        if iteration >= 2 and current.cost - MAX_DECREASE_RATIO**2 * decrease > target_cost:
            return current, Status.ABANDONED, quadratic
        damping = _adapt_damping(step.damping, decrease / step.predicted_decrease)
    return current, Status.ITERATION_LIMIT, quadratic


def _find_step[P: Point, Q: Quadratic](
    problem: Problem[P, Q], quadratic: Q, cost: float, target_cost: float, tolerance: float, damping: float
) -> _Step[P] | Status:
    """Raise the damping until a step lowers `cost`. Return that step, or the reason to stop."""
    was_near_bound = problem.is_near_bound
    bounds = problem.linearize_bounds(quadratic) if was_near_bound else None
    step, reachable = solve_step(quadratic, MIN_DAMPING * problem.count, bounds)
    if reachable < tolerance:
        return Status.CONVERGED
    if cost - MAX_DECREASE_RATIO * reachable > target_cost:
        return Status.ABANDONED
    predicted = reachable
    while True:
        if damping > MIN_DAMPING:
            step, predicted = solve_step(quadratic, damping * problem.count, bounds)
        trial = problem.try_step(quadratic, step)
        if trial is not None and trial.cost < cost:
            return _Step(trial, damping, predicted, reachable)
        if problem.is_near_bound and not was_near_bound:  # this trial was the first to cross a bound
            return _find_step(problem, quadratic, cost, target_cost, tolerance, damping)
        if not predicted > tolerance / 2 or damping > MAX_DAMPING:  # `predicted` may be NaN
            return Status.STALLED
        damping = max(10 * damping, FIRST_DAMPING)


def _adapt_damping(damping: float, decrease_ratio: float) -> float:
    """Return the next damping, from the ratio of the last step's actual to its predicted decrease."""
    if decrease_ratio > 0.7:
        return max(0.1 * damping, MIN_DAMPING)
    return 3 * damping if decrease_ratio < 0.3 else damping


def solve_step(quadratic: Quadratic, damping: float, bounds: LinearBounds | None) -> tuple[Array, float]:
    """Return the Gauss-Newton step within `bounds`, and the decrease of the cost that it predicts; NaN if it fails.

    `damping` is added to the diagonal of the information.
    """
    gradient = quadratic.gradient
    information = quadratic.information
    damped = information.copy()
    damped.flat[:: len(damped) + 1] = information.diagonal() * (1 + 1e-12) + damping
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
