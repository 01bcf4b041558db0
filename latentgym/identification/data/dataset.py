"""Standardised training data, and the transform back to the user's channels."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from latentgym.core.linalg import compute_ridge_factor, compute_triangular_factor
from latentgym.core.recursion import view_windows
from latentgym.core.validation import Array, Indices, Mask
from latentgym.statespace.delays import Taps, shift_inputs

MAX_STEP_TEST_CHANGES = 5
RELATIVE_RESOLUTION = 1e-6  # variation below this share of a channel's innovation counts as rounding
MIN_SHARED_WEIGHT = 0.02  # of a standardised channel, in one that is nearly a combination of others
MAX_SHORT_WINDOWS = 600  # enough rows to whiten the signals approximately


def find_true_ranges(mask: Mask, breaks: Mask | None = None) -> tuple[Indices, Indices]:
    """Return the starts and stops of the runs of True in `mask`. A run also ends before each of `breaks`."""
    continues = mask[1:] & mask[:-1]
    if breaks is not None:
        continues &= ~breaks[1:]
    starts = np.flatnonzero(mask & ~np.append(False, continues))
    stops = np.flatnonzero(mask & ~np.append(continues, False)) + 1
    return starts, stops


def fill_ranges(length: int, starts: Indices, stops: Indices) -> Mask:
    """Return a mask that is True within the ranges, which may overlap."""
    changes = np.zeros(length + 1, dtype=np.int32)
    np.add.at(changes, starts, 1)
    np.add.at(changes, np.minimum(stops, length), -1)
    return np.cumsum(changes[:-1], dtype=np.int32) > 0


@dataclass(frozen=True, eq=False)
class Dataset:
    """All runs, stacked. Each channel has zero mean and unit variance; NaN is missing.

    Attributes:
        signals: (N, p + m), inputs first.
        p: the number of inputs.
        run_starts: the first row of each run.
        names: of the channels.
        origin: (p + m,) the user's zero.
        spans_zero: (p + m,) whether the channel comes near the user's zero.
        input_correlation: (p,) at lag one, or 1 for an input that is held when missing.
        change_counts: (p + m,) the samples that differ from the one before.
        redundancy: samples per change of the outputs, which scales the state penalty. A coarsely quantised sensor
            repeats its value, which is no new evidence, and its error is nearly a function of the signal, which
            spare states can follow.
    """

    signals: Array
    p: int
    run_starts: Indices
    names: tuple[str, ...]
    origin: Array
    spans_zero: Mask
    input_correlation: Array
    change_counts: Indices
    redundancy: float = 1.0
    # Results that several stages need, such as the lagged moments. `replace` starts a new, empty cache.
    cache: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.signals)

    @property
    def is_stepped(self) -> Mask:
        """(p,): whether the input changes only a few times, as in a step test."""
        return np.asarray(self.change_counts[: self.p] <= MAX_STEP_TEST_CHANGES)

    @property
    def m(self) -> int:
        """The number of outputs."""
        return int(self.signals.shape[1] - self.p)

    @property
    def u(self) -> Array:
        """(N, p): a view of the inputs."""
        return self.signals[:, : self.p]

    @property
    def y(self) -> Array:
        """(N, m): a view of the outputs."""
        return self.signals[:, self.p :]

    @cached_property
    def contiguous_u(self) -> Array:
        """A copy of `u` without the stride, for the filter's many passes."""
        return np.ascontiguousarray(self.u)

    @cached_property
    def contiguous_y(self) -> Array:
        """Likewise of `y`."""
        return np.ascontiguousarray(self.y)

    @cached_property
    def run_stops(self) -> Indices:
        """The row after each run."""
        return np.concatenate((self.run_starts[1:], [len(self)]))

    @cached_property
    def restarts(self) -> Mask:
        """(N,): the first row of each run."""
        restarts = np.zeros(len(self), dtype=bool)
        restarts[self.run_starts] = True
        return restarts

    @cached_property
    def has_gaps(self) -> bool:
        """Whether any sample is missing."""
        return bool(np.isnan(self.signals.min()))

    @cached_property
    def complete_ranges(self) -> tuple[Indices, Indices]:
        """The starts and stops of the longest row ranges that have no NaN and lie within one run."""
        if not self.has_gaps:
            return self.run_starts, self.run_stops
        row_sums = self.signals @ np.ones(self.signals.shape[1])  # faster than a reduction over short rows
        return find_true_ranges(~np.isnan(row_sums), self.restarts)

    def count_windows(self, length: int) -> int:
        """Return the number of complete windows of `length` rows."""
        starts, stops = self.complete_ranges
        if len(starts) == 1:  # the usual case, in a tenth of the time
            return max(int(stops[0] - starts[0]) - (length - 1), 0)
        return int(np.maximum(stops - starts - (length - 1), 0).sum())

    def get_window_ranges(self, length: int) -> tuple[Indices, Indices]:
        """Return the ranges of rows at which a complete window of `length` rows begins."""
        starts, stops = self.complete_ranges
        long_enough = stops - starts >= length
        return starts[long_enough], stops[long_enough] - (length - 1)

    def find_window_starts(self, length: int, maximum: int | None = None) -> Indices:
        """Return the rows at which a complete window begins, thinned evenly to at most `maximum`."""
        starts, stops = self.get_window_ranges(length)
        count = self.count_windows(length)
        if maximum and count > maximum:
            positions = np.arange(maximum) * (count - 1) // max(maximum - 1, 1)
        else:
            positions = np.arange(count)
        if len(starts) == 1:
            return np.asarray(positions + starts[0])
        ends = np.cumsum(stops - starts)
        ranges = np.searchsorted(ends, positions, side="right")
        return np.asarray(positions + (stops - ends)[ranges])

    def require_windows(self, length: int, required: int) -> None:
        """Raise ValueError unless there are `required` complete windows of `length` rows."""
        count = self.count_windows(length)
        if count < required:
            hint = " Note that time is axis 0." if self.signals.shape[1] > len(self) else ""
            raise ValueError(
                f"Too little data: at least {required + length - 1} consecutive complete samples are needed "
                f"({required} windows of {length}), but the {len(self)} samples give {count} windows.{hint}"
            )

    @cached_property
    def short_window_factor(self) -> Array:
        """R of the rows (1, a few consecutive samples), per row, by QR and so accurate at any condition number."""
        channel_count = self.signals.shape[1]
        length = 4 if channel_count <= 3 else 3
        while length > 1 and self.count_windows(length) < self.count_windows(1) / 4:
            length -= 1
        starts = self.find_window_starts(length, max(MAX_SHORT_WINDOWS, 20 * channel_count))
        rows = np.ones((len(starts), 1 + length * channel_count), order="F")
        rows[:, 1:] = view_windows(self.signals, length)[starts]
        return np.asarray(compute_triangular_factor(rows) / max(len(rows), 1) ** 0.5)

    @cached_property
    def resolution(self) -> Array:
        """(p + m,): the smallest variation that counts as signal.

        For an output it is relative to the innovation, which, unlike the variance, does not grow with an
        unstable mode.
        """
        short = self.short_window_factor
        windows = short[:, 1:].reshape(len(short), -1, self.signals.shape[1])
        outputs = windows[:, :, self.p :].reshape(len(short), -1)
        R = compute_ridge_factor(np.concatenate((short[:, :1], outputs), axis=1), 1e-14)
        innovations = np.linalg.norm(R[-self.m :, -self.m :], axis=0)
        # A pure sinusoid has no innovation, so its step size sets the scale.
        first_outputs = self.y[:MAX_SHORT_WINDOWS].T
        steps = np.fmax(np.abs(first_outputs[:, 1:] - first_outputs[:, :-1]), 0.0)  # 0 beside a gap
        lower_quartiles = np.sort(steps)[:, steps.shape[1] // 4]
        scales = np.ones(self.signals.shape[1])
        scales[self.p :] = np.maximum(innovations, 0.1 * lower_quartiles)
        rounding = 1e-14 * np.hypot(1, self.origin)
        return np.asarray(np.maximum(RELATIVE_RESOLUTION * scales, rounding))

    def mask_outputs(self, mask: Mask) -> Dataset:
        """Return a copy whose outputs are missing wherever `mask` (N, m) holds."""
        signals = self.signals.copy()
        signals[:, self.p :][mask] = np.nan
        return replace(self, signals=signals)

    def take_rows(self, start: int, stop: int) -> Dataset:
        """Return the rows from `start` to `stop`, which may lie past the end."""
        if start == 0 and stop >= len(self):
            return self
        later_starts = self.run_starts[(self.run_starts > start) & (self.run_starts < stop)]
        return replace(self, signals=self.signals[start:stop], run_starts=np.append(0, later_starts - start))

    def take_blocks(self, count: int, length: int) -> Dataset:
        """Return the first `length` rows of each of `count` equal parts, as runs of their own."""
        rows = (np.arange(count)[:, None] * len(self) // count + np.arange(length)).ravel()
        is_start = self.restarts[rows] | (np.arange(len(rows)) % length == 0)
        return replace(self, signals=self.signals[rows], run_starts=np.flatnonzero(is_start))

    def select_channels(self, inputs: Indices, outputs: Indices) -> Dataset:
        """Return a copy with only these inputs and outputs, each numbered from 0. An input may repeat."""
        channels = np.append(inputs, self.p + outputs).astype(np.int64)
        return replace(
            self,
            signals=np.ascontiguousarray(self.signals[:, channels]),
            p=len(inputs),
            names=tuple(self.names[channel] for channel in channels),
            origin=self.origin[channels],
            spans_zero=self.spans_zero[channels],
            input_correlation=self.input_correlation[inputs],
            change_counts=self.change_counts[channels],
        )

    def read_taps(self, taps: Taps) -> Dataset:
        """Return a copy with one input per tap, and with the same rows.

        Until the longest lag has passed in a run, the inputs hold their first value and the outputs are missing.
        """
        if len(taps.lags) == self.p and not taps.lags.any():
            return self
        tapped = self.select_channels(taps.channels, np.arange(self.m))
        first_rows = np.repeat(self.run_starts, self.run_stops - self.run_starts)[:, None]
        source_rows = np.arange(len(self))[:, None] - taps.lags
        tapped.u[:] = self.u[np.maximum(source_rows, first_rows), taps.channels]
        tapped.y[(source_rows < first_rows).any(axis=1)] = np.nan
        return tapped

    def delay_inputs(self, delays: Indices) -> Dataset:
        """Return a copy with the inputs late by `delays` (p,), without the rows in which one of them is unknown.

        Raises:
            ValueError: if no row remains.
        """
        skipped_rows = int(delays.max(initial=0))
        if not skipped_rows:
            return self
        lengths = np.maximum(self.run_stops - self.run_starts - skipped_rows, 0)
        if not lengths.any():
            raise ValueError(f"Too little data: no run is longer than the dead time of {skipped_rows} samples.")
        is_kept = fill_ranges(len(self), self.run_stops - lengths, self.run_stops)
        signals = np.hstack([shift_inputs(self.u, delays), self.y])[is_kept]
        run_starts = (np.cumsum(lengths) - lengths)[lengths > 0]
        return replace(self, signals=signals, run_starts=run_starts)


@dataclass(frozen=True, eq=False)
class ChannelTransform:
    """Relates the d user channels, inputs first, to the k channels of a `Dataset`.

    Attributes:
        input_names, output_names: the user's.
        dt: the sample time, if known.
        mean: (d,).
        scale: (d,) the standard deviation; 0 for a constant channel.
        kept: (k,) the user channel behind each dataset channel.
        to_user: (d, k) gives every user channel, less its mean.
        notes: what the user should know about the channels.
        time_unit: that of the log.
    """

    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    dt: float | None
    mean: Array
    scale: Array
    kept: Indices
    to_user: Array
    notes: tuple[str, ...]
    time_unit: str = "s"

    @cached_property
    def kept_inputs(self) -> Indices:
        """The user's index of each input of the dataset."""
        return self.kept[self.kept < len(self.input_names)]

    @cached_property
    def kept_outputs(self) -> Indices:
        """The user's index, among the outputs, of each output of the dataset."""
        return self.kept[self.kept >= len(self.input_names)] - len(self.input_names)

    @property
    def output_scales(self) -> Array:
        """The standard deviation of each output of the dataset, in the user's units."""
        return self.scale[len(self.input_names) + self.kept_outputs]

    @cached_property
    def from_user(self) -> Array:
        """(k, d): gives the dataset's channels from the user's, less their means."""
        return np.asarray(np.eye(len(self.mean))[self.kept] / self.scale[self.kept, None])

    def find_unidentified_inputs(self) -> tuple[int, ...]:
        """Return the user's inputs that were left out of the dataset, and those with which they moved together."""
        left_out = np.setdiff1d(np.arange(len(self.input_names)), self.kept_inputs)
        is_shared = np.abs(self.to_user[left_out]) > MIN_SHARED_WEIGHT * self.scale[left_out, None]
        return tuple(np.union1d(left_out, self.kept[is_shared.any(axis=0)]).tolist())

    def restore_units(self, point: Array) -> Array:
        """Return one dataset row (k,) in all user channels (d,). The origin gives exactly zero."""
        values: Array = self.mean + self.to_user @ point
        values[self.kept] = (point + self.mean[self.kept] / self.scale[self.kept]) * self.scale[self.kept]
        return values

    def scatter_inputs(self, values: Array, fill_value: float = 0) -> Array:
        """Return one value per user input from one per dataset input."""
        scattered = np.full(len(self.input_names), fill_value, dtype=values.dtype)
        scattered[self.kept[: len(values)]] = values
        return scattered
