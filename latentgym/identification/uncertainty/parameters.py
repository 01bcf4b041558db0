"""The errors of a fit's own parameters: those that its method gives, widened for coloured residuals and for rounding.

Reference: Ljung, *System Identification* (1999), chapter 9.
"""

import numpy as np
from scipy.linalg import block_diag
lazy from scipy import fft
lazy from scipy.ndimage import uniform_filter1d

from latentgym.core.linalg import compute_triangular_factor
from latentgym.core.validation import Array
from latentgym.identification.assessment import Assessment
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.likelihood.information import ParameterErrors
from latentgym.identification.likelihood.realization import Realization

MAX_UNDITHERED_CHANGE_SHARE = 0.5
SLOW_BIN_COUNT = 50
UNSEEN_EXCESS = 0.4
MAX_WALK_CYCLES = 6.0  # per record; a disturbance with a higher corner frequency is clearly stationary
SPECTRUM_WINDOW = 15  # frequency bins


def compute_jacobian(assessment: Assessment, errors: ParameterErrors) -> Array:
    """Return the change (T, m, rank) of the whitened predictions with each unit error, on the first T rows."""
    segment = assessment.segment
    rows = slice(assessment.count_affordable_rows(errors.left.shape[1]))
    signals = np.hstack([segment.regressors[rows], segment.residuals[rows]]) @ errors.right
    return np.tensordot(assessment.compute_sensitivities(errors.left, signals), errors.root, axes=1)


def compute_widening(jacobian: Array, residuals: Array, row_count: int, drift_excess: Array | float = 0.0) -> Array:
    """Return a root (rank, rank) of the covariance that errors have if white residuals would give them the identity.

    This is the sandwich estimate, with the residuals' smoothed periodogram as their spectrum.

    Args:
        jacobian: (T, m, rank) along those errors.
        residuals: (at least T, m) whitened, with 0 where they are not scored.
        row_count: the rows behind the estimate, of which the T are a sample.
        drift_excess: (m,) what a random walk may add to the spectrum, at one cycle per record.
    """
    residuals = residuals[: len(jacobian)]
    counts = np.count_nonzero(residuals, axis=0).clip(1)
    spectra = uniform_filter1d(np.abs(fft.rfft(residuals, axis=0)) ** 2 / counts, SPECTRUM_WINDOW, axis=0)
    # Only an excess well beyond the periodogram's own scatter counts.
    excess = np.where(spectra > 1 + 3 / SPECTRUM_WINDOW**0.5, spectra - 1, 0.0)
    excess *= row_count / len(residuals)
    # The record holds only k cycles of bin k, too few to rule out an excess of the order of 1 / k.
    bins = np.arange(1, min(SLOW_BIN_COUNT, len(excess)))
    excess[bins] += UNSEEN_EXCESS / bins[:, None] + drift_excess / bins[:, None] ** 2
    has_excess = excess > 0
    spectrum = fft.rfft(jacobian.astype(np.float32), axis=0)  # seven digits are ample for a variance
    weighted = spectrum[has_excess] * np.sqrt(2 * excess[has_excess] / len(residuals))[:, None]
    # Errors that the data do not determine are too large for a linearisation, which can give them any effect.
    rows = jacobian.reshape(-1, jacobian.shape[2])
    information, axes = np.linalg.eigh(rows.T @ rows)
    weighted = weighted @ (axes / np.sqrt(information.clip(1))) @ axes.T
    return compute_triangular_factor(np.vstack([np.eye(len(axes)), weighted.real, weighted.imag])).T


def compute_unit_root_excess(assessment: Assessment) -> Array:
    """Return (m,) the expected `drift_excess`, if the slowest disturbance may in truth be a random walk.

    A fit to N rows gives such a walk a pole of about 1 - 10 / N, and more so beside a ramp or a slow plant (Dickey and
    Fuller, 1979). Below that corner frequency, the walk's spectrum goes on rising.
    """
    model, row_count = assessment.fit.model, len(assessment.dataset)
    states = model.noise_states
    A = model.A[states, states]
    corner_cycles = row_count * np.abs(1 - np.linalg.eigvals(A)).min(initial=1.0) / (2 * np.pi)
    probability = np.exp(-((corner_cycles / MAX_WALK_CYCLES) ** 2))
    slow_response = model.C[:, states] @ np.linalg.solve((1 + 1 / row_count) * np.eye(len(A)) - A, model.noise[states])
    slow_power, fast_power = np.sum((slow_response + model.root) ** 2, axis=1), np.sum(model.root**2, axis=1)
    slow_share = 1 - fast_power / np.maximum(slow_power, fast_power)
    return np.asarray(probability * slow_share**2 * corner_cycles**2)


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
