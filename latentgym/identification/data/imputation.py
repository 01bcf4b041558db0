"""Fills gaps, so that regressions have enough complete windows. The result only gives starts for the optimiser."""

from dataclasses import replace

import numpy as np

from latentgym.core.linalg import solve_least_squares
from latentgym.core.recursion import iterate_chunks, view_windows
from latentgym.core.validation import Array, Mask
from latentgym.identification.data.dataset import Dataset, fill_ranges, find_true_ranges

MIN_WINDOWS_PER_REGRESSOR = 10
SHORT_HISTORY = 3
REGRESSION_LAGS = 8
MAX_REGRESSION_ROWS = 20_000
MAX_DENSE_MISSING_SHARE = 0.05
MIN_PAUSE = 10  # rows without any output, and at least three times their usual spacing: nothing can stand in for them


def has_enough_windows(dataset: Dataset, history: int) -> bool:
    """Return whether a regression on `history` samples has `MIN_WINDOWS_PER_REGRESSOR` complete windows."""
    regressor_count = history * dataset.signals.shape[1]
    return bool(dataset.count_windows(history + 1) >= MIN_WINDOWS_PER_REGRESSOR * regressor_count)


def needs_imputation(dataset: Dataset) -> bool:
    """Return whether gaps leave too few windows for even a short regression, and spoil two thirds of them."""
    if not dataset.has_gaps or has_enough_windows(dataset, SHORT_HISTORY):
        return False
    count_without_gaps = (dataset.run_stops - dataset.run_starts - SHORT_HISTORY).clip(0).sum()
    return bool(dataset.count_windows(SHORT_HISTORY + 1) < count_without_gaps / 3)


def impute_dense_gaps(dataset: Dataset) -> Dataset:
    """Return `impute_gaps(dataset)` if it has too few complete windows for a regression, and else `dataset`."""
    return impute_gaps(dataset) if needs_imputation(dataset) else dataset


def impute_gaps(dataset: Dataset) -> Dataset:
    """Regress sparse outputs on the recent past of the dense channels, and interpolate all else linearly.

    Long pauses stay missing.
    """
    if not dataset.has_gaps:
        return dataset
    if "imputed" not in dataset.cache:
        dataset.cache["imputed"] = _compute_imputed(dataset)
    imputed: Dataset = dataset.cache["imputed"]
    return imputed


def _compute_imputed(dataset: Dataset) -> Dataset:
    p = dataset.p
    is_missing = np.isnan(dataset.signals)
    signals = _interpolate_gaps(dataset.signals, is_missing)
    is_dense = is_missing.mean(axis=0) < MAX_DENSE_MISSING_SHARE
    if is_dense[p:].any():
        regressors = _view_recent_samples(signals[:, is_dense])
        for channel in p + np.flatnonzero(~is_dense[p:]):
            _regress_gaps(signals[:, channel], is_missing[:, channel], regressors)
    signals[_find_pauses(is_missing[:, p:].all(axis=1)), p:] = np.nan
    return replace(dataset, signals=signals)


def _interpolate_gaps(signals: Array, is_missing: Mask) -> Array:
    """Return `signals` (N, d) with straight lines across the gaps, and 0 in a channel without samples."""
    filled = signals.copy()
    for column, gaps in zip(filled.T, is_missing.T, strict=True):
        known_rows = np.flatnonzero(~gaps)
        column[gaps] = np.interp(np.flatnonzero(gaps), known_rows, column[known_rows]) if len(known_rows) else 0.0
    return filled


def _view_recent_samples(signals: Array) -> Array:
    """Return, for each row, the last `REGRESSION_LAGS` samples up to it, each with a constant."""
    padded = np.pad(signals, ((REGRESSION_LAGS - 1, 0), (0, 0)), "edge")
    with_constant = np.pad(padded, ((0, 0), (1, 0)), constant_values=1.0)
    return view_windows(with_constant, REGRESSION_LAGS)


def _regress_gaps(signal: Array, is_missing: Mask, regressors: Array) -> None:
    """Overwrite the gaps of `signal` (N,) with its regression on `regressors` (N, k), if it has enough samples."""
    known_rows = np.flatnonzero(~is_missing)[:MAX_REGRESSION_ROWS]
    if len(known_rows) <= 2 * regressors.shape[1]:
        return
    weights = solve_least_squares(regressors[known_rows], signal[known_rows])[0]
    missing_rows = np.flatnonzero(is_missing)
    for chunk in iterate_chunks(len(missing_rows), len(weights)):
        rows = missing_rows[chunk]
        signal[rows] = regressors[rows] @ weights


def _find_pauses(has_no_output: Mask) -> Mask:
    """Return (N,) the rows in gaps that are much longer than the outputs' usual spacing."""
    starts, stops = find_true_ranges(has_no_output)
    lengths = stops - starts
    usual_length = np.median(lengths) if len(lengths) > MIN_PAUSE else 0
    is_pause = lengths >= max(MIN_PAUSE, 3 * usual_length)
    return fill_ranges(len(has_no_output), starts[is_pause], stops[is_pause])
