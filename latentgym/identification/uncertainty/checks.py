"""The tests and scores behind a fit's verdict."""

from math import sqrt
from typing import Any

import numpy as np
from scipy.special import chdtri
lazy from scipy import fft

from latentgym.core.validation import Array, Mask
from latentgym.identification.assessment import Assessment
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.delays import count_max_delay
from latentgym.identification.pipeline import Identification
from latentgym.identification.uncertainty.nonlinearity import run_nonlinearity_test
from latentgym.identification.uncertainty.parameters import compute_unit_root_excess
from latentgym.statespace.checks import ModelChecks
from latentgym.statespace.missing_inputs import find_last_observed

CHANGE_SEGMENTS = 10
CHANGE_LEVEL = 1e-5
MIN_PERIODIC_CORRELATION = 0.9
MIN_DRIFT_EXCESS = 0.1
LEVEL_TOLERANCE = 0.02  # of an input's range
MIN_TWO_LEVEL_SHARE = 0.98  # of its samples


def run_checks(result: Identification, assessment: Assessment, jacobian: Array) -> ModelChecks:
    """Return the checks of `result`, given the `assessment` of its residuals and their `compute_jacobian`."""
    transform, constraints = result.data.transform, result.data.constraints
    persistence_ratios, held_out_ratios = np.full((2, len(transform.output_names)), np.nan)
    persistence_ratios[transform.kept_outputs], held_out_ratios[transform.kept_outputs] = _score_held_out_rows(result)
    step_sizes = transform.scatter_inputs(_measure_step_sizes(result.data.dataset.u), np.nan)
    is_reacting = result.data.coupling.feedback | np.isin(
        np.arange(assessment.dataset.p), result.data.coupling.unexcited
    )
    has_open_delay = (np.isnan(constraints.delays) & constraints.has_path).any(axis=0)
    common_fields: dict[str, Any] = {
        "persistence_ratios": tuple(persistence_ratios.tolist()),
        "step_sizes": tuple((step_sizes * transform.scale[: len(step_sizes)]).tolist()),
        "ambiguous_inputs": tuple(transform.kept_inputs[result.data.coupling.undecided].tolist()),
        "feedback_inputs": tuple(transform.kept_inputs[is_reacting].tolist()),
        "periodic_inputs": tuple(
            transform.kept_inputs[_find_periodic_inputs(result.selection.assessment.dataset) & has_open_delay].tolist()
        ),
    }
    if assessment.is_exact:  # rounding errors fail any test
        return ModelChecks(**common_fields)
    change_row = _find_change(jacobian, assessment.scored_residuals[: len(jacobian)])
    has_one_step = result.data.dataset.change_counts[: assessment.dataset.p] == 1
    may_drift = (compute_unit_root_excess(assessment) > MIN_DRIFT_EXCESS).any()
    nonlinearity = run_nonlinearity_test(assessment)
    return ModelChecks(
        whiteness_p_value=assessment.residual_tests.whiteness_p_value,
        input_p_value=assessment.residual_tests.input_p_value,
        nonlinearity_p_value=nonlinearity.p_value,
        nonlinear_share=nonlinearity.share,
        change_sample=change_row and change_row * len(result.data.dataset) // len(assessment.dataset),
        held_out_ratios=tuple(held_out_ratios.tolist()),
        confounded_inputs=tuple(transform.kept_inputs[has_one_step & may_drift].tolist()),
        **common_fields,
    )


def _score_held_out_rows(result: Identification) -> tuple[Array, Array]:
    """Return each output's held-out one-step error (m,), over that of the last sample and over that in training.

    If no rows were held out, Akaike's final prediction error estimates the first ratio, and the second is NaN.
    """
    assessment = result.selection.held_out
    if assessment is None:
        assessment = result.selection.assessment
        errors, changes = _compute_errors(assessment)
        value_count = assessment.is_scored.sum() * len(result.data.dataset) / len(assessment.dataset)
        share = min(assessment.fit.parameter_count / max(value_count, 1), 0.99)
        ratios = _compute_rms(errors) * sqrt((1 + share) / (1 - share)) / _compute_rms(changes)
        return ratios, np.full(len(ratios), np.nan)
    errors, changes = _compute_errors(assessment)
    first = assessment.training_count
    held_out_error = _compute_rms(errors[first:])
    return held_out_error / _compute_rms(changes[first:]), held_out_error / _compute_rms(errors[:first])


def _compute_errors(assessment: Assessment) -> tuple[Array, Array]:
    """Return the one-step errors (N, m) of the fit and of the last measured value, with NaN unless both are known."""
    dataset = assessment.dataset
    last_values, ages = find_last_observed(dataset.y, dataset.restarts)
    is_known = assessment.is_scored & ~dataset.restarts[:, None] & np.isfinite(np.roll(ages, 1, axis=0))
    changes = dataset.y - np.roll(last_values, 1, axis=0)
    return np.where(is_known, assessment.segment.innovations, np.nan), np.where(is_known, changes, np.nan)


def _compute_rms(errors: Array) -> Array:
    """Return the RMS value (m,) of the known `errors` (N, m); NaN if all are zero or unknown."""
    mean_squares = np.nansum(errors**2, axis=0) / np.count_nonzero(~np.isnan(errors), axis=0).clip(1)
    return np.sqrt(np.where(mean_squares > 0, mean_squares, np.nan))


def _measure_step_sizes(u: Array) -> Array:
    """Return the range (p,) of each input that is nearly always at one end of it; NaN for the others."""
    low, high = np.nanmin(u, axis=0), np.nanmax(u, axis=0)
    tolerance = LEVEL_TOLERANCE * (high - low)
    between_share = np.mean((u > low + tolerance) & (u < high - tolerance), axis=0)
    return np.where(between_share < 1 - MIN_TWO_LEVEL_SHARE, high - low, np.nan)


def _find_periodic_inputs(dataset: Dataset) -> Mask:
    """Return (p,) whether an input's autocorrelation comes back to nearly 1 or -1, after it has fallen."""
    u = np.nan_to_num(dataset.u)
    lags = np.arange(count_max_delay(dataset) + 1)
    size = fft.next_fast_len(len(u) + len(lags), real=True)
    sums = fft.irfft(np.abs(fft.rfft(u, size, axis=0)) ** 2, size, axis=0)[lags]
    correlations = np.abs(sums) / (len(u) - lags)[:, None] / np.mean(u**2, axis=0).clip(1e-300)
    has_fallen = np.minimum.accumulate(correlations, axis=0) < MIN_PERIODIC_CORRELATION / 2
    return np.asarray((has_fallen & (correlations > MIN_PERIODIC_CORRELATION)).any(axis=0))


def _find_change(jacobian: Array, residuals: Array) -> int | None:
    """Return the row at which the parameters change, by a sup-LM test (Andrews 1993) with a robust covariance."""
    scores = np.einsum("tmk,tm->tk", jacobian, residuals)
    length, k = scores.shape
    if length < 4 * CHANGE_SEGMENTS + 2 * k:
        return None
    sums, total = np.cumsum(scores, axis=0), scores.T @ scores + 1e-9 * np.eye(k)
    statistics, before, start = {}, np.zeros((k, k)), 0
    for stop in np.arange(1, CHANGE_SEGMENTS) * length // CHANGE_SEGMENTS:
        before, start = before + scores[start:stop].T @ scores[start:stop], stop
        shares = np.linalg.solve(total, before).T
        deviation = sums[stop - 1] - shares @ sums[-1]
        statistics[int(stop)] = deviation @ np.linalg.solve(before - shares @ before + 1e-9 * np.eye(k), deviation)
    row = max(statistics, key=statistics.__getitem__)
    return row if statistics[row] > chdtri(k, CHANGE_LEVEL / CHANGE_SEGMENTS) else None
