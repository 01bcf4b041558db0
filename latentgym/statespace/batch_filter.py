"""Filters many complete runs at once. They share the gains after the start, so those are planned only once."""

import numpy as np

from latentgym.core.recursion import propagate_ranges
from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory
from latentgym.statespace.filtering import compute_drive
from latentgym.statespace.model import InnovationModel

MIN_RUN_COUNT = 16  # fewer are quicker one by one


def filter_runs(model: InnovationModel, runs: list[Trajectory], predict: bool) -> list[Array]:
    """Return `model.predict` or `model.estimate` of each run. All have the same channels."""
    if len(runs) >= MIN_RUN_COUNT and model.core is model:
        signals = (np.concatenate([getattr(run, name) for run in runs]) for name in "uy")
        whole = object.__new__(Trajectory)  # its parts are valid already
        vars(whole).update(vars(runs[0]), **dict(zip("uy", signals, strict=True)))
        u, y = model.select_signals(whole)
        if np.isfinite(np.vdot(u, u) + np.vdot(y, y)):
            stops, u = np.cumsum([len(run.y) for run in runs]), u - model.u_offset if model.u_offset.any() else u
            states = _filter_stacked(model, u, y, stops)
            rows, limits = model.compute_outputs(states, u) if predict else states, stops.tolist()
            return [rows[start:stop] for start, stop in zip([0, *limits], limits, strict=False)]
    return [model.predict(run) if predict else model.estimate(run) for run in runs]


def _filter_stacked(model: InnovationModel, u: Array, y: Array, stops: Array) -> Array:
    steady, planner = model.filter_matrices.steady, model.filter_matrices.planner
    rows, states = np.append(0, stops[:-1]), compute_drive(steady, u, y, out=np.empty((len(y), model.order)))
    length = int((stops - rows).max())
    gains = planner.plan_gains(planner.start.copy(), y[:length], u[:0], np.zeros(length, dtype=bool))
    current = np.tile(model.initial_mean, (len(rows), 1))
    for gain in gains.matrices[gains.indices[gains.indices > 0], : model.order]:
        if not (is_running := rows < stops).all():
            rows, stops, current = rows[is_running], stops[is_running], current[is_running]
        innovations = y.take(rows, axis=0) - model.compute_outputs(current, u.take(rows, axis=0))
        following = current @ steady.F.T + states.take(rows, axis=0) + innovations @ (gain - model.K).T
        states[rows], current, rows = current, following, rows + 1
    propagate_ranges(np.array(steady.F, order="C"), states, rows, stops, current)
    return states
