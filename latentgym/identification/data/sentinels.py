"""Finds error codes, such as -9999 or 1e38, without a model."""

import numpy as np

from latentgym.core.validation import Array, Mask

ISOLATION_RATIO = 3.0  # an empty interval this many times the range of all values inside it
CERTAIN_ISOLATION_RATIO = 1000.0  # no response of a plant skips an interval this wide
MAX_UNREPEATED_SHARE = 0.02  # more distinct values than this beyond the interval are a second operating level
MIN_ANALOG_LEVELS = 8  # with fewer distinct values, a repeated one is no evidence of a code


def find_isolated_values(signal: Array, certain_only: bool) -> Mask:
    """Return which samples of `signal` (T,) lie beyond a wide empty interval.

    With `certain_only`, they must also repeat exactly, which a noisy measurement does not, or be extremely far.
    """
    values, counts = np.unique_counts(signal[~np.isnan(signal)])
    analog = len(values) >= MIN_ANALOG_LEVELS
    ranks = np.cumsum(np.ones(len(values)) if analog else counts)
    low, high = np.searchsorted(ranks, [0.25 * ranks[-1], 0.75 * ranks[-1]])
    bounds = []
    for inner, tail, tail_counts in (
        (-values[high], -values[low::-1], counts[low::-1]),
        (values[low], values[high:], counts[high:]),
    ):
        ranges = tail[:-1] - inner
        ratios = np.diff(tail) / np.where(ranges > 0, ranges, np.inf)
        isolated = ratios > ISOLATION_RATIO
        if certain_only:
            all_repeat = np.minimum.accumulate(tail_counts[:0:-1])[::-1] > 1
            rare = np.arange(len(ratios), 0, -1) <= max(MAX_UNREPEATED_SHARE * len(values), 2)
            isolated &= (all_repeat & analog) | ((ratios > CERTAIN_ISOLATION_RATIO) & rare)
        bounds.append(tail[isolated.argmax()] if isolated.any() else np.inf)
    return np.asarray((signal < -bounds[0]) | (signal > bounds[1]))
