"""Finds error codes, such as -9999 or 1e38, without a model."""

import numpy as np

from latentgym.core.validation import Array, Indices, Mask

ISOLATION_RATIO = 3.0  # an empty interval this many times the range of all values inside it
CERTAIN_ISOLATION_RATIO = 1000.0  # no response of a plant skips an interval this wide
MAX_UNREPEATED_SHARE = 0.02  # more distinct values than this beyond the interval are a second operating level
MIN_ANALOG_LEVELS = 8  # with fewer distinct values, a repeated one is no evidence of a code


def find_isolated_values(signal: Array, certain_only: bool) -> Mask:
    """Return which samples of `signal` (T,) lie beyond a wide empty interval.

    With `certain_only`, they must also repeat exactly, which a noisy measurement does not, or be extremely far.
    """
    values, counts = np.unique_counts(signal[~np.isnan(signal)])
    is_analog = len(values) >= MIN_ANALOG_LEVELS
    # The quartiles of an analog signal are those of its distinct values, so that a frequent code does not move them.
    ranks = np.arange(1, len(values) + 1) if is_analog else np.cumsum(counts)
    low, high = np.searchsorted(ranks, [0.25 * ranks[-1], 0.75 * ranks[-1]])

    def find_bound(opposite_quartile: float, tail: Array, tail_counts: Indices) -> float:
        """Return the last value before the first wide interval in `tail`, which ascends from a quartile."""
        ranges = tail[:-1] - opposite_quartile
        ratios = np.diff(tail) / np.where(ranges > 0, ranges, np.inf)
        is_wide = ratios > ISOLATION_RATIO
        if certain_only:
            all_beyond_repeat = np.minimum.accumulate(tail_counts[:0:-1])[::-1] > 1
            counts_beyond = np.arange(len(ratios), 0, -1)
            is_rare = counts_beyond <= max(MAX_UNREPEATED_SHARE * len(values), 2)
            is_wide &= (all_beyond_repeat & is_analog) | ((ratios > CERTAIN_ISOLATION_RATIO) & is_rare)
        return float(tail[is_wide.argmax()]) if is_wide.any() else np.inf

    lower_bound = -find_bound(-values[high], -values[low::-1], counts[low::-1])
    upper_bound = find_bound(values[low], values[high:], counts[high:])
    return np.asarray((signal < lower_bound) | (signal > upper_bound))
