"""The true Kalman filter."""

from dataclasses import replace
from functools import cached_property
from math import inf
from typing import Self, override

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
    """A tracker that also gives the corrected state `x[t|t]`, which only the true system determines.

    Args:
        model: the filter.
        correction_gain: (n, m) the gain from the innovation to `x[t|t] - x[t|t-1]`.
    """

    def __init__(self, model: InnovationModel, correction_gain: Array) -> None:
        super().__init__(model)
        self._correction_gain = correction_gain

    @property
    def corrected(self) -> Array:
        """The state `x[t|t]`, (n,), between `observe(y[t])` and `advance`.

        Raises:
            ValueError: if the system has feedthrough.
        """
        if self.model.D.any():
            raise ValueError("With feedthrough x[t|t] depends on u[t]; use the predicted state from step.")
        state, innovation = self.compute_steady_equivalent()
        state += self._correction_gain @ innovation
        return state


class Kalman(StateSpaceEstimator):
    """The Kalman filter of a known system. It needs no `fit`, and its noises may be correlated or singular.

    In steady state, with P the solution of the Riccati equation:

    ```text
    e[t]     = y[t] - C x[t|t-1] - D u[t]
    x[t|t]   = x[t|t-1] + L e[t]                  L = P C' (C P C' + V)^-1
    x[t+1|t] = A x[t|t-1] + B u[t] + K e[t]       K = (A P C' + S) (C P C' + V)^-1
    ```

    Args:
        system: the true system, such as `env.unwrapped.system`.
        initial_mean: (n,) the mean of `x[0]`, or one number for all states.
        initial_cov: the covariance of `x[0]`: a number, a diagonal (n,) or a matrix (n, n). The gain converges from
            there. If None, the filter starts in steady state.

    Attributes:
        model_: the filter as an `InnovationModel`, with the steady predictor gain `K`.
        correction_gain_: (n, m) L.
        error_cov_: (n, n) P, the steady covariance of the predicted state's error.

    Raises:
        ValueError: if `system` is not a `LinearSystem`, or `initial_mean` or `initial_cov` does not match it.

    Examples:
        >>> import latentgym as lg
        >>> random_walk = lg.LinearSystem(A=1, B=1, C=1, W=1, V=1)
        >>> lg.Kalman(random_walk).model_.K.round(3)
        array([[0.618]])
    """

    saved = ("model_", "error_cov_", "correction_gain_")

    def __init__(
        self, system: LinearSystem, initial_mean: ArrayLike = 0.0, initial_cov: ArrayLike | None = None
    ) -> None:
        if not isinstance(system, LinearSystem):
            raise ValueError(f"Kalman takes an lg.LinearSystem (env.unwrapped.system), not {type(system).__name__}.")
        self.system = system
        self.initial_mean = initial_mean
        self.initial_cov = initial_cov
        model, self.error_cov_, self.correction_gain_ = system.steady_filter
        excess_cov = None
        if initial_cov is not None:
            prior_cov = as_symmetric(initial_cov, "initial_cov", model.order)
            excess_cov = prior_cov - (1 - MIN_INITIAL_COV_SHARE) * self.error_cov_
        self.model_ = replace(model, initial_mean=initial_mean, initial_excess_cov=excess_cov)  # type: ignore[arg-type]

    @cached_property
    def uncertainty_(self) -> ModelUncertainty:
        """The uncertainty of `model_`, which is zero."""
        return make_exact_uncertainty(self.model_)

    def smooth_states(self, data: Trajectory) -> Estimate:
        """Compute the smoothed states `x[t|T]`, given all samples of a run.

        Args:
            data: a run of T samples.

        Returns:
            `.mean` and `.std`, each (T, n).
        """
        return smooth_states(self.model_, self.error_cov_, data)

    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        """Check that the data have the system's channels. The filter does not change.

        Args:
            data: one run or several.

        Returns:
            This estimator.

        Raises:
            ValueError: if the channels of the first run do not match.
        """
        self.model_.select_signals(as_runs(data)[0])
        return self

    @override
    def _count_training_samples(self) -> float:
        return inf

    @override
    def online(self) -> KalmanTracker:
        return KalmanTracker(self.model_, self.correction_gain_)
