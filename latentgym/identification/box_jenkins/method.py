"""The steps of the `box-jenkins` method, in order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from latentgym.core.validation import Array
from latentgym.identification.box_jenkins.noise import DEFAULT_LAGS, NoiseModel, fit_noise_models
from latentgym.identification.box_jenkins.output import (
    SCAN_ROUNDS,
    OutputModel,
    SearchSettings,
    compute_nuisance,
    fit_output,
    search_output,
    separate_disturbance,
)
from latentgym.identification.box_jenkins.paths import MAX_POLE_COUNT, PathRules
from latentgym.identification.box_jenkins.problem import Nuisance, PlantProblem, Record, Solution, make_problem
from latentgym.identification.box_jenkins.realization import list_taps, realize_noise, realize_output
from latentgym.identification.box_jenkins.refinement import compute_covariance, refine_plant
from latentgym.identification.box_jenkins.structure_search import search_paths
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.delays import count_max_delay
from latentgym.identification.fit import Fit, OrderEvidence, WeightedFit
from latentgym.identification.likelihood.levenberg_marquardt import Status
from latentgym.identification.likelihood.optimizer import minimize_prediction_error
from latentgym.identification.likelihood.realization import Realization
from latentgym.identification.likelihood.sample_objective import make_sample_objective
from latentgym.identification.likelihood.work_limit import WorkLimit
from latentgym.identification.options import BOX_JENKINS, Constraints
from latentgym.identification.stacking import stack_fits
from latentgym.statespace.missing_inputs import impute_inputs
from latentgym.statespace.uncertainty import Estimate

MAX_ROUNDS = 5
MAX_REFIT_ROUNDS = 2
MAX_SEARCH_ROWS = 6000  # of a longer record, the part with the most input variation gives the structure
MAX_COMPARED_ROWS = 10_000  # for the held-out score; the winner is fitted again
MAX_FIT_ROWS = 200_000
MAX_COMPARED_PAIRS = 36  # inputs x outputs; with more, the method runs only by request
NOISE_WORK = 1e8  # multiplications, to refine one noise model
RELAXED_WEIGHT = (
    0.5  # the probability of the alternative with free delays, and with any term that is nearly significant
)
RELAXED_PENALTY = 3.0  # of -2 log-likelihood, per parameter
MAX_LOG_DEVIATION = 0.5  # of a coefficient of that alternative
SAMPLING_DEVIATION = 0.1  # samples; sampling adds only about half a sample of delay for each further lag
MIN_DELAY = 1e-6  # samples; a path with this delay has a second tap
MIN_FRACTION_SCORE = 3.0  # standard deviations from a whole delay, for a second tap


class _FinalOutput(NamedTuple):
    """One output's plant, with what its model needs.

    Attributes:
        solution: the plant, with whole delays where their fractions are not significant.
        problem: that it solves.
        dead_time: (2, p) the means and standard deviations; NaN without a path.
        noise_models: by order, of everything that the plant leaves.
        disturbance: that signal, as the only channel of a dataset.
        spacing: the usual number of rows from one measurement to the next.
    """

    solution: Solution
    problem: PlantProblem
    dead_time: Array
    noise_models: list[NoiseModel]
    disturbance: Dataset
    spacing: float


def fit(
    dataset: Dataset, constraints: Constraints, *, is_final: bool = True, starts: Sequence[OutputModel] | None = None
) -> Fit:
    """Return the Box-Jenkins model of `dataset`.

    Args:
        dataset: the record.
        constraints: on each pair, and on the order of the whole.
        is_final: False is for a comparison. It uses at most `MAX_COMPARED_ROWS` rows, and refuses a record with
            more than `MAX_COMPARED_PAIRS` pairs, as each takes a search.
        starts: each output's model, from a fit to the first rows of the same record.

    Raises:
        ValueError: if an output has too few samples, or the record is refused.
    """
    pair_count = int(constraints.has_path.sum())
    if not is_final and pair_count > MAX_COMPARED_PAIRS:
        raise ValueError(f"{pair_count} input-output pairs are past the limit of {MAX_COMPARED_PAIRS} for a comparison")
    fitted_rows = _find_excited_rows(dataset, MAX_FIT_ROWS if is_final else MAX_COMPARED_ROWS)
    part = dataset.take_rows(fitted_rows.start, fitted_rows.stop)
    models = [
        _select_output_model(part, constraints, output, MAX_POLE_COUNT * dataset.p, starts[output] if starts else None)
        for output in range(dataset.m)
    ]
    if constraints.order:
        models = _limit_poles(part, constraints, models, constraints.order)
    outputs = [_finish_output(part, constraints, output, model) for output, model in enumerate(models)]
    noise_models = _select_noise_models(outputs, constraints.order)
    noises = [_realize_noise(part, constraints, *each) for each in zip(outputs, noise_models, strict=True)]

    def stack_plants(solutions: Sequence[Solution]) -> Fit:
        problems = [output.problem for output in outputs]
        parts = [_make_part(part, constraints, *each) for each in zip(problems, solutions, noises, strict=True)]
        remove_level_shifts = partial(_remove_level_shifts, part, constraints, outputs, solutions, noises)
        return replace(stack_fits(dataset, parts), remove_level_shifts=remove_level_shifts)

    def list_alternatives() -> list[WeightedFit]:
        solutions = [_relax_structure(constraints, *each) for each in enumerate(outputs)]
        if all(solution.plant == output.solution.plant for solution, output in zip(solutions, outputs, strict=True)):
            return []
        return [WeightedFit(stack_plants(solutions), RELAXED_WEIGHT, has_own_errors=True)]

    return replace(
        stack_plants([output.solution for output in outputs]),
        dead_time=Estimate(*np.stack([output.dead_time for output in outputs], axis=1)),
        list_alternatives=list_alternatives,
        resting_outputs=tuple(index for index, model in enumerate(models) if not model.nuisance.has_initial_state),
        refit=partial(fit, starts=models),
    )


def _remove_level_shifts(
    dataset: Dataset,
    constraints: Constraints,
    outputs: Sequence[_FinalOutput],
    solutions: Sequence[Solution],
    noises: Sequence[Realization],
) -> tuple[Fit, Dataset] | None:
    """Return the plants with models of their stationary noise, and the record without the rest of the disturbance."""
    is_shifted = [bool(output.problem.nuisance.shift_rows) and output.spacing == 1 for output in outputs]
    if not any(is_shifted):
        return None
    stationary = replace(dataset, signals=dataset.signals.copy())
    parts = []
    for index, (output, solution, noise) in enumerate(zip(outputs, solutions, noises, strict=True)):
        if is_shifted[index]:
            stationary.y[:, index] -= compute_nuisance(output.problem, solution)
            disturbance = separate_disturbance(output.problem, solution)
            noise_models = fit_noise_models(disturbance.stationary, disturbance.bounds, constraints.history)
            noise = realize_noise(min(noise_models, key=lambda model: model.score), output.spacing, len(dataset))
        parts.append(_make_part(dataset, constraints, output.problem, solution, noise))
    return stack_fits(stationary, parts), stationary


def _find_excited_rows(dataset: Dataset, length: int) -> slice:
    """Return the `length` consecutive rows with the most input variation and measurements; all if there are fewer."""
    if len(dataset) <= length:
        return slice(0, len(dataset))

    def compute_log_information(start: int) -> float:
        window = dataset.signals[start : start + length]
        input_variances = np.nan_to_num(window[:, : dataset.p]).var(axis=0)
        measured_counts = np.count_nonzero(~np.isnan(window[:, dataset.p :]), axis=0)
        return float(np.log(input_variances + 0.01).sum() + np.log(measured_counts + 1e-9).sum())

    starts = range(0, len(dataset) - length + 1, max((len(dataset) - length) // 12, 1))
    start = max(starts, key=compute_log_information)
    return slice(start, start + length)


def _get_input_levels(dataset: Dataset, constraints: Constraints) -> Array:
    """Return the inputs (p,) at which the plant's states are zero: the fixed operating point, or the first sample."""
    if constraints.intercept is False:
        return dataset.origin[: dataset.p]
    first_rows = np.argmax(~np.isnan(dataset.u), axis=0)
    return np.nan_to_num(dataset.u[first_rows, np.arange(dataset.p)])


def _make_record(dataset: Dataset, constraints: Constraints, output: int) -> Record:
    inputs = impute_inputs(dataset.u, np.ones(dataset.p), dataset.input_correlation, dataset.restarts)[0]
    has_constant = constraints.intercept is not False
    return Record(
        u=np.ascontiguousarray((inputs - _get_input_levels(dataset, constraints)).T),
        y=dataset.y[:, output] - (0.0 if has_constant else dataset.origin[dataset.p + output]),
        bounds=np.append(dataset.run_starts, len(dataset)),
        has_constant=has_constant,
        max_delay=count_max_delay(dataset),
    )


def _get_rules(constraints: Constraints, output: int) -> dict[int, PathRules]:
    """Return the rules of each input that may have a path to `output`."""
    return {
        int(channel): PathRules(bool(constraints.feedthrough[channel]), float(constraints.delays[output, channel]))
        for channel in np.flatnonzero(constraints.has_path[output])
    }


def _select_output_model(
    dataset: Dataset, constraints: Constraints, output: int, max_pole_count: int, start: OutputModel | None
) -> OutputModel:
    """Return one output's model. Its structure comes from at most `MAX_SEARCH_ROWS` rows."""
    settings = SearchSettings(_get_rules(constraints, output), max_pole_count, constraints.history)
    searched_rows = _find_excited_rows(dataset, MAX_SEARCH_ROWS)
    searched = dataset.take_rows(searched_rows.start, searched_rows.stop)
    refit_rounds = range(SCAN_ROUNDS, SCAN_ROUNDS + (MAX_REFIT_ROUNDS if constraints.polish else 1))
    if start and searched is dataset:
        return fit_output(_make_record(dataset, constraints, output), settings, start, refit_rounds)
    rounds = range(MAX_ROUNDS if constraints.polish else SCAN_ROUNDS)
    is_step_test = bool(searched.is_stepped.any())
    model = start or search_output(_make_record(searched, constraints, output), settings, rounds, is_step_test)
    if searched is dataset:
        return model
    model = model._replace(nuisance=Nuisance(skipped_count=model.nuisance.skipped_count))  # those were of other rows
    return fit_output(
        _make_record(dataset, constraints, output), settings, model, refit_rounds, changes_structure=False
    )


def _count_poles(model: OutputModel) -> int:
    return sum(path.pole_count for path in model.plant.values())


def _limit_poles(
    dataset: Dataset, constraints: Constraints, models: list[OutputModel], order: int
) -> list[OutputModel]:
    """Return models with at most `order` poles in all. The outputs with the most poles give some up."""
    limits = np.array([_count_poles(model) for model in models])
    while limits.sum() > order:
        limits[limits.argmax()] -= 1
    return [
        model if _count_poles(model) <= limit else _select_output_model(dataset, constraints, output, limit, None)
        for output, (model, limit) in enumerate(zip(models, limits, strict=True))
    ]


def _finish_output(dataset: Dataset, constraints: Constraints, output: int, model: OutputModel) -> _FinalOutput:
    """Refine the plant under its last noise model, and then model all that it leaves, drift and level shifts too."""
    problem = make_problem(_make_record(dataset, constraints, output), model.noise, model.nuisance)
    solution = refine_plant(problem, problem.solve(dict(sorted(model.plant.items()))))
    dead_time = np.full((2, dataset.p), np.nan)
    for channel, deviations in _compute_deviations(problem, solution).items():
        path = solution.plant[channel]
        dead_time[:, channel] = path.dead_time, np.hypot(deviations[-1], SAMPLING_DEVIATION * path.lead)
    solution = _round_delays(problem, solution, dead_time[1])

    disturbance = separate_disturbance(problem, solution)
    spacing = float(np.median(np.diff(problem.rows)))
    max_order = 1 if spacing > 1 else constraints.order
    noise_models = fit_noise_models(disturbance.total, disturbance.bounds, constraints.history, max_order)
    signal = np.full((len(dataset), 1), np.nan)
    signal[problem.rows, 0] = disturbance.total
    series = replace(dataset.select_channels(np.zeros(0, dtype=np.int64), np.array([output])), signals=signal)
    return _FinalOutput(
        solution,
        problem,
        dead_time,
        noise_models,
        series.take_rows(problem.rows[0], problem.rows[0] + MAX_COMPARED_ROWS),
        spacing,
    )


def _free_delays(solution: Solution) -> Solution:
    """Return `solution` with each delay as a parameter, unless that was given or the path has feedthrough."""
    plant = dict(solution.plant)
    for channel, path in solution.plant.items():
        if not (path.is_delay_fixed or path.has_feedthrough or path.delay % 1):
            plant[channel] = path._replace(delay=path.delay + MIN_DELAY)
    return solution._replace(plant=plant)


def _relax_structure(constraints: Constraints, index: int, output: _FinalOutput) -> Solution:
    """Return the plant of output `index` under a weak penalty, with no delay rounded.

    The penalty that suits a choice drops terms of up to about three standard deviations, and their bias with them.
    """
    problem = replace(output.problem, parameter_penalty=RELAXED_PENALTY)
    rules = _get_rules(constraints, index)
    plant = {
        channel: path._replace(is_delay_fixed=not np.isnan(rules[channel].dead_time))
        for channel, path in output.solution.plant.items()
    }
    solution = refine_plant(problem, problem.solve(plant))
    for channel in plant:
        trial = search_paths(problem, solution, {channel: rules[channel]}, MAX_POLE_COUNT * len(plant), scans_all=False)
        if trial is not solution and channel in trial.plant:
            trial = problem.solve(dict(sorted(trial.plant.items())))
            # A pole that nearly cancels a zero has errors that are far from Gaussian.
            if _compute_deviations(problem, trial)[channel][:-1].max(initial=0.0) < MAX_LOG_DEVIATION:
                solution = trial
    return _free_delays(solution)


def _compute_deviations(problem: PlantProblem, solution: Solution) -> dict[int, Array]:
    """Return, by input, the deviations of its path's log coefficients and then of its delay."""
    deviations = np.sqrt(compute_covariance(problem, _free_delays(solution)).diagonal())
    stops = np.cumsum([path.pole_count + 1 for path in solution.plant.values()], dtype=np.int64)
    return dict(zip(solution.plant, np.split(deviations, stops)[:-1], strict=True))


def _round_delays(problem: PlantProblem, solution: Solution, deviations: Array) -> Solution:
    """Return the plant with a whole delay, and so a single tap, wherever the fraction is not significant."""
    plant = dict(solution.plant)
    for channel, path in solution.plant.items():
        fraction = abs(path.delay - round(path.delay))
        if path.has_free_delay and 0 < fraction < MIN_FRACTION_SCORE * deviations[channel]:
            plant[channel] = path._replace(delay=float(round(path.delay)), is_delay_fixed=True)
    return solution if plant == solution.plant else refine_plant(problem, problem.solve(plant))


def _select_noise_models(outputs: list[_FinalOutput], order: int | None) -> list[NoiseModel]:
    """Return each output's best noise model, with no more states in all than the plants leave of `order`."""
    if order is None:
        return [min(output.noise_models, key=lambda model: model.score) for output in outputs]
    spare_count = order - sum(path.pole_count for output in outputs for path in output.solution.plant.values())
    best: dict[int, list[NoiseModel]] = {0: []}  # by their total order; a knapsack problem

    def compute_cost(models: list[NoiseModel]) -> float:
        return sum(model.cost for model in models)

    for output in outputs:
        choices = [[*models, model] for models in best.values() for model in output.noise_models]
        by_cost = sorted(choices, key=compute_cost, reverse=True)
        best = {total: models for models in by_cost if (total := sum(model.order for model in models)) <= spare_count}
    return best[max(best)]


def _realize_noise(dataset: Dataset, constraints: Constraints, output: _FinalOutput, noise: NoiseModel) -> Realization:
    model = realize_noise(noise, output.spacing, len(dataset))
    return _refine_noise_model(model, output.disturbance) if constraints.polish and noise.order else model


def _refine_noise_model(model: Realization, disturbance: Dataset) -> Realization:
    """Return `model` nearer the maximum of the likelihood. An autoregression cannot notch out a sinusoid."""
    objective = make_sample_objective(disturbance, model.order)
    start = objective.try_evaluate(lambda: model)
    if start is None:
        return model
    return minimize_prediction_error(objective, start, stable=True, work_limit=WorkLimit(NOISE_WORK)).model


def _make_part(
    dataset: Dataset, constraints: Constraints, problem: PlantProblem, solution: Solution, noise: Realization
) -> Fit:
    """Return the fit of one output, for `stack_fits`."""
    plant = solution.plant
    levels = _get_input_levels(dataset, constraints)
    model, estimate_errors = realize_output(
        solution, partial(compute_covariance, problem, solution), noise, levels, len(dataset)
    )
    lags = constraints.history or DEFAULT_LAGS
    return Fit(
        method=BOX_JENKINS,
        model=model if constraints.intercept is not False else model._replace(origin=dataset.origin),
        sample=np.zeros((0, 0)),
        taps=list_taps(plant),
        parameter_count=sum(path.parameter_count for path in plant.values()) + 2 * noise.order + 1,
        status=Status.CONVERGED if constraints.polish else Status.NOT_RUN,
        evidence=OrderEvidence(lags, lags),
        estimate_errors=estimate_errors,
    )
