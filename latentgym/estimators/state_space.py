"""The base class of estimators that run an `InnovationModel`."""

from typing import Any, cast

from numpy.typing import ArrayLike

from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.analysis import ModelEstimator
from latentgym.estimators.tracker import ModelTracker
from latentgym.statespace.batch_filter import filter_runs
from latentgym.statespace.forecasting import forecast_with_model_error
from latentgym.statespace.model import Forecast


class StateSpaceEstimator(ModelEstimator):
    """An estimator whose filter is its `model_`. Subclasses write only `fit`."""

    saved: tuple[str, ...] = ("model_",)

    def online(self) -> ModelTracker:
        return ModelTracker(self._get_model())

    def estimate(self, data: Trajectory) -> Array:
        return self._filter(data, predict=False)

    def predict(self, data: Trajectory) -> Array:
        return self._filter(data, predict=True)

    def _filter(self, data: Any, predict: bool) -> Array:
        is_list = isinstance(data, list | tuple)
        results: Any = filter_runs(self._get_model(), as_runs(data) if is_list else [data], predict)
        return cast(Array, results if is_list else results[0])

    def forecast(self, data: Trajectory, u: ArrayLike | None = None, steps: int | None = None) -> Forecast:
        """Return the outputs (steps, m) after the end of `data`, under future inputs `u` (steps, p).

        With `steps` in place of `u`, the last input is held. `.std` counts future noise, recent gaps and the model's
        own error: that of its parameters, and any excess of its multi-step errors within `data`.
        """
        if self.uncertainty_ is None:
            return self._get_model().forecast(data, u, steps)
        return forecast_with_model_error(self._get_model(), self.uncertainty_, data, u, steps)

    def simulate(self, u: ArrayLike, y: ArrayLike | None = None) -> Array:
        """Return the free run (T, m) under inputs (T, p); see `InnovationModel.simulate`."""
        return self._get_model().simulate(u, y)
