"""From runs to a model: prepare the data, select a fit, and convert it to the user's units."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from latentgym.core.linalg import compute_spectral_radius
from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory
from latentgym.identification import arx, box_jenkins, state_space
from latentgym.identification.assessment import Assessment
from latentgym.identification.conversion import ModelContext, convert_to_model, make_context
from latentgym.identification.data.preparation import PreparedData, prepare_data
from latentgym.identification.diagnostics import HORIZONS, CandidateSummary, FitDiagnostics
from latentgym.identification.fit import Fit, Method
from latentgym.identification.likelihood.criterion import is_significant
from latentgym.identification.options import ARX, BOX_JENKINS, STATE_SPACE, FitOptions
from latentgym.identification.pairs import compute_gains, fit_by_output
from latentgym.identification.selection import Selection, select_fit
from latentgym.identification.state_space.method import EncoderFactory
from latentgym.identification.state_space.subspace import compute_encoder
from latentgym.statespace.model import InnovationModel

SETTLING_TIME_CONSTANTS = 5  # after which a transient has ended
MIN_TRANSIENT_DEVIATIONS = 3.0  # a drifting disturbance seldom starts so far from its mean


@dataclass(frozen=True, eq=False)
class Identification:
    """A model, with the data and the choices behind it.

    Attributes:
        model: in the user's channels and units.
        data: the prepared record.
        selection: the winning fit, and why it won.
        context: what the conversion of that fit took from the data.
    """

    model: InnovationModel
    data: PreparedData
    selection: Selection
    context: ModelContext

    @property
    def fit(self) -> Fit:
        """The model in the dataset's units."""
        return self.selection.assessment.fit

    @property
    def notes(self) -> tuple[str, ...]:
        """What the user should know about the data and the model."""
        return self.data.notes + self.fit.notes


def identify(
    runs: list[Trajectory], options: FitOptions, make_encoder: EncoderFactory = compute_encoder
) -> Identification:
    """Return the model of `runs`.

    Args:
        runs: with the same channels.
        options: the user's choices.
        make_encoder: gives the hidden state from which the `state-space` method starts.

    Raises:
        ValueError: if an option does not fit the data, the record is too short, or the plant cannot be identified.
    """
    data = prepare_data(runs, options)
    known_methods: dict[str, Method] = {
        STATE_SPACE: partial(fit_by_output, partial(state_space.fit, make_encoder=make_encoder)),
        BOX_JENKINS: partial(box_jenkins.fit, is_final=len(options.methods) == 1),
        ARX: partial(fit_by_output, arx.fit),
    }
    methods = {name: known_methods[name] for name in options.methods}
    selection = select_fit(data.dataset, data.constraints, methods, data.transform.output_scales)
    if _may_take_transient_for_offset(data, selection.assessment.fit):
        at_zero = replace(data.constraints, intercept=False, origin=data.dataset.origin)
        other = select_fit(data.dataset, at_zero, methods, data.transform.output_scales)
        if not _is_significantly_better(selection.assessment, other.assessment):
            selection = other
    return convert_selection(data, selection)


def _may_take_transient_for_offset(data: PreparedData, fit: Fit) -> bool:
    """Return whether the record may be a decay towards the user's zero that does not end within it.

    The test for an offset assumes a stationary record, so it fails on such a one.
    """
    dataset, p = data.dataset, data.dataset.p
    if data.constraints.intercept is not None or fit.model.origin is not None or not dataset.spans_zero[:p].all():
        return False
    first_distance = np.abs(dataset.y[0]).max()  # in standard deviations from the mean
    starts_far_away = first_distance > max(np.abs(dataset.origin[p:]).max(), MIN_TRANSIENT_DEVIATIONS)
    has_lasting_mode = compute_spectral_radius(fit.model.A) > 1 - SETTLING_TIME_CONSTANTS / len(dataset)
    return bool(starts_far_away and has_lasting_mode)


def _is_significantly_better(with_offset: Assessment, without_offset: Assessment) -> bool:
    """Likelihood-ratio test of the offset, on the rows that both fits score."""
    rows = with_offset.objective.scored & without_offset.objective.scored
    scales = np.ones(with_offset.dataset.m)
    gain = with_offset.compute_log_likelihood(rows, scales) - without_offset.compute_log_likelihood(rows, scales)
    return is_significant(2 * gain, len(scales))


def convert_selection(data: PreparedData, selection: Selection) -> Identification:
    """Return the identification whose model is the selected fit in the user's units."""
    fit = selection.assessment.fit
    context = make_context(data.dataset, data.transform, fit.taps, fit.is_sparse, data.constraints.order or 1)
    return Identification(convert_to_model(fit.model, fit.sample, context), data, selection, context)


def compute_diagnostics(runs: list[Trajectory], result: Identification, warnings: tuple[str, ...]) -> FitDiagnostics:
    """Return the choices and the tests behind `result`, the model of `runs`."""
    fit, data = result.fit, result.data
    dead_time, dead_time_std = _collect_dead_times(result)
    return FitDiagnostics(
        sample_count=sum(map(len, runs)),
        run_count=len(runs),
        history=fit.evidence.history,
        max_lag=fit.evidence.max_lag,
        orders=fit.evidence.orders,
        order_scores=fit.evidence.scores,
        singular_values=fit.evidence.singular_values,
        feedthrough=bool(fit.model.feedthrough.any()),
        intercept=fit.model.origin is None,
        feedback=data.constraints.has_feedback,
        status=str(fit.status),
        method=fit.method,
        outlier_count=data.outlier_count,
        residuals=result.selection.assessment.residual_tests,
        candidates=result.selection.candidates or (_summarize_only_candidate(result),),
        dead_time=dead_time,
        dead_time_std=dead_time_std,
        warnings=warnings,
    )


def _collect_dead_times(result: Identification) -> tuple[Array, Array]:
    """Return the given or fitted dead times and their deviations, in the user's channels; NaN for all others."""
    fit, transform, given = result.fit, result.data.transform, result.data.constraints.delays
    unknown = np.full(given.shape, np.nan)
    fitted_mean, fitted_std = fit.dead_time or (unknown, unknown)
    is_given = ~np.isnan(given)
    if is_given.any():  # a path that was removed has no dead time
        is_given &= compute_gains(fit) != 0
    mean = np.full(result.model.D.shape, np.nan)
    std = mean.copy()
    pairs = np.ix_(transform.kept_outputs, transform.kept_inputs)
    mean[pairs] = np.where(is_given, given, fitted_mean)
    std[pairs] = np.where(is_given, 0.0, fitted_std)
    return mean, std


def _summarize_only_candidate(result: Identification) -> CandidateSummary:
    assessment = result.selection.assessment
    errors = np.full(len(HORIZONS), np.nan)
    return assessment.summarize(
        assessment.objective.scored, result.data.transform.output_scales, errors, result.selection.reason
    )
