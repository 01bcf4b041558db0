"""Refits a model as samples arrive. Their lagged moments add up, so neither memory nor time grows with their number.

An update is a series of short stages, which a caller spreads over several samples. An alarm may only mean that the
model was too simple, so the moments from before and after it are compared. If the plant has changed, the earlier ones
keep a weight that is inverse to their distance from the new ones: too little to bias the model, yet
enough to hold what the new samples do not excite.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from latentgym.core.linalg import invert_triangular
from latentgym.core.riccati import NotStabilisableError
from latentgym.core.validation import Array
from latentgym.identification import (
    MIN_SEARCH_LAGS,
    Evaluation,
    FitResult,
    LaggedMoments,
    ModelStructure,
    MomentObjective,
    Realization,
    Status,
    compute_encoder,
    count_required_lags,
    decouple_disturbances,
    find_best_history,
    has_offset,
    make_subspace_builder,
    minimize_prediction_error,
    scan_orders,
    stabilize_filter,
)
from latentgym.online.moments import OnlineMoments, combine_moments
from latentgym.online.pooling import pool_at_set_point, pool_moments

UPDATE_GROWTH = 0.2  # of the windows since the last change; the regret is 10% above that of continuous updates
MIN_UPDATE_WINDOWS = 16
MAX_UPDATE_WINDOWS = 10_000
REVIEW_GROWTH = 2.0  # the order and the offsets are reviewed once the windows have grown by this factor
MIN_REVIEW_WINDOWS = 100
MAX_CHEAP_PARAMETERS = 150  # a stage makes two iterations on a smaller model, and else one
LAG_MARGIN = 1.25  # on the lags that a model needs, as refinement may slow its filter
MAX_STAGES = 8  # of one refinement
FILTER_MEMORY_LAGS = 1.5  # a filter counts as slow if it keeps 5% of its start after this many times the lags
MAX_UNDECIDED_WINDOWS = 3000  # after which an alarm that they do not confirm was false
MIN_WINDOWS_PER_REGRESSOR = 3
MAX_OUTDATED_SHARE = 0.15
MIN_OUTDATED_WEIGHT = 1e-18


class Stage(StrEnum):
    """The next step of an update: none, refine the model, propose other models, or refine one of those."""

    IDLE = "idle"
    REFINE = "refine"
    PROPOSE = "propose"
    CHALLENGE = "challenge"


@dataclass(frozen=True, eq=False)
class OnlineLimits:
    """The settings that no update changes, in the dataset's units.

    Attributes:
        min_order: The lowest order. Without excitation, a state that only the inputs drive must not be dropped.
        max_order: The highest order.
        may_shift: Whether a fitted operating point may replace a zero one.
        has_feedback: Whether the first samples were taken under feedback.
        resolution: The deviation (p + m,) of white noise in every window, which keeps the moments nonsingular.
        ridge: The deviation (p + m,) of white noise in one window, which keeps a constant input's effect at zero.
    """

    min_order: int
    max_order: int
    may_shift: bool
    has_feedback: bool
    resolution: Array
    ridge: Array

    @property
    def noise(self) -> tuple[Array, Array]:
        """The `resolution` and `ridge` arguments of `combine_moments`."""
        return self.resolution, self.ridge


@dataclass(frozen=True, eq=False)
class OnlineFit:
    """The moments, the model and the progress of an update, in the dataset's units.

    Attributes:
        limits: The fixed settings.
        recent: The moments since the last alarm.
        moments: The moments of the latest update, which include the weighted `outdated` ones.
        model: The model that is being refined.
        outdated: The moments from before the last alarm, if any.
        outdated_root: The root (m, m) of the innovation covariance before that alarm.
        is_changed: Whether the moments have confirmed the alarm. Until then, `outdated` has its full weight.
        updated_count: `recent.count` at the latest update.
        reviewed_count: `recent.count` at the latest review of the order and the offsets.
        stage: The next `Stage`.
        stage_count: The stages that the current refinement has used.
        challengers: The candidate models that have yet to be refined and compared with `model`.
        has_block_means: Whether `recent` has a separate mean for each block, as under a set point.
        gain_std: See `Pooling`.
    """

    limits: OnlineLimits
    recent: OnlineMoments
    moments: OnlineMoments
    model: Realization
    outdated: OnlineMoments | None = None
    outdated_root: Array | None = None
    is_changed: bool = False
    updated_count: int = 0
    reviewed_count: int = 0
    stage: str = Stage.IDLE
    stage_count: int = 0
    challengers: tuple[Realization, ...] = ()
    has_block_means: bool = False
    gain_std: Array | None = None

    @property
    def is_undecided(self) -> bool:
        """Whether there is an alarm that the moments have neither confirmed nor rejected."""
        return self.outdated is not None and not self.is_changed

    def is_due(self, new_count: int = 0) -> bool:
        """Return whether an update should run, given `new_count` further windows."""
        if self.stage != Stage.IDLE:
            return True
        interval = min(max(UPDATE_GROWTH * self.updated_count, MIN_UPDATE_WINDOWS), MAX_UPDATE_WINDOWS)
        return self.recent.count + new_count >= self.updated_count + interval


def make_objective(moments: OnlineMoments, model: Realization) -> MomentObjective:
    """Return the objective on the lags that `model`, or one near it, needs."""
    required_lags = count_required_lags(model, moments.count, moments.lags)
    lags = max(round(LAG_MARGIN * required_lags), MIN_SEARCH_LAGS)
    return MomentObjective(moments.lagged.truncate(min(lags, moments.lags)))


def split_moments_at_alarm(fit: OnlineFit) -> OnlineFit:
    """Return `fit` with all samples so far as its outdated ones, unless the last alarm is still undecided."""
    if fit.is_undecided:
        return replace(fit, updated_count=min(fit.updated_count, fit.recent.count // 2), reviewed_count=0)
    recent = replace(fit.recent, factor=np.zeros_like(fit.recent.factor), count=0)
    return OnlineFit(
        fit.limits, recent, fit.moments, fit.model, outdated=fit.moments, outdated_root=np.array(fit.model.root)
    )


def continue_update(fit: OnlineFit) -> tuple[OnlineFit, list[Evaluation]]:
    """Run the next stage of an update, or its first. The last also returns the model to use from now on.

    If the memory of its filter exceeds the lags, a second model with a faster filter follows.
    """
    if fit.stage == Stage.IDLE:
        return _start_update(fit), []
    objective = make_objective(fit.moments, fit.model)
    if (current := objective.try_evaluate(lambda: fit.model)) is None:
        return abandon_update(fit), []
    if fit.stage == Stage.REFINE:
        fit, current = _refine_model(fit, objective, current)
    elif fit.stage == Stage.PROPOSE:
        fit = _propose_models(fit, objective, current)
    else:
        fit = _refine_challenger(fit, objective, current)
    if fit.stage != Stage.IDLE:
        return fit, []
    return fit, _list_results(fit, objective, current)


def abandon_update(fit: OnlineFit) -> OnlineFit:
    """Return `fit` with no update in progress, and none due until further samples arrive."""
    return replace(fit, stage=Stage.IDLE, challengers=(), updated_count=fit.recent.count)


def _list_results(fit: OnlineFit, objective: MomentObjective, current: Evaluation) -> list[Evaluation]:
    """Return the final model of an update, and a version with a faster filter if it needs one."""
    final = decouple_disturbances(objective, FitResult(current))[0].evaluation
    joint = final.model._replace(plant_order=None)
    try:
        faster = stabilize_filter(joint, round(FILTER_MEMORY_LAGS * fit.moments.lags))
    except NotStabilisableError:  # a slow mode is hidden from the outputs
        faster = joint
    return [final] if faster is joint else [final, final._replace(model=faster)]


def _start_update(fit: OnlineFit) -> OnlineFit:
    """Return `fit` with the moments on which the model is to be refined."""
    fit = _test_alarm(fit) if fit.is_undecided else replace(fit, moments=_combine_with_outdated(fit))
    return replace(fit, updated_count=fit.recent.count, stage=Stage.REFINE, stage_count=0)


def _test_alarm(fit: OnlineFit) -> OnlineFit:
    """Return `fit` with its outdated and recent moments pooled, or with the change confirmed."""
    assert fit.outdated is not None
    pool = pool_at_set_point if fit.has_block_means else pool_moments
    earlier, pooled, gain_std = pool(fit.outdated, fit.recent, fit.limits.noise, fit.model.feedthrough)
    fit = replace(fit, gain_std=gain_std)
    if pooled is None:
        fit = replace(fit, outdated=earlier)
        return replace(fit, moments=_combine_with_outdated(fit), is_changed=True, reviewed_count=0)
    if fit.recent.count >= MAX_UNDECIDED_WINDOWS:
        return replace(fit, recent=pooled, moments=pooled, outdated=None)
    return replace(fit, moments=pooled)


def _combine_with_outdated(fit: OnlineFit) -> OnlineMoments:
    """Return the recent moments, with the outdated ones as a weak prior."""
    recent = combine_moments(fit.recent, *fit.limits.noise)
    if fit.outdated is None or fit.outdated_root is None:
        return recent
    weight = _compute_outdated_weight(fit, fit.outdated, fit.outdated_root, recent)
    return combine_moments(fit.recent, *fit.limits.noise, weight**0.5 * fit.outdated.factor)


def _compute_outdated_weight(fit: OnlineFit, outdated: OnlineMoments, root: Array, recent: OnlineMoments) -> float:
    """Return the weight at which the outdated moments act as a prior whose spread is the size of the change."""
    # The first update measures the new samples against the old model, and each later one the reverse.
    moments = outdated if fit.is_changed else recent
    if (evaluation := make_objective(moments, fit.model).try_evaluate(lambda: fit.model)) is None:
        return MIN_OUTDATED_WEIGHT
    whitening = invert_triangular(fit.model.root, lower=True)
    misfit = np.sum((whitening @ evaluation.model.root) ** 2)
    noise = np.sum((whitening @ root) ** 2)
    divergence = misfit - min(noise, len(root))  # samples that were only less noisy cause no bias
    share = fit.updated_count / fit.moments.count if fit.is_changed else 1.0  # of the way to the new optimum
    prior_count = fit.model.parameter_count * share**2 / max(divergence, 1e-12)
    count = min(prior_count, MAX_OUTDATED_SHARE * fit.recent.count)
    return float(np.clip(count / outdated.count, MIN_OUTDATED_WEIGHT, 1.0))


def _run_iterations(objective: MomentObjective, start: Evaluation, target_cost: float = np.inf) -> FitResult:
    """Return the result of one stage's optimiser iterations from `start`."""
    is_box_jenkins = start.model.plant_order is not None
    iterations = 2 if start.model.parameter_count < MAX_CHEAP_PARAMETERS else 1
    return minimize_prediction_error(objective, start, target_cost, stable=is_box_jenkins, max_iterations=iterations)


def _refine_model(fit: OnlineFit, objective: MomentObjective, current: Evaluation) -> tuple[OnlineFit, Evaluation]:
    """Return `fit` after one stage of refinement, and the evaluation of its model."""
    result = _run_iterations(objective, current)
    if result.status == Status.ITERATION_LIMIT and fit.stage_count + 1 < MAX_STAGES:
        return replace(fit, model=result.model, stage_count=fit.stage_count + 1), result.evaluation
    is_review_due = fit.updated_count >= REVIEW_GROWTH * fit.reviewed_count and fit.moments.count >= MIN_REVIEW_WINDOWS
    return replace(fit, model=result.model, stage=Stage.PROPOSE if is_review_due else Stage.IDLE), result.evaluation


def _revise_structure(moments: LaggedMoments, model: Realization, limits: OnlineLimits) -> ModelStructure:
    """Return the regression of `model` on new moments, with its history and a zero offset tested again."""
    max_history = max(moments.count // (MIN_WINDOWS_PER_REGRESSOR * moments.channel_count), 1)
    best_history = find_best_history(moments.truncate(min(moments.lags, max_history)), limits.resolution)
    history = min(max(best_history, model.order // model.m + 1), moments.lags)
    structure = ModelStructure(moments, history, model.feedthrough, model.origin)
    if limits.may_shift and model.origin is not None and has_offset(structure, model.origin):
        return replace(structure, origin=None)
    return structure


def _propose_models(fit: OnlineFit, objective: MomentObjective, current: Evaluation) -> OnlineFit:
    """Return `fit` with a free operating point if it needs one, and otherwise with subspace models to refine."""
    model = current.model
    structure = _revise_structure(fit.moments.lagged, model, fit.limits)
    if structure.origin is None and model.origin is not None:
        return replace(fit, model=model._replace(origin=None), stage=Stage.REFINE, stage_count=0)
    may_be_local_optimum = fit.outdated is not None  # after an alarm
    # Refinement would otherwise only lead a worse model of the same order to the current one.
    challengers = tuple(
        start.model
        for start in _find_subspace_starts(structure, objective, model, fit.limits)
        if start.model.order != model.order or start.cost < current.cost or may_be_local_optimum
    )
    stage = Stage.CHALLENGE if challengers else Stage.IDLE
    return replace(fit, challengers=challengers, reviewed_count=fit.updated_count, stage=stage, stage_count=0)


def _find_subspace_starts(
    structure: ModelStructure, objective: MomentObjective, model: Realization, limits: OnlineLimits
) -> list[Evaluation]:
    """Return the best subspace model within `limits`, and the one with one state more than `model`, if they exist."""
    encoder = compute_encoder(structure)
    build, available_orders = make_subspace_builder(structure, encoder, max(encoder.significant_order, model.order))
    # A smaller joint model may fit short windows as well as a plant with its own noise model, yet have the wrong gain.
    min_order = limits.min_order if model.plant_order is None else model.order + 1
    orders = range(min_order, min(available_orders.stop, limits.max_order + 1))
    if not orders:
        return []
    try:
        starts = scan_orders(objective, build, model.order, orders)
    except NotStabilisableError:
        return []
    best_order = next(iter(starts), None)
    return [start for order, start in starts.items() if order in (best_order, model.order + 1)]


def _refine_challenger(fit: OnlineFit, objective: MomentObjective, current: Evaluation) -> OnlineFit:
    """Return `fit` after one stage on its first challenger, which is then adopted, kept for another or dropped."""
    challenger, *others = fit.challengers
    if start := objective.try_evaluate(lambda: challenger):
        target_cost = objective.compute_score(current) - objective.compute_penalty(start)
        result = _run_iterations(objective, start, target_cost)
        if result.cost < target_cost:
            # The new model is refined next. If the order has grown, another review follows at once.
            reviewed_count = 0 if result.model.order > current.model.order else fit.reviewed_count
            fit = replace(fit, model=result.model, challengers=(), reviewed_count=reviewed_count)
            return replace(fit, stage=Stage.REFINE, stage_count=0)
        can_reach_target = result.cost - target_cost < MAX_STAGES * (start.cost - result.cost)
        if result.status == Status.ITERATION_LIMIT and can_reach_target and fit.stage_count + 1 < MAX_STAGES:
            return replace(fit, challengers=(result.model, *others), stage_count=fit.stage_count + 1)
    return replace(fit, challengers=tuple(others), stage=Stage.CHALLENGE if others else Stage.IDLE, stage_count=0)
