"""Fills gaps, so that regressions have enough complete windows. The result only gives starts for the optimiser."""

from dataclasses import replace

import numpy as np

from latentgym.core.linalg import solve_least_squares
from latentgym.core.recursion import iterate_chunks, view_windows
from latentgym.identification.data.dataset import Dataset, fill_ranges, find_true_ranges

REGRESSION_LAGS = 8
MAX_REGRESSION_ROWS = 20_000
MAX_DENSE_MISSING_SHARE = 0.05
MIN_PAUSE = 10  # rows without any output, and at least three times their usual spacing: nothing can stand in for them


def has_enough_windows(dataset: Dataset, history: int) -> bool:
    return bool(dataset.count_windows(history + 1) >= 10 * history * dataset.signals.shape[1])


def needs_imputation(dataset: Dataset) -> bool:
    if not dataset.has_gaps or has_enough_windows(dataset, history=3):
        return False
    return bool(dataset.count_windows(4) < (dataset.run_stops - dataset.run_starts - 3).clip(0).sum() / 3)


def impute_gaps(dataset: Dataset) -> Dataset:
    """Regress sparse outputs on the recent past of the dense channels, and interpolate all else linearly.

    Long pauses stay missing.
    """
    if not dataset.has_gaps:
        return dataset
    signals, times, p = dataset.signals.copy(), np.arange(len(dataset)), dataset.p
    missing = np.isnan(signals)
    for column, gaps in zip(signals.T, missing.T, strict=True):
        column[gaps] = np.interp(times[gaps], times[~gaps], column[~gaps]) if not gaps.all() else 0.0
    dense = missing.mean(axis=0) < MAX_DENSE_MISSING_SHARE
    if dense[p:].any():
        padded = np.pad(signals[:, dense], ((REGRESSION_LAGS - 1, 0), (0, 0)), "edge")
        recent = view_windows(np.pad(padded, ((0, 0), (1, 0)), constant_values=1.0), REGRESSION_LAGS)
        for channel in p + np.flatnonzero(~dense[p:]):
            known = np.flatnonzero(~missing[:, channel])[:MAX_REGRESSION_ROWS]
            if len(known) > 2 * recent.shape[1]:
                weights, unknown = (
                    solve_least_squares(recent[known], signals[known, channel])[0],
                    times[missing[:, channel]],
                )
                for chunk in iterate_chunks(len(unknown), len(weights)):
                    signals[unknown[chunk], channel] = recent[unknown[chunk]] @ weights
    starts, stops = find_true_ranges(missing[:, p:].all(axis=1))
    usual = np.median(stops - starts) if len(starts) > MIN_PAUSE else 0
    pauses = stops - starts >= max(MIN_PAUSE, 3 * usual)
    signals[fill_ranges(len(signals), starts[pauses], stops[pauses]), p:] = np.nan
    return replace(dataset, signals=signals)
