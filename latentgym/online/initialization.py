"""Builds the learner that continues from a batch fit."""

from dataclasses import replace
from math import ceil

import numpy as np

from latentgym.core.limits import MAX_ORDER
from latentgym.core.linalg import replace_zero_scales
from latentgym.core.recursion import iterate_chunks
from latentgym.core.validation import Array
from latentgym.identification import (
    MAX_REGRESSORS,
    MIN_SEARCH_LAGS,
    ChannelTransform,
    Dataset,
    FitOptions,
    Identification,
    Realization,
    convert_to_model,
    count_required_lags,
    fill_ranges,
    make_context,
    make_sample_objective,
)
from latentgym.online.learner import Learner
from latentgym.online.moments import OnlineMoments, add_windows, combine_moments, make_empty_moments
from latentgym.online.registers import absorb_taps
from latentgym.online.update import LAG_MARGIN, OnlineFit, OnlineLimits
from latentgym.statespace.basis import express_in_basis, make_state_basis
from latentgym.statespace.delays import Taps
from latentgym.statespace.model import InnovationModel

MIN_SPARE_STATES = 3
PLANNED_SAMPLE_COUNT = 100_000  # the lags suit the accuracy that so many samples give
MAX_WIDTH = 200  # lags x channels, unless that leaves fewer than MIN_SEARCH_LAGS; a sample costs its square
MAX_LOST_SHARE = 0.35  # of each training run, to its first window
CONSTANT_INPUT_RIDGE = 1e-4  # such an input has no known scale, so its prior is wide


def start_learner(result: Identification, options: FitOptions, max_order: int | None) -> Learner:
    """Return the learner that continues from `result`, with `max_order` states or with a few spare ones.

    Raises:
        ValueError: If the model of `result` needs more states than `max_order` or `MAX_ORDER`.
    """
    source = result.data.transform
    dataset = result.data.dataset.delay_inputs(result.fit.taps.delays)
    fitted, minimal_model = _convert_to_single_taps(result, dataset)
    order = minimal_model.core.order
    if max_order and max_order < order:
        raise ValueError(f"max_order={max_order}, but the first fit has {order} states; raise it, or fix the order.")

    transform = _keep_all_inputs(source, dataset.p)
    realization = _add_dropped_inputs(fitted, source, transform)
    spare_count = max(MIN_SPARE_STATES, realization.order // 2)
    default_size = min(realization.order + spare_count, MAX_ORDER)
    state_size = max(options.order, order) if options.order else max_order or default_size
    resolution, ridge = _compute_regularization(dataset, source)
    limits = OnlineLimits(
        min_order=realization.plant_order or max(realization.order, 1),
        max_order=state_size,
        may_shift=options.intercept is None,
        has_feedback=result.data.constraints.has_feedback,
        resolution=resolution,
        ridge=ridge,
    )

    lags = _choose_lags(dataset, realization, state_size)
    imputed = make_sample_objective(dataset, fitted.order).fill_gaps(fitted)
    signals = imputed @ (transform.from_user @ source.to_user).T
    recent = _compute_training_moments(dataset, signals, lags)
    moments = combine_moments(recent, resolution, ridge)
    fit = OnlineFit(limits, recent, moments, realization, updated_count=recent.count, reviewed_count=recent.count // 2)

    initial_basis = make_state_basis(minimal_model, max(state_size, order), lags + state_size)
    model, basis = express_in_basis(minimal_model, initial_basis)
    return Learner(fit, transform, basis, realization, minimal_model, model, len(dataset))


def _convert_to_single_taps(result: Identification, dataset: Dataset) -> tuple[Realization, InnovationModel]:
    """Return the fitted model with one tap per input, in the dataset's units and in the user's."""
    if result.fit.model.p <= dataset.p:
        return result.fit.model, result.model
    absorbed = absorb_taps(result.fit.model, result.fit.taps)
    if absorbed.order > MAX_ORDER:
        raise ValueError(
            f"The dead times of one input differ so much between the outputs that the model needs {absorbed.order} "
            f"states, past the limit of {MAX_ORDER}. Fit the outputs separately."
        )
    evaluation = make_sample_objective(dataset, absorbed.order).evaluate(absorbed)
    context = make_context(dataset, result.data.transform, Taps.from_delays(result.fit.taps.delays))
    return evaluation.model, convert_to_model(evaluation.model, evaluation.sample, context)


def _keep_all_inputs(source: ChannelTransform, kept_input_count: int) -> ChannelTransform:
    """Return `source` with the inputs that it dropped, since an input that was constant may start to vary."""
    p = len(source.input_names)
    scale = source.scale.copy()
    scale[:p] = replace_zero_scales(scale[:p])
    kept = np.append(np.arange(p), source.kept[kept_input_count:])
    to_user = np.hstack([np.eye(len(scale), p) * scale[:p], source.to_user[:, kept_input_count:]])
    return replace(source, scale=scale, kept=kept, to_user=to_user)


def _add_dropped_inputs(model: Realization, source: ChannelTransform, target: ChannelTransform) -> Realization:
    """Return `model`, which has the inputs of `source`, with those of `target`. The added ones have no effect."""
    first_input = 1 + model.order
    input_columns = np.zeros((len(model.matrix), len(source.input_names)))
    input_columns[:, source.kept[: model.p]] = model.matrix[:, first_input : -model.m]
    matrix = np.hstack([model.matrix[:, :first_input], input_columns, model.noise])
    origin = None if model.origin is None else -target.mean[target.kept] / target.scale[target.kept]
    return model._replace(matrix=matrix, feedthrough=source.scatter_inputs(model.feedthrough), origin=origin)


def _compute_regularization(dataset: Dataset, source: ChannelTransform) -> tuple[Array, Array]:
    """Return the `resolution` and the `ridge` of `OnlineLimits`, each (p + m,) with all of the user's inputs."""
    p = len(source.input_names)
    input_resolution = source.scatter_inputs(dataset.resolution[: dataset.p])
    resolution = np.append(input_resolution, dataset.resolution[dataset.p :])
    input_ridge = np.where(source.scale[:p] > 0, 1.0, CONSTANT_INPUT_RIDGE)
    input_ridge[source.kept[: dataset.p]] = 0.0
    return resolution, np.pad(input_ridge, (0, dataset.m))


def _choose_lags(dataset: Dataset, model: Realization, state_size: int) -> int:
    """Return the lags that `model` needs, within the limits on the work per sample and on the training rows lost."""
    width = model.p + model.m
    minimum = max(MIN_SEARCH_LAGS, 2 * ceil(state_size / model.m))
    maximum = max(MAX_WIDTH // width, minimum)
    required_lags = count_required_lags(model, PLANNED_SAMPLE_COUNT, maximum)
    lags = np.clip(round(LAG_MARGIN * required_lags), minimum, maximum)
    run_lengths = dataset.run_stops - dataset.run_starts
    typical_length = np.average(run_lengths, weights=run_lengths)
    return max(int(min(lags, MAX_REGRESSORS // width, MAX_LOST_SHARE * typical_length)), 1)


def _compute_training_moments(dataset: Dataset, signals: Array, lags: int) -> OnlineMoments:
    """Return the moments of `signals` (T, p + m), over the windows that lie in one run and end in measured outputs."""
    moments = make_empty_moments(lags, signals.shape[1] - dataset.m, dataset.m, dataset.redundancy)
    is_run_start = fill_ranges(len(dataset), dataset.run_starts, dataset.run_starts + lags)
    is_usable = ~is_run_start & ~np.isnan(dataset.y).any(axis=1)
    for rows in iterate_chunks(len(dataset) - lags, len(moments.factor)):
        moments = add_windows(moments, signals[rows.start : rows.stop + lags], is_usable[lags:][rows])
    return moments
