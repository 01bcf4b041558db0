"""The running filter of a controller, which keeps the signal on which its law acts."""

from typing import Any

import numpy as np

from latentgym.control.design import Design
from latentgym.core.validation import Array
from latentgym.estimators.tracker import ModelTracker
from latentgym.statespace.equilibrium import compute_rest_map
from latentgym.statespace.outlier_gate import OutlierGate

GATE_DEVIATIONS = 15.0


class LoopFilter:
    """At each sample: `set_disturbance`, `observe`, read `signal`, and then `advance`.

    Attributes:
        design: whose filter this is.
        signal: laid out as `design.problem.layout`.
        tracker: runs `design.filter_model`.
        acts_before_measurement: whether y[t] depends on the action u[t].
    """

    def __init__(self, design: Design) -> None:
        problem = design.problem
        model = design.filter_model
        self.design = design
        self.tracker = ModelTracker(model)
        self._layout = problem.layout
        self._gate = OutlierGate(model.innovation_cov.diagonal(), GATE_DEVIATIONS)
        self._manipulated = slice(None) if problem.manipulated.all() else problem.manipulated  # a slice is faster
        self._action_offset = model.u_offset[problem.manipulated]
        self._has_feedthrough = bool(model.D.any())
        self.acts_before_measurement = bool(model.D[:, problem.manipulated].any())
        self.signal = np.zeros(problem.layout.size)
        self.signal[-1] = 1.0

    def set_previous(self, inputs: Array) -> None:
        """Take the last action from all `inputs` (p,), in the user's units."""
        self.signal[self._layout.previous] = inputs[self._manipulated] - self._action_offset

    def set_disturbance(self, inputs: Array) -> None:
        """Take the measured disturbances from all `inputs` (p,)."""
        deviations = inputs - self.design.filter_model.u_offset
        self.signal[self._layout.disturbance] = deviations[~self.design.problem.manipulated]

    def set_setpoint(self, setpoint: Array, slope: Array) -> None:
        """Take the set point (m,) in the user's units, and its change (m,) per sample."""
        self.signal[self._layout.setpoint] = setpoint - self.design.filter_model.y_offset
        self.signal[self._layout.slope] = slope

    def observe(self, y: Any) -> None:
        """Put the state and the innovation after the measurement `y` (m,) into the signal. Outliers are skipped."""
        tracker = self.tracker
        signal = self.signal
        layout = self._layout
        innovation = tracker.observe(y)
        known_feedthrough: Array | float = 0.0
        if self._has_feedthrough:
            manipulated = self.design.problem.manipulated
            D = self.design.filter_model.D
            known_feedthrough = D[:, ~manipulated] @ signal[layout.disturbance]
            innovation -= known_feedthrough + D[:, manipulated] @ signal[layout.previous]
            innovation *= tracker.observed_mask
        if (outliers := self._gate.find_outliers(innovation)) is not None:
            tracker.discard(outliers)
        if tracker.has_steady_measurement and not self._has_feedthrough:
            signal[layout.state] = tracker.state
            signal[layout.innovation] = innovation
        else:
            signal[layout.state], signal[layout.innovation] = tracker.compute_steady_equivalent(known_feedthrough)

    def predict(self) -> None:
        """Put the predicted state into the signal, with no innovation."""
        self.signal[self._layout.state] = self.tracker.state
        self.signal[self._layout.innovation] = 0.0

    def advance(self, inputs: Array) -> None:
        """Take all `inputs` (p,) that reached the plant."""
        self.tracker.advance(inputs)
        self.set_previous(inputs)

    def predict_outputs(self, inputs: Array) -> Array:
        """Return the outputs (m,) that are expected at the coming sample, under `inputs` (p,)."""
        model = self.design.filter_model
        return np.asarray(model.C @ self.tracker.state + model.D @ (inputs - model.u_offset) + model.y_offset)

    def get_innovation_std(self) -> Array:
        """Return the deviation (m,) of the recent innovations, or the model's where that is smaller."""
        deviations: Array = np.sqrt(np.minimum(self._gate.recent_variances, self._gate.variances))
        return deviations

    def find_holding_action(self, y: Array) -> Array:
        """Return the action that holds the outputs `y` (m,) under the measured disturbances, if there is no load."""
        deviation = y - self.design.filter_model.y_offset
        action = self.design.problem.find_holding_action(deviation, self.signal[self._layout.disturbance])
        return np.asarray(action + self._action_offset)

    def start_at_rest(self, inputs: Array, y: Array) -> None:
        """Go on as if the plant had always rested at all `inputs` (p,) and the outputs `y` (m,)."""
        model = self.design.filter_model
        deviations = np.concatenate([inputs - model.u_offset, y - model.y_offset, [1.0]])
        self.tracker.start_from(compute_rest_map(model)[: model.core.order] @ deviations, inputs)
        self.set_previous(inputs)
        self.predict()

    def anchor_target(self, inputs: Array, y: Array) -> None:
        """After `start_at_rest`: where several actions hold the same outputs, let the target stay at this one."""
        signal = self.signal.copy()
        signal[self._layout.setpoint] = y - self.design.filter_model.y_offset
        target = self.design.problem.target_input @ signal + self._action_offset
        self.signal[self._layout.anchor] = inputs[self._manipulated] - target

    def continue_from(self, other: LoopFilter, source: ModelTracker, inputs: Array) -> None:
        """Between samples: go on from `other`, with the state of `source`, after the last `inputs` (p,)."""
        self.tracker.take_over(source)
        if self.design.problem.bias_size:  # the bias keeps the predicted outputs as they were
            state = self.tracker.state[: self.tracker.model.core.order]
            state[-self.design.problem.bias_size :] += other.predict_outputs(inputs) - self.predict_outputs(inputs)
            self.tracker.set_state(state)
        self.signal[self._layout.anchor] = other.signal[other._layout.anchor]
        self._gate.set_running_state(other._gate.get_running_state())
        self.set_previous(inputs)
        self.set_disturbance(inputs)
