"""Refines a plant's poles and delays by variable projection (Golub and Pereyra, 1973), and gives their covariance."""

import numpy as np
from scipy.linalg import lapack

from latentgym.core.validation import Array
from latentgym.identification.box_jenkins.noise import MIN_VARIANCE
from latentgym.identification.box_jenkins.paths import Path
from latentgym.identification.box_jenkins.problem import RIDGE, Plant, PlantProblem, Solution

MAX_ITERATIONS = 12
MAX_ATTEMPTS = 5  # of one step, each with more damping
TOLERANCE = 0.3  # of -2 log-likelihood
MIN_DAMPING = 1e-5
FIRST_DAMPING = 1e-3  # after a rejected step
STEP_PRECISION = 0.01  # a step in a parameter that the data do not determine stays within about 10
LOG_PRECISION = 1e-4
MAX_LOG_STEP = 1.5
MIN_LOG_COEFFICIENT = -16.0  # per pole; a slower one is an integrator on any record
MAX_DECREASE_RATIO = 2.0  # the score is assumed to fall by at most this many times what the quadratic model predicts


def refine_plant(
    problem: PlantProblem, start: Solution, max_iterations: int = MAX_ITERATIONS, target_score: float = np.inf
) -> Solution:
    """Return the local optimum near `start`, by Levenberg-Marquardt, or stop once `target_score` is out of reach."""
    solution, damping = start, MIN_DAMPING
    for _ in range(max_iterations if start.plant and np.isfinite(start.score) else 0):
        variance = _compute_variance(problem, solution)
        jacobian = problem.differentiate(solution)
        gradient = jacobian @ solution.residuals
        information = jacobian @ jacobian.T
        nonlinear_count = len(gradient) - len(solution.weights)
        for _ in range(MAX_ATTEMPTS):
            added = RIDGE * information.diagonal() + 1e-200
            added[:nonlinear_count] = damping * information.diagonal()[:nonlinear_count] + STEP_PRECISION * variance
            step = np.nan_to_num(lapack.dposv(information + np.diag(added), gradient)[1])
            predicted = step @ gradient / variance
            is_out_of_reach = solution.score - MAX_DECREASE_RATIO * predicted > target_score
            if predicted < TOLERANCE or (is_out_of_reach and damping <= MIN_DAMPING):
                return solution
            plant = _apply_step(solution.plant, step, problem.record.max_delay)
            if all(path.is_stable for path in plant.values()):
                trial = problem.solve(plant)
                decrease = solution.score - trial.score
                if decrease > 0:
                    break
            damping = max(10 * damping, FIRST_DAMPING)
        else:
            break
        solution, damping = trial, max(damping / 30, MIN_DAMPING)
        if decrease < TOLERANCE:
            break
    return solution


def compute_covariance(problem: PlantProblem, solution: Solution) -> Array:
    """Return the covariance of the parameters, in the order of `PlantProblem.differentiate`."""
    jacobian = problem.differentiate(solution)
    variance = _compute_variance(problem, solution)
    information = jacobian @ jacobian.T
    # A weak prior bounds the log coefficients of a pole that may be an integrator.
    is_log = np.concatenate([[], *([1.0] * path.pole_count + [0.0] for path in solution.plant.values())])
    information[np.diag_indices(len(is_log))] += is_log * LOG_PRECISION * variance
    scale = np.sqrt(information.diagonal())
    inverse_scale = np.divide(1, scale, out=np.zeros(len(scale)), where=scale > 1e-20)
    scales = np.outer(inverse_scale, inverse_scale)
    inverse = np.linalg.inv(information * scales + 1e-11 * np.eye(len(scale)))
    return np.asarray(variance * inverse * scales)


def _compute_variance(problem: PlantProblem, solution: Solution) -> float:
    return float(solution.residuals @ solution.residuals / problem.count + MIN_VARIANCE)


def _apply_step(plant: Plant, step: Array, max_delay: int) -> dict[int, Path]:
    moved, values = {}, iter(step.tolist())
    for channel, path in plant.items():
        changes = [next(values) for _ in range(path.pole_count)]
        scale = MAX_LOG_STEP / max([MAX_LOG_STEP, *map(abs, changes)])
        log_coefficients = [
            max(value + scale * change, MIN_LOG_COEFFICIENT * (path.pole_count - power))
            for power, (value, change) in enumerate(zip(path.log_coefficients, changes, strict=True))
        ]
        delay = path.delay + scale * next(values)
        delay = min(max(delay, 0.0), max_delay) if path.has_free_delay else path.delay
        moved[channel] = path._replace(log_coefficients=tuple(log_coefficients), delay=delay)
    return moved
