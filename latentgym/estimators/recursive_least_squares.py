"""The classical online baseline: an ARX model by recursive least squares."""

from math import ceil, log
from typing import Self

import numpy as np

from latentgym.core.linalg import compute_triangular_factor, solve_upper
from latentgym.core.recursion import view_windows
from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.base import Estimator, accept_runs
from latentgym.estimators.tracker import ModelTracker
from latentgym.identification import FitOptions, prepare_data, select_structure
from latentgym.online.learner import filter_history
from latentgym.statespace.model import InnovationModel

REDESIGN_GROWTH = 0.1  # of the effective sample count, after which the tracker has a new model for its controller


class RecursiveLeastSquares(Estimator):
    """For complete data about zero, without feedthrough. `predict` updates the weights at every sample.

    The history is AICc's on the training data, scaled to a run of `planned_steps`: the best grows with ln T.
    """

    is_adaptive = True

    def __init__(self, planned_steps: int, forgetting: float = 1.0) -> None:
        self.planned_steps, self.forgetting = planned_steps, forgetting

    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        (run,) = as_runs(data)
        prepared = prepare_data([run], FitOptions(feedthrough=False, delays=0))
        history = select_structure(prepared.dataset, prepared.constraints.feedthrough).history
        typical_steps = min((len(run) * self.planned_steps) ** 0.5, 2 / max(1 - self.forgetting, 1e-12))
        self.history_ = ceil(history * max(log(typical_steps) / log(len(run)), 1))
        rows = self.stack_windows(run.u, run.y)[self.history_ :]
        self.factor_, self.sample_count_, self.input_std_ = (
            compute_triangular_factor(rows),
            len(rows),
            run.u.std(axis=0),
        )
        self.model_ = self.make_model(self.factor_, len(rows))
        return self

    def online(self) -> LeastSquaresTracker:
        return LeastSquaresTracker(self)

    @accept_runs
    def predict(self, data: Trajectory) -> Array:
        rows, errors = self.stack_windows(data.u, data.y)[self.history_ :], np.zeros(data.y.shape)
        _rotate_rows(np.array(self.factor_, order="C"), rows, self.forgetting, errors[self.history_ :])
        errors[: self.history_] = (data.y - self.model_.predict(data))[: self.history_]
        return np.asarray(data.y - errors)

    def stack_windows(self, u: Array, y: Array) -> Array:
        """Return the rows (the last samples, oldest first; y[t])."""
        signals = np.pad(np.hstack([u, y]), ((self.history_, 0), (0, 0)))
        return np.hstack([view_windows(signals, self.history_)[:-1], y])

    def make_model(self, factor: Array, count: float) -> InnovationModel:
        """Return the observer form, in which block k of the state is what the past adds to y[t + k]."""
        p = len(self.input_std_)
        m = (len(factor) - p * self.history_) // (self.history_ + 1)
        weights = solve_upper(factor[:-m, :-m], factor[:-m, -m:]).reshape(self.history_, p + m, m)[::-1]
        B, K = np.split(weights.mT.reshape(-1, p + m), [p], axis=1)
        C, covariance = np.eye(m, len(K)), factor[-m:, -m:].T @ factor[-m:, -m:] / count
        return InnovationModel(np.eye(len(K), k=m) + K @ C, B, C, None, K, covariance, input_std=self.input_std_)


class LeastSquaresTracker(ModelTracker):
    """Has what a controller needs of an `AdaptiveTracker`. Its models have no uncertainty, so each is adopted."""

    count_since_alarm = None

    def __init__(self, estimator: RecursiveLeastSquares) -> None:
        self._estimator = estimator
        super().__init__(estimator.model_)

    def reset(self) -> Array:
        self._factor, self.sample_count = np.array(self._estimator.factor_, order="C"), self._estimator.sample_count_
        self._samples: list[Array] = []
        self._set_model(self._estimator.model_)
        return super().reset()

    def estimate_model(self) -> tuple[InnovationModel, None]:
        return self.model, None

    def _end_sample(self, input_std: Array | None) -> bool:
        estimator, history = self._estimator, self._estimator.history_
        self._samples.append(self._previous[self._u.start : self._y.stop].copy())
        if (count := len(self._samples) - history) < REDESIGN_GROWTH * self.sample_count:
            return False
        u, y = np.split(np.array(self._samples), self._shapes[0], axis=1)
        _rotate_rows(
            self._factor, estimator.stack_windows(u, y)[history:], estimator.forgetting, np.empty(y[history:].shape)
        )
        self.sample_count = round(self.sample_count * estimator.forgetting**count + count)
        self._set_model(estimator.make_model(self._factor, self.sample_count))
        self._signal[self._x], self._samples = filter_history(self.model, u, y).final_state, self._samples[-history:]
        return True


@compile_kernel
def _rotate_rows(factor: Array, rows: Array, forgetting: float, errors: Array) -> None:
    """Add each row to the triangular `factor` by Givens rotations, which also give its error before the update."""
    width, m, decay = len(factor), errors.shape[1], np.sqrt(forgetting)
    for t in range(len(rows)):
        row, conversion = rows[t], 1.0
        for i in range(width):
            if i == width - m:
                for j in range(m):
                    errors[t, j] = row[i + j] / conversion
            norm = np.hypot(decay * factor[i, i], row[i]) + 1e-300
            cosine, sine = decay * factor[i, i] / norm, row[i] / norm
            conversion *= cosine
            for j in range(i, width):
                entry = decay * factor[i, j]
                factor[i, j], row[j] = cosine * entry + sine * row[j], cosine * row[j] - sine * entry
