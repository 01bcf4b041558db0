"""Held-out scores on the tail of a record."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.statespace.model import InnovationModel

START_ROWS = 20  # of each run, or at most half of it: they set a simulation's initial state, and are never scored


def compute_fit_percent(y: Array, estimate: Array) -> Array:
    """Return 100 (1 - |y - estimate| / |y - mean y|) per output (m,), over the samples where y is known."""
    fits = np.full(y.shape[1], np.nan)
    for channel, observed in enumerate(~np.isnan(y).T):
        known = y[observed, channel]
        if len(known) and np.ptp(known) > 0:
            with np.errstate(over="ignore", invalid="ignore"):
                error = np.linalg.norm(known - estimate[observed, channel])
            fits[channel] = 100 * (1 - error / np.linalg.norm(known - known.mean())) if np.isfinite(error) else -np.inf
    return fits


def compute_known_mean(values: Array) -> float:
    """Return the mean of the entries that are not NaN."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


def count_start_rows(run: Trajectory) -> int:
    """Return the number of leading rows that set the initial state of a simulation."""
    return max(min(START_ROWS, len(run) // 2), 1)


def simulate_run(model: InnovationModel, run: Trajectory) -> Array:
    """Return the free run (T, m), with its initial state estimated from the run's start rows."""
    u, y = model.select_signals(run)
    with np.errstate(over="ignore", invalid="ignore"):
        return model.simulate(u, y[: count_start_rows(run)])


class HoldoutSplit:
    """The last `holdout` of the samples, in the order of the runs, against the rest. At 1, all are held out.

    Attributes:
        training_count: the number of samples that are not held out.
        head: those samples, as runs.
        scored_runs: each run that has scored rows, with the index of the first.
        tail: the scored rows, concatenated.
    """

    def __init__(self, data: Trajectory | list[Trajectory], holdout: float) -> None:
        runs = as_runs(data)
        lengths = np.array([len(run) for run in runs])
        self.training_count = int(lengths.sum() * (1 - holdout) + 1e-9)
        cuts = (self.training_count - np.cumsum(lengths) + lengths).clip(0, lengths)
        self.head = [run[:cut] for run, cut in zip(runs, cuts, strict=True) if cut]
        first_rows = [max(int(cut), count_start_rows(run)) for run, cut in zip(runs, cuts, strict=True)]
        self.scored_runs = [(run, first) for run, first in zip(runs, first_rows, strict=True) if first < len(run)]
        if not self.scored_runs or (holdout < 1 and not self.head):
            raise ValueError(f"Too little data: {lengths.sum()} sample(s) cannot be split for scoring.")
        u = self.stack_tail(lambda run: run.u)
        y = self.stack_tail(lambda run: run.y)
        self.tail = replace(runs[0], u=u, y=y, x=None)

    def stack_tail(self, compute_signal: Callable[[Trajectory], Array]) -> Array:
        """Return `compute_signal(run)` of each whole run, reduced to the scored rows."""
        return np.vstack([compute_signal(run)[first:] for run, first in self.scored_runs])

    def compute_fit(self, compute_outputs: Callable[[Trajectory], Array]) -> float:
        """Return the fit in percent, averaged over the outputs."""
        return compute_known_mean(compute_fit_percent(self.tail.y, self.stack_tail(compute_outputs)))
