"""Running filters for many streams at once."""

import numpy as np

from latentgym.core.validation import Array, Mask
from latentgym.estimators.base import Estimator
from latentgym.estimators.state_space import StateSpaceEstimator
from latentgym.statespace.batch_filter import BatchFilter, GainChange
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.square_root_filter import ExcessCovariance

MAX_START_STEPS = 2000  # of the shared table of start-up gains; a stream that outlasts it plans its own


class TrackerList:
    """One tracker per stream, for any estimator. Each array has a row per stream.

    Attributes:
        states: (streams, n) the predicted states.
    """

    def __init__(self, estimator: Estimator, stream_count: int, start: Array) -> None:
        self._trackers = [estimator.online() for _ in range(stream_count)]
        self._start = start
        self.states = np.tile(start, (stream_count, 1))

    def reset(self, mask: Mask) -> None:
        """Restart the streams in `mask`."""
        for index in np.flatnonzero(mask):
            self._trackers[index].restart()
        self.states[mask] = self._start

    def observe(self, y: Array, mask: Mask) -> Array:
        """Give the streams in `mask` their measurement, and return their innovations; 0 for the others."""
        innovations = np.zeros(y.shape)
        for index in np.flatnonzero(mask):
            innovations[index] = self._trackers[index].observe(y[index])
        return innovations

    def advance(self, u: Array) -> None:
        """Advance every stream by one sample, under the inputs `u` (streams, p)."""
        self.states = np.array([tracker.advance(row) for tracker, row in zip(self._trackers, u, strict=True)])


class ModelBatch:
    """`TrackerList` for a model without dead time, as one `BatchFilter` update per step.

    Streams share the start-up gains by their age. One that misses a sample plans its own until it is steady again.

    Attributes:
        states: (streams, n) the predicted states.
    """

    def __init__(self, model: InnovationModel, stream_count: int) -> None:
        self._model = model
        self._filter = BatchFilter(model)
        self._planner = model.filter_matrices.planner
        self._has_u_offset = model.u_offset.any()
        excess = self._planner.start.copy()
        self._start_changes = self._filter.plan_gain_changes(excess, MAX_START_STEPS)
        self._is_table_truncated = not excess.is_zero
        self._own_excesses: dict[int, ExcessCovariance] = {}  # of the streams that plan their own gains
        self._ages = np.zeros(stream_count, dtype=np.int64)  # the index into `_start_changes`, or past its end
        self._errors = np.zeros((stream_count, len(model.C)))
        self._missing = np.zeros(self._errors.shape, dtype=bool)
        self.states = np.tile(model.initial_mean, (stream_count, 1))

    def reset(self, mask: Mask) -> None:
        """Restart the streams in `mask`."""
        self.states[mask] = self._model.initial_mean
        self._ages[mask] = 0
        self._own_excesses = {index: excess for index, excess in self._own_excesses.items() if not mask[index]}

    def observe(self, y: Array, mask: Mask) -> Array:
        """Give the streams in `mask` their measurement, and return the innovations of all, before feedthrough."""
        missing = np.isnan(y)
        errors = self._filter.compute_output_errors(self.states, y)
        errors[missing] = 0.0
        if mask.all():
            self._errors = errors
            self._missing = missing
        else:
            self._errors[mask] = errors[mask]
            self._missing[mask] = missing[mask]
        return errors

    def advance(self, u: Array) -> None:
        """Advance every stream by one sample, under the inputs `u` (streams, p)."""
        self._detach_streams()
        gain_changes = self._plan_own_gains()
        starting = np.flatnonzero(self._ages < len(self._start_changes))
        if len(starting):
            gain_changes.append((starting, self._start_changes[self._ages[starting]]))
        deviations = u - self._model.u_offset if self._has_u_offset else u
        self.states = self._filter.advance_states(self.states, deviations, self._errors, gain_changes, self._missing)
        self._ages += 1

    def _detach_streams(self) -> None:
        """Give its own excess covariance to each stream that has a gap, or is not steady at the end of the table."""
        table_length = len(self._start_changes)
        streams = set((np.flatnonzero(self._missing) // len(self._model.C)).tolist())
        if self._is_table_truncated:
            streams.update(np.flatnonzero(self._ages == table_length).tolist())
        for index in streams - self._own_excesses.keys():
            age = self._ages[index]
            excess = self._planner.start.copy()
            self._planner.plan_gains(excess, np.zeros((min(age, table_length), len(self._model.C))))
            if age > table_length:
                excess.clear()
            self._own_excesses[index] = excess
            self._ages[index] = table_length + 1

    def _plan_own_gains(self) -> list[GainChange]:
        """Return this sample's gain for each stream that plans its own, and drop those that are then steady."""
        model = self._model
        changes: list[GainChange] = []
        for index, excess in self._own_excesses.items():
            gap_pattern = np.where(self._missing[index], np.nan, 0.0)
            gain = self._planner.plan_gains(excess, gap_pattern[None]).matrices[-1, : model.order]
            changes.append((index, gain - model.K))
        self._own_excesses = {index: excess for index, excess in self._own_excesses.items() if not excess.is_zero}
        return changes


def make_batch_tracker(estimator: Estimator, stream_count: int, start: Array) -> TrackerList | ModelBatch:
    """Return a `ModelBatch` where it equals the estimator's own trackers, and otherwise a list of those."""
    has_builtin_tracker = type(estimator).online.__module__.startswith("latentgym.")
    is_fixed_model = isinstance(estimator, StateSpaceEstimator) and has_builtin_tracker and not estimator.is_adaptive
    if is_fixed_model and not estimator.model_.taps.lags.any():
        return ModelBatch(estimator.model_, stream_count)
    return TrackerList(estimator, stream_count, start)
