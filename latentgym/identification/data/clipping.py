"""Finds the samples at which a sensor is at the end of its range."""

import numpy as np

from latentgym.core.validation import Array, Mask
from latentgym.identification.data.sentinels import MIN_ANALOG_LEVELS

MIN_PILE_UP = 5.0  # the samples at the limit, over the most at any of the next few levels
MAX_CLIPPED_SHARE = 0.5  # an output that is more often at its limit rests there
NEAR_SHARE = 0.1  # of the range
MIN_ARRIVAL_STEP = 2.0  # quantisation steps per sample
MIN_RELATIVE_STEP = 1e-4  # of the range


def find_clipped_samples(signal: Array) -> Mask:
    """Return which samples of `signal` (T,) are clipped, at its maximum or its minimum."""
    return _find_clipped_maximum(signal) | _find_clipped_maximum(-signal)


def _find_clipped_maximum(signal: Array) -> Mask:
    """A clipped signal piles up at its limit. So does one that settles there, but that one slows down first."""
    is_measured = ~np.isnan(signal)
    measured = signal[is_measured]
    limit, extent = measured.max(), np.ptp(measured)
    is_at_limit = measured == limit
    levels, counts = np.unique_counts(measured[measured > limit - NEAR_SHARE * extent])
    arrivals = 2 + np.flatnonzero(is_at_limit[2:] & ~is_at_limit[1:-1] & ~is_at_limit[:-2])
    if len(levels) <= MIN_ANALOG_LEVELS or not len(arrivals) or is_at_limit.mean() > MAX_CLIPPED_SHARE:
        return np.zeros(len(signal), dtype=bool)
    piles_up = counts[-1] > MIN_PILE_UP * counts[-1 - MIN_ANALOG_LEVELS : -1].max()
    arrival_step = np.median(np.abs(measured[arrivals - 1] - measured[arrivals - 2]))
    arrives_fast = arrival_step > MIN_ARRIVAL_STEP * np.diff(levels).min() + MIN_RELATIVE_STEP * extent
    return np.asarray((signal == limit) & piles_up & arrives_fast)
