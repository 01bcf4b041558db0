"""The fit of one output: rounds in which the plant and the noise model are fitted in turn."""

from collections.abc import Mapping
from math import ceil, log
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import fft

from latentgym.core.linalg import solve_least_squares
from latentgym.core.validation import Array, Indices
from latentgym.identification.box_jenkins.filters import compute_free_responses
from latentgym.identification.box_jenkins.noise import NoiseModel, fit_noise_models, make_first_noise_model
from latentgym.identification.box_jenkins.paths import PathRules
from latentgym.identification.box_jenkins.problem import (
    Nuisance,
    Plant,
    PlantProblem,
    Record,
    Solution,
    filter_path,
    make_nuisance_regressors,
    make_problem,
)
from latentgym.identification.box_jenkins.refinement import refine_plant
from latentgym.identification.box_jenkins.structure_search import search_paths

SCAN_ROUNDS = 2  # in later rounds, only the inputs without a path are scanned
MIN_SHIFT_SCORE = 5.5  # robust standard deviations
SHIFT_WINDOW = 300  # rows after a level shift that give its size
MAX_SHIFT_SHARE = 0.01  # of the rows, in each round
MAX_SHIFT_COUNT = 60


class OutputModel(NamedTuple):
    """The state of the fit of one output.

    Attributes:
        plant: the poles and delay of each path.
        noise: the filter that whitens what the plant and the nuisance regressors leave.
        nuisance: those regressors.
    """

    plant: Plant
    noise: NoiseModel
    nuisance: Nuisance


class Disturbance(NamedTuple):
    """The output less the plant's response.

    Attributes:
        total: (rows,) in the used rows.
        stationary: (rows,) the same without its constant, ramp and level shifts.
        bounds: the first of those rows in each run, and then their number.
    """

    total: Array
    stationary: Array
    bounds: Indices


class SearchSettings(NamedTuple):
    """What stays the same in all rounds.

    Attributes:
        rules: for each input that may have a path.
        max_pole_count: of all paths together.
        noise_lags: the recent samples in the noise model; None for the default.
    """

    rules: Mapping[int, PathRules]
    max_pole_count: int
    noise_lags: int | None


def search_output(record: Record, settings: SearchSettings, rounds: range, is_step_test: bool) -> OutputModel:
    """Return the model of `record`, from a start with no path and every nuisance.

    In a step test, the plant's initial state can stand in for the response to an early step, and no single change
    undoes that. So if `is_step_test`, a plant at rest is a second start, and BIC decides.
    """
    model = fit_output(record, settings, OutputModel({}, make_first_noise_model(), Nuisance()), rounds)
    if not is_step_test:
        return model
    start_at_rest = OutputModel({}, make_first_noise_model(), Nuisance(has_initial_state=False))
    at_rest = fit_output(record, settings, start_at_rest, rounds)
    if _count_disturbance_parameters(at_rest) > _count_disturbance_parameters(model):
        return model  # the transient is real, and has only moved into the disturbance
    skipped_count = max(model.nuisance.skipped_count, at_rest.nuisance.skipped_count)
    return min(model, at_rest, key=lambda each: _compute_bic(record, each, skipped_count))


def _count_disturbance_parameters(model: OutputModel) -> int:
    return model.nuisance.has_trend + len(model.nuisance.shift_rows) + 2 * model.noise.order


def _compute_bic(record: Record, model: OutputModel, skipped_count: int) -> float:
    """Return the score of the whole model, on all rows but the first `skipped_count` of each run."""
    problem = make_problem(record, model.noise, model.nuisance._replace(skipped_count=skipped_count))
    state_count = model.nuisance.has_initial_state * _count_initial_states(problem, model.plant)
    parameter_count = state_count + _count_disturbance_parameters(model)
    return problem.solve(model.plant).score + parameter_count * log(problem.count)


def _count_initial_states(problem: PlantProblem, plant: Plant) -> int:
    return sum(path.pole_count for path in plant.values()) * (len(problem.bounds) - 1)


def fit_output(
    record: Record, settings: SearchSettings, model: OutputModel, rounds: range, changes_structure: bool = True
) -> OutputModel:
    """Return `model` after the `rounds`, or once its structure has settled.

    Args:
        record: the signals.
        settings: the constraints.
        model: the start.
        rounds: their indices. Round 0 starts from nothing, and its residuals are too rough to show level shifts.
        changes_structure: False keeps each path's structure, and only refines it.
    """
    for index in rounds:
        problem = make_problem(record, model.noise, model.nuisance)
        solution = refine_plant(problem, problem.solve(model.plant))
        if changes_structure:
            solution = search_paths(problem, solution, settings.rules, settings.max_pole_count, index < SCAN_ROUNDS)
        if index:
            problem, solution = _select_nuisance(problem, solution)
        disturbance = separate_disturbance(problem, solution)
        noise_models = fit_noise_models(disturbance.stationary, disturbance.bounds, settings.noise_lags)
        longest_delay = max((path.delay for path in solution.plant.values()), default=0.0)
        nuisance = problem.nuisance._replace(
            shift_rows=_find_level_shifts(problem, solution) if index else (),
            skipped_count=ceil(longest_delay),
        )
        previous = model
        model = OutputModel(solution.plant, min(noise_models, key=lambda noise: noise.score), nuisance)
        if index and _describe_structure(model) == _describe_structure(previous):
            break
    return model


def compute_nuisance(problem: PlantProblem, solution: Solution) -> Array:
    """Return (T,) the fitted constant, ramp and level shifts."""
    weights = solution.weights[len(solution.weights) - len(problem.fixed) :]
    return np.asarray(weights @ make_nuisance_regressors(problem.record, problem.nuisance))


def separate_disturbance(problem: PlantProblem, solution: Solution) -> Disturbance:
    """Return what the plant leaves of the output.

    Each run's initial state is fitted, even where the plant is taken to start at rest. Otherwise the noise model could
    learn the plant's transient, and then stand in for that state.
    """
    record, bounds = problem.record, problem.bounds
    total = record.y.copy()
    for channel, path in solution.plant.items():
        total -= solution.numerators[channel] @ filter_path(record.u[channel], record.bounds, path)
    total = total[problem.rows]
    levels = compute_nuisance(problem, solution)[problem.rows]
    free = [
        compute_free_responses(path.coefficients, problem.first_rows, len(record.y)) for path in solution.plant.values()
    ]
    if count := sum(map(len, free)):
        signals = np.vstack([np.concatenate(free)[:, problem.rows], np.ones(problem.count), total - levels])
        whitened = problem.noise.whiten(signals, bounds)
        for run in map(slice, bounds[:-1], bounds[1:], strict=True):
            weights = solve_least_squares(whitened[:-1, run].T, whitened[-1, run], 1e-4)[0]
            total[run] -= weights[:count] @ signals[:count, run]
    return Disturbance(total, total - levels, bounds)


def _describe_structure(model: OutputModel) -> object:
    """Return the discrete choices, which are equal in two rounds once the fit has settled."""
    shapes = {channel: (path.pole_count, path.zero_count) for channel, path in model.plant.items()}
    return shapes, model.noise.order, model.nuisance._replace(skipped_count=0)


def _select_nuisance(problem: PlantProblem, solution: Solution) -> tuple[PlantProblem, Solution]:
    """Keep the ramp and the initial state only if BIC does. In a step test, either would take most of the evidence."""
    choices = {"has_trend": 1}
    if state_count := _count_initial_states(problem, solution.plant):
        choices["has_initial_state"] = state_count
    for name, parameter_count in choices.items():
        is_present = getattr(problem.nuisance, name)
        change: dict[str, Any] = {name: not is_present}
        other = make_problem(problem.record, problem.noise, problem.nuisance._replace(**change))
        target_score = solution.score + (1 if is_present else -1) * parameter_count * log(problem.count)
        trial = refine_plant(other, other.solve(solution.plant), target_score=target_score)
        if trial.score < target_score:
            problem, solution = other, trial
    return problem, solution


def _find_level_shifts(problem: PlantProblem, solution: Solution) -> tuple[int, ...]:
    """Return the known shift rows, and those at which a further step in the output explains the residuals."""
    residuals, count = solution.residuals.copy(), problem.count
    window = min(SHIFT_WINDOW, count)
    signature = problem.noise.whiten(np.ones((1, window)), np.array([0, window]))[0]
    energies = np.pad(np.cumsum(signature**2), (0, count - window), mode="edge")[::-1]
    size = fft.next_fast_len(count + window, real=True)
    spectrum = fft.rfft(signature, size).conj()
    min_deviation = residuals.std() / 2 + 1e-7
    rows = set(problem.nuisance.shift_rows)
    for _ in range(min(int(MAX_SHIFT_SHARE * count), MAX_SHIFT_COUNT - len(rows))):
        scores = fft.irfft(spectrum * fft.rfft(residuals, size), size)[:count] / np.sqrt(energies)
        index = int(np.abs(scores).argmax())
        deviation = max(1.48 * float(np.median(np.abs(scores))), min_deviation)
        if abs(scores[index]) < MIN_SHIFT_SCORE * deviation:
            break
        residuals[index : index + window] -= scores[index] / np.sqrt(energies[index]) * signature[: count - index]
        rows.add(int(problem.rows[index]))
    return tuple(sorted(rows))
