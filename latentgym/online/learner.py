"""The state of online learning in the user's units: how it takes samples and yields models."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from latentgym.core.riccati import NotStabilisableError
from latentgym.core.validation import Array, Mask
from latentgym.identification import (
    ChannelTransform,
    ModelContext,
    MomentObjective,
    Realization,
    convert_errors,
    convert_to_model,
    fit_model_error,
    invert_information,
)
from latentgym.online.moments import add_windows, move_mean
from latentgym.online.update import OnlineFit, abandon_update, continue_update, make_objective
from latentgym.statespace.basis import StateBasis, express_in_basis
from latentgym.statespace.filtering import FilterResult, run_filter
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.uncertainty import ModelError, ModelUncertainty, add_gain_errors

MIN_SETTLED_SAMPLES = 150
SETTLED_VALUES_PER_PARAMETER = 8
MIN_REJECTION_COST = 5.0  # by which an update must do worse than the current model, to be rejected
MAX_HARMLESS_GAP_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class Learner:
    """An `OnlineFit`, and the last model that was accepted from it.

    Attributes:
        fit: The moments and the progress of the current update.
        transform: From the user's units to the dataset's. It keeps every input.
        basis: The state basis that all models of one tracker share.
        realization: The current model, in the dataset's units.
        minimal_model: The same in the user's units, about its own operating point and with no spare states.
        model: The same in `basis`.
        sample_count: The number of samples to which it is fitted. An outdated sample counts by its weight.
    """

    fit: OnlineFit
    transform: ChannelTransform
    basis: StateBasis
    realization: Realization
    minimal_model: InnovationModel
    model: InnovationModel
    sample_count: int

    @property
    def is_settled(self) -> bool:
        """Whether enough samples have followed the last alarm for a further alarm to indicate another change."""
        if self.fit.outdated is None:
            return True
        required_count = SETTLED_VALUES_PER_PARAMETER * self.realization.parameter_count / self.realization.m
        return self.fit.recent.count >= max(MIN_SETTLED_SAMPLES, required_count)


def add_samples(learner: Learner, samples: Array, is_usable: Mask, *, has_own_mean: bool = False) -> Learner:
    """Return `learner` with the windows of `samples`, which are (delayed u, y) without gaps; see `add_windows`.

    With `has_own_mean`, the windows since the alarm are moved to the mean of these, which removes a load between them.
    """
    fit = learner.fit
    signals = (samples - learner.transform.mean) @ learner.transform.from_user.T
    if has_own_mean and fit.outdated is not None and is_usable.any():
        empty = replace(fit.recent, factor=np.zeros_like(fit.recent.factor))
        block = add_windows(empty, signals, is_usable)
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
    """Return `learner` after the next stage of its update; see `continue_learning`."""
    fit, evaluations = continue_update(learner.fit)
    if not evaluations:
        return replace(learner, fit=fit)
    context = _make_context(learner, fit.moments.count)
    candidates = [convert_to_model(each.model, each.sample, context) for each in evaluations]
    index = _select_candidate(learner, fit, candidates, *get_history())
    if index is None:
        return replace(learner, fit=fit)
    model, basis = express_in_basis(candidates[index], learner.basis)
    return Learner(fit, learner.transform, basis, evaluations[index].model, candidates[index], model, fit.moments.count)


def _select_candidate(
    learner: Learner, fit: OnlineFit, candidates: list[InnovationModel], u: Array, y: Array
) -> int | None:
    """Return the index of the candidate to adopt, given the latest samples; None to keep the model of `learner`."""
    # The moments do not show how well a slow filter runs, and they hold imputed values for gaps.
    # In those cases the models are compared on the samples.
    has_many_gaps = np.isnan(y).sum() > MAX_HARMLESS_GAP_SHARE * y.size
    if len(candidates) == 1 and not learner.realization.plant_order and not has_many_gaps:
        return 0
    costs = _compute_costs([*candidates, learner.minimal_model], u, y, skipped_rows=fit.moments.lags)
    if fit.model.plant_order is None:
        costs[-1] += MIN_REJECTION_COST
    index = int(np.argmin(costs))
    return index if index < len(candidates) else None


def filter_history(model: InnovationModel, u: Array, y: Array) -> FilterResult:
    """Return the pass of `model.core` over delayed inputs without gaps, and outputs."""
    return run_filter(model.filter_matrices, model.initial_mean, u - model.u_offset, u[:0], y)


def _compute_costs(models: list[InnovationModel], u: Array, y: Array, skipped_rows: int) -> Array:
    """Return each model's -2 log-likelihood, with the shape of the first one's noise and a scale of its own."""
    whitening = models[0].filter_matrices.planner.steady_gains[models[0].core.order :]
    first_row = max(skipped_rows, len(y) // 4)  # after the filters' transients
    costs = []
    for model in models:
        states = filter_history(model, u, y).states
        errors = (y - model.compute_outputs(states, u - model.u_offset))[first_row:]
        is_complete = ~np.isnan(errors).any(axis=1)
        whitened = errors[is_complete] @ whitening.T
        costs.append(whitened.size * np.log(np.sum(whitened**2) + 1e-300))
    return np.array(costs)


def estimate_model(learner: Learner) -> tuple[InnovationModel, ModelUncertainty | None]:
    """Return the current model, in a basis of its own, and its uncertainty in that basis."""
    objective = make_objective(learner.fit.moments, learner.realization)
    context = _make_context(learner, learner.sample_count)
    evaluation = objective.evaluate(learner.realization)
    model = convert_to_model(evaluation.model, evaluation.sample, context)
    errors = invert_information(objective, evaluation)
    if errors is None:
        return model, None
    uncertainty = convert_errors(errors, evaluation.model, evaluation.sample, context)
    if learner.fit.gain_std is not None:
        uncertainty = add_gain_errors(model, uncertainty, learner.fit.gain_std)
    return model, replace(uncertainty, model_error=_estimate_model_error(learner.fit, evaluation.model, context))


def _estimate_model_error(fit: OnlineFit, model: Realization, context: ModelContext) -> ModelError | None:
    """Return the regression of the residuals of `model` on the slow lags in the moments."""
    moments = fit.moments
    residuals = MomentObjective(moments.lagged).compute_residuals(model)
    constant = moments.factor[:, :1]
    slow_lags = moments.factor[:, len(residuals) :]
    # The factor is triangular, so the residuals are zero in the rows of the slow lags.
    residuals = np.pad(residuals, ((0, len(moments.lag_state)), (0, 0)))
    return fit_model_error(constant, slow_lags, residuals, moments.count, model, context, fit.limits.has_feedback)


def _make_context(learner: Learner, sample_count: int) -> ModelContext:
    """Return what converts a realization that is fitted to `sample_count` samples to the user's units."""
    return ModelContext(learner.transform, learner.model.taps, learner.model.input_correlation, sample_count)
