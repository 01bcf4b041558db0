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
    """The latest samples of a stream. A window is a sample together with the `lags` samples before it.

    A gap or an outlier has its expected value in later windows, and is not the last sample of any window.

    Attributes:
        pending_count: The number of last rows whose windows `take_windows` has not returned yet.
    """

    saved_fields = {"samples": "_rows", "pending_row_count": "pending_count", "last_outputs": "_last_outputs"}

    def __init__(self, lags: int, input_count: int, output_count: int) -> None:
        self._lags = lags
        # Each row is (u, y, imputed y, whether any output is gross).
        self._rows = np.zeros((0, input_count + 2 * output_count + 1))
        self._u = slice(0, input_count)
        self._y = slice(input_count, input_count + output_count)
        self._imputed = slice(input_count + output_count, -1)
        self._last_outputs = np.zeros((1, output_count))
        self.pending_count = 0

    @property
    def has_enough_windows(self) -> bool:
        """Whether the rows since the last truncation suffice to learn a new offset from."""
        return len(self._rows) >= self._lags + MIN_OFFSET_WINDOWS

    def append(self, u: Array, y: Array, inspection: Inspection) -> None:
        """Add delayed inputs (T, p) and outputs (T, m), and drop the rows that are no longer needed."""
        is_gross = inspection.is_gross.any(axis=1, keepdims=True)
        rows = np.concatenate((u, y, inspection.imputed_outputs, is_gross), axis=1)
        kept_count = self.pending_count + max(4 * self._lags, MIN_HISTORY_ROWS)
        self._rows = np.concatenate((self._rows[-kept_count:], rows))
        self.pending_count += len(rows)

    def mask_sentinels(self, y: Array, mean: Array, scale: Array) -> Array:
        """Return the next outputs (T, m), with NaN for a value that repeats far outside their range."""
        previous = self._last_outputs
        self._last_outputs = y[-1:].copy()
        is_out_of_range = np.abs(y - mean) > MIN_SENTINEL_DEVIATIONS * scale
        if not is_out_of_range.any():
            return y
        is_repeated = y == np.concatenate((previous, y[:-1]))
        return np.where(is_out_of_range & is_repeated, np.nan, y)

    def truncate(self, row_count: int) -> None:
        """Drop all but the last `row_count` rows, as earlier ones are from another run or from before a change."""
        self._rows = self._get_last_rows(row_count)
        self.pending_count = min(self.pending_count, row_count)

    def get_history(self) -> tuple[Array, Array]:
        """Return the latest inputs (T, p) and outputs (T, m). Gaps and outliers are NaN."""
        y = self._rows[:, self._y]
        return self._rows[:, self._u], np.where(y == self._rows[:, self._imputed], y, np.nan)

    def take_windows(self, *, is_run_over: bool) -> tuple[Array, Mask]:
        """Return samples (lags + T, p + m) without gaps, and whether each of the last T ends a usable window."""
        rows = self._get_last_rows(self.pending_count + self._lags)
        self._restore_persistent_deviations(rows)
        # The last rows stay pending, as only later ones can distinguish an outlier from a change.
        self.pending_count = 0 if is_run_over else min(self.pending_count, MAX_GATED_SAMPLES)
        rows = rows[: len(rows) - self.pending_count]
        samples = np.concatenate((rows[:, self._u], rows[:, self._imputed]), axis=1)
        is_measured = (rows[:, self._y] == rows[:, self._imputed]).all(axis=1)
        # Constant samples suggest a frozen logger, and would bias the noise estimate towards zero.
        is_varying = (samples[:1] != samples).any()
        return samples, is_measured[self._lags :] & is_varying

    def _get_last_rows(self, row_count: int) -> Array:
        """Return a view of at most `row_count` last rows."""
        return self._rows[max(len(self._rows) - row_count, 0) :]

    def _restore_persistent_deviations(self, rows: Array) -> None:
        """Replace imputed outputs by measured ones, in place, where gross errors last too long to be outliers."""
        is_gross = rows[:, -1] > 0
        if not is_gross.any():
            return
        starts, stops = find_true_ranges(is_gross)
        is_long = stops - starts > MAX_GATED_SAMPLES
        is_persistent = fill_ranges(len(rows), starts[is_long], stops[is_long])
        y = rows[:, self._y]
        np.copyto(rows[:, self._imputed], y, where=is_persistent[:, None] & ~np.isnan(y))
