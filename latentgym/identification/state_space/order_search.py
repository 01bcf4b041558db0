"""Stage 6: the order of the joint model, in which inputs and noise share all states."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from latentgym.core.limits import MAX_ORDER
from latentgym.core.riccati import NotStabilisableError
from latentgym.core.validation import Array
from latentgym.identification.budget import WorkBudget
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.moments import LaggedMoments, compute_lagged_moments
from latentgym.identification.data.structure import ModelStructure, get_affordable_lags, get_default_lags
from latentgym.identification.likelihood.bounds import stabilize_filter
from latentgym.identification.likelihood.moment_objective import MomentObjective, count_required_lags
from latentgym.identification.likelihood.objective import Evaluation, Objective
from latentgym.identification.likelihood.optimizer import FitResult, Status, minimize_prediction_error
from latentgym.identification.likelihood.realization import Realization, change_basis, find_principal_axes
from latentgym.identification.likelihood.sample_objective import (
    SampleObjective,
    choose_burn_in,
    estimate_evaluation_work,
)
from latentgym.identification.state_space.subspace import (
    Encoder,
    compute_encoder,
    compute_predictor_hankel,
    compute_state_moments,
    compute_subspace_model,
)

SPARE_UNITS = 6  # beyond the significant ones, for the search upwards
MAX_LOCAL_SCAN_ORDER = 12  # above this, the score is too noisy in the order for a local search alone
MIN_SHORTENED_HISTORY = 4
MIN_SEARCH_LAGS = 14
MIN_REFINEMENT_PASSES = 15  # a refinement that cannot afford these is not started
GRID_RATIO = 1.4
MAX_COST_INCREASE = 500.0  # a start this far behind is not refined: dropping a spare state costs little
MIN_PROMISING_SINGULAR_VALUE = 0.85  # relative to the noise level; a weaker unit does not pay its penalty
MIN_WINDOW_SHARE = 0.85  # with fewer complete windows per sample, the moments waste too many samples
MAX_MOMENT_WIDTH = 400  # lags x channels, past which the samples are cheaper
LONG_HISTORY = 40  # lags for starts that may show a weak, slow state

type StartFactory = Callable[[int, FitResult], Iterable[Evaluation | None]]


@dataclass(frozen=True, eq=False)
class Selection:
    """The best model so far, and the evidence."""

    objective: Objective
    fit: FitResult
    order_scores: dict[int, float]
    singular_values: Array


def scan_orders(
    objective: Objective, build: Callable[[int], Realization], guess: int, orders: range
) -> dict[int, Evaluation]:
    """Return unrefined models near the best of `orders`, best first.

    If `guess` does not beat its neighbours, a geometric grid and then bisection find the best.
    """
    evaluations: dict[int, Evaluation | None] = {}
    pending, has_grid = {order for order in (guess - 1, guess, guess + 1) if order in orders} or {orders[0]}, False
    while pending:
        evaluations |= {order: objective.try_evaluate(build, order) for order in pending}
        scores = {order: objective.compute_score(evaluations[order]) for order in sorted(evaluations)}
        best = min(scores, key=scores.__getitem__)
        below = max((order for order in scores if order < best), default=orders[0] - 1)
        above = min((order for order in scores if order > best), default=min(best + 1, orders[-1]))
        pending = {(below + best) // 2, (best + above + 1) // 2}
        if not has_grid and (best < guess or guess > MAX_LOCAL_SCAN_ORDER or np.isinf(scores[best])):
            pending, has_grid = pending | {round(guess / GRID_RATIO**step) for step in range(1, 20)}, True
        pending = {order for order in pending if order in orders} - scores.keys()
    usable = {order: each for order in sorted(scores, key=scores.__getitem__) if (each := evaluations[order])}
    if not usable:
        raise NotStabilisableError(f"No order from {orders[0]} to {orders[-1]} gives a stable filter on these data.")
    return usable


def make_subspace_builder(
    structure: ModelStructure, encoder: Encoder, order: int
) -> tuple[Callable[[int], Realization], range]:
    """Return a function from an order to its subspace model, and the orders that it takes: a few past `order`."""
    states = compute_state_moments(structure, encoder.matrix[: min(order + SPARE_UNITS, MAX_ORDER)])
    return lambda order: compute_subspace_model(states, order), range(1, states.max_order + 1)


def select_model(
    objective: Objective, structure: ModelStructure, order: int | None, polish: bool, encoder: Encoder | None = None
) -> Selection:
    """Return the subspace model with the best score or, with `polish`, the best refined one near it."""
    encoder = encoder or compute_encoder(compute_predictor_hankel(structure, order or 0))
    guess = order or min(encoder.significant_order, structure.max_order)
    build, orders = make_subspace_builder(structure, encoder, guess)
    promising = max(int((encoder.singular_values > MIN_PROMISING_SINGULAR_VALUE).sum()), guess + (guess == 1))
    orders = orders if order else orders[: structure.max_order]
    starts = scan_orders(objective, build, guess, range(order, order + 1) if order else orders[:promising])
    scores = {order: objective.compute_score(start) for order, start in starts.items()}
    first = next(iter(starts.values()))
    selection = Selection(objective, FitResult(first), scores, encoder.singular_values)
    # Under a periodic or band-limited input, a long regression has large errors in the unexcited directions, and
    # those pass for states. A shorter one may then give a far better model.
    if not order and guess >= MAX_LOCAL_SCAN_ORDER and structure.history >= 2 * MIN_SHORTENED_HISTORY:
        with objective.budget.reserve(0.5):
            shorter = select_model(objective, replace(structure, history=structure.history // 2), None, polish)
        if (
            objective.compute_score(shorter.fit.evaluation)
            < scores[first.model.order] - first.model.parameter_count * polish
        ):
            return replace(shorter, order_scores=scores | shorter.order_scores)
    if not polish:
        return selection
    selection = _replace_fit(selection, minimize_prediction_error(objective, first))
    # A large gain from refinement shows that the singular values understate the further states.
    if first.cost - selection.fit.cost <= first.model.parameter_count / 2:
        orders = orders[:promising]

    def make_starts(order: int, best: FitResult) -> Iterable[Evaluation | None]:
        yield starts.get(order) or (objective.try_evaluate(build, order) if order in orders else None)

    return selection if order else search_adjacent_orders(selection, make_starts)


def _replace_fit(selection: Selection, fit: FitResult) -> Selection:
    scores = selection.order_scores | {fit.model.order: selection.objective.compute_score(fit.evaluation)}
    return Selection(selection.objective, fit, scores, selection.singular_values)


def search_adjacent_orders(selection: Selection, make_starts: StartFactory) -> Selection:
    """Refine lower orders, then higher ones, for as long as each scores better."""
    objective, first_order = selection.objective, selection.fit.model.order
    for direction in (-1, 1):
        while 0 < (order := selection.fit.model.order + direction) <= MAX_ORDER and objective.budget.remaining > 0:
            best = selection.fit
            starts = list(make_starts(order, best))
            if direction < 0 and _get_weakest_variance(best.evaluation) * objective.count < 100 * MAX_COST_INCREASE:
                starts.append(objective.try_evaluate(drop_weakest_state, best.evaluation, objective.count))
            if (start := min(starts, key=objective.compute_score, default=None)) is None:
                break
            target = objective.compute_score(best.evaluation) - objective.compute_penalty(start)
            skipped = direction < 0 and start.cost - target > MAX_COST_INCREASE
            fit = FitResult(start) if skipped else minimize_prediction_error(objective, start, target)
            if fit.cost >= target:
                selection = replace(_replace_fit(selection, fit), fit=best)
                break
            selection = _replace_fit(selection, fit)
        if selection.fit.model.order != first_order:
            break
    return selection


def _get_weakest_variance(evaluation: Evaluation) -> float:
    """Return the variance of the weakest principal state, which bounds the cost per sample of dropping it."""
    return float(np.linalg.svdvals(evaluation.states)[-1] ** 2)


def drop_weakest_state(evaluation: Evaluation, sample_count: int) -> Realization:
    """Return the balanced truncation by one state, which is the last of the noise-driven block."""
    axes = find_principal_axes(evaluation.model, evaluation.states)[:-1]
    return stabilize_filter(change_basis(evaluation.model, axes, axes.T), sample_count)


def append_weak_state(model: Realization, pole: float, sample_count: int) -> Realization:
    """Return the joint `model` with one more state, which every signal drives and which the outputs barely see."""
    n = model.order
    matrix = np.insert(np.insert(model.matrix, n, 0.0, axis=0), 1 + n, 0.0, axis=1)
    matrix[n, 1 + n], matrix[n, -model.m :], matrix[n + 1 :, 1 + n] = pole, 0.05, model.root.mean(axis=1) / 10
    return stabilize_filter(model._replace(matrix=matrix, order=n + 1), sample_count)


def are_moments_sufficient(dataset: Dataset, objective: Objective, model: Realization) -> bool:
    """Return whether `objective` is on moments that hold nearly all samples, and the memory of the predictor."""
    return (
        isinstance(objective, MomentObjective)
        and objective.count >= MIN_WINDOW_SHARE * len(dataset)
        and count_required_lags(model, objective.count, objective.lags) <= objective.lags
    )


def make_search_objective(
    dataset: Dataset, structure: ModelStructure, order: int | None, budget: WorkBudget
) -> Objective:
    """Return the objective on the structure's moments, unless they are too wide, or too short to choose an order."""
    moments = structure.moments
    lags = min(moments.lags, max(2 * structure.history + 2, MIN_SEARCH_LAGS))
    width = (lags + 1) * moments.channel_count
    too_short = lags < (2 * -(-order // dataset.m) if order else min(get_default_lags(dataset), MIN_SEARCH_LAGS))
    if too_short or (width > MAX_MOMENT_WIDTH and lags * width > 4 * len(dataset)):
        return SampleObjective(dataset, choose_burn_in(dataset, order or structure.history), budget)
    return MomentObjective(moments.truncate(lags), budget)


def make_exact_objective(
    dataset: Dataset, moments: LaggedMoments | None, model: Realization, budget: WorkBudget
) -> Objective:
    """Return the cheaper of the objectives that are exact for `model`: longer moments, or the samples."""
    maximum = get_affordable_lags(dataset, MAX_MOMENT_WIDTH // dataset.signals.shape[1])
    lags = round(1.25 * count_required_lags(model, len(dataset), maximum))  # a margin for the refined model
    if lags <= maximum and dataset.count_windows(lags + 1) >= MIN_WINDOW_SHARE * len(dataset):
        return MomentObjective(
            moments if moments and moments.lags >= lags else compute_lagged_moments(dataset, lags), budget
        )
    return SampleObjective(dataset, choose_burn_in(dataset, model.order), budget)


def refine_exactly(
    dataset: Dataset, complete: Dataset, structure: ModelStructure, selection: Selection, is_order_fixed: bool
) -> Selection:
    """Return `selection` refined on an exact objective, unless its own is one.

    `complete` is `dataset` with any dense gaps imputed; it only gives starts.
    """
    budget = selection.objective.budget
    for _ in range(2):  # the refined predictor may need still longer moments
        if complete is dataset and are_moments_sufficient(dataset, selection.objective, selection.fit.model):
            break
        if MIN_REFINEMENT_PASSES * estimate_evaluation_work(dataset, selection.fit.model.order) > budget.remaining:
            return replace(selection, fit=selection.fit._replace(status=Status.WORK_LIMIT))
        objective = make_exact_objective(
            dataset, structure.moments if complete is dataset else None, selection.fit.model, budget
        )
        if (start := objective.try_evaluate(lambda fit=selection.fit: fit.model)) is None:
            break
        selection = Selection(objective, FitResult(start), {}, selection.singular_values)
        selection = _replace_fit(selection, minimize_prediction_error(objective, start))
        if not is_order_fixed and not (
            isinstance(objective, MomentObjective) and objective.lags == structure.moments.lags
        ):
            selection = search_adjacent_orders(selection, _make_long_starts(complete, structure, selection))
        if isinstance(objective, SampleObjective):
            break
    return selection


def _make_long_starts(dataset: Dataset, structure: ModelStructure, selection: Selection) -> StartFactory:
    """AIC cuts the history where a weak, slow state still has much to tell, and a controller needs that state."""
    objective = selection.objective
    lags = structure.history if objective.count < len(dataset) / 2 else get_affordable_lags(dataset, LONG_HISTORY)
    moments = structure.moments if lags <= structure.moments.lags else compute_lagged_moments(dataset, lags)
    builders = []
    for each in (structure, replace(structure, moments=moments, history=max(lags, structure.history))):
        encoder = compute_encoder(compute_predictor_hankel(each))
        build, orders = make_subspace_builder(each, encoder, selection.fit.model.order + 2)
        builders.append((build, orders[: structure.max_order]))

    def make_starts(order: int, best: FitResult) -> Iterable[Evaluation | None]:
        starts = [objective.try_evaluate(build, order) for build, orders in builders if order in orders]
        yield from starts
        # Gaps cut the history short, and with it the orders that the subspace step can reach.
        behind = min(map(objective.compute_score, starts), default=np.inf) - objective.compute_score(best.evaluation)
        if order > best.model.order and objective.has_free_covariance and behind > MAX_COST_INCREASE:
            yield objective.try_evaluate(append_weak_state, best.model, 0.5, objective.count)

    return make_starts
