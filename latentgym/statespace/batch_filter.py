"""The filter update for many streams at once, and the filter of many recorded runs."""

from collections.abc import Iterable

import numpy as np

from latentgym.core.recursion import propagate_ranges
from latentgym.core.validation import Array, Indices, Mask
from latentgym.data.channels import reorder_channels
from latentgym.data.trajectory import Trajectory
from latentgym.statespace.filtering import compute_drive
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.square_root_filter import ExcessCovariance

MIN_RUN_COUNT = 16  # fewer are quicker one by one

# Which streams depart from the steady gain, and their K[t] - K: one (n, m) for all of them, or (streams, n, m).
type GainChange = tuple[int | slice | Indices, Array]


class BatchFilter:
    """One update of the filter of a model without dead time. Each array has one row per stream.

    ```text
    error[t] = y[t] - y_offset - C x[t]                          known before u[t] is chosen
    e[t]     = error[t] - D u[t]                                 0 where y[t] is missing
    x[t+1]   = A x[t] + B u[t] + K e[t] + drift + (K[t] - K) e[t]
    ```

    Here u is the deviation from `u_offset`.
    """

    def __init__(self, model: InnovationModel) -> None:
        self._model = model
        self._transition = np.hstack([model.A, model.B, model.K]).T.copy()
        self._has_feedthrough = model.D.any()
        self._has_drift = model.drift.any()
        self._has_y_offset = model.y_offset.any()

    def plan_gain_changes(self, excess: ExcessCovariance, length: int) -> Array:
        """Advance `excess` over `length` complete samples, and return `K[t] - K` (steps, n, m) until it is zero."""
        model = self._model
        gains = model.filter_matrices.planner.plan_gains(excess, np.zeros((length, len(model.C))))
        # Without gaps, the entries after the steady one belong to the first samples, in order.
        return np.asarray(gains.matrices[1:, : model.order] - model.K)

    def compute_output_errors(self, states: Array, y: Array) -> Array:
        """Return `error[t]` (streams, m), which is NaN where `y` is."""
        errors: Array = y - states @ self._model.C.T
        if self._has_y_offset:
            errors -= self._model.y_offset
        return errors

    def advance_states(
        self, states: Array, u: Array, errors: Array, gain_changes: Iterable[GainChange], missing: Mask | None = None
    ) -> Array:
        """Return the next states (streams, n).

        Args:
            states: (streams, n).
            u: (streams, p) the input deviations.
            errors: (streams, m) from `compute_output_errors`, with 0 where `missing`.
            gain_changes: for the streams that are not at the steady gain.
            missing: (streams, m); by default, no output is.
        """
        innovations = errors
        if self._has_feedthrough:
            innovations = errors - u @ self._model.D.T
            if missing is not None:
                innovations[missing] = 0.0
        next_states: Array = np.concatenate((states, u, innovations), axis=1) @ self._transition
        if self._has_drift:
            next_states += self._model.drift
        for streams, change in gain_changes:
            if change.ndim == 2:
                next_states[streams] += innovations[streams] @ change.T
            else:
                next_states[streams] += np.matvec(change, innovations[streams])
        return next_states


def filter_runs(model: InnovationModel, runs: list[Trajectory], predict: bool) -> list[Array]:
    """Return `model.predict` or `model.estimate` of each run. All have the same channels.

    Complete runs share the gains after the start, so many of them are filtered together.
    """
    if len(runs) >= MIN_RUN_COUNT and model.core is model:
        u = reorder_channels(np.concatenate([run.u for run in runs]), runs[0].input_names, model.input_names, "input")
        y = reorder_channels(
            np.concatenate([run.y for run in runs]), runs[0].output_names, model.output_names, "output"
        )
        is_complete = np.isfinite(np.vdot(u, u) + np.vdot(y, y))
        if is_complete:
            if model.u_offset.any():
                u = u - model.u_offset
            stops = np.cumsum([len(run.y) for run in runs])
            starts = np.append(0, stops[:-1])
            states = _filter_concatenated_runs(model, u, y, starts, stops)
            result = model.compute_outputs(states, u) if predict else states
            return [result[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    return [model.predict(run) if predict else model.estimate(run) for run in runs]


def _filter_concatenated_runs(model: InnovationModel, u: Array, y: Array, starts: Indices, stops: Indices) -> Array:
    """Return the states (T, n) of the runs in rows `starts` to `stops` of the deviations `u` and the outputs `y`."""
    _, steady, planner = model.filter_matrices
    batch = BatchFilter(model)
    # Each row holds the drive of the steady recursion until its state replaces that.
    states = compute_drive(steady, u, y, out=np.empty((len(y), model.order)))
    rows = starts
    current = np.tile(model.initial_mean, (len(rows), 1))
    for change in batch.plan_gain_changes(planner.start.copy(), int((stops - starts).max())):
        is_running = rows < stops
        if not is_running.all():
            rows = rows[is_running]
            stops = stops[is_running]
            current = current[is_running]
        states[rows] = current
        errors = batch.compute_output_errors(current, y.take(rows, axis=0))
        current = batch.advance_states(current, u.take(rows, axis=0), errors, [(slice(None), change)])
        rows = rows + 1
    propagate_ranges(np.array(steady.F, order="C"), states, rows, stops, current)
    return states
