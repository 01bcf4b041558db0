"""The classical online baseline: an ARX model by recursive least squares."""

from math import ceil, log
from typing import Self, override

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
    """An ARX model for complete data about zero, without feedthrough. `predict` updates the weights at every sample.

    Args:
        planned_steps: The length of the run to come. The history is that of AICc on the training data, scaled to this
            length, as the best history grows with its logarithm.
        forgetting: The factor on the weight of all earlier samples, at each sample.

    Attributes:
        history_: The number of past samples in the regression.
        factor_: The triangular factor of the training rows; see `stack_windows`.
        sample_count_: The number of those rows.
        input_std_: The standard deviation (p,) of each training input.
        model_: The least-squares model of the training data.
    """

    is_adaptive = True

    def __init__(self, planned_steps: int, forgetting: float = 1.0) -> None:
        self.planned_steps = planned_steps
        self.forgetting = forgetting

    @override
    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        (run,) = as_runs(data)
        self.history_ = self._choose_history(run)
        rows = self.stack_windows(run.u, run.y)[self.history_ :]
        self.factor_ = compute_triangular_factor(rows)
        self.sample_count_ = len(rows)
        self.input_std_ = run.u.std(axis=0)
        self.model_ = self.make_model(self.factor_, len(rows))
        return self

    @override
    def online(self) -> LeastSquaresTracker:
        return LeastSquaresTracker(self)

    @override
    @accept_runs
    def predict(self, data: Trajectory) -> Array:
        factor = np.array(self.factor_, order="C")
        errors = np.zeros(data.y.shape)
        rows = self.stack_windows(data.u, data.y)[self.history_ :]
        update_factor(factor, rows, self.forgetting, errors[self.history_ :])
        # The first samples have no complete window, so the training model's filter predicts them.
        errors[: self.history_] = (data.y - self.model_.predict(data))[: self.history_]
        return np.asarray(data.y - errors)

    def stack_windows(self, u: Array, y: Array) -> Array:
        """Return a row for each t: `history_` earlier samples of (u, y), oldest first and zero-padded; then `y[t]`."""
        padded = np.pad(np.hstack([u, y]), ((self.history_, 0), (0, 0)))
        past = view_windows(padded, self.history_)[:-1]
        return np.hstack([past, y])

    def make_model(self, factor: Array, sample_count: float) -> InnovationModel:
        """Return the observer form, in which block k of the state is the past's contribution to `y[t + k]`."""
        p = len(self.input_std_)
        m = (len(factor) - p * self.history_) // (self.history_ + 1)
        weights = solve_upper(factor[:-m, :-m], factor[:-m, -m:])
        weights_by_lag = weights.reshape(self.history_, p + m, m)[::-1]
        B, K = np.split(weights_by_lag.mT.reshape(-1, p + m), [p], axis=1)
        C = np.eye(m, len(K))
        A = np.eye(len(K), k=m) + K @ C
        residual_root = factor[-m:, -m:]
        covariance = residual_root.T @ residual_root / sample_count
        return InnovationModel(A, B, C, None, K, covariance, input_std=self.input_std_)

    def _choose_history(self, run: Trajectory) -> int:
        """Return the history that suits the typical number of samples in the regression during the planned run."""
        prepared = prepare_data([run], FitOptions(feedthrough=False, delays=0))
        training_history = select_structure(prepared.dataset, prepared.constraints.feedthrough).history
        memory = 2 / max(1 - self.forgetting, 1e-12)
        typical_steps = min((len(run) * self.planned_steps) ** 0.5, memory)
        growth = max(log(typical_steps) / log(len(run)), 1)
        return ceil(training_history * growth)


class LeastSquaresTracker(ModelTracker):
    """Has the members of `AdaptiveTracker` that a controller uses. Its models have no uncertainty to be checked."""

    count_since_alarm = None

    def __init__(self, estimator: RecursiveLeastSquares) -> None:
        self._estimator = estimator
        super().__init__(estimator.model_)

    @override
    def reset(self) -> Array:
        self._factor = np.array(self._estimator.factor_, order="C")
        self.sample_count = self._estimator.sample_count_
        self._samples: list[Array] = []
        self._set_model(self._estimator.model_)
        return super().reset()

    def estimate_model(self) -> tuple[InnovationModel, None]:
        """Return the current model, and None for its uncertainty."""
        return self.model, None

    @override
    def _end_sample(self, input_std: Array | None) -> bool:
        self._samples.append(self._previous[self._u.start : self._y.stop].copy())
        window_count = len(self._samples) - self._estimator.history_
        if window_count < REDESIGN_GROWTH * self.sample_count:
            return False
        self._update_model(window_count)
        return True

    def _update_model(self, window_count: int) -> None:
        """Add the `window_count` buffered windows to the regression, and switch the filter to the new model."""
        estimator = self._estimator
        u, y = np.split(np.array(self._samples), self._input_shape, axis=1)
        errors = np.empty((window_count, y.shape[1]))
        rows = estimator.stack_windows(u, y)[estimator.history_ :]
        update_factor(self._factor, rows, estimator.forgetting, errors)
        self.sample_count = round(self.sample_count * estimator.forgetting**window_count + window_count)
        self._set_model(estimator.make_model(self._factor, self.sample_count))
        self.set_state(filter_history(self.model, u, y).final_state)
        self._samples = self._samples[-estimator.history_ :]


@compile_kernel
def update_factor(factor: Array, rows: Array, forgetting: float, errors: Array) -> None:
    """Add each row to the upper triangular `factor` R in place, so that R'R becomes `forgetting` R'R + row'row.

    Args:
        factor: The factor (k + m, k + m) of k regressors and m outputs.
        rows: The new rows (T, k + m), which are overwritten.
        forgetting: The factor on the weight of all earlier rows, at each row.
        errors: Receives the prediction error (T, m) of each row under the weights from before its update.
    """
    width = len(factor)
    output_count = errors.shape[1]
    regressor_count = width - output_count
    decay = np.sqrt(forgetting)
    for t in range(len(rows)):
        row = rows[t]
        # Eliminating the regressors leaves the a priori errors, multiplied by the product of the cosines.
        cosine_product = _eliminate_entries(factor, row, decay, 0, regressor_count)
        for i in range(output_count):
            errors[t, i] = row[regressor_count + i] / cosine_product
        _eliminate_entries(factor, row, decay, regressor_count, width)


@compile_kernel
def _eliminate_entries(factor: Array, row: Array, decay: float, start: int, stop: int) -> float:
    """Rotate `row[start:stop]` into those rows of `decay * factor`, and return the product of the cosines."""
    cosine_product = 1.0
    for i in range(start, stop):
        cosine, sine = _compute_rotation(decay * factor[i, i], row[i])
        cosine_product *= cosine
        for j in range(np.uint64(i), np.uint64(len(row))):  # unsigned indices let numba vectorise the loop
            entry = decay * factor[i, j]
            factor[i, j] = cosine * entry + sine * row[j]
            row[j] = cosine * row[j] - sine * entry
    return cosine_product


@compile_kernel
def _compute_rotation(pivot: float, entry: float) -> tuple[float, float]:
    """Return the cosine and the sine of the Givens rotation that eliminates `entry` against `pivot`."""
    norm = np.hypot(pivot, entry) + 1e-300
    return pivot / norm, entry / norm
