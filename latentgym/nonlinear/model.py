"""The nonlinear filter in the user's channels and units."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from latentgym.core.linalg import compute_covariance_root, replace_zero_scales
from latentgym.core.validation import Array, Mask, as_count, as_signal
from latentgym.data.trajectory import Trajectory
from latentgym.nonlinear.fallback import select_fallback
from latentgym.nonlinear.network import Network, run_ahead, run_network
from latentgym.nonlinear.record import Record, Scaling
from latentgym.nonlinear.starts import convert_linear_model
from latentgym.statespace.delays import Taps, as_taps, get_register_layout
from latentgym.statespace.frozen import NamedChannels
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.open_loop import Forecast, as_future_inputs, as_simulated_inputs

FORECAST_SAMPLE_COUNT = 200
MAX_BLOCK_VALUES = 2**22


@dataclass(frozen=True, eq=False, repr=False)
class NonlinearModel(NamedChannels):
    """A linear Kalman filter plus one hidden layer.

    ```text
    z = (x[t], u[t], 1)
    (x[t+1], yhat[t]) = M z + W2 tanh(W1 z)
    x[t+1] += K (y[t] - yhat[t])                  where y[t] is measured
    ```

    In these equations the signals are standardised, and the inputs are late by their dead time. A missing input
    holds its last value. Each run starts from x = 0. The state is held within twice its range in training;
    that limit widens in proportion to a signal that leaves its own range.

    Attributes:
        network: the weights `M`, `W1`, `W2` and `K`, and the limits of the state.
        scaling: the `means` and `scales` (p + m,) of the inputs and outputs, and the `taps` of the dead time.
        feedthrough: for each tap, whether it acts on the outputs within the sample.
        input_range: (2, p) the smallest and the largest inputs in training.
        innovation_cov: (m, m) of the one-step errors.
        forecast_errors: (steps, m) the expected RMS error so many samples ahead.
        input_names: of the p inputs.
        output_names: of the m outputs.
        dt: the sample time in seconds, if known.
        time_unit: in which summaries and plots show times.
        fallback: the linear model. It predicts in place of the network while its recent one-step errors are clearly
            smaller. The states are always the network's.
    """

    network: Network
    scaling: Scaling
    feedthrough: Mask
    input_range: Array
    innovation_cov: Array
    forecast_errors: Array
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    dt: float | None
    time_unit: str
    fallback: NonlinearModel | None = None

    def __post_init__(self) -> None:
        """Check the shapes, which the compiled loops rely on."""
        n, m = self.network.K.shape
        p = len(self.input_names)
        tap_count = len(as_taps(self.scaling.taps, "taps", p).lags)
        hidden = len(self.network.W1)
        width = n + tap_count + 1
        expected = [
            (n + m, width),
            (hidden, width),
            (n + m, hidden),
            (n, m),
            (n,),
            (tap_count + m,),
            (p + m,),
            (p + m,),
        ]
        shapes = [np.shape(each) for each in (*self.network, self.scaling.means, self.scaling.scales)]
        if shapes != expected or len(self.output_names) != m:
            raise ValueError(f"The network's arrays have the shapes {shapes}, but need {expected}.")

    def __repr__(self) -> str:
        sizes = f"order={self.order}, hidden={len(self.network.W1)}"
        return f"NonlinearModel({sizes}, inputs={self.input_names}, outputs={self.output_names})"

    @classmethod
    def from_linear(cls, model: InnovationModel) -> Self:
        """Return the steady filter of a linear `model`, as a network without hidden units."""
        core = model.core
        output_std = np.sqrt(model.innovation_cov.diagonal())
        scales = replace_zero_scales(np.append(model.input_std, output_std))
        scaling = Scaling(np.append(model.u_offset, model.y_offset), scales, model.taps)
        return cls(
            network=convert_linear_model(core, *scaling.expand_to_taps()),
            scaling=scaling,
            feedthrough=core.D.any(axis=0),
            input_range=model.u_offset + np.outer([-3, 3], scales[: len(model.u_offset)]),
            innovation_cov=model.innovation_cov,
            forecast_errors=output_std[None],
            input_names=model.input_names,
            output_names=model.output_names,
            dt=model.dt,
            time_unit=model.time_unit,
        )

    @property
    def order(self) -> int:
        """The number of states, with those of the dead time."""
        return len(self.network.K) + int(self.scaling.taps.register_lengths.sum())

    @property
    def has_feedthrough(self) -> bool:
        """Whether an output depends on an input of the same sample."""
        return bool(self.feedthrough.any())

    def estimate(self, data: Trajectory) -> Array:
        """Return the predicted states (T, order) of a run. Row t uses only the samples before t."""
        u, y = self.select_signals(data)
        states = self._filter(self.scaling.make_record(u, y))[0]
        registers = Taps(*get_register_layout(self.scaling.taps))
        return np.hstack([states[:-1], self.scaling.read_taps(u, registers)])

    def predict(self, data: Trajectory, horizon: int = 1) -> Array:
        """Return the predictions (T, m) of a run. Row t uses the outputs up to t - `horizon`, and the inputs up to t.

        Raises:
            ValueError: if `data` is not a Trajectory with the model's channels, or `horizon` is invalid.
        """
        u, y = self.select_signals(data)
        horizon = as_count(horizon, "horizon")
        predictions = self._predict_ahead(u, y, horizon)
        if self.fallback is None:
            return predictions
        uses_fallback = self._select_fallback(u, y, predictions if horizon == 1 else self._predict_ahead(u, y, 1))
        if not uses_fallback.any():
            return predictions
        origins = (np.arange(len(y)) - horizon + 1).clip(0)
        return np.where(uses_fallback[origins, None], self.fallback._predict_ahead(u, y, horizon), predictions)

    def _predict_ahead(self, u: Array, y: Array, horizon: int) -> Array:
        """Return the network's predictions (T, m)."""
        record = self.scaling.make_record(u, y)
        states, predictions = self._filter(record)
        row_count, m = predictions.shape
        steps = min(horizon, row_count)
        if steps > 1:
            block_count = 1 + row_count * steps * m // MAX_BLOCK_VALUES
            for origins in np.array_split(np.arange(row_count - steps + 1), block_count):
                runs = run_ahead(
                    self.network, states[origins], record.u, origins, np.full((len(origins), steps, m), np.nan)
                )
                predictions[origins + steps - 1] = runs[:, -1]
                if len(origins) and origins[0] == 0:  # the first rows have no earlier output
                    predictions[:steps] = runs[0]
        return self.scaling.restore_outputs(predictions)

    def simulate(self, u: ArrayLike, y: ArrayLike | None = None) -> Array:
        """Return the free run (T, m) under the inputs `u` (T, p).

        Args:
            u: the inputs. A model without inputs takes the number of steps.
            y: (k, m) the first few outputs. The filter finds the state from them, so the first k rows of the result
                are one-step predictions.

        Raises:
            ValueError: if `u` or `y` has the wrong number of channels.
        """
        u = as_simulated_inputs(u, len(self.input_names))
        outputs = np.full((len(u), len(self.output_names)), np.nan)
        if y is not None:
            first_outputs = as_signal(y, "y", len(self.output_names))[: len(u)]
            outputs[: len(first_outputs)] = first_outputs
        return self.predict(Trajectory(u, outputs, input_names=self.input_names, output_names=self.output_names))

    def forecast(self, data: Trajectory, u: ArrayLike | None = None, steps: int | None = None) -> Forecast:
        """Return the outputs after the end of a run.

        Args:
            data: the run so far.
            u: (steps, p) the future inputs.
            steps: in place of `u`, the number of samples for which the last input is held.

        Returns:
            `.mean` and `.std`, each (steps, m). The mean is the free run. The deviation is the spread of runs under
            random innovations, or `forecast_errors` where that is larger.

        Raises:
            ValueError: if neither `u` nor `steps` is given, if they disagree, or if the channels do not match.
        """
        past_u, past_y = self.select_signals(data)
        future_u = as_future_inputs(past_u, self.scaling.means[: past_u.shape[1]], u, steps)
        future_y = np.full((len(future_u), past_y.shape[1]), np.nan)
        record = self.scaling.make_record(np.vstack([past_u, future_u]), np.vstack([past_y, future_y]))
        states, predictions = self._filter(record)
        past_predictions, mean = np.split(self.scaling.restore_outputs(predictions), [len(past_y)])
        if self.fallback is not None and self._select_fallback(past_u, past_y, past_predictions)[-1]:
            return self.fallback.forecast(data, u, steps)

        origins = np.full(FORECAST_SAMPLE_COUNT, len(past_y))
        root = compute_covariance_root(self.innovation_cov) / self.scaling.output_scales[:, None]
        noise = np.random.default_rng(0).standard_normal((len(origins), *mean.shape)) @ root.T
        runs = self.scaling.restore_outputs(run_ahead(self.network, states[origins], record.u, origins, noise))
        spread = np.sqrt(np.mean((runs - mean) ** 2, axis=0))
        model_errors = self.forecast_errors.take(np.arange(len(mean)), axis=0, mode="clip")
        return Forecast(mean, np.maximum(spread, model_errors))

    def _select_fallback(self, u: Array, y: Array, predictions: Array) -> Mask:
        """Return `select_fallback` for a run on which the network has the one-step `predictions` (T, m)."""
        assert self.fallback is not None
        linear_errors = y - self.fallback._predict_ahead(u, y, 1)
        return select_fallback(y - predictions, linear_errors, self.fallback.scaling.output_scales**-2)

    def _filter(self, record: Record) -> tuple[Array, Array]:
        return run_network(self.network, *record)
