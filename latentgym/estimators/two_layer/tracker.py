"""The two-layer network, one sample at a time."""

from math import isfinite
from typing import Any, override

import numpy as np

from latentgym.core.validation import Array, as_vector
from latentgym.estimators.base import Tracker
from latentgym.statespace.delays import Taps
from latentgym.statespace.missing_inputs import InputBuffer
from latentgym.statespace.window_filter import WindowFilter


class WindowTracker(Tracker):
    """Runs a `WindowFilter`. With feedthrough, the innovation from `observe` still contains `D u[t]`.

    Args:
        network: the fitted network.
    """

    def __init__(self, network: WindowFilter) -> None:
        self._network = network
        self._has_delays = bool(network.input_delays.any())
        self._input_count = network.input_count
        self._output_count = len(network.readout)
        self.reset()

    @property
    def state(self) -> Array:
        """The predicted state, (h,)."""
        return self._state.copy()

    @override
    def reset(self) -> Array:
        network = self._network
        state_size, window_size = network.encoder.shape
        self._window = np.zeros(window_size)  # the centered rows (u, y), flattened, oldest first
        self._state: Array = np.zeros(state_size)
        taps = Taps.from_delays(network.input_delays)
        self._input_buffer = InputBuffer(network.input_std, network.input_correlation, taps)
        self._is_buffer_stale = False
        self._y: Array | None = None
        return self.state

    @override
    def observe(self, y: Any) -> Array:
        self._y = as_vector(y, "y", self._output_count, missing_ok=True).copy()
        innovation: Array = self._y - self._network.compute_outputs(self._state, np.zeros(self._input_count))
        innovation[np.isnan(self._y)] = 0.0
        return innovation

    @override
    def advance(self, u: Any = None) -> Array:
        y = np.full(self._output_count, np.nan) if self._y is None else self._y
        return self.step(u, y)

    @override
    def step(self, u: Any, y: Any) -> Array:
        p = self._input_count
        m = self._output_count
        # Arrays of the expected shapes skip the conversion, for speed.
        if not (type(u) is type(y) is np.ndarray and u.shape == (p,) and y.shape == (m,)):
            u = as_vector(u, "u", p, missing_ok=True)
            y = as_vector(y, "y", m, missing_ok=True)
        row = np.concatenate((u, y)) - self._network.center
        bypasses_buffer = not self._has_delays and isfinite(row.dot(row))
        if not bypasses_buffer:
            self._delay_and_impute(row)
        row_size = p + m
        window = self._window
        window[:-row_size] = window[row_size:]
        window[-row_size:] = row
        self._state = self._network.encoder.dot(window)
        self._y = None
        self._is_buffer_stale = bypasses_buffer
        return np.array(self._state)

    def _delay_and_impute(self, row: Array) -> None:
        """Delay the inputs of the centered `row` (p + m,), and fill its missing values, in place."""
        p = self._input_count
        as_vector(row, "The sample (u, y)", len(row), missing_ok=True)  # rejects infinite values
        if self._is_buffer_stale:
            previous_row = self._window[-len(row) :]
            self._input_buffer.push(previous_row[:p])
        row[:p] = self._input_buffer.push(row[:p])[0]
        if np.isnan(row).any():
            self._network.impute_outputs(row, self._state)
