"""Running filters for many streams at once."""

import numpy as np

from latentgym.core.validation import Array, Mask
from latentgym.estimators.base import Estimator
from latentgym.estimators.state_space import StateSpaceEstimator
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.square_root_filter import ExcessCovariance, Gains

MAX_START_STEPS = 2000  # of the shared table of start-up gains; a stream that outlasts it plans its own


class TrackerList:
    """One tracker per stream, for any estimator. Each array has a row per stream."""

    def __init__(self, estimator: Estimator, count: int, start: Array) -> None:
        self._trackers, self._start = [estimator.online() for _ in range(count)], start
        self.states = np.tile(start, (count, 1))

    def reset(self, mask: Mask) -> None:
        for index in np.flatnonzero(mask):
            self._trackers[index].restart()
        self.states[mask] = self._start

    def advance(self, u: Array) -> None:
        self.states = np.array([tracker.advance(row) for tracker, row in zip(self._trackers, u, strict=True)])

    def observe(self, y: Array, mask: Mask) -> Array:
        """Give the streams in `mask` their measurement, and return their innovations; 0 for the others."""
        innovations = np.zeros(y.shape)
        for index in np.flatnonzero(mask):
            innovations[index] = self._trackers[index].observe(y[index])
        return innovations


class ModelBatch:
    """`TrackerList` for a model without dead time, as one product per step.

    Streams share the start-up gains by their age. One that misses a sample plans its own until it is steady again.
    """

    def __init__(self, model: InnovationModel, count: int) -> None:
        self._model, self._planner, m = model, model.filter_matrices.planner, len(model.C)
        excess = self._planner.start.copy()
        gains = self._plan(excess, np.zeros((MAX_START_STEPS, m)))
        self._start_gains = gains.matrices[gains.indices[: np.count_nonzero(gains.indices)], : model.order] - model.K
        self._outlasts_table = not excess.is_zero
        self._transition = np.hstack([model.A, model.B, model.K]).T.copy()
        self._constant = model.drift - model.B @ model.u_offset
        self._excesses: dict[int, ExcessCovariance] = {}
        self._ages, self._innovations = np.zeros(count, dtype=np.int64), np.zeros((count, m))
        self._missing, self.states = np.zeros((count, m), dtype=bool), np.tile(model.initial_mean, (count, 1))

    def reset(self, mask: Mask) -> None:
        self.states[mask], self._ages[mask] = self._model.initial_mean, 0
        self._excesses = {index: excess for index, excess in self._excesses.items() if not mask[index]}

    def advance(self, u: Array) -> None:
        model, innovations, ages, table = self._model, self._innovations, self._ages, self._start_gains
        if model.D.any():
            innovations = innovations - ((u - model.u_offset) @ model.D.T) * ~self._missing
        states = np.concatenate((self.states, u, innovations), axis=1) @ self._transition
        if self._constant.any():
            states += self._constant
        joining = np.flatnonzero(self._missing) // len(model.C)
        for index in {
            *joining.tolist(),
            *np.flatnonzero((ages == len(table)) & self._outlasts_table).tolist(),
        } - self._excesses.keys():
            excess = self._excesses[index] = self._planner.start.copy()
            self._plan(excess, np.zeros((min(ages[index], len(table)), len(model.C))))
            excess.counts[:2] *= ages[index] <= len(table)
            ages[index] = len(table) + 1
        young = np.flatnonzero(ages < len(table))
        states[young] += np.matvec(table[ages[young]], innovations[young])
        for index, excess in self._excesses.items():
            gain = self._plan(excess, np.where(self._missing[index], np.nan, 0.0)[None]).matrices[-1, : model.order]
            states[index] += (gain - model.K) @ innovations[index]
        self._excesses = {index: excess for index, excess in self._excesses.items() if not excess.is_zero}
        self.states, self._ages = states, ages + 1

    def observe(self, y: Array, mask: Mask) -> Array:
        innovations, missing = y - self.states @ self._model.C.T, np.isnan(y)
        if self._model.y_offset.any():
            innovations -= self._model.y_offset
        innovations[missing] = 0.0
        if mask.all():
            self._innovations, self._missing = innovations, missing
        else:
            self._innovations[mask], self._missing[mask] = innovations[mask], missing[mask]
        return np.asarray(innovations)

    def _plan(self, excess: ExcessCovariance, y: Array) -> Gains:
        return self._planner.plan_gains(excess, y, np.zeros((0, self._model.D.shape[1])), np.zeros(len(y), dtype=bool))


def make_batch_tracker(estimator: Estimator, count: int, start: Array) -> TrackerList | ModelBatch:
    is_plain = isinstance(estimator, StateSpaceEstimator) and type(estimator).online.__module__.startswith("latentgym.")
    if is_plain and not estimator.is_adaptive and not estimator.model_.taps.lags.any():
        return ModelBatch(estimator.model_, count)
    return TrackerList(estimator, count, start)
