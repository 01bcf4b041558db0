"""The running filter of an `InnovationModel`."""

import copy
from collections.abc import Mapping
from math import isfinite
from typing import Any, ClassVar, override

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
    `observe` coasts. With feedthrough, `observe` cannot know `u[t]` and leaves `D u[t]` in the innovation; `advance`
    and `step` still give the right state, and `innovation` is right after them.

    Attributes:
        model: The `InnovationModel` that is being filtered.

    Examples:
        >>> import numpy as np
        >>> import latentgym as lg
        >>> system = lg.LinearSystem(A=0.5, B=1.0, C=1.0, W=0.1, V=0.1)
        >>> tracker = lg.Kalman(system).online()
        >>> tracker.observe(np.array([0.0]))
        array([0.])
        >>> tracker.advance(np.array([2.0]))
        array([2.])
    """

    saved_fields: ClassVar[Mapping[str, str]] = {
        "current_signal": "_signal",
        "previous_signal": "_previous",
        "excess_covariance": "_excess",
        "input_buffer": "_inputs",
        "has_measurement": "_is_observed",
        "missing_outputs": "_missing",
        "is_on_fast_path": "_is_fast",
    }

    def __init__(self, model: InnovationModel) -> None:
        self._set_model(model)
        self.reset()

    def _set_model(self, model: InnovationModel) -> None:
        """Build the matrices of `model`, and leave the running state as it is."""
        self.model = model
        core = model.core
        n = core.order
        m, tap_count = core.D.shape
        # The signal vector is (x, u at the taps, y, 1), so that a steady step is one matrix product.
        self._x = slice(0, n)
        self._u = slice(n, n + tap_count)
        self._y = slice(n + tap_count, n + tap_count + m)
        self._to_state = np.column_stack(core.get_predictor())
        self._to_innovation = np.column_stack([-core.C, -core.D, np.eye(m), core.D @ core.u_offset - core.y_offset])
        self._to_innovation_without_input = np.column_stack([-core.C, np.zeros_like(core.D), np.eye(m), -core.y_offset])

        self._input_shape = (len(model.input_names),)
        self._output_shape = (m,)
        self._tap_offset = core.u_offset
        self._has_delays = core is not model
        self._steady_gain = core.K
        self._none_missing = np.zeros((1, m), dtype=bool)
        self._gains: Gains | None = None

    @override
    def reset(self) -> Array:
        model = self.model
        self._signal = np.concatenate([model.initial_mean, self._tap_offset, model.y_offset, [1.0]])
        self._previous = self._signal.copy()
        self._excess = model.filter_matrices.planner.start.copy()
        self._inputs = InputBuffer(model.input_std, model.input_correlation, model.taps)
        self._is_observed = False
        self._missing: Mask | None = None  # the outputs that the latest measurement lacked
        self._is_fast = False  # the next step may be one product, and bypass `_inputs`
        return self.state

    @property
    def state(self) -> Array:
        """The predicted state `x[t|t-1]`, (n,)."""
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
        innovation: Array
        if self._is_observed:
            innovation = self._to_innovation_without_input.dot(self._signal)
        else:
            innovation = self._to_innovation.dot(self._previous)
        return innovation if self._missing is None else np.where(self._missing, 0.0, innovation)

    @property
    def observed_mask(self) -> Mask:
        """The outputs that the latest measurement had, (m,)."""
        return np.ones(self._output_shape, dtype=bool) if self._missing is None else ~self._missing

    def discard(self, outputs: Mask) -> None:
        """Treat some outputs of the current measurement as missing. Call it after `observe`.

        Args:
            outputs: The mask (m,) of the outputs to discard.
        """
        self._missing = outputs | ~self.observed_mask

    def compute_steady_equivalent(self, direct: Array | float = 0.0) -> tuple[Array, Array]:
        """Return the expected state and innovation of the steady-state filter. Call it after `observe`.

        Args:
            direct: The known feedthrough (m,) in the current measurement.

        Returns:
            The state (n,) and the innovation (m,).

        Raises:
            ValueError: If `observe` has not been called for this sample.
        """
        if not self._is_observed:
            raise ValueError("The measurement for this sample is not in yet; call observe(y) first.")
        state = self.state
        innovation = self.innovation
        if type(direct) is not float:
            innovation -= direct * self.observed_mask
        if self.has_steady_measurement:
            return state, innovation
        n = self._x.stop
        m = len(innovation)
        gains = self._plan_gains(self._excess.copy(), np.zeros((0, len(self._tap_offset))))
        correction = gains[n + m :].dot(innovation)
        state[:n] += correction[:n]
        return state, correction[n:]

    # The next three methods run at every sample, so they check their arguments inline and avoid further calls.

    @override
    def observe(self, y: Any) -> Array:
        if self._is_observed:
            raise ValueError("observe was called twice for one sample; call advance(u) in between.")
        if type(y) is not np.ndarray or y.shape != self._output_shape or y.dtype.kind != "f":
            y = as_vector(y, "y", *self._output_shape, missing_ok=True)
        self._signal[self._y] = y
        innovation: Array = self._to_innovation_without_input.dot(self._signal)
        if isfinite(innovation[0]):  # any NaN spreads to every entry
            self._is_observed = True
            self._missing = None
            return innovation
        self._missing = np.isnan(as_vector(y, "y", len(y), missing_ok=True))
        self._signal[self._y][self._missing] = 0.0
        self._is_observed = True
        return self.innovation

    @override
    def advance(self, u: Any = None) -> Array:
        if type(u) is not np.ndarray or u.shape != self._input_shape or u.dtype.kind != "f":
            u = as_vector(u, "u", *self._input_shape, missing_ok=True)
        is_finite = isfinite(u.dot(u))
        if not is_finite:
            as_vector(u, "u", len(u), missing_ok=True)  # accepts NaN, and raises for infinity
        if not self._is_observed:
            self.observe(np.full(self._output_shape, np.nan))
        if self._is_fast and self._missing is None and is_finite:
            self._signal[self._u] = u
            state: Array = self._to_state.dot(self._signal)
            input_std = None
        else:
            state, input_std = self._advance_exactly(u)
        self._signal, self._previous = self._previous, self._signal
        self._signal[self._x] = state
        self._is_observed = False
        may_have_changed = self._end_sample(input_std)
        return self.state if may_have_changed or self._has_delays else state

    @override
    def step(self, u: Any, y: Any) -> Array:
        signal = self._signal
        if (
            type(u) is type(y) is np.ndarray
            and u.shape == self._input_shape
            and y.shape == self._output_shape
            and self._is_fast
            and not self._is_observed
        ):
            signal[self._u] = u
            signal[self._y] = y
            state: Array = self._to_state.dot(signal)
            if isfinite(state[0]):  # any NaN spreads to every entry
                self._signal, self._previous = self._previous, signal
                self._signal[self._x] = state
                self._missing = None
                return self.state if self._end_sample(None) else state
        u = as_vector(u, "u", *self._input_shape, missing_ok=True)  # an invalid u must raise before y is observed
        return super().step(u, y)

    def set_state(self, core_state: Array) -> None:
        """Replace the predicted state between two samples.

        Args:
            core_state: The state of `model.core`, which has no delay states.
        """
        self._signal[self._x] = core_state

    def start_from(self, core_state: Array, u: Array) -> None:
        """Reset the filter to a known state, and to its steady gain.

        Args:
            core_state: The state of `model.core`, which has no delay states.
            u: The constant input (p,) that fills the delay states.
        """
        self.reset()
        self.set_state(core_state)
        self._inputs.fill(u - self.model.u_offset)
        self._excess = make_excess_covariance(np.zeros((0, len(core_state))))

    def take_over(self, other: ModelTracker) -> None:
        """Continue from the state of another tracker, between two samples.

        Args:
            other: A tracker whose model has the same dead time. Its order and its state basis may differ.
        """
        n = self._x.stop
        horizon = 2 * n // len(self.model.C) + 8
        state_map = fit_state_map(other.model, make_state_basis(self.model, n, horizon))[0]
        self._signal[self._x] = state_map @ np.append(other._signal[other._x], 1.0)
        covariance = other._excess.transform(state_map[:, :-1])
        self._excess = make_excess_covariance(*compute_signed_factors(covariance))

        self._inputs.set_running_state(copy.deepcopy(other._inputs.get_running_state()))
        self._inputs.shift(other.model.u_offset - self.model.u_offset)
        if other._is_fast:  # the fast path bypasses the input buffer
            self._inputs.push(other._previous[other._u] - self.model.u_offset)

    def _end_sample(self, input_std: Array | None) -> bool:
        """Let a subclass process the sample in `_previous`, and return whether that may have changed the state.

        `input_std` (k,) is the error of the inputs at the taps, or None after a step on the fast path.
        """
        return False

    def _advance_exactly(self, u: Array) -> tuple[Array, Array]:
        """Return the next core state by the time-varying filter, and the errors (k,) of the inputs at the taps."""
        u_offset = self.model.u_offset
        signal = self._signal
        if self._is_fast:  # the fast path bypasses the input buffer
            self._inputs.push(self._previous[self._u] - u_offset)
        deviation, input_std = self._inputs.push(u - u_offset)
        signal[self._u] = deviation + self._tap_offset
        state: Array = self._to_state.dot(signal)
        if self._missing is not None or not self._excess.is_zero or input_std.dot(input_std) != 0:
            gain = self._plan_gains(self._excess, input_std[None])[self._x]
            state += (gain - self._steady_gain).dot(self._to_innovation.dot(signal))
        self._is_fast = not self._has_delays and self._excess.is_zero and isfinite(u.dot(u))
        return state, input_std

    def _plan_gains(self, excess: ExcessCovariance, input_std: Array) -> Array:
        """Return this sample's entry of `Gains.matrices`, with the corrections, and advance `excess` in place."""
        planner = self.model.correction_planner
        missing = self._none_missing if self._missing is None else self._missing[None]
        if self._gains is None:
            self._gains = planner.allocate_gains(1)
        entry_count = planner.fill_gains(self._gains, excess, missing, input_std, _NO_RESTART)
        gains: Array = self._gains.matrices[entry_count - 1]
        return gains
