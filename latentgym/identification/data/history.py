"""The number of past samples that a one-step regression needs."""

from math import log

import numpy as np

from latentgym.core.limits import MAX_HISTORY
from latentgym.core.linalg import solve_upper
from latentgym.core.validation import Array
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.moments import LaggedMoments, get_lagged_moments
from latentgym.identification.likelihood.criterion import compute_aicc_penalty

LAGS_PER_LOG_SAMPLE = 2.4  # a typical predictor decays below the estimation error within this many times ln N lags
MAX_REGRESSORS = 1200
MAX_AUTOMATIC_LAGS = 100  # longer memory is a slow mode or dead time, which take fewer parameters in other forms
MIN_WINDOWS_PER_REGRESSOR = 3
LAG_EXTENSION_SHARE = 0.7  # a best history above this share of the lags tried may be cut short


def count_affordable_lags(dataset: Dataset, maximum: int) -> int:
    """Return the most lags, up to `maximum`, that leave enough complete windows for a regression."""
    channel_count = dataset.signals.shape[1]
    min_window_count = dataset.count_windows(2) / 3
    low = 1
    high = max(min(maximum, MAX_HISTORY, MAX_REGRESSORS // channel_count), 1)
    middle = high  # usually the answer
    while low < high:
        required = max(MIN_WINDOWS_PER_REGRESSOR * channel_count * middle, min_window_count)
        if dataset.count_windows(middle + 1) >= required:
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low


def count_default_lags(dataset: Dataset) -> int:
    """Return the lags of the first regression."""
    return count_affordable_lags(dataset, round(LAGS_PER_LOG_SAMPLE * log(len(dataset))))


def select_history(dataset: Dataset) -> tuple[LaggedMoments, int]:
    """Return the lagged moments, and the history with the best AICc. The lags double while it is near their end.

    Raises:
        ValueError: if the dataset is too short for any regression.
    """
    dataset.require_windows(3, 2 * dataset.signals.shape[1] + dataset.m + 4)
    lags = count_default_lags(dataset)
    while True:
        moments = get_lagged_moments(dataset, lags)
        history = find_best_history(moments, dataset.resolution)
        if history < LAG_EXTENSION_SHARE * moments.lags:
            return moments, history
        lags = count_affordable_lags(dataset, min(2 * moments.lags, MAX_AUTOMATIC_LAGS))
        if lags <= moments.lags:
            return moments, history


def find_best_history(moments: LaggedMoments, resolution: Array) -> int:
    """Return the history with the best AICc, or the first that leaves only the `resolution` (p + m,) unexplained."""
    p = moments.p
    channel_count = moments.channel_count
    count = moments.count
    m = channel_count - p
    factors = moments.residual_factors[1:]
    deviations = np.abs(factors.diagonal(axis1=1, axis2=2)[:, p:])
    # Once only the resolution is left, as on noise-free data, a longer history merely averages that away.
    for history in np.flatnonzero(deviations.max(axis=1) < 1e-4 * np.sqrt(count)) + 1:
        if _is_exact(moments.truncate(int(history)), resolution):
            return int(history)
    parameter_counts = [m * (1 + p + lags * channel_count) for lags in range(1, moments.lags + 1)]
    penalties = [compute_aicc_penalty(parameter_count, count, m) for parameter_count in parameter_counts]
    return int(np.argmin(2 * count * np.log(deviations).sum(axis=1) + penalties)) + 1


def _is_exact(moments: LaggedMoments, resolution: Array) -> bool:
    """Return whether white noise of deviation `resolution` in each channel explains the regression's residual."""
    m = moments.channel_count - moments.p
    R = moments.factor
    deviations = np.append(0.0, np.tile(resolution, moments.lags + 1))
    propagated = solve_upper(R[:-m, :-m], R[:-m, -m:]) * deviations[:-m, None]
    expected = np.hypot(np.linalg.norm(propagated, axis=0), deviations[-m:]) * np.sqrt(moments.count)
    return bool((np.linalg.norm(R[-m:, -m:], axis=0) < 1.5 * expected).all())
