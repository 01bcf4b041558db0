"""The controller protocol, and the running part that LQG and MPC share."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from latentgym.control.design import Design, make_control_law
from latentgym.control.filtering import LoopFilter
from latentgym.control.following import ModelFollower, make_follower
from latentgym.control.loops import Margins, compute_margins
from latentgym.control.ramps import RampDetector
from latentgym.control.risks import find_setpoint_risk, list_design_risks, list_model_risks
from latentgym.control.robustness import CheckedDesign
from latentgym.control.saving import describe_design, restore_design
from latentgym.control.specification import Specification, as_adaptation, design_controller
from latentgym.core.files import PathLike
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import Array, Limits, as_bounds, as_per_channel, as_symmetric, as_vector
from latentgym.estimators.adaptive_tracker import AdaptiveTracker
from latentgym.estimators.base import Estimator
from latentgym.persistence.schema import SavedController, save_content
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.regulator import LinearLaw

PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"


@runtime_checkable
class Controller(Protocol):
    """The protocol of an object that chooses actions from measurements, which `lg.collect` takes as its `policy`.

    If the object also has a method `applied(u)`, that receives the input (p,) that reached the plant after each `act`.

    Examples:
        >>> import latentgym as lg
        >>> class Proportional:
        ...     def reset(self):
        ...         pass
        ...
        ...     def act(self, y):
        ...         return -0.1 * y[:2]
        >>> isinstance(Proportional(), lg.Controller)
        True
    """

    def reset(self) -> None:
        """Discard all samples, before a new episode."""

    def act(self, y: Any) -> Any:
        """Choose the action of the current sample.

        Args:
            y: the measurement `y[t]`.

        Returns:
            The action `u[t]`.
        """


def warn_of_risks(messages: Iterable[str | None]) -> None:
    """Issue each message as a warning, from the user's line."""
    for message in filter(None, messages):
        warnings.warn(message, skip_file_prefixes=(PACKAGE_DIRECTORY,))


class ModelController:
    """A controller that runs the filter of a model. See `lg.LQG` for the arguments.

    The set point, the limits, the weights and `adaptation` can be assigned while it runs, and hold from the next
    sample. Assigning anything else raises AttributeError.
    """

    __slots__ = (
        "_action_limit",
        "_action_offset",
        "_action_addition",
        "_checked_design",
        "_filter",
        "_filters",
        "_initial_design",
        "_follower",
        "_has_disturbances",
        "_inputs",
        "_is_limited",
        "_is_pending",
        "_is_started",
        "_manipulated",
        "_ramp",
        "_rest_inputs",
        "_rest_outputs",
        "_setpoint",
        "_specification",
    )

    _inputs: Array  # all of the current sample's, in the user's units

    @limit_blas_threads
    def __init__(
        self,
        estimator: Estimator | InnovationModel,
        specification: Specification,
        setpoint: Any,
        action_limit: Any,
        excitation: float | None,
        seed: int | None,
    ) -> None:
        setpoint = None if setpoint is None else as_per_channel(setpoint, "setpoint", len(specification.model.C))
        action_limit = as_bounds(action_limit, len(specification.weights.input))
        follower = make_follower(estimator, excitation, seed)
        checked = design_controller(specification, is_provisional=follower is not None)
        self._start_running(specification, checked, setpoint, action_limit, follower)
        warn_of_risks(list_model_risks(estimator, specification.model, specification.uncertainty))
        warn_of_risks(self._list_risks())

    @classmethod
    def from_saved(cls, saved: SavedController, follower: ModelFollower | None) -> Self:
        """Return the controller that `save` wrote, with the `follower` that was restored from `saved.follower`."""
        controller = object.__new__(cls)
        controller._set_settings(saved.settings)
        action_limit = as_bounds(Limits(*saved.action_bounds), len(saved.weights[1]))
        controller._start_running(*restore_design(saved), saved.setpoint, action_limit, follower)
        return controller

    def _start_running(
        self,
        specification: Specification,
        checked: CheckedDesign,
        setpoint: Array | None,
        action_limit: Limits,
        follower: ModelFollower | None,
    ) -> None:
        """Build the running state from a design."""
        manipulated = specification.manipulated
        self._specification = specification
        self._checked_design = checked
        self._initial_design = specification, checked
        self._setpoint = setpoint
        self._follower = follower
        self._action_limit = action_limit
        self._has_disturbances = not manipulated.all()
        self._manipulated = manipulated if self._has_disturbances else slice(None)  # a slice indexes faster
        self._prepare_matrices()
        self.reset()

    # What the design gave

    @property
    def design(self) -> Design:
        """The current law, with its problem and its filter."""
        return self._checked_design.design

    @property
    def model(self) -> InnovationModel:
        """The model of the current design."""
        return self.design.problem.model

    @property
    def tracker(self) -> AdaptiveTracker | None:
        """The tracker from which the controller takes new models, with its `alarms`; None for a fixed model."""
        return self._follower.tracker if self._follower else None

    @property
    def stability_probability(self) -> float:
        """The fraction of the plants drawn from the uncertainty on which the loop is stable; NaN without one."""
        return self._checked_design.stability_probability

    @property
    def input_scale(self) -> float:
        """The factor by which the input weight was multiplied to raise `stability_probability`; 1 if it was not."""
        return self.design.regulator.input_scale

    @property
    def margins(self) -> Margins:
        """The gain and phase margins of the unconstrained loop on the model."""
        return compute_margins(self.design)

    def get_unconstrained_law(self) -> LinearLaw:
        """Return the controller as matrices, which hold while no limit is active and no outlier is skipped.

        Returns:
            The matrices `action`, `update` and `from_applied` of a linear law, at the current set point.
        """
        signal = self._filter.signal.copy()
        if self._setpoint is not None:
            signal[self.design.problem.layout.setpoint] = self._setpoint - self.model.y_offset
        return make_control_law(self.design, signal)

    # What can be assigned

    @property
    def setpoint(self) -> Array | None:
        """The outputs (m,) to hold, or None. Assign it at each sample to follow a ramp."""
        return self._setpoint

    @setpoint.setter
    def setpoint(self, value: Any) -> None:
        setpoint = None if value is None else as_per_channel(value, "setpoint", len(self.model.C))
        if (setpoint is None) != (self._setpoint is None):
            self._redesign(setpoint)
            return
        self._setpoint = setpoint
        self._ramp.is_idle = setpoint is None
        warn_of_risks([find_setpoint_risk(self.design.problem, setpoint)])

    @property
    def action_limit(self) -> Limits:
        """The bounds `.lb` and `.ub` of the action, each (p,). Assign any value that the constructor takes."""
        return self._action_limit

    @action_limit.setter
    def action_limit(self, value: Any) -> None:
        self._action_limit = as_bounds(value, len(self._action_offset))
        self._update_limits()

    @property
    def output_weight(self) -> Array:
        """The weight Q (m, m) on the outputs. Assigning it redesigns the controller."""
        return self._specification.weights.output

    @output_weight.setter
    def output_weight(self, value: Any) -> None:
        self._change_weight("output", value)

    @property
    def input_weight(self) -> Array:
        """The weight R (p, p) on the action, before `input_scale`. Assigning it redesigns the controller."""
        return self._specification.weights.input

    @input_weight.setter
    def input_weight(self, value: Any) -> None:
        self._change_weight("input", value)

    @property
    def adaptation(self) -> float | None:
        """The rate per sample at which loads are estimated. Assign None to have it chosen."""
        load_filter = self.design.load_filter
        return self._specification.adaptation if load_filter is None else load_filter.adaptation

    @adaptation.setter
    def adaptation(self, value: float | None) -> None:
        self._redesign(self._setpoint, adaptation=as_adaptation(value))

    # Running

    def reset(self, *, y: Any = None, u: Any = None) -> None:
        """Discard all samples. A controller on an `AdaptiveKalman` returns to its first model.

        Args:
            y: (m,) the outputs at which the plant is at rest; by default, under a set point, the first measurement.
            u: the inputs that hold it there: the manipulated ones, or all in the model's order. By default they are
                those that the model needs for `y`, which is right if there is no load.

        Raises:
            ValueError: if `y` or `u` has the wrong size.
        """
        rest_point = self._as_rest_point(y, u)
        self._is_pending = False
        if self._follower:
            self._return_to_first_model(self._follower)
        self._begin_run(*rest_point)

    def restart(self, *, y: Any = None, u: Any = None) -> None:
        """Start a new run of the same plant. Unlike `reset`, this keeps the model that the controller has learned.

        Args:
            y: (m,) the outputs at which the plant is at rest, as in `reset`.
            u: the inputs that hold it there, as in `reset`.

        Raises:
            ValueError: if `y` or `u` has the wrong size.
        """
        rest_point = self._as_rest_point(y, u)
        self._finish_pending_sample()
        self._begin_run(*rest_point)

    def act(self, y: Any, disturbance: Any = None) -> Array:
        """Update the filter with a measurement, and choose the action of the same sample.

        With feedthrough the action depends only on the predicted state, so `planned()` gives it before `y[t]`
        exists. `act(y)` then takes the resulting measurement, and returns the same action.

        Args:
            y: (m,) the measurement `y[t]`, with NaN for a missing output.
            disturbance: the current values of the `disturbance_inputs`. NaN, or None for all, keeps the last value.

        Returns:
            The action `u[t]` (p,), within the limits.

        Raises:
            ValueError: if an argument has the wrong size, or `disturbance` is given without `disturbance_inputs`.
        """
        self._begin_sample(y, disturbance)
        action = self._plan_action() if self._filter.acts_before_measurement else None
        for each in self._filters:
            each.observe(y)
        if self._follower:
            self._follower.tracker.observe(y)
        if action is None:
            action = self._compute_action()
        self._inputs[self._manipulated] = action
        self._is_pending = True
        return action

    def planned(self, disturbance: Any = None) -> Array:
        """Compute the action of the next sample from the predicted state alone, before its measurement exists.

        Args:
            disturbance: the current values of the `disturbance_inputs`. NaN, or None for all, keeps the last value.

        Returns:
            The action (p,), within the limits.

        Raises:
            ValueError: if an argument has the wrong size, or `disturbance` is given without `disturbance_inputs`.
        """
        self._begin_sample(None, disturbance)
        self._is_started |= self._filter.acts_before_measurement  # the next measurement is then not at rest
        return self._plan_action()

    def applied(self, u: Any) -> None:
        """Report the input that reached the plant, if it differs from the result of the last `act`.

        Args:
            u: the manipulated inputs, or all inputs in the model's order.

        Raises:
            ValueError: if the call does not follow `act`, or `u` has the wrong size.
        """
        if not self._is_pending:
            raise ValueError("applied(u) must follow act(y).")
        self._inputs = self._as_inputs(u, self._inputs)
        if self._has_disturbances:
            self._write_disturbance()

    def save(self, path: PathLike) -> None:
        """Save the controller, without pickle. `lg.load` returns it as after `restart`.

        Args:
            path: the .npz file to write.
        """
        saved = SavedController(
            name=type(self).__name__,
            **describe_design(self._specification, self._checked_design),
            setpoint=self._setpoint,
            action_bounds=tuple(self._action_limit),
            follower=self._follower.to_saved() if self._follower else None,
            settings=self._get_settings(),
        )
        save_content(path, saved)

    # What a subclass may replace

    def _get_settings(self) -> dict[str, Any]:
        """Return what a subclass adds to the saved file."""
        return {}

    def _set_settings(self, settings: dict[str, Any]) -> None:
        """Take what `_get_settings` returned."""

    def _prepare_matrices(self) -> None:
        """Derive the running matrices from the design."""
        self._action_offset = self.model.u_offset[self._specification.manipulated]
        self._update_limits()

    def _update_limits(self) -> None:
        """Bring the limits into force."""
        self._is_limited = bool(np.isfinite(self._action_limit).any())

    def _list_risks(self) -> Iterator[str | None]:
        yield from list_design_risks(self._checked_design, self._specification.uncertainty)
        yield find_setpoint_risk(self.design.problem, self._setpoint)

    def _make_filters(self) -> list[LoopFilter]:
        """Return the filter of the law, and then any others."""
        return [LoopFilter(self.design)]

    def _compute_action(self) -> Array:
        u: Array = self._checked_design.design.action.dot(self._filter.signal) + self._action_offset
        if self._action_addition is not None:
            u += self._action_addition
        return self._action_limit.clip(u) if self._is_limited else u

    # The steps of a sample

    @property
    def _awaits_rest_point(self) -> bool:
        """Whether the filters are yet to start from a plant at rest, and not from the model's initial state."""
        starts_at_rest = self._setpoint is not None or self._rest_outputs is not None or self._rest_inputs is not None
        return starts_at_rest and not self._is_started

    def _begin_run(self, rest_outputs: Array | None, rest_inputs: Array | None) -> None:
        if self._follower:
            self._follower.restart()
        self._rest_outputs = rest_outputs
        self._rest_inputs = rest_inputs
        self._is_started = False
        self._action_addition: Array | None = None  # to the action, by a controller that follows its model
        self._ramp = RampDetector()
        self._inputs = np.array(self.model.u_offset)
        self._replace_filters()

    def _replace_filters(self) -> None:
        self._filters = self._make_filters()
        self._filter = self._filters[0]
        self._ramp.is_idle = self._setpoint is None

    def _begin_sample(self, y: Any, disturbance: Any) -> None:
        self._finish_pending_sample()
        if not self._is_started:
            self._switch_on(y, disturbance)
        elif disturbance is not None:
            self._take_disturbance(disturbance)
        if self._setpoint is not None and not self._ramp.is_idle:
            self._filter.set_setpoint(self._setpoint, self._ramp.take_setpoint(self._setpoint))

    def _switch_on(self, y: Any, disturbance: Any) -> None:
        """Settle the inputs before the first sample. Start each filter at rest there, once an output is known."""
        outputs = self._rest_outputs
        if outputs is None and y is not None:
            outputs = as_vector(y, "y", len(self.model.C), missing_ok=True)
        self._inputs[self._manipulated] = self._action_limit.clip(self._inputs[self._manipulated])
        if self._rest_inputs is not None:
            self._inputs = np.where(np.isnan(self._rest_inputs), self._inputs, self._rest_inputs)
        if disturbance is not None:
            self._take_disturbance(disturbance)
        self._write_disturbance()
        if not self._awaits_rest_point:
            self._is_started = y is not None
        elif outputs is not None and not np.isnan(outputs).all():
            self._start_at_rest(outputs)
            self._is_started = True
        for each in self._filters:
            each.set_previous(self._inputs)

    def _start_at_rest(self, outputs: Array) -> None:
        expected = self.model.y_offset if self._setpoint is None else self._setpoint
        outputs = np.where(np.isnan(outputs), expected, outputs)
        if self._rest_inputs is None:
            self._inputs[self._manipulated] = self._action_limit.clip(self._filter.find_holding_action(outputs))
        for each in self._filters:
            each.start_at_rest(self._inputs, outputs)
        if self._rest_inputs is not None:
            self._filter.anchor_target(self._inputs, outputs)

    def _plan_action(self) -> Array:
        for each in self._filters:
            each.predict()
        return self._compute_action()

    def _finish_pending_sample(self) -> None:
        """Finish the last sample. That waits until now, as `applied` may change its inputs."""
        if not self._is_pending:
            return
        self._is_pending = False
        for each in self._filters:
            each.advance(self._inputs)
        self._ramp.advance()
        if self._follower:
            self._follow_model(self._follower)

    def _as_rest_point(self, y: Any, u: Any) -> tuple[Array | None, Array | None]:
        """Return the outputs (m,) and all inputs (p,), with NaN for a measured disturbance that `u` lacks."""
        outputs = None if y is None else as_vector(y, "y", len(self.model.C), missing_ok=True).copy()
        inputs = None if u is None else self._as_inputs(u, np.full(len(self.model.u_offset), np.nan))
        return outputs, inputs

    def _as_inputs(self, u: Any, current: Array) -> Array:
        """Return all inputs (p,) from the manipulated ones or from all. The others stay as in `current`."""
        if np.size(u) == len(current):
            return as_vector(u, "u", len(current)).copy()
        inputs = current.copy()
        inputs[self._manipulated] = as_vector(u, "u", len(self._action_offset))
        return inputs

    def _take_disturbance(self, disturbance: Any) -> None:
        """A missing value keeps the last one."""
        if not self._has_disturbances:
            raise ValueError("disturbance was given, but the controller has no disturbance_inputs.")
        is_measured = ~self._specification.manipulated
        values = as_vector(disturbance, "disturbance", int(is_measured.sum()), missing_ok=True)
        self._inputs[is_measured] = np.where(np.isnan(values), self._inputs[is_measured], values)
        self._write_disturbance()

    def _write_disturbance(self) -> None:
        for each in self._filters:
            each.set_disturbance(self._inputs)

    # Changes of the design

    def _change_weight(self, name: str, value: Any) -> None:
        specification = self._specification
        if specification.cost is not None:
            raise ValueError(f"This controller has a state cost, so {name}_weight would have no effect.")
        weight = as_symmetric(value, f"{name}_weight", len(getattr(specification.weights, name)))
        self._redesign(self._setpoint, weights=specification.weights._replace(**{name: weight}))

    @limit_blas_threads
    def _redesign(self, setpoint: Array | None, **changes: Any) -> None:
        """Go on with `setpoint` and the `changes` of the specification. If that has no design, nothing changes."""
        self._finish_pending_sample()
        specification = replace(self._specification, has_setpoint=setpoint is not None, **changes)
        checked = design_controller(specification, is_provisional=self._follower is not None)
        if (setpoint is None) != (self._setpoint is None):
            self._ramp = RampDetector()
        self._setpoint = setpoint
        self._install_design(specification, checked)
        warn_of_risks(self._list_risks())

    @limit_blas_threads
    def _reinstall_design(self) -> None:
        """Go on with the same design, after a change of what `_prepare_matrices` depends on."""
        self._finish_pending_sample()
        self._install_design(self._specification, self._checked_design)
        warn_of_risks(self._list_risks())

    def _install_design(
        self, specification: Specification, checked: CheckedDesign, source: AdaptiveTracker | None = None
    ) -> None:
        """Go on with another design, from the state of `source` or of the present filters."""
        old_filters = self._filters
        self._specification = specification
        self._checked_design = checked
        self._prepare_matrices()
        self._replace_filters()
        if not self._is_started:
            return
        for each in self._filters:
            old = old_filters[-1] if each.design.load_filter else old_filters[0]
            each.continue_from(old, source or old.tracker, self._inputs)
            if each.design.load_filter and not old.design.load_filter:  # the load so far shows only in the innovation
                outputs = old.predict_outputs(self._inputs) + old.tracker.innovation
                each.start_at_rest(self._inputs, outputs)
                each.anchor_target(self._inputs, outputs)

    def _follow_model(self, follower: ModelFollower) -> None:
        """Give the sample to the adaptive tracker, and switch to a newer model once that has a safe design."""
        if found := follower.advance(self._inputs, self._specification):
            self._switch_model(follower, *found)
        self._action_addition = follower.compute_addition(self.design)

    @limit_blas_threads
    def _switch_model(self, follower: ModelFollower, specification: Specification, checked: CheckedDesign) -> None:
        self._action_addition = None
        old_action = self.planned()
        self._install_design(specification, checked, follower.tracker)
        follower.absorb_jump(old_action - self.planned())

    def _return_to_first_model(self, follower: ModelFollower) -> None:
        first, checked = self._initial_design
        specification = replace(self._specification, model=first.model, uncertainty=first.uncertainty)
        if not specification.has_same_objective(first):
            checked = design_controller(specification, is_provisional=True)
        if checked is not self._checked_design:
            self._specification = specification
            self._checked_design = checked
            self._prepare_matrices()
        follower.reset(checked.is_safe)
