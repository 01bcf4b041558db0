"""The dead time that an input has to every output, in whole samples, from the one-step regression."""

import numpy as np
from scipy.special import chdtri
lazy from scipy import fft

from latentgym.core.limits import MAX_DELAY
from latentgym.core.linalg import compute_triangular_factor, solve_upper
from latentgym.core.recursion import view_windows
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.history import count_default_lags
from latentgym.identification.data.structure import ModelStructure, select_structure
from latentgym.identification.likelihood.criterion import SIGNIFICANCE_LEVEL

MAX_DELAY_SHARE = 0.25  # of the longest run
MAX_SCAN_ROWS = 8000
MAX_RESIDUAL = 3.0  # standard deviations
SCAN_LEVEL = 1e-8  # of the best among up to 1,000 lags
# A gradual onset becomes significant only some samples after it begins, and under collinear inputs by chance.
MIN_SHARP_ONSET = 5.0  # times the significant statistic


def count_max_delay(dataset: Dataset) -> int:
    """Return the longest dead time that is searched for, in samples."""
    longest_run = (dataset.run_stops - dataset.run_starts).max()
    return min(int(MAX_DELAY_SHARE * longest_run), MAX_DELAY)


def detect_delays(dataset: Dataset, structure: ModelStructure, may_delay: Mask) -> Indices:
    """Return each input's dead time (p,); 0 outside `may_delay` (p,), and for an input without effect.

    The dead time is the number of lags before the input's first significant one. An input without one may
    still correlate with the residuals at a later lag. It is then shifted, to bring that effect into view.
    """
    channels = np.flatnonzero(may_delay & ~_acts_at_first_lag(structure))
    onsets = {channel: _find_onset(structure, channel) for channel in channels.tolist()}
    delays = np.zeros(dataset.p, dtype=np.int64)
    delays[channels] = [onset or 0 for onset in onsets.values()]
    if unresolved := [channel for channel, onset in onsets.items() if not onset]:
        has_no_effect = np.isin(np.arange(dataset.p), [channel for channel in unresolved if onsets[channel] is None])
        delays += _find_late_delays(dataset, structure, np.array(unresolved), has_no_effect)
    return delays.clip(max=count_max_delay(dataset))


def _find_late_delays(dataset: Dataset, structure: ModelStructure, channels: Indices, has_no_effect: Mask) -> Indices:
    """Return the dead times (p,) of those input `channels` with which the residuals correlate at some lag.

    A gradual onset counts only for an input that `has_no_effect` (p,) within the regression's lags.
    """
    lags = count_default_lags(dataset)
    peaks = _find_correlation_peaks(dataset, structure, channels)
    shifts = np.zeros(dataset.p, dtype=np.int64)
    shifts[channels] = (peaks - lags * 2 // 3).clip(0)
    shifted = dataset.delay_inputs(shifts)
    delays = np.zeros(dataset.p, dtype=np.int64)
    if not peaks.any() or shifted.count_windows(lags + 1) < 2 * lags * dataset.signals.shape[1]:
        return delays
    structure = select_structure(shifted, structure.feedthrough, history=lags)
    for channel in channels[peaks > 0]:
        onset = _find_onset(structure, channel)
        if onset or (onset == 0 and has_no_effect[channel] and shifts[channel] > lags):
            delays[channel] = shifts[channel] + onset
    return delays


def _acts_at_first_lag(structure: ModelStructure) -> Mask:
    """Return (p,): whether u[t - 1] has a significant weight. That settles the usual case at little cost."""
    moments, R = structure.moments, structure.factor
    m = moments.channel_count - moments.p
    size = len(R) - m
    whitened_targets = solve_upper(R[size:, size:], R[:size, size:].T, transposed=True)
    rows = solve_upper(R[:size, :size], np.eye(size, moments.p, -1), transposed=True)
    statistics = (moments.count - size) * np.sum((whitened_targets @ rows) ** 2, axis=0) / np.sum(rows**2, axis=0)
    return np.asarray(statistics > chdtri(m, SIGNIFICANCE_LEVEL))


def _find_onset(structure: ModelStructure, channel: int) -> int | None:
    """Return how many of the input's newest lags the regression can drop before a sharp loss; None if all."""
    moments, R = structure.moments, structure.factor
    m = moments.channel_count - moments.p
    size = len(R) - m
    own_columns = 1 + channel + moments.channel_count * np.arange(structure.history)
    other_columns = np.delete(np.arange(size), own_columns)
    R = compute_triangular_factor(R[:, np.r_[other_columns, own_columns[::-1], size : len(R)]])
    effects = solve_upper(R[size:, size:], R[len(other_columns) : size, size:].T, transposed=True)
    statistics = (moments.count - size) * np.sum(effects**2, axis=0)[::-1] / chdtri(m, SIGNIFICANCE_LEVEL / 10)
    if not (statistics > 1).any():
        return None
    onset = int(np.argmax(statistics > 1))
    return onset if statistics[onset] > MIN_SHARP_ONSET else 0


def _find_correlation_peaks(dataset: Dataset, structure: ModelStructure, channels: Indices) -> Indices:
    """Return the lag at which each of the input `channels` correlates most with the residuals; 0 if at none."""
    dataset = dataset.take_rows(0, MAX_SCAN_ROWS)
    # A few large residuals would make chance correlations look significant.
    residuals = _compute_residuals(dataset, structure).clip(-MAX_RESIDUAL, MAX_RESIDUAL)
    # Without its own autocorrelation, a held input gives a sharp peak.
    inputs = np.nan_to_num(dataset.u[:, channels])
    persistence = np.sum(inputs[1:] * inputs[:-1], axis=0) / np.sum(inputs**2, axis=0).clip(1e-300)
    inputs[1:] -= persistence * inputs[:-1]
    inputs[0] = 0.0
    inputs /= np.linalg.norm(inputs, axis=0).clip(1e-300)

    lag_count = count_max_delay(dataset) + 1
    size = fft.next_fast_len(len(dataset) + lag_count, real=True)
    residual_spectra = fft.rfft(residuals.T, size)
    peaks = np.zeros(len(channels), dtype=np.int64)
    for index, spectrum in enumerate(fft.rfft(inputs.T, size)):
        correlations = fft.irfft(residual_spectra * spectrum.conj(), size)[:, :lag_count]
        statistics = np.sum(correlations**2, axis=0)
        if statistics.max() > chdtri(dataset.m, SCAN_LEVEL):
            # A periodic input has equal peaks a period apart, of which the first is causal.
            peaks[index] = np.argmax(statistics > 0.7 * statistics.max())
    return peaks


def _compute_residuals(dataset: Dataset, structure: ModelStructure) -> Array:
    """Return the regression's whitened residuals (N, m); 0 where a window is incomplete."""
    history, p, m, R = structure.history, dataset.p, dataset.m, structure.factor
    whitening = solve_upper(R, np.eye(len(R), m, m - len(R))) * np.sqrt(structure.moments.count)
    weights = np.zeros((history + 1, p + m, m))  # oldest sample first
    weights[:-1] = whitening[1 : 1 + history * (p + m)].reshape(history, p + m, m)[::-1]
    weights[-1, np.append(structure.feedthrough, np.ones(m, dtype=bool))] = whitening[1 + history * (p + m) :]
    starts = dataset.find_window_starts(history + 1)
    residuals = np.zeros((len(dataset), m))
    windows = view_windows(dataset.signals, history + 1)[starts]
    residuals[starts + history] = whitening[0] + windows @ weights.reshape(-1, m)
    return residuals
