"""The base class of estimators that run an `InnovationModel`."""

from typing import Any, cast, override

from numpy.typing import ArrayLike

from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.analysis import ModelEstimator
from latentgym.estimators.tracker import ModelTracker
from latentgym.statespace.batch_filter import filter_runs
from latentgym.statespace.forecasting import forecast_with_model_error
from latentgym.statespace.model import Forecast


class StateSpaceEstimator(ModelEstimator):
    """An estimator whose filter is its `model_`. A subclass implements only `fit`, which sets `model_`.

    Attributes:
        model_: the fitted `InnovationModel`.

    Examples:
        >>> import latentgym as lg
        >>> class FirstOrder(lg.StateSpaceEstimator):
        ...     def fit(self, data):
        ...         self.model_ = lg.InnovationModel(A=0.5, B=1, C=1, D=0, K=0, innovation_cov=1)
        ...         return self
        >>> run = lg.Trajectory(u=[1.0, 1.0, 1.0], y=[0.0, 1.1, 1.4])
        >>> FirstOrder().fit(run).predict(run).ravel()
        array([0. , 1. , 1.5])
    """

    saved: tuple[str, ...] = ("model_",)

    @override
    def online(self) -> ModelTracker:
        return ModelTracker(self._get_model())

    @override
    def estimate(self, data: Trajectory) -> Array:
        return self._filter(data, predict=False)

    @override
    def predict(self, data: Trajectory) -> Array:
        return self._filter(data, predict=True)

    def _filter(self, data: Any, *, predict: bool) -> Array:
        """Return the predicted outputs if `predict`, else the states. A list of runs is filtered as one batch."""
        model = self._get_model()
        if isinstance(data, list | tuple):
            return cast(Array, filter_runs(model, as_runs(data), predict))
        return filter_runs(model, [data], predict)[0]

    def forecast(self, data: Trajectory, u: ArrayLike | None = None, steps: int | None = None) -> Forecast:
        """Forecast the outputs after the end of a run.

        Args:
            data: the run so far.
            u: (steps, p) the future inputs.
            steps: the number of samples for which the last input is held, in place of `u`.

        Returns:
            `.mean` and `.std`, each (steps, m). `.std` includes future noise, recent gaps and the model's own error:
                that of its parameters, and any excess of its multi-step errors within `data`.
        """
        if self.uncertainty_ is None:
            return self._get_model().forecast(data, u, steps)
        return forecast_with_model_error(self._get_model(), self.uncertainty_, data, u, steps)

    def simulate(self, u: ArrayLike, y: ArrayLike | None = None) -> Array:
        """Simulate the model without measurement updates.

        Args:
            u: (T, p) the inputs.
            y: (k, m) the first few outputs, from which to estimate the initial state; by default it is
                `model_.initial_mean`.

        Returns:
            (T, m) the outputs.
        """
        return self._get_model().simulate(u, y)
