"""Holds a stream's latest samples, for the lagged moments and for the start of a new model's filter."""

import numpy as np

from latentgym.core.resumable import Resumable
from latentgym.core.validation import Array, Mask
from latentgym.identification import fill_ranges, find_true_ranges
from latentgym.statespace.change_detection import Inspection
from latentgym.statespace.outlier_gate import MAX_GATED_SAMPLES

MIN_HISTORY_ROWS = 512
MIN_OFFSET_WINDOWS = 64
MIN_SENTINEL_DEVIATIONS = 30.0


class WindowBuffer(Resumable):
    """A gap, or an outlier, holds its expected value in later windows, and ends no window itself."""

    running = ("_rows", "new_count", "_last_outputs")

    def __init__(self, lags: int, p: int, m: int) -> None:
        self._lags, self._p, self._m = lags, p, m
        self._rows = np.zeros((0, p + 2 * m + 1))  # (u, y, expected y, whether y is gross)
        self._last_outputs = np.zeros((1, m))
        self.new_count = 0  # the last rows, which have yet to end a window

    @property
    def has_enough_windows(self) -> bool:
        """Whether the rows since the last truncation suffice to learn a new offset from."""
        return len(self._rows) >= self._lags + MIN_OFFSET_WINDOWS

    def append(self, u: Array, y: Array, inspection: Inspection) -> None:
        rows = np.concatenate((u, y, inspection.expected, inspection.is_gross.any(axis=1, keepdims=True)), axis=1)
        kept = self.new_count + max(4 * self._lags, MIN_HISTORY_ROWS)
        self._rows, self.new_count = np.concatenate((self._rows[-kept:], rows)), self.new_count + len(rows)

    def mask_sentinels(self, y: Array, mean: Array, scale: Array) -> Array:
        """Return the next outputs (T, m), with NaN for a value that repeats far outside their range."""
        is_remote = np.abs(y - mean) > MIN_SENTINEL_DEVIATIONS * scale
        previous, self._last_outputs = self._last_outputs, y[-1:].copy()
        return np.where(is_remote & (y == np.concatenate((previous, y[:-1]))), np.nan, y) if is_remote.any() else y

    def truncate(self, row_count: int) -> None:
        """Drop all but the last rows, as earlier ones are from another run or from before a change."""
        self._rows = self._rows[max(len(self._rows) - row_count, 0) :]
        self.new_count = min(self.new_count, row_count)

    def get_history(self) -> tuple[Array, Array]:
        """Return the latest inputs and outputs. Gaps and outliers are NaN."""
        u, y, expected = np.split(self._rows[:, :-1], [self._p, self._p + self._m], axis=1)
        return u, np.where(y == expected, y, np.nan)

    def take_windows(self, is_run_over: bool) -> tuple[Array, Mask]:
        """Return samples (T, p + m) without gaps, and whether each after the first `lags` ends a window."""
        rows, p, m = self._rows[max(len(self._rows) - self.new_count - self._lags, 0) :], self._p, self._m
        y, expected, is_gross = rows[:, p : p + m], rows[:, p + m : -1], rows[:, -1] > 0
        if is_gross.any():  # a departure that lasts was no outlier
            starts, stops = find_true_ranges(is_gross)
            is_long = stops - starts > MAX_GATED_SAMPLES
            np.copyto(expected, y, where=fill_ranges(len(rows), starts[is_long], stops[is_long])[:, None] & (y == y))
        # The last rows wait, as only later ones can tell an outlier from a change.
        self.new_count = 0 if is_run_over else min(self.new_count, MAX_GATED_SAMPLES)
        stop = len(rows) - self.new_count
        samples = np.concatenate((rows[:stop, :p], expected[:stop]), axis=1)
        # A frozen signal says nothing, not even that it has no noise.
        return samples, (y == expected)[self._lags : stop].all(axis=1) & (samples[:1] != samples).any()
