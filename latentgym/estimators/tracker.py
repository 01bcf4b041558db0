"""The running filter of an `InnovationModel`."""

import copy
from math import isfinite
from typing import Any, ClassVar

import numpy as np

from latentgym.core.linalg import compute_signed_factors
from latentgym.core.resumable import Resumable
from latentgym.core.validation import Array, Mask, as_vector
from latentgym.estimators.base import Tracker
from latentgym.statespace.basis import fit_state_map, make_state_basis
from latentgym.statespace.missing_inputs import InputBuffer
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.square_root_filter import ExcessCovariance, Gains, make_excess_covariance

_NO_RESTART = np.zeros(1, dtype=bool)


class ModelTracker(Tracker, Resumable):
    """The same filter as `InnovationModel.estimate`, one sample at a time and in constant memory.

    Gains vary with time after the start and after a gap (NaN), until the filter is steady again. `advance` without
    `observe` coasts. With feedthrough, `observe` cannot know u[t] and leaves D u[t] in the innovation; `advance`
    and `step` still give the right state, and `innovation` is right after them.
    """

    running: ClassVar[tuple[str, ...]] = (
        "_signal", "_previous", "_excess", "_inputs", "_is_observed", "_missing", "_is_fast",
    )  # fmt: skip

    def __init__(self, model: InnovationModel) -> None:
        self._set_model(model)
        self.reset()

    def _set_model(self, model: InnovationModel) -> None:
        self.model, core = model, model.core
        n = core.order
        m, tap_count = core.D.shape
        self._x = slice(0, n)
        self._u = slice(n, n + tap_count)
        self._y = slice(n + tap_count, n + tap_count + m)
        self._shapes = (len(model.input_names),), (m,)
        self._tap_offset = core.u_offset
        self._has_delays = core is not model
        # Each acts on the signal (x, u at the taps, y, 1), so a steady step is one product.
        self._to_state = np.column_stack(core.get_predictor())
        self._to_innovation = np.column_stack([-core.C, -core.D, np.eye(m), core.D @ core.u_offset - core.y_offset])
        self._before_input = np.column_stack([-core.C, 0 * core.D, np.eye(m), -core.y_offset])
        self._steady_gain, self._none_missing = core.K, np.zeros((1, m), dtype=bool)
        self._gains: Gains | None = None

    def reset(self) -> Array:
        model = self.model
        self._signal = np.concatenate([model.initial_mean, self._tap_offset, model.y_offset, [1.0]])
        self._previous = self._signal.copy()
        self._excess = model.filter_matrices.planner.start.copy()
        self._inputs = InputBuffer(model.input_std, model.input_correlation, model.taps)
        self._is_observed = False
        self._missing: Mask | None = None  # the outputs that the latest measurement lacked
        self._is_fast = False  # the last step was one product, and bypassed `_inputs`
        return self.state

    @property
    def state(self) -> Array:
        """The predicted state x[t|t-1], (n,)."""
        core_state = self._signal[self._x]
        return np.concatenate((core_state, self._inputs.registers)) if self._has_delays else core_state.copy()

    @property
    def is_steady(self) -> bool:
        """Whether the filter runs at the model's gain K."""
        return self._is_fast or (self._excess.is_zero and not self._inputs.is_uncertain)

    @property
    def has_steady_measurement(self) -> bool:
        """After `observe`: whether the measurement is complete, and takes the gain K."""
        return self._missing is None and (self._is_fast or self._excess.is_zero)

    @property
    def innovation(self) -> Array:
        """The latest innovation, (m,); 0 where the output was missing."""
        innovation: Array = (
            self._before_input.dot(self._signal) if self._is_observed else self._to_innovation.dot(self._previous)
        )
        return innovation if self._missing is None else np.where(self._missing, 0.0, innovation)

    @property
    def observed_mask(self) -> Mask:
        """(m,): the outputs that the latest measurement had."""
        return np.ones(self._shapes[1], dtype=bool) if self._missing is None else ~self._missing

    def discard(self, outputs: Mask) -> None:
        """After `observe`: treat the `outputs` (m,) of that measurement as missing."""
        self._missing = outputs | ~self.observed_mask

    def compute_steady_equivalent(self, direct: Array | float = 0.0) -> tuple[Array, Array]:
        """After `observe`: return the expected state (n,) and innovation (m,) of the filter in steady state.

        `direct` (m,) is the known feedthrough in that measurement.
        """
        if not self._is_observed:
            raise ValueError("The measurement for this sample is not in yet; call observe(y) first.")
        state, innovation = self.state, self.innovation
        if type(direct) is not float:
            innovation -= direct * self.observed_mask
        if self.has_steady_measurement:
            return state, innovation
        n, m = self._x.stop, len(innovation)
        gains = self._plan(self._excess.copy(), np.zeros((0, len(self._tap_offset))))
        correction = gains[n + m :].dot(innovation)
        state[:n] += correction[:n]
        return state, correction[n:]

    def observe(self, y: Any) -> Array:
        if self._is_observed:
            raise ValueError("observe was called twice for one sample; call advance(u) in between.")
        if type(y) is not np.ndarray or y.shape != self._shapes[1] or y.dtype.kind != "f":
            y = as_vector(y, "y", *self._shapes[1], missing_ok=True)
        self._signal[self._y] = y
        innovation: Array = self._before_input.dot(self._signal)
        if isfinite(innovation[0]):  # any NaN spreads to every entry
            self._is_observed, self._missing = True, None
            return innovation
        self._missing = np.isnan(as_vector(y, "y", len(y), missing_ok=True))
        self._signal[self._y][self._missing] = 0.0
        self._is_observed = True
        return self.innovation

    def advance(self, u: Any = None) -> Array:
        if type(u) is not np.ndarray or u.shape != self._shapes[0] or u.dtype.kind != "f":
            u = as_vector(u, "u", *self._shapes[0], missing_ok=True)
        if not (is_finite := isfinite(u.dot(u))):
            as_vector(u, "u", len(u), missing_ok=True)
        if not self._is_observed:
            self.observe(np.full(self._shapes[1], np.nan))
        signal, input_std = self._signal, None
        if self._is_fast and self._missing is None and is_finite:
            signal[self._u] = u
            state: Array = self._to_state.dot(signal)
        else:
            state, input_std = self._advance_exactly(u)
        self._signal, self._previous, self._is_observed = self._previous, signal, False
        self._signal[self._x] = state
        return self.state if self._end_sample(input_std) or self._has_delays else state

    def step(self, u: Any, y: Any) -> Array:
        signal = self._signal
        if (
            type(u) is type(y) is np.ndarray
            and (u.shape, y.shape) == self._shapes
            and self._is_fast
            and not self._is_observed
        ):
            signal[self._u], signal[self._y] = u, y
            state: Array = self._to_state.dot(signal)
            if isfinite(state[0]):
                self._signal, self._previous, self._missing = self._previous, signal, None
                self._signal[self._x] = state
                return self.state if self._end_sample(None) else state
        u = as_vector(u, "u", *self._shapes[0], missing_ok=True)  # a bad input must not leave half a step
        return super().step(u, y)

    def set_state(self, core_state: Array) -> None:
        """Between samples: replace the predicted state of the model's core."""
        self._signal[self._x] = core_state

    def start_from(self, core_state: Array, u: Array) -> None:
        """Begin in steady state at `core_state`, with the constant input `u` (p,) in the delay states."""
        self.reset()
        self.set_state(core_state)
        self._inputs.fill(u - self.model.u_offset)
        self._excess = make_excess_covariance(np.zeros((0, len(core_state))))

    def take_over(self, other: ModelTracker) -> None:
        """Between samples: go on from `other`, whose model has the same dead time and may have another state."""
        n = self._x.stop
        mapping = fit_state_map(other.model, make_state_basis(self.model, n, 2 * n // len(self.model.C) + 8))[0]
        self._inputs.set_running_state(copy.deepcopy(other._inputs.get_running_state()))
        self._inputs.shift(other.model.u_offset - self.model.u_offset)
        self._signal[self._x] = mapping @ np.append(other._signal[other._x], 1.0)
        if other._is_fast:
            self._inputs.push(other._previous[other._u] - self.model.u_offset)
        self._excess = make_excess_covariance(*compute_signed_factors(other._excess.transform(mapping[:, :-1])))

    def _end_sample(self, input_std: Array | None) -> bool:
        """Let a subclass take the sample in `_previous`, and its inputs' error. Return whether the state moved."""
        return False

    def _advance_exactly(self, u: Array) -> tuple[Array, Array]:
        model, signal = self.model, self._signal
        if self._is_fast:
            self._inputs.push(self._previous[self._u] - model.u_offset)
        deviation, input_std = self._inputs.push(u - model.u_offset)
        signal[self._u] = deviation + self._tap_offset
        state: Array = self._to_state.dot(signal)
        if self._missing is not None or not self._excess.is_zero or input_std.dot(input_std):
            gain = self._plan(self._excess, input_std[None])[self._x]
            state += (gain - self._steady_gain).dot(self._to_innovation.dot(signal))
        self._is_fast = not self._has_delays and self._excess.is_zero and isfinite(u.dot(u))
        return state, input_std

    def _plan(self, excess: ExcessCovariance, input_std: Array) -> Array:
        """Return this sample's entry of `Gains.matrices`, with the corrections."""
        missing, planner = (
            self._none_missing if self._missing is None else self._missing[None],
            self.model.correction_planner,
        )
        if self._gains is None:
            self._gains = planner.allocate_gains(1)
        gains: Array = self._gains.matrices[
            planner.fill_gains(self._gains, excess, missing, input_std, _NO_RESTART) - 1
        ]
        return gains
