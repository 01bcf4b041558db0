"""The standardised samples on which a network is trained and scored."""

from typing import NamedTuple

import numpy as np

from latentgym.core.validation import Array, Indices, Mask
from latentgym.data.trajectory import Trajectory
from latentgym.statespace.delays import Taps
from latentgym.statespace.missing_inputs import impute_inputs

MAX_WARM_UP_ROWS = 20
BLOCK_COUNT = 8


class Record(NamedTuple):
    """Runs, one after the other.

    Attributes:
        u: (T, p) the signals at the taps, without gaps.
        y: (T, m), with NaN for a gap.
        is_start: (T,) the first row of each run.
    """

    u: Array
    y: Array
    is_start: Mask

    @property
    def ages(self) -> Indices:
        """(T,): each row's index within its run."""
        rows = np.arange(len(self.y))
        return np.asarray(rows - np.maximum.accumulate(np.where(self.is_start, rows, 0)))

    @property
    def warm_up_rows(self) -> int:
        """The rows in which a filter finds the state. They are not scored."""
        mean_length = len(self.y) / np.count_nonzero(self.is_start)
        return int(np.clip(mean_length // 16, 3, MAX_WARM_UP_ROWS))

    @property
    def width(self) -> int:
        """The number of signals, p + m."""
        return int(self.u.shape[1] + self.y.shape[1])

    def list_runs(self) -> list[Trajectory]:
        """Return each run on its own."""
        starts = np.flatnonzero(self.is_start)[1:]
        return list(map(Trajectory, np.split(self.u, starts), np.split(self.y, starts), strict=True))

    def take_blocks(self, row_count: int) -> Record:
        """Return at most `row_count` rows, in a few evenly spaced blocks."""
        if len(self.y) <= row_count:
            return self
        return self.take_rows(np.arange(len(self.y)) % -(-len(self.y) // BLOCK_COUNT) < row_count // BLOCK_COUNT)

    def take_rows(self, is_kept: Mask) -> Record:
        """Return the rows `is_kept` (T,). A row that follows a dropped one starts a run."""
        is_start = self.is_start | ~np.append(False, is_kept[:-1])
        return Record(self.u[is_kept], self.y[is_kept], is_start[is_kept])


class Scaling(NamedTuple):
    """Relates the user's signals to a network's.

    Attributes:
        means: (p + m,) of the inputs and the outputs.
        scales: (p + m,) their standard deviations.
        taps: the delayed inputs that the network reads.
    """

    means: Array
    scales: Array
    taps: Taps

    @property
    def output_scales(self) -> Array:
        """The last m `scales`."""
        return self.scales[self.taps.input_count :]

    def expand_to_taps(self) -> tuple[Array, Array]:
        """Return `means` and `scales` with an entry for each tap in place of each input."""
        channels = np.append(self.taps.channels, np.arange(self.taps.input_count, len(self.means)))
        return self.means[channels], self.scales[channels]

    def standardize_inputs(self, u: Array) -> Array:
        """Return the user's inputs `u` (..., p) in the network's units."""
        p = self.taps.input_count
        return np.asarray((u - self.means[:p]) / self.scales[:p])

    def read_taps(self, u: Array, taps: Taps, *, is_at_rest: bool = False) -> Array:
        """Return the standardised signals (T, k) at `taps`, with each gap in `u` (T, p) held.

        Before the first row, the inputs are at their means or, if `is_at_rest`, at their first values.
        """
        p = u.shape[1]
        inputs = impute_inputs(self.standardize_inputs(u), np.zeros(p), np.ones(p))[0]
        signals = taps.read_signals(inputs, inputs[0] if is_at_rest else 0.0) if len(taps.lags) else inputs[:, :0]
        return np.ascontiguousarray(signals)

    def make_record(self, u: Array, y: Array, *, is_at_rest: bool = False) -> Record:
        """Return one run, from the user's `u` (T, p) and `y` (T, m). See `read_taps` for `is_at_rest`."""
        outputs = np.ascontiguousarray((y - self.means[u.shape[1] :]) / self.output_scales)
        return Record(self.read_taps(u, self.taps, is_at_rest=is_at_rest), outputs, np.arange(len(y)) == 0)

    def restore_outputs(self, outputs: Array) -> Array:
        """Return standardised `outputs` (..., m) in the user's units."""
        return np.asarray(outputs * self.output_scales + self.means[self.taps.input_count :])
