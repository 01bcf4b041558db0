"""Finds the samples that are measurement errors, from a regression on the last few samples.

A large residual alone is no evidence: a load step or an unmodelled response gives one too. After a measurement
error the output returns to the path that was predicted before it (Fox, J. R. Stat. Soc. B 34, 1972).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from latentgym.core.linalg import compute_triangular_factor, solve_upper
from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification.data.dataset import RELATIVE_RESOLUTION, Dataset, fill_ranges, find_true_ranges
from latentgym.identification.data.delays import count_max_delay
from latentgym.identification.data.history import count_default_lags
from latentgym.identification.data.imputation import needs_imputation
from latentgym.identification.data.moments import get_lagged_moments

SHORT_LAGS = 3
MIN_REMOTE_SCORE = 4.0  # standard deviations of the signal, for an error in a row without a prediction
MIN_OUTLIER_SCORE = 8.0  # robust standard deviations
INPUT_ERROR_FACTOR = 4.0  # on that score, where an input has caused the residual
ROBUST_QUANTILE = 0.8
QUANTILE_ROWS = 1000
MIN_QUANTA = 2.5  # a quantised sensor flickers by a step or two
MAX_BURST = 5  # samples; a longer deviation is a lasting change
MAX_RETURN_RATIO = 0.35  # of the deviation after a burst to that at its start
MAX_OUTLIER_SHARE = 0.1  # more than this is the plant's behaviour
MAX_ROUNDS = 5  # each finds the outliers that larger ones were hiding
MIN_REPEATED_RESPONSES = 3
MIN_INPUT_STEP = 1.0  # standard deviations
TRANSIENT_BLOCK = 20  # rows
MAX_TRANSIENT_SHARE = 0.1  # of the shortest run
MIN_LATER_VARIANCE = 0.5  # of each standardised input, after a transient
MIN_TRANSIENT_SCORE = 5.0  # robust standard deviations, for the median residual of the first block


class Regression(NamedTuple):
    """y[t] is about `constants` (m,) plus `weights` (m, k) times the k values that precede it in the signals."""

    constants: Array
    weights: Array


def find_measurement_errors(dataset: Dataset) -> tuple[Mask, int]:
    """Return the outliers (N, m), and the number of rows of a large transient at the start of each run."""
    outliers = first_errors = _find_errors_in_first_rows(dataset)
    cleaned = dataset.mask_outputs(outliers) if outliers.any() else dataset
    # The first regression shares its moments with the later stages, which usually need no others.
    regression = _fit_short_regression(cleaned, count_default_lags(cleaned))
    residuals = _compute_residuals(cleaned, regression)
    scales = _compute_robust_scales(cleaned, residuals)
    transient_length = _measure_transient(dataset, residuals, scales)
    if not (np.abs(residuals) > MIN_OUTLIER_SCORE * scales).any():
        return outliers, transient_length
    min_thresholds = MIN_QUANTA * find_quantization_steps(dataset)
    output_steps = _compute_robust_scales(dataset, np.diff(dataset.y, axis=0, prepend=np.nan))
    for _ in range(MAX_ROUNDS):
        thresholds = np.maximum(MIN_OUTLIER_SCORE * scales, min_thresholds)
        signals = dataset.mask_outputs(first_errors).signals
        found = first_errors.copy()
        for start, stop in zip(dataset.run_starts + transient_length, dataset.run_stops, strict=True):
            _mark_bursts(signals[start:stop], *regression, thresholds, output_steps, found[start:stop])
        found &= ~_find_responses(dataset, found)
        if np.array_equal(found, outliers) or found.any(axis=1).mean() > MAX_OUTLIER_SHARE:
            break
        outliers = found
        cleaned = dataset.mask_outputs(outliers)
        regression = _fit_short_regression(cleaned, SHORT_LAGS)
        scales = _compute_robust_scales(cleaned, _compute_residuals(cleaned, regression))
    return outliers, transient_length


def find_quantization_steps(dataset: Dataset) -> Array:
    """Return each output's step between levels (m,), if its levels repeat; else 0."""
    steps = np.zeros(dataset.m)
    for channel, column in enumerate(dataset.y.T):
        measured = column[~np.isnan(column)]
        levels = np.unique(measured)
        if 1 < len(levels) < len(measured) / 2:
            steps[channel] = np.quantile(np.diff(levels), 0.25, method="lower")
    return steps


def _find_errors_in_first_rows(dataset: Dataset) -> Mask:
    """Return (N, m): the outputs in a run's first rows, which have no prediction, that lie far from the next ones."""
    errors = np.zeros(dataset.y.shape, dtype=bool)
    starts = dataset.run_starts[dataset.run_stops - dataset.run_starts > SHORT_LAGS / MAX_OUTLIER_SHARE]
    rows = starts[:, None] + np.arange(2 * SHORT_LAGS + 1)
    medians = np.sort(dataset.y[rows], axis=1)[:, [SHORT_LAGS]]
    distances = np.abs(dataset.y[rows[:, :SHORT_LAGS]] - medians)
    if (distances > MIN_REMOTE_SCORE).any():
        ranges = np.diff(np.nanquantile(dataset.y, [0.02, 0.98], axis=0), axis=0)
        errors[rows[:, :SHORT_LAGS]] = distances > np.maximum(2 * ranges, MIN_REMOTE_SCORE)
    return errors


def _fit_short_regression(dataset: Dataset, moment_lags: int) -> Regression:
    """Return the regression of y[t] on u[t] and the last few samples; on u[t] alone if gaps leave few windows."""
    m, channel_count = dataset.m, dataset.signals.shape[1]
    if needs_imputation(dataset) or dataset.count_windows(SHORT_LAGS + 1) < 2 * SHORT_LAGS * channel_count:
        samples = dataset.signals[dataset.find_window_starts(1, QUANTILE_ROWS)]
        rows = np.column_stack([np.ones(len(samples)), samples])
    else:
        moments = get_lagged_moments(dataset, moment_lags)
        moments = moments.truncate(min(SHORT_LAGS, moments.lags))
        rows = np.column_stack([moments.constant, moments.samples.reshape(len(moments.factor), -1)])
    ridge = np.diag(1e-10 * np.linalg.norm(rows, axis=0) + 1e-150)  # inputs may be collinear
    R = compute_triangular_factor(np.concatenate((rows, ridge)))
    weights = solve_upper(R[:-m, :-m], R[:-m, -m:]).T
    return Regression(weights[:, 0].copy(), np.ascontiguousarray(weights[:, 1:]))


def _compute_residuals(dataset: Dataset, regression: Regression) -> Array:
    """Return the residuals (N, m); NaN where a window is incomplete."""
    residuals = np.empty(dataset.y.shape)
    _fill_residuals(dataset.signals, *regression, residuals)
    for offset in range(regression.weights.shape[1] // dataset.signals.shape[1]):
        residuals[np.minimum(dataset.run_starts + offset, len(dataset) - 1)] = np.nan
    return residuals


def _compute_robust_scales(dataset: Dataset, residuals: Array) -> Array:
    """Return the standard deviations (m,) that a quantile of the residuals implies."""
    rows = dataset.find_window_starts(1, QUANTILE_ROWS)
    sizes = np.sort(np.abs(residuals[rows]), axis=0)
    ranks = (ROBUST_QUANTILE * np.count_nonzero(sizes >= 0, axis=0)).astype(np.int64)
    quantiles = sizes[ranks, np.arange(dataset.m)] if len(rows) else np.full(dataset.m, np.inf)
    return np.asarray(np.maximum(quantiles / ndtri(0.5 + ROBUST_QUANTILE / 2), RELATIVE_RESOLUTION))


def _measure_transient(dataset: Dataset, residuals: Array, scales: Array) -> int:
    """Return the number of rows for which each run starts with residuals far above the later ones.

    A large initial state excites modes that the inputs and the noise hardly reach. Those rows would dominate the fit.
    """
    shortest_run = int((dataset.run_stops - dataset.run_starts).min())
    for block in range(int(MAX_TRANSIENT_SHARE * shortest_run) // TRANSIENT_BLOCK):
        rows = dataset.run_starts[:, None] + block * TRANSIENT_BLOCK + np.arange(TRANSIENT_BLOCK)
        scores = np.sqrt(np.mean((residuals[rows.ravel()] / scales) ** 2, axis=1))
        # The transient must begin far above the noise, and then lasts until the residuals have their usual size.
        if np.mean(scores > (1.2 if block else MIN_TRANSIENT_SCORE)) < 0.5:
            length = (block + bool(block)) * TRANSIENT_BLOCK
            return 0 if length and _holds_excitation(dataset, length) else length
    return 0


def _holds_excitation(dataset: Dataset, length: int) -> bool:
    """Return whether most of an input's variation lies in the first `length` rows of the runs."""
    is_later = ~fill_ranges(len(dataset), dataset.run_starts, dataset.run_starts + length)
    later_variances = np.ma.masked_invalid(dataset.u[is_later]).var(axis=0).filled(0.0)
    return bool((later_variances < MIN_LATER_VARIANCE).any())


def _find_responses(dataset: Dataset, bursts: Mask) -> Mask:
    """Return those `bursts` (N, m) that follow most steps of an input at one and the same lag.

    Behind a dead time, a fast plant's response to a pulse looks like a spike.
    """
    is_response = np.zeros(bursts.shape, dtype=bool)
    input_changes = np.diff(dataset.u, axis=0, prepend=dataset.u[:1])
    for output in np.flatnonzero(bursts.any(axis=0)):
        starts, stops = find_true_ranges(bursts[:, output])
        for changes in np.hstack([input_changes, -input_changes]).T:
            step_rows = np.flatnonzero(changes > MIN_INPUT_STEP)
            if not MIN_REPEATED_RESPONSES <= len(step_rows) <= 2 * len(starts):
                continue
            lag = _find_commonest_lag(starts, step_rows, count_max_delay(dataset))
            is_at_lag = np.isin(starts - lag, step_rows)
            if is_at_lag.sum() >= max(MIN_REPEATED_RESPONSES, len(step_rows) / 2):
                is_response[:, output] |= fill_ranges(len(dataset), starts[is_at_lag], stops[is_at_lag])
    return is_response


def _find_commonest_lag(later: Indices, earlier: Indices, max_lag: int) -> int:
    """Return the lag by which the rows `later` most often follow the rows `earlier`."""
    lags = (later[:200, None] - earlier[:200]).ravel()
    return int(np.bincount(lags[(lags >= 0) & (lags <= max_lag)], minlength=1).argmax())


@compile_kernel
def _predict_output(values: Array, first: int, constant: float, weights: Array) -> float:
    """Return the regression's prediction from the flattened signals `values`, whose window begins at `first`."""
    total = constant
    for index in range(len(weights)):
        total += weights[index] * values[first + index]
    return total


@compile_kernel
def _fill_residuals(signals: Array, constants: Array, weights: Array, residuals: Array) -> None:
    """Fill `residuals` (T, m) from the first row that has a whole window."""
    values, channel_count, m = signals.reshape(-1), signals.shape[1], len(constants)
    lags = weights.shape[1] // channel_count
    for t in range(lags, len(signals)):
        for i in range(m):
            prediction = _predict_output(values, (t - lags) * channel_count, constants[i], weights[i])
            residuals[t, i] = signals[t, channel_count - m + i] - prediction


@compile_kernel
def _forecast_deviations(window: Array, constants: Array, weights: Array, deviations: Array) -> None:
    """Overwrite the outputs of `window` after its first lags with forecasts; fill `deviations` with their errors."""
    values, channel_count, m = window.reshape(-1), window.shape[1], len(constants)
    lags = weights.shape[1] // channel_count
    for step in range(len(deviations)):
        for i in range(m):
            forecast = _predict_output(values, step * channel_count, constants[i], weights[i])
            deviations[step, i] = abs(window[lags + step, channel_count - m + i] - forecast)
            window[lags + step, channel_count - m + i] = forecast


@compile_kernel
def _measure_burst(deviations: Array) -> int:
    """Return the samples until two successive `deviations` are small or unknown; 0 if the deviation lasts."""
    limit = MAX_RETURN_RATIO * deviations[0]
    for length in range(1, min(len(deviations), MAX_BURST) + 1):
        has_returned = True
        for step in range(length, min(length + 2, len(deviations))):
            has_returned &= not deviations[step] > limit
        if has_returned:
            return length
    return 0


@compile_kernel
def _mark_bursts(
    signals: Array, constants: Array, weights: Array, thresholds: Array, output_steps: Array, outliers: Mask
) -> None:
    """Set `outliers` (T, m) for one run, and replace them in `signals` by forecasts, so that they have no echo.

    `thresholds` (m,) is the least residual of an outlier, and `output_steps` (m,) the usual change in one sample.
    """
    values, channel_count, m = signals.reshape(-1), signals.shape[1], len(constants)
    lags = weights.shape[1] // channel_count
    for t in range(lags, len(signals)):
        for i in range(m):
            channel = channel_count - m + i
            prediction = _predict_output(values, (t - lags) * channel_count, constants[i], weights[i])
            if not abs(signals[t, channel] - prediction) > thresholds[i]:
                continue
            # Where the prediction has jumped and a smooth output has not, the error is in an input. Noisy inputs
            # cause many such residuals, and a model that never saw them would trust those inputs too much.
            deviation = abs(signals[t, channel] - prediction)
            change = abs(signals[t, channel] - signals[t - 1, channel])
            is_input_error = lags > 0 and change < deviation / 2 and output_steps[i] < deviation / 2
            if is_input_error and deviation < INPUT_ERROR_FACTOR * thresholds[i]:
                continue
            window = signals[t - lags : t + MAX_BURST + 2].copy()
            deviations = np.empty((len(window) - lags, m))
            _forecast_deviations(window, constants, weights, deviations)
            for step in range(_measure_burst(deviations[:, i])):
                outliers[t + step, i] = not np.isnan(signals[t + step, channel])
                signals[t + step, channel] = window[lags + step, channel]
