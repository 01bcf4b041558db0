"""The controller protocol, and what LQG and MPC share: the filter, the target and the robustness check."""

import warnings
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from latentgym.control.design import ControlProblem, design_regulator, make_control_law, pose_problem
from latentgym.control.following import ModelFollower, make_follower
from latentgym.control.robustness import (
    MIN_STABLE_SHARE,
    CheckedDesign,
    Margins,
    choose_design,
    compute_margins,
    describe_missing_excitation,
    sample_plants,
)
from latentgym.core.files import PathLike
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import Array, as_bounds, as_per_channel, as_positive, as_symmetric, as_vector
from latentgym.data.channels import select_channels
from latentgym.estimators.adaptive_tracker import AdaptiveTracker
from latentgym.estimators.analysis import ModelEstimator
from latentgym.estimators.base import Estimator
from latentgym.estimators.kalman import Kalman
from latentgym.estimators.tracker import ModelTracker
from latentgym.estimators.verdict import find_ambiguous_dead_time
from latentgym.identification import MAX_PARAMETERS, exceeds_parameter_limit
from latentgym.persistence.schema import SavedController, save_content
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.outlier_gate import OutlierGate
from latentgym.statespace.regulator import LinearLaw, as_cost
from latentgym.statespace.uncertainty import ModelUncertainty

GATE_DEVIATIONS = 15.0
MAX_SILENT_SCALE = 100.0  # a larger factor on the input weight gives another controller than was asked for


@runtime_checkable
class Controller(Protocol):
    """Anything that chooses actions from measurements. If it has `applied(u)`, it is told what reached the plant."""

    def reset(self) -> None:
        """Forget all samples."""

    def act(self, y: Any) -> Any:
        """Return the action u[t] for the measurement y[t]."""


def require_model(estimator: Estimator | InnovationModel) -> InnovationModel:
    model = getattr(estimator, "model_", estimator)
    if isinstance(estimator, AdaptiveTracker):
        raise ValueError("This needs an estimator, not its tracker; pass tracker.to_estimator().")
    if not isinstance(model, InnovationModel):
        raise ValueError(
            f"This needs an estimator with a model_, and this {type(estimator).__name__} has none; fit it first."
        )
    return model


class ModelController:
    """A controller that runs the filter of a model. See `lg.LQG` for the arguments.

    `stability_probability` is the share of the plants that the data allow on which the unconstrained loop is
    stable; NaN if the model has no uncertainty. `input_scale` is the factor by which the input weight was changed
    to make that share safe.
    """

    _setpoint: Array | None
    _added: Array | None  # to the action, by a controller that follows its model

    @limit_blas_threads
    def __init__(
        self, estimator: Estimator | InnovationModel, output_weight: Any, input_weight: Any, rate_weight: Any,
        setpoint: Any, action_limit: Any, disturbance_inputs: Any, adaptation: float, from_zero: bool,
        excitation: float | None, seed: int | None, cost: Any = None,
    ) -> None:  # fmt: skip
        model = require_model(estimator)
        own = ~select_channels(disturbance_inputs, model.input_names, "disturbance_inputs")
        if not (p := int(own.sum())):
            raise ValueError("The model has no inputs that can be moved, so there is nothing to control.")
        Q, R = as_symmetric(output_weight, "output_weight", len(model.C)), as_symmetric(input_weight, "input_weight", p)
        rate = as_symmetric(rate_weight, "rate_weight", p)
        problem = pose_problem(model, own, Q, R, rate, setpoint is not None, from_zero)
        if cost is not None:
            if not isinstance(estimator, Kalman):
                raise ValueError(
                    "A state cost needs the true Kalman filter's basis; use output_weight and input_weight."
                )
            problem = replace(problem, cost=as_cost(cost, model.order, p), correction_gain=estimator.correction_gain_)
        if (adaptation := as_positive(adaptation, "adaptation")) > 1:
            raise ValueError(f"adaptation must be at most 1, not {adaptation}.")
        self.action_bounds = as_bounds(action_limit, p)
        follower = make_follower(estimator, adaptation, bool(from_zero), excitation, seed)
        uncertainty = None if isinstance(estimator, Kalman) else getattr(estimator, "uncertainty_", None)
        is_learned = isinstance(estimator, ModelEstimator) and not isinstance(estimator, Kalman)
        if (
            is_learned
            and uncertainty is None
            and exceeds_parameter_limit(model.core.order, len(model.taps.lags), len(Q))
        ):
            warnings.warn(
                f"The model has over {MAX_PARAMETERS:,} parameters, too many for an uncertainty, so the loop's "
                "stability is unchecked. Lightly damped modes that the model lacks may make it unstable.",
                stacklevel=3,
            )
        uncertainty = uncertainty if isinstance(uncertainty, ModelUncertainty) else None
        checked = choose_design(problem, sample_plants(problem, model, uncertainty), adaptation, follower is not None)
        is_stable, scale = checked.stability_probability >= MIN_STABLE_SHARE, checked.design.input_scale
        if uncertainty and (not is_stable or scale > MAX_SILENT_SCALE):
            finding = (
                f"Only with {scale:g} times the input weight is the loop stable on"
                if is_stable
                else f"The loop is stable on only {checked.stability_probability:.0%} of"
            )
            warnings.warn(
                f"{finding} the models that the data allow. {describe_missing_excitation(problem, uncertainty)}",
                stacklevel=4,
            )
        if uncertainty and set(uncertainty.unidentified_inputs) & set(uncertainty.checks.feedback_inputs):
            warnings.warn(
                "An input only followed the outputs in the training data, so the model may describe the old "
                "controller, and this loop may be unstable. Add an independent signal to that input.",
                stacklevel=3,
            )
        if uncertainty and (ambiguity := find_ambiguous_dead_time(model, uncertainty)):
            warnings.warn(f"{ambiguity.evidence} The loop may then be unstable. {ambiguity.advice}", stacklevel=3)
        # The fit gives the joint effect of collinear inputs to the first of them, and none to the others.
        if (is_dropped := (model.input_std > 0) & ~model.B.any(axis=0) & ~model.D.any(axis=0)).any():
            warnings.warn(
                f"{np.array(model.input_names)[is_dropped].tolist()} only moved together with other inputs in the "
                "training data, so moving those alone may make the loop unstable. Excite each input independently.",
                stacklevel=3,
            )
        self.start(problem, checked, setpoint, follower)

    def start(
        self, problem: ControlProblem, checked: CheckedDesign, setpoint: Any, follower: ModelFollower | None
    ) -> None:
        """Build the running state from a design."""
        self._initial, self._follower, self._setpoint = (problem, checked), follower, None
        self._is_limited, self._has_disturbances = (
            bool(np.isfinite(self.action_bounds).any()),
            not problem.manipulated.all(),
        )
        self._gate = OutlierGate(problem.model.innovation_cov.diagonal(), GATE_DEVIATIONS)
        self._install(problem, checked)
        self.setpoint = setpoint
        self.reset()

    @property
    def tracker(self) -> AdaptiveTracker | None:
        """The tracker from which the controller takes new models, with its `alarms`; None for a fixed model."""
        return self._follower.tracker if self._follower else None

    @property
    def input_scale(self) -> float:
        return self.design.input_scale

    @property
    def margins(self) -> Margins:
        """The gain and phase margins of the unconstrained loop on the model."""
        return compute_margins(self.problem, self.get_unconstrained_law())

    @property
    def setpoint(self) -> Array | None:
        """The outputs to hold; it can be changed while running."""
        return self._setpoint

    @setpoint.setter
    def setpoint(self, value: Any) -> None:
        model, layout = self.model, self.problem.layout
        self._setpoint = None if value is None else as_per_channel(value, "setpoint", len(model.C))
        self._apply_setpoint()
        if self._setpoint is not None:
            target = self._signal[layout.setpoint]
            outputs, weight = self.problem.target[-len(model.C) :], self.problem.output_weight
            reached = outputs[:, layout.setpoint] @ target + outputs[:, -1]
            if (reached - target) @ weight @ (reached - target) > 0.01 * (target @ weight @ target) > 0:
                warnings.warn(
                    f"The inputs cannot hold this set point; the nearest is {reached + model.y_offset}. "
                    "Give zero output_weight to outputs that may go free.",
                    stacklevel=2,
                )

    def reset(self) -> None:
        """Forget all samples. A controller on an `AdaptiveKalman` returns to its first model."""
        if self._follower:
            self._follower.reset(self._initial[1].is_safe)
            self._install(*self._initial)
            self._apply_setpoint()
        self._is_pending = False
        self.restart()

    def restart(self) -> None:
        """`reset` for a new run of the same plant, which keeps what the controller has learned."""
        self._catch_up()
        layout, self._added = self.problem.layout, None
        if self._follower:
            self._follower.restart()
        self._tracker.reset()
        self._gate.reset()
        self._signal[: layout.setpoint.start] = 0.0
        self._signal[layout.previous] = np.clip(self._u_offset, *self.action_bounds) - self._u_offset
        self._inputs = np.array(self.model.u_offset)

    def act(self, y: Any, disturbance: Any = None) -> Array:
        """Return the action u[t] for the measurement y[t] (m,) and the measured `disturbance`; both may hold NaN.

        With feedthrough the action rests on the predicted state alone, so `planned()` gives it before
        y[t] exists; `act(y)` then takes the measurement that it led to, and returns the same action.
        """
        self._catch_up()
        if self._has_disturbances or disturbance is not None:
            self._set_disturbance(disturbance)
        tracker, signal, layout = self._tracker, self._signal, self.problem.layout
        innovation, direct = tracker.observe(y), 0.0
        if self._follower:
            self._follower.tracker.observe(y)
        if self._has_feedthrough:
            own, D = self.problem.manipulated, self.model.D
            direct = D[:, ~own] @ signal[layout.disturbance] * tracker.observed_mask
            innovation = (innovation - direct - D[:, own] @ signal[layout.previous]) * tracker.observed_mask
        if (outliers := self._gate.find_outliers(innovation)) is not None:
            tracker.discard(outliers)
        if self._has_feedthrough and self.model.D[:, self._own].any():
            signal[layout.state], signal[layout.innovation] = tracker.state, signal[layout.bias]
        elif outliers is None and not self._has_feedthrough and tracker.has_steady_measurement:
            signal[layout.state], signal[layout.innovation] = tracker.state, innovation
        else:
            signal[layout.state], signal[layout.innovation] = tracker.compute_steady_equivalent(direct)
        action = self._compute_action()
        self._inputs[self._own], self._is_pending = action, True
        return action

    def planned(self, disturbance: Any = None) -> Array:
        """Return the action for the coming sample, from the predicted state alone."""
        self._catch_up()
        if disturbance is not None:
            self._set_disturbance(disturbance)
        signal, layout = self._signal, self.problem.layout
        signal[layout.state], signal[layout.innovation] = self._tracker.state, signal[layout.bias]
        return self._compute_action()

    def applied(self, u: Any) -> None:
        """Report what really reached the plant: the manipulated inputs, or all inputs in the model's order."""
        if not self._is_pending:
            raise ValueError("applied(u) must follow act(y).")
        own = self.problem.manipulated
        if self._has_disturbances and np.size(u) == len(own):
            self._inputs[:] = as_vector(u, "u", len(own))
            self._set_disturbance(self._inputs[~own])
        else:
            self._inputs[own] = as_vector(u, "u", len(self._u_offset))

    def get_unconstrained_law(self) -> LinearLaw:
        """Return the controller as matrices, as it acts within its limits and between outliers."""
        return make_control_law(self.problem, self.design, self.adaptation, self._signal[self.problem.layout.setpoint])

    def save(self, path: PathLike) -> None:
        """Write an .npz file that `lg.load` gives back as this controller, restarted."""
        problem, settings = self.problem, self._get_settings()
        if self._follower:
            settings["follower"] = self._follower.to_saved()
        saved = SavedController(
            type(self).__name__, self.model, problem.manipulated, tuple(problem.cost), problem.output_weight,
            problem.input_weight, problem.rate_weight, problem.correction_gain, self.input_scale, self.adaptation,
            self.setpoint, self.action_bounds, self.stability_probability, settings,
        )  # fmt: skip
        save_content(path, saved)

    def _get_settings(self) -> dict[str, Any]:
        """Return the attributes that a subclass adds."""
        return {}

    def _prepare(self) -> None:
        """Derive a subclass's matrices from the design."""

    def _compute_action(self) -> Array:
        u: Array = self.design.action.dot(self._signal) + self._u_offset
        if self._added is not None:
            u += self._added
        return np.minimum(np.maximum(u, self.action_bounds[0]), self.action_bounds[1]) if self._is_limited else u

    def _set_disturbance(self, disturbance: Any) -> None:
        """A missing value, or None, keeps the last one."""
        measured = ~self.problem.manipulated
        if not self._has_disturbances:
            raise ValueError("disturbance was given, but the controller has no disturbance_inputs.")
        if disturbance is not None:
            values = as_vector(disturbance, "disturbance", int(measured.sum()), missing_ok=True)
            self._inputs[measured] = np.where(np.isnan(values), self._inputs[measured], values)
            self._signal[self.problem.layout.disturbance] = (self._inputs - self.model.u_offset)[measured]

    def _catch_up(self) -> None:
        if self._is_pending:
            tracker, layout, self._is_pending = self._tracker, self.problem.layout, False
            tracker.advance(self._inputs)
            self._signal[layout.previous] = self._inputs[self._own] - self._u_offset
            if self._setpoint is not None:
                bias = self._signal[layout.bias]
                bias += self.adaptation * (tracker.innovation - bias) * tracker.observed_mask
            if self._follower:
                if found := self._follower.advance(self._inputs, self.problem):
                    self._switch_design(self._follower, *found)
                self._added = self._follower.compute_addition(self.problem, self.design)

    def _install(self, problem: ControlProblem, checked: CheckedDesign) -> None:
        model = problem.model
        self.problem, self.model, self.cost, self.design = problem, model, problem.cost, checked.design
        self.adaptation, self.stability_probability = checked.adaptation, checked.stability_probability
        self._tracker, self._gate.variances[:] = ModelTracker(model), model.innovation_cov.diagonal()
        self._u_offset, self._has_feedthrough = model.u_offset[problem.manipulated], bool(model.D.any())
        self._own = slice(None) if problem.manipulated.all() else problem.manipulated  # a slice indexes faster
        self._signal = np.eye(1, problem.layout.size, problem.layout.size - 1)[0]
        self._prepare()

    def _apply_setpoint(self) -> None:
        layout = self.problem.layout
        if self.problem.has_setpoint != (self._setpoint is not None):
            self.problem = replace(self.problem, has_setpoint=self._setpoint is not None)
            self.design, self._signal[layout.bias] = design_regulator(self.problem, self.input_scale), 0.0
            self._prepare()
        self._signal[layout.setpoint] = 0.0 if self._setpoint is None else self._setpoint - self.model.y_offset

    @limit_blas_threads
    def _switch_design(self, follower: ModelFollower, problem: ControlProblem, checked: CheckedDesign) -> None:
        """Go on with another model, from the same action. That model has absorbed the mean innovation."""
        self._added = None
        before, layout = self.planned(), problem.layout
        self._install(problem, checked)
        self._apply_setpoint()
        self._tracker.take_over(follower.tracker)
        deviations, own, signal = self._inputs - problem.model.u_offset, problem.manipulated, self._signal
        signal[layout.previous], signal[layout.disturbance] = deviations[own], deviations[~own]
        follower.absorb_jump(before - self.planned(), self.adaptation if problem.has_setpoint else None)
