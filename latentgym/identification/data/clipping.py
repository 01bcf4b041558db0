"""Finds the samples at which a sensor is at the end of its range."""

import numpy as np

from latentgym.core.validation import Array, Mask
from latentgym.identification.data.sentinels import MIN_ANALOG_LEVELS

MIN_PILE_UP = 5.0  # the samples at the limit, over the most at any of the next few levels
MAX_CLIPPED_SHARE = 0.7  # an output that is more often at its limit rests there
NEAR_SHARE = 0.1  # of the range
MIN_CLIPPED_SHARE = 0.01  # fewer samples hardly bias a fit
MIN_DISTANCE = 1e-5  # of the range; nearer samples have converged to the limit
MAX_DISTANCE_RATIO = 4.0  # of the nearest 2 k samples from the limit, to the nearest k; an even density gives 2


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
    arrival_count = int(np.count_nonzero(is_at_limit[1:] & ~is_at_limit[:-1]))
    is_frequent = MIN_CLIPPED_SHARE <= is_at_limit.mean() <= MAX_CLIPPED_SHARE
    if len(levels) <= MIN_ANALOG_LEVELS or not arrival_count or not is_frequent:
        return np.zeros(len(signal), dtype=bool)
    next_counts = counts[-2::-1][:MIN_ANALOG_LEVELS]
    piles_up = counts[-1] > MIN_PILE_UP * next_counts.max()
    distances = np.sort(limit - measured[~is_at_limit])
    near_count = min(max(int(next_counts[: MIN_ANALOG_LEVELS // 2].sum()), 2 * arrival_count), len(distances) // 2)
    near, far = distances[[near_count - 1, 2 * near_count - 1]]
    slows_down = far > MAX_DISTANCE_RATIO * near or near < MIN_DISTANCE * extent
    return np.asarray((signal == limit) & piles_up & ~slows_down)
