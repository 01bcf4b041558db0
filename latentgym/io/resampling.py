"""Puts channels with their own times on one even grid."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from latentgym.core.validation import Array
from latentgym.io.grid import round_step

MIN_PERIODIC_SAMPLES = 20
MAX_HOLD_STEPS = 3.0  # of a periodically logged input; a longer silence is an outage
MAX_DOWNSAMPLED_STEP = 2 / 3  # of the new sample time
_TOLERANCE = 1e-6  # of a sample time, for rounding error in the times


class Series(NamedTuple):
    """The logged samples of a channel, with non-decreasing times. NaN is a sample that was marked as bad."""

    times: Array
    values: Array


def choose_sample_time(outputs: Sequence[Series]) -> float:
    """Return the typical step of the fastest output."""
    steps = [np.median(gaps) for each in outputs if len(gaps := np.diff(np.unique(each.times)))]
    if not steps:
        raise ValueError("No output has two samples, so the sample time is unknown; give dt (--dt).")
    return round_step(float(min(steps)), 0.02 * float(min(steps)))


def sample_output(series: Series, start: float, dt: float, length: int) -> Array:
    """Return the latest sample in (t - dt, t] for each t of the grid, or NaN; where it is logged faster, their mean.

    An averaged input explains only an averaged output: the latest sample would follow the input's last moments.
    """
    times = (series.times - start) / dt
    rows = np.ceil(times - _TOLERANCE).astype(np.int64)
    weights = (np.diff(rows, append=length) > 0).astype(float)
    if _is_downsampled(times):  # each sample stands for the time since the one before
        weights = np.minimum(np.diff(times, prepend=-np.inf), times - rows + 1) + _TOLERANCE**2
    used = (rows >= 0) & (rows < length) & ~np.isnan(series.values) & (weights > 0)
    rows, weights = rows[used], weights[used]
    totals = np.bincount(rows, weights, length)
    means = np.bincount(rows, series.values[used] * (weights / totals[rows]), length)
    return np.where(totals > 0, means, np.nan)


def _is_downsampled(times: Array) -> bool:
    return len(times) > 1 and bool(np.median(np.diff(times)) < MAX_DOWNSAMPLED_STEP)


def sample_input(series: Series, start: float, dt: float, length: int) -> Array:
    """Return the held value at each t of the grid; where the input is logged faster, its mean over [t, t + dt)."""
    if not len(series.times):
        return np.full(length, np.nan)
    times, values = _mark_outages(Series((series.times - start) / dt - _TOLERANCE, series.values))
    edges = np.arange(length + 1)
    latest = np.cumsum(np.bincount(np.ceil(times).clip(0, length + 1).astype(np.int64), minlength=length + 2))[:-1] - 1
    held = np.where(latest >= 0, values[latest], np.nan)[:-1]
    if not _is_downsampled(times):
        return held

    def integrate(signal: Array) -> Array:
        at_samples = np.concatenate([[0.0], np.cumsum(signal[:-1] * np.diff(times))])
        return np.diff(np.where(latest >= 0, at_samples[latest] + signal[latest] * (edges - times[latest]), 0.0))

    is_known = ~np.isnan(values)
    coverage, level = integrate(is_known.astype(float)), values[is_known.argmax()]
    mean = level + integrate(np.where(is_known, values - level, 0.0)) / np.where(coverage > 0.5, coverage, np.nan)
    # Where nothing changed the held value is exact, and the difference of integrals is not.
    change_counts = np.cumsum(np.diff(values, prepend=values[0]) != 0)
    before_end = latest[1:] - (times[latest[1:]] > edges[1:] - 2 * _TOLERANCE)
    return np.where((change_counts[before_end] == change_counts[latest[:-1]]) & (latest[:-1] >= 0), held, mean)


def _mark_outages(series: Series) -> Series:
    """End the hold of a periodically logged input where its samples stop. One logged on change is held on."""
    gaps = np.diff(series.times, append=np.inf)
    if len(gaps) < MIN_PERIODIC_SAMPLES:
        return series
    step = np.median(gaps)
    # A channel that keeps its value across a silence, or is logged more slowly for a while, had no outage.
    neighbours = np.maximum(np.append(step, gaps[:-1]), np.append(gaps[1:-1], [step, step]))
    is_outage = (gaps > np.maximum(MAX_HOLD_STEPS * neighbours, 1)) & (np.diff(series.values, append=np.nan) != 0)
    if np.mean(np.abs(gaps - step) < 0.5 * step) < 0.8:
        return series
    after = np.flatnonzero(is_outage) + 1
    return Series(
        np.insert(series.times, after, series.times[after - 1] + neighbours[after - 1]),
        np.insert(series.values, after, np.nan),
    )
