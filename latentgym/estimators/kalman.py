"""The true Kalman filter."""

from dataclasses import replace
from functools import cached_property
from math import inf
from typing import Self

from numpy.typing import ArrayLike

from latentgym.core.validation import Array, as_symmetric
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.state_space import StateSpaceEstimator
from latentgym.estimators.tracker import ModelTracker
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.smoothing import smooth_states
from latentgym.statespace.system import LinearSystem
from latentgym.statespace.uncertainty import Estimate, ModelUncertainty, make_exact_uncertainty

MIN_INITIAL_COV_SHARE = 1e-9  # of the steady covariance, so that an exact sensor of a known state has an innovation


class KalmanTracker(ModelTracker):
    """Also gives the corrected state, which only the true system determines."""

    def __init__(self, model: InnovationModel, correction_gain: Array) -> None:
        super().__init__(model)
        self._correction_gain = correction_gain

    @property
    def corrected(self) -> Array:
        """x[t|t], (n,), between `observe(y[t])` and `advance`."""
        if self.model.D.any():
            raise ValueError("With feedthrough x[t|t] depends on u[t]; use the predicted state from step.")
        state, innovation = self.compute_steady_equivalent()
        state += self._correction_gain @ innovation
        return state


class Kalman(StateSpaceEstimator):
    """The filter of a known `LinearSystem`, usable at once; noises may be correlated or singular.

    x[0] has mean `initial_mean` (n,) and covariance `initial_cov` (a number, a diagonal or a matrix), and the
    gain converges from there. Without `initial_cov` the filter starts in steady state.

    `model_.K` is the steady predictor gain, `correction_gain_` (n, m) leads to x[t|t], and `error_cov_` (n, n)
    is the steady covariance of the predicted state's error.
    """

    saved = ("model_", "error_cov_", "correction_gain_")

    def __init__(
        self, system: LinearSystem, initial_mean: ArrayLike = 0.0, initial_cov: ArrayLike | None = None
    ) -> None:
        if not isinstance(system, LinearSystem):
            raise ValueError(f"Kalman takes an lg.LinearSystem (env.unwrapped.system), not {type(system).__name__}.")
        self.system, self.initial_mean, self.initial_cov = system, initial_mean, initial_cov
        model, self.error_cov_, self.correction_gain_ = system.steady_filter
        excess = None
        if initial_cov is not None:
            excess = (
                as_symmetric(initial_cov, "initial_cov", model.order) - (1 - MIN_INITIAL_COV_SHARE) * self.error_cov_
            )
        self.model_ = replace(model, initial_mean=initial_mean, initial_excess_cov=excess)  # type: ignore[arg-type]

    @cached_property
    def uncertainty_(self) -> ModelUncertainty:
        return make_exact_uncertainty(self.model_)

    def smooth_states(self, data: Trajectory) -> Estimate:
        """Return `.mean` and `.std`, each (T, n): the state x[t|T], given all samples."""
        return smooth_states(self.model_, self.error_cov_, data)

    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        """Only checks that the data have the system's channels."""
        self.model_.select_signals(as_runs(data)[0])
        return self

    def _count_training_samples(self) -> float:
        return inf

    def online(self) -> KalmanTracker:
        return KalmanTracker(self.model_, self.correction_gain_)
