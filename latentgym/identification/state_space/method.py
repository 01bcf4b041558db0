"""The steps of the `state-space` method, in order."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import expit

from latentgym.core.linalg import compute_spectral_radius
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.history import count_affordable_lags
from latentgym.identification.data.imputation import impute_dense_gaps
from latentgym.identification.data.structure import ModelStructure, select_structure
from latentgym.identification.fit import Fit, OrderEvidence, WeightedFit, convert_version
from latentgym.identification.likelihood.harmonics import remove_harmonics
from latentgym.identification.likelihood.information import invert_information
from latentgym.identification.likelihood.levenberg_marquardt import Status
from latentgym.identification.likelihood.objective import Objective
from latentgym.identification.likelihood.optimizer import FitResult, minimize_prediction_error
from latentgym.identification.likelihood.realization import is_exact_model
from latentgym.identification.likelihood.sample_objective import make_sample_objective
from latentgym.identification.likelihood.stability import Version, settle_stability
from latentgym.identification.likelihood.work_limit import WorkLimit
from latentgym.identification.options import STATE_SPACE, Constraints
from latentgym.identification.state_space.disturbances import decouple_disturbances
from latentgym.identification.state_space.objectives import is_exact, make_exact_objective, make_search_objective
from latentgym.identification.state_space.order_search import OrderSearch, scan_orders, search_adjacent_orders
from latentgym.identification.state_space.subspace import Encoder, compute_encoder, make_subspace_builder
from latentgym.statespace.delays import Taps

MIN_WORK = 1e8  # multiplications, for each stage of the search
MAX_WORK = 2e9
FINAL_EFFORT = 8.0
WORK_PER_PRODUCT = 1000.0  # per entry of the samples' outer products, between those two
MIN_GAP_STEPS = 8
IMPUTED_HISTORY = 8  # a longer regression on imputed data would find the pattern of the gaps
ALTERNATIVE_ITERATIONS = 10
MAX_ALTERNATIVE_WEIGHT = 0.5
MIN_ALTERNATIVE_WEIGHT = 0.02

type EncoderFactory = Callable[[ModelStructure, int], Encoder]


def fit(
    dataset: Dataset, constraints: Constraints, make_encoder: EncoderFactory = compute_encoder, effort: float = 1.0
) -> Fit:
    """Return the joint model of `dataset`.

    Args:
        dataset: the record.
        constraints: whose dead times and paths must be the same for all outputs.
        make_encoder: gives the hidden state of the subspace start, for at least that many units.
        effort: multiplies the work limits. The result's `refit` has a higher one, which only a winner is worth.

    Raises:
        ValueError: if the record is too short, or `constraints.history` is too short for `constraints.order`.
    """
    dataset = dataset.delay_inputs(constraints.shared_delays)
    complete = impute_dense_gaps(dataset)
    structure = _select_regression(complete, constraints, is_imputed=complete is not dataset)
    encoder = make_encoder(structure, constraints.order or 0)
    if complete is dataset:
        objective = make_search_objective(dataset, structure, constraints.order)
    else:
        objective = make_sample_objective(dataset, constraints.order or 1)
    work = effort * _get_stage_work(dataset)
    search = _search_orders(dataset, objective, structure, encoder, constraints, work)
    if constraints.polish:
        search = _refine_exactly(dataset, structure, search, constraints, WorkLimit(work))
    if constraints.polish and not constraints.order:
        search = replace(search, fit=remove_harmonics(search.objective, search.fit))
    orders = sorted(search.scores)
    scores = np.array([search.scores[order] for order in orders])
    evidence = OrderEvidence(
        structure.history, structure.moments.lags, np.array(orders), scores - scores.min(), encoder.singular_values
    )
    result = conclude_fit(dataset, constraints, structure, search.objective, search.fit, evidence, work)
    return result.change_versions(partial(replace, refit=partial(fit, make_encoder=make_encoder, effort=FINAL_EFFORT)))


def conclude_fit(
    dataset: Dataset,
    constraints: Constraints,
    structure: ModelStructure,
    objective: Objective,
    result: FitResult,
    evidence: OrderEvidence,
    work: float | None = None,
) -> Fit:
    """Return the `Fit` of a joint model of the delayed `dataset`, in the simplest form that the data allow.

    `work` limits each step of that.
    """
    work = work or _get_stage_work(dataset)

    def make_fit(version: Version) -> Fit:
        final, notes = decouple_disturbances(objective, version.fit, WorkLimit(work) if constraints.polish else None)
        joint = Fit(
            method=STATE_SPACE,
            model=final.model,
            sample=final.evaluation.sample,
            taps=Taps.from_delays(constraints.shared_delays),
            parameter_count=final.model.parameter_count - (0 if final.model.origin is None else dataset.m),
            status=final.status,
            evidence=evidence,
            estimate_errors=partial(invert_information, objective, final.evaluation),
            notes=(*version.notes, *notes),
        )
        return replace(
            joint, list_alternatives=partial(_list_alternatives, dataset, structure, objective, final, joint)
        )

    work_limit = WorkLimit(work)
    version = settle_stability(
        objective, result, has_feedback=constraints.has_feedback, polish=constraints.polish, work_limit=work_limit
    )
    return convert_version(version, make_fit)


def _get_stage_work(dataset: Dataset) -> float:
    work = WORK_PER_PRODUCT * dataset.signals.size * dataset.signals.shape[1]
    return float(np.clip(work, MIN_WORK, MAX_WORK))


def _select_regression(dataset: Dataset, constraints: Constraints, is_imputed: bool) -> ModelStructure:
    """Return the regression that gives the subspace start."""
    history = constraints.history
    min_history = constraints.count_min_history()
    if is_imputed and not history:
        history = max(count_affordable_lags(dataset, IMPUTED_HISTORY), min_history)
    feedthrough = constraints.feedthrough & (constraints.shared_delays == 0)
    return select_structure(dataset, feedthrough, constraints.origin, history, min_history)


def _search_orders(
    dataset: Dataset,
    objective: Objective,
    structure: ModelStructure,
    encoder: Encoder,
    constraints: Constraints,
    work: float,
) -> OrderSearch:
    """Return the subspace model with the best score or, with `polish`, the best refined one near it."""
    guess = constraints.order or encoder.significant_order
    build, orders = make_subspace_builder(structure, encoder, guess)
    promising = range(guess, guess + 1) if constraints.order else orders[: encoder.promising_order]
    starts = scan_orders(objective, build, guess, promising)
    # Once only rounding is left, further states merely average that away.
    exact_orders = [order for order, start in starts.items() if is_exact_model(start.model, dataset.resolution)]
    first = starts[min(exact_orders)] if exact_orders else next(iter(starts.values()))
    scores = {order: objective.compute_score(start) for order, start in starts.items()}
    search = OrderSearch(objective, FitResult(first), scores)
    if not constraints.polish:
        return search
    # A start from imputed data is poor, and each step from it is costly.
    min_work = MIN_GAP_STEPS * objective.estimate_step_work(first.model.order) if objective.has_free_covariance else 0
    work_limit = WorkLimit(max(work, min(min_work, MAX_WORK)))
    search = search.add_fit(minimize_prediction_error(objective, first, work_limit=work_limit))
    if constraints.order or exact_orders:
        return search
    # A large gain from refinement shows that the singular values understate the further states.
    is_understated = first.cost - search.fit.cost > first.model.parameter_count / 2
    return search_adjacent_orders(search, build, orders if is_understated else promising, work_limit, starts)


def _refine_exactly(
    dataset: Dataset, structure: ModelStructure, search: OrderSearch, constraints: Constraints, work_limit: WorkLimit
) -> OrderSearch:
    """Return `search` continued on an exact objective."""
    for _ in range(2):  # the refined predictor may need still longer moments
        if is_exact(search.objective, dataset, search.fit.model) or work_limit.is_reached:
            break
        objective = make_exact_objective(dataset, search.fit.model)
        start = objective.try_evaluate(lambda model=search.fit.model: model)
        if start is None:
            break
        search = OrderSearch(objective, FitResult(start), {})
        search = search.add_fit(minimize_prediction_error(objective, start, work_limit=work_limit))
        if constraints.order or work_limit.is_reached or is_exact_model(search.fit.model, dataset.resolution):
            continue
        build, orders = make_subspace_builder(structure, compute_encoder(structure), search.fit.model.order + 2)
        search = search_adjacent_orders(search, build, orders, work_limit, {})
    return search


def _list_alternatives(
    dataset: Dataset, structure: ModelStructure, objective: Objective, result: FitResult, joint: Fit
) -> list[WeightedFit]:
    """Return at most one competitor of `result`, whose `Fit` is `joint`, with its Akaike weight.

    That is the refined model if `result` was not refined, and else the model of the next order.
    """
    start = result.evaluation if result.status is Status.NOT_RUN else None
    if start is None:
        order = result.model.order + 1
        build, orders = make_subspace_builder(structure, compute_encoder(structure), order)
        start = objective.try_evaluate(build, order) if order in orders else None
    if start is None:
        return []
    other = minimize_prediction_error(
        objective,
        start,
        result.cost,
        max_iterations=ALTERNATIVE_ITERATIONS,
        work_limit=WorkLimit(_get_stage_work(dataset)),
    )
    max_radius = max(compute_spectral_radius(result.model.A), 1 - 5 / objective.count)
    if compute_spectral_radius(other.model.A) > max_radius:
        return []  # a further slow mode nearly cancels, and its gain says nothing about the plant
    weight = expit((result.cost - other.cost) / 2 - (other.model.parameter_count - result.model.parameter_count))
    if weight < MIN_ALTERNATIVE_WEIGHT:
        return []
    competitor = replace(joint, model=other.model, sample=other.evaluation.sample)
    return [WeightedFit(competitor, min(float(weight), MAX_ALTERNATIVE_WEIGHT))]
