"""The uncertainty of a fit: the errors that its method gives, widened for coloured residuals and for rounding.

Reference: Ljung, *System Identification* (1999), chapter 9.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag
from scipy.special import chdtri
lazy from scipy import fft
lazy from scipy.ndimage import uniform_filter1d

from latentgym.core.linalg import invert_triangular
from latentgym.core.recursion import propagate_batch
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import Array
from latentgym.identification.assessment import Assessment
from latentgym.identification.conversion import convert_errors
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.likelihood.information import ParameterErrors
from latentgym.identification.likelihood.realization import Realization, compute_whitened_predictor
from latentgym.identification.model_error import POLES, filter_through_lags, fit_model_error
from latentgym.identification.pipeline import Identification
from latentgym.statespace.uncertainty import ModelError, ModelUncertainty

MAX_JACOBIAN_VALUES = 4e6
MAX_UNDITHERED_CHANGE_SHARE = 0.5
SPECTRUM_WINDOW = 15  # frequency bins
CHANGE_SEGMENTS = 10
CHANGE_LEVEL = 1e-5


@limit_blas_threads
def estimate_uncertainty(result: Identification) -> ModelUncertainty | None:
    """Return the uncertainty of `result.model`; None if it has too many parameters."""
    fit, assessment, dataset = result.fit, result.selection.assessment, result.data.dataset
    errors = fit.estimate_errors()
    if errors is None:
        return None
    jacobian, residuals = _compute_jacobian(assessment, errors)
    excess = _compute_excess_information(jacobian, residuals) * len(dataset) / len(residuals)
    errors = errors._replace(root=errors.root @ np.linalg.cholesky(np.eye(len(excess)) + excess))
    errors = _append_quantization_errors(errors, fit.model, dataset)
    uncertainty = convert_errors(errors, fit.model, fit.sample, result.context)
    return replace(
        uncertainty, change_sample=_find_change(jacobian, residuals), model_error=_estimate_model_error(result)
    )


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


def _compute_jacobian(assessment: Assessment, errors: ParameterErrors) -> tuple[Array, Array]:
    """Return the change (T, m, rank) of the whitened predictions with each unit error, and the residuals (T, m).

    The filter has its steady gain. Both are 0 where a row is not scored.
    """
    model, segment = assessment.fit.model, assessment.segment
    n, left, right = model.order, errors.left, errors.right
    length = min(len(segment.residuals), int(MAX_JACOBIAN_VALUES / (left.shape[1] * (n + model.m))))
    regressors, residuals = segment.regressors[:length], segment.residuals[:length]
    whitened, F = compute_whitened_predictor(model, diagonal_only=False)
    drive = np.hstack([regressors, residuals]) @ right
    direct = invert_triangular(model.root, lower=True) @ left[n:]
    changes = np.zeros((length, n, left.shape[1]))
    changes[1:] = (left[:n] - model.noise[:n] @ direct) * drive[:-1, None]
    propagate_batch(np.ascontiguousarray(F), changes)
    jacobian = whitened @ changes + direct * (regressors @ right[: -model.m])[:, None]
    is_scored = assessment.objective.scored[:length, None] & (residuals != 0)
    return (jacobian * is_scored[:, :, None]) @ errors.root, residuals * is_scored


def _compute_excess_information(jacobian: Array, residuals: Array) -> Array:
    """Return the HAC covariance of the gradient minus Fisher's information, (rank, rank)."""
    counts = np.count_nonzero(residuals, axis=0).clip(1)
    spectra = uniform_filter1d(np.abs(fft.rfft(residuals, axis=0)) ** 2 / counts, SPECTRUM_WINDOW, axis=0)
    # Only an excess well beyond the periodogram's own scatter counts.
    excess = np.where(spectra > 1 + 3 / SPECTRUM_WINDOW**0.5, spectra - 1, 0.0)
    weighted = (fft.rfft(jacobian, axis=0) * np.sqrt(2 * excess / len(residuals))[:, :, None])[excess > 0]
    return np.asarray((weighted.conj().T @ weighted).real)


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


def _append_quantization_errors(errors: ParameterErrors, model: Realization, dataset: Dataset) -> ParameterErrors:
    """Add an error in each output's scale. Without dither, rounding repeats at each level and does not average out."""
    is_quantized = dataset.change_counts[dataset.p :] < MAX_UNDITHERED_CHANGE_SHARE * len(dataset)
    for output in np.flatnonzero(is_quantized):
        measured = dataset.y[~np.isnan(dataset.y[:, output]), output]
        levels = np.unique(measured)
        if not 1 < len(levels) < MAX_UNDITHERED_CHANGE_SHARE * len(measured):
            continue
        readout = model.matrix[model.order + output].copy()
        readout[0] = readout[-model.m :] = 0.0
        relative_error = np.diff(levels).min() / 6**0.5 / (2 * measured.std())
        errors = errors._replace(
            left=np.column_stack([errors.left, np.eye(len(errors.left))[model.order + output]]),
            right=np.column_stack([errors.right, readout]),
            root=block_diag(errors.root, relative_error),
        )
    return errors
