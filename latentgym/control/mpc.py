"""Model-predictive control, as departures from the LQG law.

That form is well conditioned on unstable plants, holds the terminal cost, and needs no solver while no limit is active.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from latentgym.control.base import ModelController
from latentgym.control.filtering import LoopFilter
from latentgym.control.nonlinear_mpc import NonlinearMPC
from latentgym.control.output_limits import design_limits
from latentgym.control.planning import Planner
from latentgym.control.predictions import compute_preview_map
from latentgym.control.risks import list_limit_risks
from latentgym.control.specification import as_rate_limit, make_specification, require_model
from latentgym.core.validation import Array, Limits, Mask, as_bounds, as_count, as_signal
from latentgym.estimators.base import Estimator
from latentgym.nonlinear.model import NonlinearModel
from latentgym.statespace.model import InnovationModel

MAX_VARIABLES = 2000  # horizon x manipulated inputs


class MPC(ModelController):
    """A model-predictive controller: the cost of `lg.LQG`, plus one on the input changes, minimised within limits.

    ```text
    minimise    the sum over t of  y[t]' Q y[t] + u[t]' R u[t] + du[t]' Rd du[t],    du[t] = u[t] - u[t-1]
    subject to  action_limit on u, rate_limit on du, and output_limit on y
    ```

    The first `horizon` moves are free, and the unconstrained optimal law follows them. Without an active limit or a
    rate weight, the action is that of `lg.LQG`. The model has m outputs and p manipulated inputs.

    Each limit is a magnitude, one per channel, a Box or a `scipy.optimize.Bounds`. The limits, the weights, `horizon`,
    `setpoint` and `adaptation` can be assigned while the controller runs.

    For a nonlinear model, or for an `action_limit` that is a `Discrete` space, the result is a `NonlinearMPC`. It has
    defaults of its own for `horizon` and `input_weight`, and keeps the inputs within their range in training.

    Args:
        estimator: a fitted estimator with `model_`, or an `InnovationModel`.
        horizon: the number of free moves. Output limits are checked that far past the longest dead time, and at rest.
        output_weight: Q; a number, one value per output, or a matrix (m, m).
        input_weight: R; a number, one value per input, or a matrix (p, p).
        rate_weight: Rd, in the same forms as R.
        setpoint: outputs (m,) to hold with no steady offset.
        action_limit: a hard limit on `u[t]`. It takes precedence over `rate_limit`.
        rate_limit: a hard limit on `u[t] - u[t-1]`. `reset` sets the input before the first action.
        output_limit: a soft limit on the predicted outputs, which is relaxed where it is infeasible.
        disturbance_inputs: inputs, by name or index, that are measured and cannot be manipulated.
        adaptation: the rate per sample at which unmeasured loads are estimated; see `lg.LQG`.
        from_zero: measure y and u from zero, not from the model's operating point.
        excitation: multiplies the noise that is added to the action on an `AdaptiveKalman`; see `lg.LQG`.
        seed: fixes that noise.

    Raises:
        ValueError: if an argument is invalid, `horizon` times p exceeds 2,000, or no gain stabilises the model.

    Examples:
        >>> import numpy as np
        >>> import latentgym as lg
        >>> system = lg.LinearSystem(A=0.9, B=0.5, C=1, W=0.01, V=0.01)
        >>> controller = lg.MPC(lg.Kalman(system), horizon=10, setpoint=5.0, rate_limit=0.1)
        >>> controller.reset(y=[0.0], u=[0.0])
        >>> np.round(controller.act([0.0]), 3)
        array([0.1])
    """

    __slots__ = (
        "_from_preview",
        "_has_output_limit",
        "_has_rate_limit",
        "_horizon",
        "_limit_design",
        "_output_limit",
        "_planner",
        "_preview",
        "_rate_limit",
    )

    _preview: Array | None  # the coming set points, during one `act`

    def __init__(
        self,
        estimator: Estimator | InnovationModel,
        horizon: int = 20,
        output_weight: Any = 1.0,
        input_weight: Any = 1.0,
        *,
        rate_weight: Any = 0.0,
        setpoint: Any = None,
        action_limit: Any = None,
        rate_limit: Any = None,
        output_limit: Any = None,
        disturbance_inputs: Any = (),
        adaptation: float | None = None,
        from_zero: bool = False,
        excitation: float | None = None,
        seed: int | None = 0,
    ) -> None:
        specification = make_specification(
            estimator,
            output_weight=output_weight,
            input_weight=input_weight,
            rate_weight=rate_weight,
            has_setpoint=setpoint is not None,
            from_zero=from_zero,
            adaptation=adaptation,
            disturbance_inputs=disturbance_inputs,
        )
        action_size = len(specification.weights.input)
        self._horizon = _as_horizon(horizon, action_size)
        self._rate_limit = as_rate_limit(rate_limit, action_size)
        self._output_limit = as_bounds(output_limit, len(specification.model.C), "output_limit")
        super().__init__(estimator, specification, setpoint, action_limit, excitation, seed)

    def __new__(cls, estimator: Any = None, *arguments: Any, **options: Any) -> Any:
        """Return a `NonlinearMPC` where the linear controller cannot serve."""
        model = getattr(estimator, "model_", estimator)
        if isinstance(model, NonlinearModel):
            return NonlinearMPC(model, *arguments, **options)
        if isinstance(options.get("action_limit"), gym.spaces.Discrete):
            return NonlinearMPC(NonlinearModel.from_linear(require_model(estimator)), *arguments, **options)
        return super().__new__(cls)

    vars(__new__)["__wrapped__"] = __init__  # so that the class shows the signature of `__init__`

    @property
    def horizon(self) -> int:
        """The number of free moves."""
        return self._horizon

    @horizon.setter
    def horizon(self, value: int) -> None:
        self._horizon = _as_horizon(value, len(self._action_offset))
        self._reinstall_design()

    @property
    def rate_weight(self) -> Array:
        """The weight (p, p) on `u[t] - u[t-1]`. Assigning it redesigns the controller."""
        return self._specification.weights.rate

    @rate_weight.setter
    def rate_weight(self, value: Any) -> None:
        self._change_weight("rate", value)

    @property
    def rate_limit(self) -> Limits:
        """The bounds `.lb` and `.ub` of `u[t] - u[t-1]`, each (p,)."""
        return self._rate_limit

    @rate_limit.setter
    def rate_limit(self, value: Any) -> None:
        self._rate_limit = as_rate_limit(value, len(self._action_offset))
        self._update_limits()

    @property
    def output_limit(self) -> Limits:
        """The bounds `.lb` and `.ub` of the outputs, each (m,)."""
        return self._output_limit

    @output_limit.setter
    def output_limit(self, value: Any) -> None:
        was_limited = self._limited_outputs
        self._output_limit = as_bounds(value, len(self.model.C), "output_limit")
        if (was_limited == self._limited_outputs).all():
            self._update_limits()
        else:
            self._reinstall_design()

    @property
    def stability_probability(self) -> float:
        """The least fraction of stable loops, over the law and each active output limit; NaN without an uncertainty."""
        unconstrained = self._checked_design.stability_probability
        if self._specification.uncertainty is None:
            return unconstrained
        return float(np.fmin(unconstrained, self._limit_design.stability_probability))

    def act(self, y: Any, disturbance: Any = None, preview: Any = None) -> Array:
        """Update the filter with a measurement, and choose the action of the same sample.

        With feedthrough the action depends only on the predicted state, so `planned()` gives it before `y[t]`
        exists. `act(y)` then takes the resulting measurement, and returns the same action.

        Args:
            y: (m,) the measurement `y[t]`, with NaN for a missing output.
            disturbance: the current values of the `disturbance_inputs`. NaN, or None for all, keeps the last value.
            preview: (k, m) the set points from this sample on. The last one becomes `setpoint`.

        Returns:
            The action `u[t]` (p,), within the limits.

        Raises:
            ValueError: if an argument has the wrong size, or `disturbance` is given without `disturbance_inputs`.
                Also if `preview` is empty or holds NaN.
        """
        if preview is None:
            return super().act(y, disturbance)
        with self._use_preview(preview):
            return super().act(y, disturbance)

    def planned(self, disturbance: Any = None, preview: Any = None) -> Array:
        """Compute the action of the next sample from the predicted state alone, before its measurement exists.

        Args:
            disturbance: the current values of the `disturbance_inputs`. NaN, or None for all, keeps the last value.
            preview: (k, m) the set points from this sample on. The last one becomes `setpoint`.

        Returns:
            The action (p,), within the limits.

        Raises:
            ValueError: if an argument has the wrong size, or `disturbance` is given without `disturbance_inputs`.
                Also if `preview` is empty or holds NaN.
        """
        if preview is None:
            return super().planned(disturbance)
        with self._use_preview(preview):
            return super().planned(disturbance)

    @contextmanager
    def _use_preview(self, preview: Any) -> Iterator[None]:
        setpoints = as_signal(preview, "preview", len(self.model.C))
        if not len(setpoints) or np.isnan(setpoints).any():
            raise ValueError("preview must hold at least one set point, and no NaN.")
        self._finish_pending_sample()
        within_horizon = setpoints[: len(self._from_preview)]
        self.setpoint = within_horizon[-1]
        self._preview = within_horizon
        try:
            yield
        finally:
            self._preview = None
            if len(within_horizon) < len(setpoints):
                self.setpoint = setpoints[-1]

    @property
    def _limited_outputs(self) -> Mask:
        return np.asarray(np.isfinite(self._output_limit).any(axis=0))

    def _get_settings(self) -> dict[str, Any]:
        limits = {"rate_bounds": tuple(self._rate_limit), "output_bounds": tuple(self._output_limit)}
        return {"horizon": self._horizon} | limits

    def _set_settings(self, settings: dict[str, Any]) -> None:
        self._horizon = settings["horizon"]
        rate_limit = Limits(*settings["rate_bounds"])
        output_limit = Limits(*settings["output_bounds"])
        self._rate_limit = as_bounds(rate_limit, len(rate_limit.lb))
        self._output_limit = as_bounds(output_limit, len(output_limit.lb))

    def _prepare_matrices(self) -> None:
        self._limit_design = design_limits(self._specification, self.design, self._horizon, self._limited_outputs)
        self._from_preview = compute_preview_map(self._limit_design.design, self._limit_design.predictions)
        self._preview = None
        super()._prepare_matrices()

    def _update_limits(self) -> None:
        super()._update_limits()
        self._planner = Planner(self._limit_design, self._action_limit, self._rate_limit, self._output_limit)
        self._has_rate_limit = bool(np.isfinite(self._rate_limit).any())
        self._has_output_limit = bool(self._limited_outputs.any())

    def _list_risks(self) -> Iterator[str | None]:
        yield from super()._list_risks()
        yield from list_limit_risks(self._limit_design, self._limited_outputs, self._checked_design.is_safe)

    def _make_filters(self) -> list[LoopFilter]:
        """Without a set point, the law runs on the model's own filter, and the limits on one that estimates loads."""
        filters = super()._make_filters()
        if self._limit_design.design is not self.design:
            filters.append(LoopFilter(self._limit_design.design))
        return filters

    def _compute_action(self) -> Array:
        law_filter = self._filter
        limit_filter = self._filters[-1]
        signal = limit_filter.signal.copy()
        layout = limit_filter.design.problem.layout
        if limit_filter is not law_filter:  # the predictions take the difference between the laws for a constant
            law_action = law_filter.design.action.dot(law_filter.signal)
            signal[layout.offset] = law_action - limit_filter.design.action.dot(signal)
        if self._has_rate_limit:
            previous = self._action_limit.clip(signal[layout.previous] + self._action_offset)
            signal[layout.previous] = previous - self._action_offset
        preferred_moves = None
        if self._preview is not None:
            # The law follows a ramp that ends at the last set point. The moves answer the preview's difference from it.
            ramp = self._preview[-1] + np.outer(np.arange(1 - len(self._preview), 1), signal[layout.slope])
            signal[layout.setpoint] = ramp[0] - self.model.y_offset
            differences = self._output_limit.clip(self._preview) - self._output_limit.clip(ramp)
            preferred_moves = np.einsum("kvm,km->v", self._from_preview[: len(differences)], differences)
        tolerance = limit_filter.get_innovation_std() if self._has_output_limit else None
        u: Array = self._planner.plan_action(signal, preferred_moves, tolerance) + self._action_offset
        if self._action_addition is not None:
            u += self._action_addition
        if self._has_rate_limit:
            u = previous + self._rate_limit.clip(u - previous)
        return self._action_limit.clip(u)


def _as_horizon(value: Any, action_size: int) -> int:
    return as_count(value, "horizon", maximum=MAX_VARIABLES // action_size)
