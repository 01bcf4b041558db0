"""A fitted candidate with the data behind it, and the operations that apply to any model class."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from latentgym.core.linalg import compute_spectral_radius
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification import diagnostics
from latentgym.identification.budget import WorkBudget
from latentgym.identification.constraints import (
    decouple_disturbances,
    enforce_stability,
    may_rest_at_zero,
    remove_offsets,
)
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.imputation import has_enough_windows, impute_gaps, needs_imputation
from latentgym.identification.data.outliers import collect_residuals
from latentgym.identification.data.structure import ModelStructure, get_affordable_lags, select_structure
from latentgym.identification.delays import DelayComparison
from latentgym.identification.likelihood.objective import Objective
from latentgym.identification.likelihood.optimizer import FitResult, minimize_prediction_error
from latentgym.identification.likelihood.sample_objective import (
    SampleObjective,
    choose_burn_in,
    get_affordable_order,
)
from latentgym.identification.options import FitOptions
from latentgym.identification.residuals import MAX_TEST_ROWS, ResidualTests, run_residual_tests
from latentgym.identification.state_space.order_search import Selection, make_search_objective, select_model

MISSPECIFICATION_LEVEL = 1e-4  # of the residual tests
EXACT_RESOLUTIONS = 10.0
IMPUTED_HISTORY = 8

type ModelSelector = Callable[[Objective, ModelStructure, FitOptions], Selection]


def select_subspace_model(objective: Objective, structure: ModelStructure, options: FitOptions) -> Selection:
    return select_model(objective, structure, options.order, options.polish)


@dataclass(frozen=True, eq=False)
class Problem:
    """What stays the same among the candidates."""

    options: FitOptions
    feedthrough: Mask | None  # fixed by argument
    strictly_proper: bool
    budget: WorkBudget
    select: ModelSelector


@dataclass(frozen=True, eq=False)
class Candidate:
    dataset: Dataset  # with the delays applied
    complete: Dataset  # the same, with any dense gaps imputed
    delays: Indices
    structure: ModelStructure
    joint: Selection
    objective: Objective  # which `fit` minimises
    fit: FitResult
    model_class: str = diagnostics.JOINT
    notes: tuple[str, ...] = ()

    @cached_property
    def samples(self) -> SampleObjective:
        if isinstance(self.objective, SampleObjective):
            return self.objective
        return SampleObjective(self.dataset, choose_burn_in(self.dataset, self.fit.model.order), self.objective.budget)

    @cached_property
    def residuals(self) -> Array:
        """The whitened innovations (N, m)."""
        return collect_residuals(self.samples, self.fit.model)

    @cached_property
    def residual_tests(self) -> ResidualTests:
        return _test_residuals(self)

    @property
    def growth(self) -> float:
        """The e-folds by which the fastest unstable mode grows over the record; 0 for a stable model."""
        return float(np.log(max(compute_spectral_radius(self.fit.model.A), 1.0)) * len(self.dataset))

    @property
    def is_exact(self) -> bool:
        """Whether only rounding is left to explain."""
        model = self.fit.model
        if (deviations := np.linalg.norm(model.root, axis=1)).max() > 1e-3:
            return False
        resolution = self.dataset.resolution
        floor = resolution[model.p :] + (np.abs(model.C @ model.B) + np.abs(model.D)) @ resolution[: model.p]
        return bool((deviations < EXACT_RESOLUTIONS * floor).all())

    @property
    def is_misspecified(self) -> bool:
        tests = self.residual_tests
        return min(tests.whiteness_p_value, tests.input_p_value) < MISSPECIFICATION_LEVEL and not self.is_exact


def fit_joint_model(problem: Problem, dataset: Dataset, delays: Indices | None = None) -> Candidate:
    """Return the joint model on the moments of `dataset`, with its inputs late by `delays`."""
    options, delays = problem.options, np.zeros(dataset.p, dtype=np.int64) if delays is None else delays
    dataset = complete = dataset.delay_inputs(delays)
    min_history = -(-(options.order or 1) // dataset.m)
    if (options.history or min_history) < min_history:
        raise ValueError(
            f"order={options.order} with {dataset.m} output(s) needs a history of at least {min_history}, "
            f"not {options.history}."
        )
    feedthrough, may_feed_through, coupling = problem.feedthrough, (delays == 0) & (not problem.strictly_proper), None
    if needs_imputation(dataset):
        # Imputation leaks the future into the past, so only measured samples may decide feedback and feedthrough.
        complete = impute_gaps(dataset)
        if has_enough_windows(dataset, history=1):
            coupling = select_structure(dataset, 1, feedthrough, may_feed_through=may_feed_through).coupling
        feedthrough = coupling.feedthrough if coupling else 0 * delays > 0 if feedthrough is None else feedthrough
    history = options.history
    if complete is not dataset and not history:  # a long history would find the pattern of the gaps
        history = max(get_affordable_lags(complete, IMPUTED_HISTORY), min_history)
    structure = select_structure(
        complete, history, feedthrough, options.intercept, min_history, may_feed_through=may_feed_through
    )
    if complete is not dataset:
        structure = replace(structure, coupling=coupling or replace(structure.coupling, feedback=0 * delays > 0))
    max_order = min(structure.max_order, get_affordable_order(dataset, problem.budget))
    structure = replace(structure, max_order=max_order)
    objective: Objective
    if complete is dataset:
        objective = make_search_objective(dataset, structure, options.order, problem.budget)
    else:
        objective = SampleObjective(dataset, choose_burn_in(dataset, options.order or 1), problem.budget)
    with problem.budget.reserve(0.88):
        joint = problem.select(objective, structure, options)
    return Candidate(dataset, complete, delays, structure, joint, objective, joint.fit)


def _test_residuals(candidate: Candidate) -> ResidualTests:
    rows = slice(0, MAX_TEST_ROWS)
    dataset, model = candidate.dataset, candidate.fit.model
    errors = np.where(candidate.samples.scored[rows, None], candidate.residuals[rows], np.nan)
    if dataset.has_gaps:  # the residuals of the measured outputs come first in each row
        errors[np.sort(np.isnan(dataset.y[rows]), axis=1)] = np.nan
    return run_residual_tests(dataset.u[rows], errors, model.order)


def make_comparison(candidate: Candidate, dataset: Dataset, max_delay: int) -> DelayComparison:
    return DelayComparison(
        dataset, max_delay, choose_burn_in(dataset, candidate.fit.model.order), candidate.objective.budget
    )


def score_candidate(comparison: DelayComparison, candidate: Candidate) -> float:
    evaluation = comparison.get_objective(candidate.delays).try_evaluate(lambda: candidate.fit.model)
    return comparison.compute_score(candidate.delays, evaluation)


def refit_candidate(candidate: Candidate, dataset: Dataset, delays: Indices) -> Candidate:
    """Return the same kind of model, refined on all rows of the undelayed `dataset` that `delays` leave."""
    model, dataset = candidate.fit.model, dataset.delay_inputs(delays)
    objective = SampleObjective(dataset, choose_burn_in(dataset, model.order), candidate.objective.budget)
    fit = candidate.fit._replace(evaluation=objective.evaluate(model))
    if candidate.model_class != diagnostics.REGULARIZED and fit.linearization is not None:
        free_plant = candidate.model_class in diagnostics.LIKELIHOOD_FITS
        fit = minimize_prediction_error(
            objective, fit.evaluation, stable=model.plant_order is not None, free_plant=free_plant
        )
    return replace(candidate, dataset=dataset, delays=delays, objective=objective, fit=fit)


def decouple_candidate(candidate: Candidate, polish: bool = True) -> Candidate:
    fit, notes = decouple_disturbances(candidate.objective, candidate.fit, polish)
    return replace(candidate, fit=fit, notes=(*candidate.notes, *notes))


def stabilize_candidate(options: FitOptions, candidate: Candidate) -> Candidate:
    feedback = bool(candidate.structure.coupling.feedback.any())
    fit, notes = enforce_stability(
        candidate.dataset,
        candidate.objective,
        candidate.fit,
        feedback,
        options.polish,
        lambda: candidate.is_misspecified,
    )
    return replace(candidate, fit=fit, notes=(*candidate.notes, *notes)) if notes else candidate


def apply_constraints(options: FitOptions, candidate: Candidate) -> Candidate:
    dataset, objective = candidate.dataset, candidate.objective
    objective.budget.replenish(0.1)
    candidate = stabilize_candidate(options, candidate)
    fit, is_likelihood_fit = candidate.fit, candidate.model_class in diagnostics.LIKELIHOOD_FITS
    # The one-step regression has already tested the offsets of a joint model whose signals come near zero.
    untested = fit.model.plant_order is not None or not dataset.spans_zero.all()
    if options.polish and fit.model.origin is None and not options.intercept:
        required = options.intercept is False
        if required or (is_likelihood_fit and untested and may_rest_at_zero(dataset, fit.model)):
            fit = remove_offsets(dataset, objective, fit, required)
    candidate = replace(candidate, fit=fit)
    return decouple_candidate(candidate, options.polish) if is_likelihood_fit else candidate


def fill_gaps(candidate: Candidate) -> Array:
    """Return the dataset's signals, with the model's predictions where they are missing."""
    model, signals = candidate.fit.model, candidate.dataset.signals.copy()
    for segment in candidate.samples.run_filter(model) if candidate.dataset.has_gaps else ():
        outputs = segment.regressors @ model.matrix[model.order :, : -model.m].T
        expected = np.hstack([segment.regressors[:, 1 + model.order :], outputs])
        np.copyto(signals[segment.rows], expected, where=np.isnan(signals[segment.rows]))
    return signals
