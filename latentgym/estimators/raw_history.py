"""A baseline that learns nothing from the data."""

from typing import Self, override

import numpy as np

from latentgym.core.limits import MAX_HISTORY
from latentgym.core.validation import Array, as_count
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.base import Estimator, accept_runs
from latentgym.estimators.two_layer.tracker import WindowTracker
from latentgym.statespace.window_filter import WindowFilter


class RawHistory(Estimator):
    """Baseline whose state is the last `samples` rows of (u, y), and whose prediction is the last output.

    The Kalman state is a linear function of that window, so its forward probe scores are high. Its `reverse_r2` is low,
    because most of the window is not a function of the state.

    Args:
        samples: the number of rows in the state.
    """

    saved = ("filter_",)

    def __init__(self, samples: int = 20) -> None:
        self.samples = samples

    @override
    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        run = as_runs(data)[0]
        p = run.u.shape[1]
        m = run.y.shape[1]
        state_size = as_count(self.samples, "samples", maximum=MAX_HISTORY) * (p + m)
        self.filter_ = WindowFilter(
            encoder=np.eye(state_size),
            center=np.zeros(p + m),
            readout=np.eye(m, state_size + p + 1, k=state_size - m),  # selects the last m entries of the state
            innovation_cov=np.eye(m),
            input_delays=np.zeros(p, dtype=np.int64),
            input_std=np.zeros(p),
            input_correlation=np.ones(p),
        )
        return self

    @override
    def online(self) -> WindowTracker:
        self.require_fit("filter_")
        return WindowTracker(self.filter_)

    @override
    @accept_runs
    def estimate(self, data: Trajectory) -> Array:
        self.require_fit("filter_")
        return self.filter_.run_network(data.u, data.y)[0]

    @override
    @accept_runs
    def predict(self, data: Trajectory) -> Array:
        return self.filter_.compute_outputs(self.estimate(data), np.zeros(data.u.shape))
