"""The nonlinear estimator that needs no tuning."""

from typing import Any, Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import Array, as_count, as_per_channel, as_sample, as_size
from latentgym.data.channels import select_channels
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.base import Estimator, Tracker, accept_runs
from latentgym.estimators.learned_kalman import LearnedKalman
from latentgym.estimators.summary import describe_delays
from latentgym.estimators.tracker import ModelTracker
from latentgym.nonlinear.equilibria import SteadyStateCurve, compute_steady_state_curve, linearize_model
from latentgym.nonlinear.fallback import FallbackSelector
from latentgym.nonlinear.fitting import fit_nonlinear_model
from latentgym.nonlinear.model import NonlinearModel
from latentgym.nonlinear.scoring import HORIZONS
from latentgym.nonlinear.stream import Stream
from latentgym.statespace.forecasting import forecast_with_model_error
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.open_loop import Forecast

MAX_ORDER = 20
MAX_HIDDEN = 64


class NonlinearTracker(Tracker):
    """The running filter of a `NonlinearModel`. With feedthrough, `observe` assumes that the last input is held."""

    def __init__(self, model: NonlinearModel) -> None:
        self.model = model
        self._held_inputs = np.full(len(model.input_names), np.nan)
        self._no_outputs = np.full(len(model.output_names), np.nan)
        self.reset()

    @property
    def state(self) -> Array:
        """A copy of the predicted state (order,)."""
        return self._stream.state

    @override
    def reset(self) -> Array:
        self._stream = Stream(self.model)
        self._outputs = self._no_outputs
        self._fallback = None if self.model.fallback is None else Stream(self.model.fallback)
        self._selector = FallbackSelector((self.model.fallback or self.model).scaling.output_scales ** -2)
        return self._stream.state

    @override
    def observe(self, y: Any) -> Array:
        self._outputs = as_sample(y, "y", len(self._no_outputs)).copy()
        stream = self._fallback if self._fallback and self._selector.evidence > 0 else self._stream
        return stream.take_sample(self._held_inputs, self._outputs, advance=False)

    @override
    def advance(self, u: Any) -> Array:
        return self.step(u, self._outputs)

    @override
    def step(self, u: Any, y: Any) -> Array:
        u = as_sample(u, "u", len(self._held_inputs))
        y = as_sample(y, "y", len(self._no_outputs))
        errors = self._stream.take_sample(u, y, advance=True)
        if self._fallback:
            self._selector.add_sample(errors, self._fallback.take_sample(u, y, advance=True))
        self._outputs = self._no_outputs
        return self._stream.state


class NonlinearKalman(Estimator):
    """A Kalman filter with one hidden layer, learned from `u` and `y` with every choice made from the data.

    ```text
    z = (x[t], u[t], 1)
    (x[t+1], yhat[t]) = M z + W2 tanh(W1 z)
    x[t+1] += K (y[t] - yhat[t])                  where y[t] is measured
    ```

    Training starts from a linear model, and minimises the one-step and the multi-step errors together. The sizes, the
    weight decay and the random start are chosen by cross-validation. If no network is clearly better there than
    `LearnedKalman`'s model, that linear model is the result.

    Args:
        order: the number of states of the network, without those of dead time.
        hidden: the number of its hidden units.
        seed: of the random starts.

    Attributes:
        model_: a `NonlinearModel`, or an `InnovationModel` if the linear model won.
        uncertainty_: that of the linear model if it won, for forecasts and controllers; else None.
        gain_: the `error_ratios` (4,) of the networks to the linear model on held-out rows, at 1 sample ahead and up to
            5, 25 and 100; and the `candidate_count`.

    Examples:
        >>> import numpy as np
        >>> import latentgym as lg
        >>> from scipy.signal import lfilter
        >>> rng = np.random.default_rng(0)
        >>> u = rng.uniform(0, 2, 80).repeat(5)
        >>> y = lfilter([0, 0.3], [1, -0.7], u**2) + 0.01 * rng.standard_normal(400)
        >>> estimator = lg.NonlinearKalman(order=1, hidden=3).fit(lg.Trajectory(u, y))
        >>> local = estimator.linearize(u=1.5)
        >>> round(local.frequency_response([0]).real.item())  # the slope of u² at 1.5
        3
    """

    saved = ("model_", "gain_", "uncertainty_")
    model_: NonlinearModel | InnovationModel  # type: ignore[assignment]

    def __init__(self, order: int | None = None, hidden: int | None = None, seed: int = 0) -> None:
        self.order = order
        self.hidden = hidden
        self.seed = seed

    @property
    def is_nonlinear(self) -> bool:
        """Whether a network won against the linear model."""
        return isinstance(self._get_model(), NonlinearModel)

    @limit_blas_threads
    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        """Learn the filter from one run or several, and return the estimator. This takes seconds to a minute.

        Raises:
            ValueError: if an argument is invalid, the record is too short, or the plant cannot be identified.
        """
        order = as_size(self.order, "order", MAX_ORDER)
        hidden = as_size(self.hidden, "hidden", MAX_HIDDEN)
        seed = as_count(self.seed, "seed", minimum=0)
        runs = as_runs(data)
        linear = LearnedKalman().fit(runs)
        method = linear.diagnostics_.method
        model, self.gain_ = fit_nonlinear_model(runs, linear.model_, method, order=order, hidden=hidden, seed=seed)
        self.model_ = model or linear.model_
        self.uncertainty_ = None if model else linear.uncertainty_
        return self

    @override
    def online(self) -> Tracker:
        model = self._get_model()
        return NonlinearTracker(model) if isinstance(model, NonlinearModel) else ModelTracker(model)

    @override
    @accept_runs
    def estimate(self, data: Trajectory) -> Array:
        return self._get_model().estimate(data)

    @override
    @accept_runs
    def predict(self, data: Trajectory) -> Array:
        return self._get_model().predict(data)

    def forecast(self, data: Trajectory, u: ArrayLike | None = None, steps: int | None = None) -> Forecast:
        """Return `.mean` and `.std`, each (steps, m), after the end of `data`; see `NonlinearModel.forecast`."""
        model = self._get_model()
        if isinstance(model, InnovationModel) and self.uncertainty_ is not None:
            return forecast_with_model_error(model, self.uncertainty_, data, u, steps)
        return model.forecast(data, u, steps)

    def simulate(self, u: ArrayLike, y: ArrayLike | None = None) -> Array:
        """Return the free run (T, m) under `u` (T, p). The first few outputs `y` (k, m) give the state."""
        return self._get_model().simulate(u, y)

    def linearize(self, u: ArrayLike | None = None, y: ArrayLike | None = None) -> InnovationModel:
        """Return the linear model about a point at which the model rests.

        Args:
            u: (p,) the inputs there; by default their means in training.
            y: (m,) outputs near that point. They choose among several, such as a pendulum's two.

        Returns:
            A model whose `u_offset` and `y_offset` are that point. If the linear model won, it is that model.

        Raises:
            ValueError: if an argument has the wrong size, or the model does not rest under `u`.
        """
        model = self._get_nonlinear_model()
        p = len(model.input_names)
        m = len(model.output_names)
        inputs = model.scaling.means[:p] if u is None else as_per_channel(u, "u", p)
        outputs = np.full(m, np.nan) if y is None else as_per_channel(y, "y", m)
        return self.model_ if isinstance(self.model_, InnovationModel) else linearize_model(model, inputs, outputs)

    def compute_steady_state_curve(self, input: str | int = 0) -> SteadyStateCurve:
        """Return the outputs at rest over one input's range in training, with the other inputs at their means.

        Args:
            input: its name or index.

        Returns:
            `.inputs` (N,) and `.outputs` (N, m), with NaN where the model has no rest point.
        """
        model = self._get_nonlinear_model()
        return compute_steady_state_curve(model, int(select_channels([input], model.input_names, "input").argmax()))

    @override
    def summary(self) -> str:
        model = self._get_model()
        ratios, candidate_count = self.gain_
        if isinstance(model, NonlinearModel):
            network = model.network
            lines = [f"NonlinearKalman: {len(network.K)} states and {len(network.W1)} hidden units"]
            if model.scaling.taps.lags.any():
                delays = zip(model.input_names, model.scaling.taps.delays, strict=True)
                lines.append("Dead time in samples: " + ", ".join(f"{name} {delay}" for name, delay in delays))
        else:
            lines = [f"NonlinearKalman: the linear model of order {model.core.order}", *describe_delays(model)]
            lines.append("No network was clearly better. Fit LearnedKalman for this model's intervals and verdict.")
        if not candidate_count:
            return "\n".join([*lines, "The record is too short, or has too many channels, to train a network."])
        lines.append(f"Held-out error of the best of {candidate_count} networks, relative to the linear model's:")
        for horizon, ratio in zip(HORIZONS, ratios, strict=True):
            if not np.isnan(ratio):
                lines.append(f"  {'1 sample' if horizon == 1 else f'up to {horizon} samples'} ahead: {ratio:.2g}")
        return "\n".join(lines)

    def _get_model(self) -> NonlinearModel | InnovationModel:
        self.require_fit("model_")
        return self.model_

    def _get_nonlinear_model(self) -> NonlinearModel:
        model = self._get_model()
        return model if isinstance(model, NonlinearModel) else NonlinearModel.from_linear(model)
