"""The floor that fits nothing."""

from typing import Self

import numpy as np

from latentgym.core.limits import MAX_HISTORY
from latentgym.core.validation import Array, as_count
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.base import Estimator, accept_runs
from latentgym.estimators.two_layer.tracker import WindowTracker
from latentgym.statespace.window_filter import WindowFilter


class RawHistory(Estimator):
    """Its state is the last `samples` rows of (u, y), and it predicts that the last output repeats.

    That window contains the Kalman state, so it wins on forward scores alone; `reverse_r2` exposes it.
    """

    saved = ("filter_",)

    def __init__(self, samples: int = 20) -> None:
        self.samples = samples

    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        run = as_runs(data)[0]
        p, m = run.u.shape[1], run.y.shape[1]
        size = as_count(self.samples, "samples", maximum=MAX_HISTORY) * (p + m)
        readout, delays = np.eye(m, size + p + 1, size - m), np.zeros(p, dtype=np.int64)
        self.filter_ = WindowFilter(np.eye(size), np.zeros(p + m), readout, np.eye(m), delays, np.zeros(p), np.ones(p))
        return self

    def online(self) -> WindowTracker:
        self.require_fit("filter_")
        return WindowTracker(self.filter_)

    @accept_runs
    def estimate(self, data: Trajectory) -> Array:
        self.require_fit("filter_")
        return self.filter_.run_network(data.u, data.y)[0]

    @accept_runs
    def predict(self, data: Trajectory) -> Array:
        return self.filter_.compute_outputs(self.estimate(data), np.zeros(data.u.shape))
