"""Puts together the uncertainty of an identification: its parameters' errors, its alternatives and its checks."""

from dataclasses import replace

import numpy as np

from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import Array
from latentgym.identification.assessment import MAX_ROWS, Assessment
from latentgym.identification.conversion import convert_errors
from latentgym.identification.fit import WeightedFit
from latentgym.identification.pipeline import Identification, convert_selection
from latentgym.identification.selection import assess_on_all_rows, select_only_fit
from latentgym.identification.uncertainty.checks import CHANGE_SEGMENTS, run_checks
from latentgym.identification.uncertainty.missing_dynamics import estimate_missing_dynamics
from latentgym.identification.uncertainty.model_error import POLES, filter_through_lags, fit_model_error
from latentgym.identification.uncertainty.parameters import (
    append_quantization_errors,
    compute_jacobian,
    compute_unit_root_excess,
    compute_widening,
)
from latentgym.statespace.uncertainty import Alternative, ModelError, ModelUncertainty

BLOCK_LENGTH = 2500  # rows
MAX_TOTAL_WEIGHT = 0.8  # of the alternatives


@limit_blas_threads
def estimate_uncertainty(result: Identification) -> ModelUncertainty | None:
    """Return the uncertainty of `result.model`; None if it has too many parameters.

    Its alternatives are the method's own next best model, the candidates that the held-out rows cannot tell from the
    winner, and the winner with further dynamics.
    """
    assessment = _assess_stationary_part(result)
    estimate = _estimate_parameter_errors(result, assessment)
    if estimate is None:
        return None
    uncertainty, jacobian = estimate
    competitors = result.selection.list_competitors()
    alternatives = [_convert_alternative(result, each) for each in (*result.fit.list_alternatives(), *competitors)]
    if extension := estimate_missing_dynamics(result, assessment, uncertainty):
        alternatives.append(extension)
    scale = MAX_TOTAL_WEIGHT / max(sum(each.weight for each in alternatives), MAX_TOTAL_WEIGHT)
    return replace(
        uncertainty,
        alternatives=tuple(replace(each, weight=scale * each.weight) for each in alternatives),
        unidentified_inputs=_find_unidentified_inputs(result),
        checks=run_checks(result, assessment, jacobian),
        model_error=_estimate_model_error(result),
    )


def _find_unidentified_inputs(result: Identification) -> tuple[int, ...]:
    transform = result.data.transform
    unexcited = transform.kept_inputs[list(result.data.coupling.unexcited)]
    return tuple(sorted({*transform.find_unidentified_inputs(), *unexcited.tolist()}))


def _assess_stationary_part(result: Identification) -> Assessment:
    """Return the assessment whose residuals tell about the plant, on blocks that span a long record.

    Level shifts are removed, as they would make the residuals look like drift.
    """
    stationary = result.fit.remove_level_shifts()
    fit, dataset = stationary or (result.fit, result.data.dataset)
    if len(dataset) > MAX_ROWS:
        return assess_on_all_rows(fit, dataset.take_blocks(CHANGE_SEGMENTS, BLOCK_LENGTH))
    return assess_on_all_rows(fit, dataset) if stationary else result.selection.assessment


def _estimate_parameter_errors(result: Identification, assessment: Assessment) -> tuple[ModelUncertainty, Array] | None:
    """Return the errors within the fit's own structure, and the Jacobian of `assessment`'s predictions along them."""
    fit = result.fit
    errors = fit.estimate_errors()
    tested_errors = errors if assessment.fit is fit else assessment.fit.estimate_errors()
    if errors is None or tested_errors is None:
        return None
    jacobian = compute_jacobian(assessment, tested_errors)
    widening = compute_widening(
        jacobian, assessment.scored_residuals, len(result.data.dataset), compute_unit_root_excess(assessment)
    )
    errors = append_quantization_errors(errors._replace(root=errors.root @ widening), fit.model, result.data.dataset)
    return convert_errors(errors, fit.model, fit.sample, result.context), jacobian


def _convert_alternative(result: Identification, alternative: WeightedFit) -> Alternative:
    other = convert_selection(result.data, select_only_fit(alternative.fit, result.data.dataset))
    estimate = _estimate_parameter_errors(other, _assess_stationary_part(other)) if alternative.has_own_errors else None
    return Alternative(other.model, alternative.weight, None if estimate is None else estimate[0])


def _estimate_model_error(result: Identification) -> ModelError | None:
    assessment, model = result.selection.assessment, result.fit.model
    tapped = assessment.objective.dataset
    signals = assessment.objective.fill_gaps(model)
    lags = filter_through_lags(signals, np.zeros(len(POLES) * signals.shape[1]))[0]
    rows = assessment.objective.scored & ~np.isnan(tapped.y).any(axis=1)
    count = int(rows.sum())
    residuals = assessment.segment.residuals[rows]
    has_feedback = result.data.constraints.has_feedback
    return fit_model_error(np.ones((count, 1)), lags[rows], residuals, count, model, result.context, has_feedback)
