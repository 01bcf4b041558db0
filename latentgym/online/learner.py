"""The state of online learning in the user's units: how it starts from a fit, takes samples and yields models."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from latentgym.core.limits import MAX_ORDER
from latentgym.core.linalg import replace_zero_scales
from latentgym.core.recursion import iterate_chunks
from latentgym.core.riccati import NotStabilisableError
from latentgym.core.validation import Array, Mask
from latentgym.identification import (
    MAX_REGRESSORS,
    MIN_SEARCH_LAGS,
    ChannelTransform,
    Dataset,
    FitOptions,
    Identification,
    ModelContext,
    MomentObjective,
    Realization,
    convert_errors,
    convert_to_model,
    count_required_lags,
    fill_ranges,
    fit_model_error,
    invert_information,
    make_context,
    make_sample_objective,
)
from latentgym.online.moments import add_windows, combine_moments, make_empty_moments, move_mean
from latentgym.online.registers import absorb_taps
from latentgym.online.update import (
    OnlineFit,
    OnlineLimits,
    abandon_update,
    continue_update,
    make_objective,
)
from latentgym.statespace.basis import StateBasis, express_in_basis, make_state_basis
from latentgym.statespace.delays import Taps
from latentgym.statespace.filtering import FilterResult, run_filter
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.uncertainty import ModelUncertainty, add_gain_errors

MIN_SPARE_STATES = 3
PLANNED_SAMPLE_COUNT = 100_000  # the lags suit the accuracy that so many samples give
MAX_WIDTH = 200  # lags x channels, unless that leaves fewer than MIN_SEARCH_LAGS; a sample costs its square
MAX_LOST_SHARE = 0.35  # of each training run, to its first window
MIN_SETTLED_SAMPLES = 150
SETTLED_VALUES_PER_PARAMETER = 8
MIN_REJECTION_COST = 5.0  # by which an update must do worse than the current model, to be rejected
MAX_HARMLESS_GAP_SHARE = 0.05
CONSTANT_INPUT_RIDGE = 1e-4  # such an input has no known scale, so its prior is wide


@dataclass(frozen=True, eq=False)
class Learner:
    fit: OnlineFit
    transform: ChannelTransform  # keeps every input, as one that was constant may start to move
    basis: StateBasis
    realization: Realization  # the current model, in the dataset's units
    minimal_model: InnovationModel  # the same about its own operating point, with no spare states
    model: InnovationModel  # the same in `basis`
    sample_count: int  # behind it; an outdated sample counts by its weight

    @property
    def is_settled(self) -> bool:
        """Whether the model has seen enough since the last change for a further alarm to mean another."""
        model = self.realization
        return self.fit.outdated is None or self.fit.recent.count >= max(
            MIN_SETTLED_SAMPLES, SETTLED_VALUES_PER_PARAMETER * model.parameter_count / model.m
        )


def start_learner(result: Identification, options: FitOptions, max_order: int | None) -> Learner:
    """Return the learner that goes on from `result`, with `max_order` states or with a few spare ones."""
    source, first_fit = result.data.transform, result.fit
    dataset, p = result.data.dataset.delay_inputs(first_fit.taps.delays), len(source.input_names)
    first, first_model = first_fit.model, result.model
    if first.p > dataset.p:
        first = absorb_taps(first, first_fit.taps)
        if first.order > MAX_ORDER:
            raise ValueError(
                f"The dead times of one input differ so much between the outputs that the model needs {first.order} "
                f"states, past the limit of {MAX_ORDER}. Fit the outputs separately."
            )
        first, _, sample = make_sample_objective(dataset, first.order).evaluate(first)
        context = make_context(dataset, source, Taps.from_delays(first_fit.taps.delays))
        first_model = convert_to_model(first, sample, context)
    order = first_model.core.order
    inputs, is_dropped = source.kept[: dataset.p], ~np.isin(np.arange(p), source.kept)
    kept, scale = np.append(np.arange(p), source.kept[dataset.p :]), source.scale.copy()
    scale[:p] = replace_zero_scales(scale[:p])
    to_user = np.hstack([np.eye(len(scale), p) * scale[:p], source.to_user[:, dataset.p :]])
    transform = replace(source, scale=scale, kept=kept, to_user=to_user)

    def widen(model: Realization) -> Realization:
        first, feedthrough = 1 + model.order, source.scatter_inputs(model.feedthrough)
        matrix = np.hstack([model.matrix[:, :first], np.zeros((len(model.matrix), p)), model.noise])
        matrix[:, first + inputs] = model.matrix[:, first : -model.m]
        origin = None if model.origin is None else -transform.mean[kept] / scale[kept]
        return model._replace(matrix=matrix, feedthrough=feedthrough, origin=origin)

    start = widen(first)
    size = (
        options.order
        and max(options.order, order)
        or max_order
        or min(start.order + max(MIN_SPARE_STATES, start.order // 2), MAX_ORDER)
    )
    if max_order and max_order < order:
        raise ValueError(f"max_order={max_order}, but the first fit has {order} states; raise it, or fix the order.")
    ridge = np.pad(is_dropped * np.where(source.scale[:p] > 0, 1.0, CONSTANT_INPUT_RIDGE), (0, dataset.m))
    resolution = np.append(source.scatter_inputs(dataset.resolution[: dataset.p]), dataset.resolution[dataset.p :])
    limits = OnlineLimits(
        start.plant_order or max(start.order, 1),
        size,
        options.intercept is None,
        result.data.constraints.has_feedback,
        resolution,
        ridge,
    )
    lags = _choose_lags(dataset, start, size)
    recent = make_empty_moments(lags, p, dataset.m, dataset.redundancy)
    signals = make_sample_objective(dataset, first.order).fill_gaps(first) @ (transform.from_user @ source.to_user).T
    is_usable = ~fill_ranges(len(dataset), dataset.run_starts, dataset.run_starts + lags)
    is_usable &= ~np.isnan(dataset.y).any(axis=1)
    for rows in iterate_chunks(len(dataset) - lags, len(recent.factor)):
        recent = add_windows(recent, signals[rows.start : rows.stop + lags], is_usable[lags:][rows])
    moments = combine_moments(recent, *limits.noise)
    fit = OnlineFit(limits, recent, moments, start, updated_count=recent.count, reviewed_count=recent.count // 2)
    model, basis = express_in_basis(first_model, make_state_basis(first_model, max(size, order), lags + size))
    return Learner(fit, transform, basis, start, first_model, model, len(dataset))


def _choose_lags(dataset: Dataset, model: Realization, size: int) -> int:
    width = model.p + model.m
    minimum = max(MIN_SEARCH_LAGS, 2 * -(-size // model.m))
    maximum = max(MAX_WIDTH // width, minimum)
    lags = np.clip(round(1.25 * count_required_lags(model, PLANNED_SAMPLE_COUNT, maximum)), minimum, maximum)
    lengths = dataset.run_stops - dataset.run_starts
    return max(int(min(lags, MAX_REGRESSORS // width, MAX_LOST_SHARE * np.average(lengths, weights=lengths))), 1)


def add_samples(learner: Learner, samples: Array, is_usable: Mask, has_own_mean: bool = False) -> Learner:
    """Return `learner` with the windows of `samples`, which are (delayed u, y) without gaps; see `add_windows`.

    With `has_own_mean`, the windows since the alarm are moved to the mean of these, which removes a load between them.
    """
    fit, transform = learner.fit, learner.transform
    signals = (samples - transform.mean) @ transform.from_user.T
    if has_own_mean and fit.outdated is not None and is_usable.any():
        block = add_windows(replace(fit.recent, factor=0 * fit.recent.factor), signals, is_usable)
        fit = replace(fit, recent=move_mean(fit.recent, block), has_block_means=True)
    return replace(learner, fit=replace(fit, recent=add_windows(fit.recent, signals, is_usable)))


def continue_learning(learner: Learner, get_history: Callable[[], tuple[Array, Array]]) -> Learner:
    """Run one stage of an update. After the last, the learner may have a new `model`.

    `get_history` gives the latest delayed inputs and outputs.
    """
    try:
        return _run_stage(learner, get_history)
    except np.linalg.LinAlgError, NotStabilisableError:  # degenerate samples must not end a running loop
        return replace(learner, fit=abandon_update(learner.fit))


def _run_stage(learner: Learner, get_history: Callable[[], tuple[Array, Array]]) -> Learner:
    fit, evaluations = continue_update(learner.fit)
    context = _make_context(learner, fit.moments.count)
    models = [convert_to_model(each.model, each.sample, context) for each in evaluations]
    # The moments cannot tell how well a slow filter runs, and they hold guesses for gaps. There the samples decide.
    if models and (len(models) > 1 or learner.realization.plant_order or _has_many_gaps(get_history()[1])):
        costs = _compute_costs([*models, learner.minimal_model], *get_history(), skipped_rows=fit.moments.lags)
        costs[-1] += MIN_REJECTION_COST * (fit.model.plant_order is None)
        best = int(np.argmin(costs))
        models, evaluations = models[best:], evaluations[best:]
    if not models:
        return replace(learner, fit=fit)
    model, basis = express_in_basis(models[0], learner.basis)
    return Learner(fit, learner.transform, basis, evaluations[0].model, models[0], model, fit.moments.count)


def _has_many_gaps(y: Array) -> bool:
    return bool(np.isnan(y).sum() > MAX_HARMLESS_GAP_SHARE * y.size)


def filter_history(model: InnovationModel, u: Array, y: Array) -> FilterResult:
    """Return the pass of `model.core` over delayed inputs without gaps, and outputs."""
    return run_filter(model.filter_matrices, model.initial_mean, u - model.u_offset, u[:0], y)


def _compute_costs(models: list[InnovationModel], u: Array, y: Array, skipped_rows: int) -> Array:
    """Return each model's -2 log-likelihood, with the shape of the first one's noise and a scale of its own."""
    whitening, costs = models[0].filter_matrices.planner.steady_gains[models[0].core.order :], []
    for model in models:
        errors = (y - model.compute_outputs(filter_history(model, u, y).states, u - model.u_offset))[
            max(skipped_rows, len(y) // 4) :
        ]
        errors = errors[~np.isnan(errors).any(axis=1)] @ whitening.T
        costs.append(errors.size * np.log(np.sum(errors**2) + 1e-300))
    return np.array(costs)


def estimate_model(learner: Learner) -> tuple[InnovationModel, ModelUncertainty | None]:
    """Return the current model, in a basis of its own, and its uncertainty in that basis."""
    moments = learner.fit.moments
    objective = make_objective(moments, learner.realization)
    context = _make_context(learner, learner.sample_count)
    evaluation = objective.evaluate(learner.realization)
    model = convert_to_model(evaluation.model, evaluation.sample, context)
    errors = invert_information(objective, evaluation)
    uncertainty = errors and convert_errors(errors, evaluation.model, evaluation.sample, context)
    residuals = MomentObjective(moments.lagged).compute_residuals(evaluation.model)
    residuals, lags = np.pad(residuals, ((0, len(moments.lag_state)), (0, 0))), moments.factor[:, len(residuals) :]
    error = fit_model_error(
        moments.factor[:, :1],
        lags,
        residuals,
        moments.count,
        evaluation.model,
        context,
        learner.fit.limits.has_feedback,
    )
    if uncertainty and learner.fit.gain_std is not None:
        uncertainty = add_gain_errors(model, uncertainty, learner.fit.gain_std)
    return model, uncertainty and replace(uncertainty, model_error=error)


def _make_context(learner: Learner, sample_count: int) -> ModelContext:
    return ModelContext(learner.transform, learner.model.taps, learner.model.input_correlation, sample_count)
