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
MAX_STAGES = 8  # of one refinement
FILTER_MEMORY_LAGS = 1.5  # a filter counts as slow if it keeps 5% of its start after this many times the lags
MAX_UNDECIDED_WINDOWS = 3000  # after which an alarm that they do not confirm was false
MIN_WINDOWS_PER_REGRESSOR = 3
MAX_OUTDATED_SHARE = 0.15
MIN_OUTDATED_WEIGHT = 1e-18


class Stage(StrEnum):
    IDLE = "idle"
    REFINE = "refine"
    PROPOSE = "propose"
    CHALLENGE = "challenge"


@dataclass(frozen=True, eq=False)
class OnlineLimits:
    """What no update changes, in the dataset's units."""

    min_order: int  # without excitation, a state that only the inputs drive must not be dropped
    max_order: int
    may_shift: bool  # whether a zero operating point may give way to a fitted one
    has_feedback: bool  # in the first samples
    resolution: Array  # (p + m,): white noise that keeps the moments regular
    ridge: Array  # (p + m,): likewise, but of one window; it holds the effect of an input that has not moved at zero

    @property
    def noise(self) -> tuple[Array, Array]:
        return self.resolution, self.ridge


@dataclass(frozen=True, eq=False)
class OnlineFit:
    limits: OnlineLimits
    recent: OnlineMoments  # since the last alarm
    moments: OnlineMoments  # those of the latest update, with the outdated ones
    model: Realization
    outdated: OnlineMoments | None = None
    outdated_root: Array | None = None  # of the innovation covariance before the alarm
    is_changed: bool = False  # the moments have confirmed the alarm; until then, the outdated ones keep their weight
    updated_count: int = 0  # `recent.count` at the latest update
    reviewed_count: int = 0
    stage: str = Stage.IDLE
    stage_count: int = 0
    challengers: tuple[Realization, ...] = ()
    has_block_means: bool = False  # the recent moments have a mean per block, as under a set point
    gain_std: Array | None = None  # see `Pooling`

    @property
    def is_undecided(self) -> bool:
        return self.outdated is not None and not self.is_changed

    def is_due(self, new_count: int = 0) -> bool:
        """Return whether an update should run, given that many further windows."""
        if self.stage != Stage.IDLE:
            return True
        interval = min(max(UPDATE_GROWTH * self.updated_count, MIN_UPDATE_WINDOWS), MAX_UPDATE_WINDOWS)
        return self.recent.count + new_count >= self.updated_count + interval


def make_objective(moments: OnlineMoments, model: Realization) -> MomentObjective:
    """Return the objective on the lags that `model`, or one near it, needs."""
    lags = max(round(1.25 * count_required_lags(model, moments.count, moments.lags)), MIN_SEARCH_LAGS)
    return MomentObjective(moments.lagged.truncate(min(lags, moments.lags)))


def take_alarm(fit: OnlineFit) -> OnlineFit:
    """Return `fit` with all samples so far as its outdated ones, unless the last alarm is still to be judged."""
    if fit.is_undecided:
        return replace(fit, updated_count=min(fit.updated_count, fit.recent.count // 2), reviewed_count=0)
    recent = replace(fit.recent, factor=0 * fit.recent.factor, count=0)
    return OnlineFit(fit.limits, recent, fit.moments, fit.model, fit.moments, np.array(fit.model.root))


def continue_update(fit: OnlineFit) -> tuple[OnlineFit, list[Evaluation]]:
    """Run the next stage of an update, or its first. The last also returns the model to use from now on.

    If its filter outlasts the lags, a second model follows, whose filter does not.
    """
    if fit.stage == Stage.IDLE:
        return _start_update(fit), []
    objective = make_objective(fit.moments, fit.model)
    if (current := objective.try_evaluate(lambda: fit.model)) is None:
        return abandon_update(fit), []
    if fit.stage == Stage.REFINE:
        fit, current = _refine_model(fit, objective, current)
    else:
        fit = (_propose_models if fit.stage == Stage.PROPOSE else _refine_challenger)(fit, objective, current)
    return fit, _list_results(fit, objective, current) if fit.stage == Stage.IDLE else []


def abandon_update(fit: OnlineFit) -> OnlineFit:
    """Return `fit` as it waits for further samples."""
    return replace(fit, stage=Stage.IDLE, challengers=(), updated_count=fit.recent.count)


def _list_results(fit: OnlineFit, objective: MomentObjective, current: Evaluation) -> list[Evaluation]:
    final = decouple_disturbances(objective, FitResult(current))[0].evaluation
    joint = final.model._replace(plant_order=None)
    try:
        quicker = stabilize_filter(joint, round(FILTER_MEMORY_LAGS * fit.moments.lags))
    except NotStabilisableError:  # a slow mode is hidden from the outputs
        quicker = joint
    return [final] if quicker is joint else [final, final._replace(model=quicker)]


def _start_update(fit: OnlineFit) -> OnlineFit:
    """Return `fit` with the moments on which the model is to be refined."""
    fit = replace(fit, moments=_combine_with_outdated(fit)) if not fit.is_undecided else _judge_alarm(fit)
    return replace(fit, updated_count=fit.recent.count, stage=Stage.REFINE, stage_count=0)


def _judge_alarm(fit: OnlineFit) -> OnlineFit:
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
    misfit, noise = (np.sum((whitening @ each) ** 2) for each in (evaluation.model.root, root))
    divergence = misfit - min(noise, len(root))  # samples that were merely less noisy do no harm
    share = fit.updated_count / fit.moments.count if fit.is_changed else 1.0  # of the way to the new optimum
    count = min(fit.model.parameter_count * share**2 / max(divergence, 1e-12), MAX_OUTDATED_SHARE * fit.recent.count)
    return float(np.clip(count / outdated.count, MIN_OUTDATED_WEIGHT, 1.0))


def _run_iterations(objective: MomentObjective, start: Evaluation, target_cost: float = np.inf) -> FitResult:
    stable, iterations = start.model.plant_order is not None, 1 + (start.model.parameter_count < MAX_CHEAP_PARAMETERS)
    return minimize_prediction_error(objective, start, target_cost, stable=stable, max_iterations=iterations)


def _refine_model(fit: OnlineFit, objective: MomentObjective, current: Evaluation) -> tuple[OnlineFit, Evaluation]:
    result = _run_iterations(objective, current)
    if result.status == Status.ITERATION_LIMIT and fit.stage_count + 1 < MAX_STAGES:
        return replace(fit, model=result.model, stage_count=fit.stage_count + 1), result.evaluation
    is_review_due = fit.updated_count >= REVIEW_GROWTH * fit.reviewed_count and fit.moments.count >= MIN_REVIEW_WINDOWS
    return replace(fit, model=result.model, stage=Stage.PROPOSE if is_review_due else Stage.IDLE), result.evaluation


def _revise_structure(moments: LaggedMoments, model: Realization, limits: OnlineLimits) -> ModelStructure:
    """Return the regression of `model` on new moments, with its history and a zero offset tested again."""
    affordable = max(moments.count // (MIN_WINDOWS_PER_REGRESSOR * moments.channel_count), 1)
    best_history = find_best_history(moments.truncate(min(moments.lags, affordable)), limits.resolution)
    history = min(max(best_history, model.order // model.m + 1), moments.lags)
    structure = ModelStructure(moments, history, model.feedthrough, model.origin)
    if limits.may_shift and model.origin is not None and has_offset(structure, model.origin):
        return replace(structure, origin=None)
    return structure


def _propose_models(fit: OnlineFit, objective: MomentObjective, current: Evaluation) -> OnlineFit:
    """Queue subspace models: the best, unless refinement would only lead it to the current one, and the next order."""
    limits, model = fit.limits, current.model
    structure = _revise_structure(fit.moments.lagged, model, limits)
    if structure.origin is None and model.origin is not None:
        return replace(fit, model=model._replace(origin=None), stage=Stage.REFINE, stage_count=0)
    encoder = compute_encoder(structure)
    # A smaller joint model may fit short windows as well as a plant with its own noise model, yet have the wrong gain.
    order, min_order = model.order, limits.min_order if model.plant_order is None else model.order + 1
    build, orders = make_subspace_builder(structure, encoder, max(encoder.significant_order, order))
    orders = range(min_order, min(orders.stop, limits.max_order + 1))
    try:
        starts = scan_orders(objective, build, order, orders) if orders else {}
    except NotStabilisableError:
        starts = {}
    chosen = {each: starts[each] for each in (*list(starts)[:1], order + 1) if each in starts}
    is_doubtful = fit.outdated is not None  # after an alarm, the model may be a local optimum
    challengers = tuple(
        each.model for each in chosen.values() if each.model.order != order or each.cost < current.cost or is_doubtful
    )
    stage = Stage.CHALLENGE if challengers else Stage.IDLE
    return replace(fit, challengers=challengers, reviewed_count=fit.updated_count, stage=stage, stage_count=0)


def _refine_challenger(fit: OnlineFit, objective: MomentObjective, current: Evaluation) -> OnlineFit:
    challenger, *others = fit.challengers
    if start := objective.try_evaluate(lambda: challenger):
        target = objective.compute_score(current) - objective.compute_penalty(start)
        result = _run_iterations(objective, start, target)
        if result.cost < target:  # it gets a refinement of its own, and then challengers of its own
            reviewed_count = 0 if result.model.order > current.model.order else fit.reviewed_count
            return replace(
                fit,
                model=result.model,
                challengers=(),
                reviewed_count=reviewed_count,
                stage=Stage.REFINE,
                stage_count=0,
            )
        is_promising = result.cost - target < MAX_STAGES * (start.cost - result.cost)
        if result.status == Status.ITERATION_LIMIT and is_promising and fit.stage_count + 1 < MAX_STAGES:
            return replace(fit, challengers=(result.model, *others), stage_count=fit.stage_count + 1)
    return replace(fit, challengers=tuple(others), stage=Stage.CHALLENGE if others else Stage.IDLE, stage_count=0)
