"""Standardised training data, and the transform back to the user's channels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from latentgym.core.linalg import compute_triangular_factor, solve_least_squares
from latentgym.core.recursion import view_windows
from latentgym.core.validation import Array, Indices, Mask
from latentgym.data.channels import make_default_names
from latentgym.statespace.delays import shift_inputs

RELATIVE_RESOLUTION = 1e-6  # variation below this share of a channel's innovation counts as rounding
MAX_SHORT_WINDOWS = 2000  # enough rows to whiten the signals approximately


def find_true_ranges(mask: Mask, breaks: Mask | None = None) -> tuple[Indices, Indices]:
    """Return the starts and stops of the runs of True in `mask`. A run also ends before each of `breaks`."""
    continues = mask[1:] & mask[:-1] if breaks is None else mask[1:] & mask[:-1] & ~breaks[1:]
    return np.flatnonzero(mask & ~np.append(False, continues)), np.flatnonzero(mask & ~np.append(continues, False)) + 1


def fill_ranges(length: int, starts: Indices, stops: Indices) -> Mask:
    """Return a mask that is True within the ranges, which may overlap."""
    changes = np.zeros(length + 1, dtype=np.int32)
    np.add.at(changes, starts, 1)
    np.add.at(changes, np.minimum(stops, length), -1)
    return np.cumsum(changes[:-1], dtype=np.int32) > 0


@dataclass(frozen=True, eq=False)
class Dataset:
    """All runs, stacked. Each channel has zero mean and unit variance; NaN is missing."""

    signals: Array  # (N, p + m), inputs first
    p: int
    run_starts: Indices
    names: tuple[str, ...]
    origin: Array  # (p + m,): the user's zero
    spans_zero: Mask  # (p + m,): whether the channel comes near the user's zero
    input_correlation: Array  # (p,): at lag one, or 1 for an input that is held when missing
    change_counts: Indices  # (p + m,): samples that differ from the one before
    # Samples per change of the outputs. A coarsely quantised sensor repeats its value, which is no new evidence,
    # and its error is nearly a function of the signal, which spare states can follow. Each scales the state penalty.
    redundancy: float = 1.0

    def __len__(self) -> int:
        return len(self.signals)

    @property
    def m(self) -> int:
        return int(self.signals.shape[1] - self.p)

    @property
    def u(self) -> Array:
        return self.signals[:, : self.p]

    @property
    def y(self) -> Array:
        return self.signals[:, self.p :]

    @cached_property
    def run_stops(self) -> Indices:
        return np.append(self.run_starts[1:], len(self))

    @cached_property
    def restarts(self) -> Mask:
        """(N,): the first row of each run."""
        restarts = np.zeros(len(self), dtype=bool)
        restarts[self.run_starts] = True
        return restarts

    @cached_property
    def has_gaps(self) -> bool:
        return bool(np.isnan(self.signals.min()))

    @cached_property
    def complete_ranges(self) -> tuple[Indices, Indices]:
        """The starts and stops of the longest row ranges that have no NaN and lie within one run."""
        if not self.has_gaps:
            return self.run_starts, self.run_stops
        return find_true_ranges(~np.isnan(self.signals @ np.ones(self.signals.shape[1])), self.restarts)

    def count_windows(self, length: int) -> int:
        """Return the number of complete windows of `length` rows."""
        starts, stops = self.complete_ranges
        return int(np.maximum(stops - starts - (length - 1), 0).sum())

    def get_window_ranges(self, length: int) -> tuple[Indices, Indices]:
        """Return the ranges of rows at which a complete window of `length` rows begins."""
        starts, stops = self.complete_ranges
        long_enough = stops - starts >= length
        return starts[long_enough], stops[long_enough] - (length - 1)

    def find_window_starts(self, length: int, maximum: int | None = None) -> Indices:
        """Return the rows at which a complete window begins, thinned evenly to at most `maximum`."""
        starts, stops = self.get_window_ranges(length)
        ends = np.cumsum(stops - starts)
        count = int(ends[-1]) if len(ends) else 0
        positions = np.arange(count) if count <= (maximum or count) else np.linspace(0, count - 1, maximum or 0)
        indices = positions.astype(np.int64)
        return np.asarray(indices + (stops - ends)[np.searchsorted(ends, indices, side="right")])

    def require_windows(self, length: int, required: int) -> None:
        if (count := self.count_windows(length)) < required:
            hint = " Note that time is axis 0." if self.signals.shape[1] > len(self) else ""
            raise ValueError(
                f"Too little data: at least {required + length - 1} consecutive complete samples are needed "
                f"({required} windows of {length}), but the {len(self)} samples give {count} windows.{hint}"
            )

    @cached_property
    def short_window_factor(self) -> Array:
        """R of the rows (1, a few consecutive samples), per row, by QR and so accurate at any condition number."""
        length = 4 if self.signals.shape[1] <= 3 else 3
        while length > 1 and self.count_windows(length) < self.count_windows(1) / 4:
            length -= 1
        maximum = max(MAX_SHORT_WINDOWS, 20 * self.signals.shape[1])
        rows = view_windows(self.signals, length)[self.find_window_starts(length, maximum)]
        return compute_triangular_factor(np.column_stack([np.ones(len(rows)), rows]) / np.sqrt(max(len(rows), 1)))

    @cached_property
    def resolution(self) -> Array:
        """(p + m,): the smallest variation that counts as signal.

        For an output it is relative to the innovation, which, unlike the variance, does not grow with an
        unstable mode.
        """
        R = self.short_window_factor
        y = R[:, 1:].reshape(len(R), -1, self.signals.shape[1])[:, :, self.p :]
        innovations = solve_least_squares(np.hstack([R[:, :1], *y.transpose(1, 0, 2)[:-1]]), y[:, -1])[1]
        steps = np.nan_to_num(np.abs(np.diff(self.y[:MAX_SHORT_WINDOWS], axis=0)))
        # A pure sinusoid has no innovation, so its step size sets the scale.
        scale = np.maximum(np.linalg.norm(innovations, axis=0), 0.1 * np.sort(steps, axis=0)[len(steps) // 4])
        relative = RELATIVE_RESOLUTION * np.concatenate([np.ones(self.p), scale])
        return np.asarray(np.maximum(relative, 1e-14 * np.hypot(1, self.origin)))

    def mask_outputs(self, rows: Mask) -> Dataset:
        """Return a copy whose outputs are missing in `rows`."""
        signals = self.signals.copy()
        signals[rows, self.p :] = np.nan
        return replace(self, signals=signals)

    def delay_inputs(self, delays: Indices, skipped_rows: int | None = None) -> Dataset:
        """Return a copy with delayed inputs, without each run's first `skipped_rows` (by default the longest delay)."""
        skipped_rows = int(delays.max(initial=0)) if skipped_rows is None else skipped_rows
        if not skipped_rows:
            return self
        lengths = self.run_stops - self.run_starts - skipped_rows
        kept = self._find_kept_rows(skipped_rows)
        signals = np.hstack([shift_inputs(self.u, delays), self.y])[kept]
        run_starts = (np.cumsum(lengths.clip(0)) - lengths)[lengths > 0]
        return replace(self, signals=signals, run_starts=run_starts)

    def expand_rows(self, values: Array, delays: Indices) -> Array:
        """Return `values`, given for the rows of `delay_inputs(delays)`, for this dataset's rows; 0 elsewhere."""
        expanded = np.zeros((len(self), *values.shape[1:]), dtype=values.dtype)
        expanded[self._find_kept_rows(int(delays.max(initial=0)))] = values
        return expanded

    def _find_kept_rows(self, skipped_rows: int) -> Mask:
        return ~fill_ranges(len(self), self.run_starts, np.minimum(self.run_starts + skipped_rows, self.run_stops))

    def take_head(self, row_count: int) -> Dataset:
        return replace(self, signals=self.signals[:row_count], run_starts=self.run_starts[self.run_starts < row_count])

    def as_time_series(self, y: Array) -> Dataset:
        """Return the same runs with outputs `y` (N, m) and no inputs."""
        p = self.p
        return Dataset(
            y, 0, self.run_starts, self.names[p:], self.origin[p:], self.spans_zero[p:], np.zeros(0),
            self.change_counts[p:], self.redundancy,
        )  # fmt: skip


@dataclass(frozen=True, eq=False)
class ChannelTransform:
    """Relates the d user channels, inputs first, to the k channels of a `Dataset`."""

    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    dt: float | None
    mean: Array  # (d,)
    scale: Array  # (d,)
    kept: Indices  # (k,): the user channel behind each dataset channel
    to_user: Array  # (d, k): gives every user channel, less its mean
    notes: tuple[str, ...]

    @cached_property
    def from_user(self) -> Array:
        """(k, d): gives the dataset's channels from the user's, less their means."""
        return np.asarray(np.eye(len(self.mean))[self.kept] / self.scale[self.kept, None])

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


def make_identity_transform(dataset: Dataset) -> ChannelTransform:
    """Return the transform to a user who has the dataset's own channels and units, under default names."""
    d = dataset.signals.shape[1]
    names = make_default_names("u", dataset.p), make_default_names("y", dataset.m)
    return ChannelTransform(*names, None, np.zeros(d), np.ones(d), np.arange(d), np.eye(d), ())
