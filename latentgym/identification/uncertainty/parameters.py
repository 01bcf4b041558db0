"""The errors of a fit's own parameters: those that its method gives, widened for coloured residuals and for rounding.

Reference: Ljung, *System Identification* (1999), chapter 9.
"""

import numpy as np
from scipy.linalg import block_diag
lazy from scipy import fft
lazy from scipy.ndimage import uniform_filter1d

from latentgym.core.validation import Array
from latentgym.identification.assessment import Assessment
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.likelihood.information import ParameterErrors
from latentgym.identification.likelihood.realization import Realization

MAX_UNDITHERED_CHANGE_SHARE = 0.5
SLOW_BIN_COUNT = 50
UNSEEN_EXCESS = 0.4
SPECTRUM_WINDOW = 15  # frequency bins


def compute_jacobian(assessment: Assessment, errors: ParameterErrors) -> Array:
    """Return the change (T, m, rank) of the whitened predictions with each unit error, on the first T rows."""
    segment = assessment.segment
    rows = slice(assessment.count_affordable_rows(errors.left.shape[1]))
    signals = np.hstack([segment.regressors[rows], segment.residuals[rows]]) @ errors.right
    return np.tensordot(assessment.compute_sensitivities(errors.left, signals), errors.root, axes=1)


def compute_widening(jacobian: Array, residuals: Array, row_count: int) -> Array:
    """Return a root (rank, rank) of the covariance that errors have if white residuals would give them the identity.

    This is the sandwich estimate, with the residuals' smoothed periodogram as their spectrum.

    Args:
        jacobian: (T, m, rank) along those errors.
        residuals: (at least T, m) whitened, with 0 where they are not scored.
        row_count: the rows behind the estimate, of which the T are a sample.
    """
    residuals = residuals[: len(jacobian)]
    counts = np.count_nonzero(residuals, axis=0).clip(1)
    spectra = uniform_filter1d(np.abs(fft.rfft(residuals, axis=0)) ** 2 / counts, SPECTRUM_WINDOW, axis=0)
    # Only an excess well beyond the periodogram's own scatter counts.
    excess = np.where(spectra > 1 + 3 / SPECTRUM_WINDOW**0.5, spectra - 1, 0.0)
    excess *= row_count / len(residuals)
    # The record holds only k cycles of bin k, too few to rule out an excess of the order of 1 / k.
    bins = np.arange(1, min(SLOW_BIN_COUNT, len(excess)))
    excess[bins] += UNSEEN_EXCESS / bins[:, None]
    has_excess = excess > 0
    spectrum = fft.rfft(jacobian.astype(np.float32), axis=0)  # seven digits are ample for a variance
    weighted = spectrum[has_excess] * np.sqrt(2 * excess[has_excess] / len(residuals))[:, None]
    added = (weighted.conj().T @ weighted).real
    return np.linalg.cholesky(np.eye(len(added)) + added)


def append_quantization_errors(errors: ParameterErrors, model: Realization, dataset: Dataset) -> ParameterErrors:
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
