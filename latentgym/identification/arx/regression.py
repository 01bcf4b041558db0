"""The weights of the ARX model."""

from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import compute_correlation, extend_triangular_factor
from latentgym.core.recursion import iterate_chunks
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification.arx.evidence import maximize_evidence
from latentgym.identification.data.dataset import Dataset, fill_ranges
from latentgym.statespace.missing_inputs import find_last_observed

MAX_SKIPPED_SHARE = 0.05  # of a run; in a short one, the lags before its start repeat its first sample
MIN_DENSE_SHARE = 0.6  # of the rows; an output that is measured less often is no regressor
MIN_COMPLETE_SHARE = 0.5  # with fewer complete windows, the others count too, with the last value held over a gap
MAX_FACTOR_WORK = 2e9  # rows x regressors squared; further rows are thinned out evenly
MAX_SAMPLE_ROWS = 2000


class ArxModel(NamedTuple):
    """y[t] = constants + the sum over k of weights[:, k] @ (u, y)[t - k] + e[t].

    Attributes:
        weights: (m, lags + 1, p + m).
        constants: (m,).
        covariance: (m, m) of e.
        windows: (rows, lags + 1, p + m) a sample of the regressors, newest first.
        row_count: the number of rows behind the weights.
        parameter_count: their effective number.
        hyperparameters: of each output's prior.
    """

    weights: Array
    constants: Array
    covariance: Array
    windows: Array
    row_count: int
    parameter_count: float
    hyperparameters: list[Array]


def fit_weights(
    dataset: Dataset, lags: int, feedthrough: Mask, origin: Array | None, starts: list[Array] | None = None
) -> ArxModel:
    """Return the posterior mean of each output's regression.

    Args:
        dataset: the record.
        lags: the number of past samples.
        feedthrough: (p,) the inputs whose current sample is a regressor.
        origin: (p + m,) a fixed operating point, or None to fit a constant.
        starts: hyperparameters to start from.

    Raises:
        ValueError: if an output has too few samples.
    """
    p, m = dataset.p, dataset.m
    is_missing = np.isnan(dataset.signals)
    is_dense = np.append(np.ones(p, dtype=bool), is_missing[:, p:].mean(axis=0) < 1 - MIN_DENSE_SHARE)
    # Channel by channel, so that each channel's lags are one block of the prior.
    is_regressor = np.repeat(is_dense[:, None], lags + 1, axis=1)
    is_regressor[:, 0] = np.append(feedthrough, np.zeros(m, dtype=bool))
    block_sizes = [*is_regressor.sum(axis=1)[is_dense], *[1] * (origin is None)]
    signals = find_last_observed(dataset.signals, dataset.restarts)[0] if dataset.has_gaps else dataset.signals
    centered = signals if origin is None else signals - origin
    usable_rows = _find_usable_rows(dataset, lags, is_missing[:, is_dense].any(axis=1))

    weights = np.zeros((m, p + m, lags + 1))
    constants = np.zeros(m)
    variances = np.zeros(m)
    posteriors = []
    factors: dict[bytes, Array] = {}  # outputs that are measured in the same rows share a factor
    for output in range(m):
        rows = usable_rows[~is_missing[usable_rows, p + output]]
        if len(rows) < 4:
            raise ValueError(f"Too little data: output {dataset.names[p + output]!r} has {len(rows)} usable samples.")
        rows = rows[:: 1 + int(len(rows) * sum(block_sizes) ** 2 / MAX_FACTOR_WORK)]
        if rows.tobytes() not in factors:
            factors[rows.tobytes()] = _compute_factor(dataset, centered, rows, is_regressor)
        factor = factors[rows.tobytes()]
        regressors = factor[:, : sum(block_sizes)]

        # The prior's mean repeats the last sample.
        weights[output, p + output, 1] = float(is_dense[p + output])
        target = factor[:, output - m] - factor[:, : -m - 1] @ weights[output][is_regressor]
        start = None if starts is None or len(starts[output]) != 2 * len(block_sizes) else starts[output]
        posterior = maximize_evidence(np.column_stack([regressors, target]), len(rows), block_sizes, start)
        weights[output][is_regressor] += posterior.weights[: is_regressor.sum()]
        constants[output] = posterior.weights[-1] if origin is None else 0.0
        residuals = target - regressors @ posterior.weights
        variances[output] = residuals @ residuals / max(len(rows) - posterior.parameter_count, 1)
        posteriors.append(posterior)

    weights = weights.transpose(0, 2, 1)
    if origin is not None:
        constants = origin[p:] - weights.sum(axis=1) @ origin
    sample_rows = usable_rows[:: 1 + len(usable_rows) // MAX_SAMPLE_ROWS]
    windows = _gather_windows(dataset, signals, sample_rows, lags)
    errors = windows[:, 0, p:] - constants - np.tensordot(windows, weights, axes=((1, 2), (1, 2)))
    deviations = np.sqrt(variances) + dataset.resolution[p:]
    covariance = compute_correlation(errors * ~is_missing[sample_rows, p:]) * np.outer(deviations, deviations)
    parameter_count = sum(posterior.parameter_count for posterior in posteriors)
    hyperparameters = [posterior.hyperparameters for posterior in posteriors]
    return ArxModel(weights, constants, covariance, windows, len(usable_rows), parameter_count, hyperparameters)


def _find_usable_rows(dataset: Dataset, lags: int, has_gap: Mask) -> Indices:
    """Return the rows that may be targets. `has_gap` (N,) marks those in which a regressor is missing."""
    lengths = dataset.run_stops - dataset.run_starts
    skipped = np.clip((MAX_SKIPPED_SHARE * lengths).astype(np.int64), min(lags, 3), lags)
    is_usable = fill_ranges(
        len(dataset), np.minimum(dataset.run_starts + skipped, dataset.run_stops), dataset.run_stops
    )
    gap_rows = np.flatnonzero(has_gap)
    is_complete = is_usable & ~fill_ranges(len(dataset), gap_rows, gap_rows + lags + 1)
    return np.flatnonzero(is_complete if is_complete.sum() >= MIN_COMPLETE_SHARE * is_usable.sum() else is_usable)


def _gather_windows(dataset: Dataset, signals: Array, rows: Indices, lags: int) -> Array:
    """Return (rows, lags + 1, channels): each row and those before it, with a run's first sample before its start."""
    first_rows = dataset.run_starts[np.searchsorted(dataset.run_starts, rows, side="right") - 1]
    source_rows = np.maximum(rows[:, None] - np.arange(lags + 1), first_rows[:, None])
    return np.asarray(signals.take(source_rows, axis=0))


def _compute_factor(dataset: Dataset, signals: Array, rows: Indices, is_regressor: Mask) -> Array:
    """Return the triangular factor of (regressors, 1, y[t]) over `rows`."""
    channels, lags = np.nonzero(is_regressor)
    width = len(lags) + 1 + dataset.m
    factor = np.zeros((width, width), order="F")
    for chunk in iterate_chunks(len(rows), width // 2):
        windows = _gather_windows(dataset, signals, rows[chunk], is_regressor.shape[1] - 1).T
        block = np.concatenate((windows[channels, lags], np.ones((1, windows.shape[2])), windows[dataset.p :, 0]))
        factor = extend_triangular_factor(factor, block.T)
    return factor
