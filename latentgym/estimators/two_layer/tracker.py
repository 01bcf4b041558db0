"""The two-layer network, one sample at a time."""

from math import isfinite
from typing import Any

import numpy as np

from latentgym.core.validation import Array, as_vector
from latentgym.estimators.base import Tracker
from latentgym.statespace.delays import Taps
from latentgym.statespace.missing_inputs import InputBuffer
from latentgym.statespace.window_filter import WindowFilter


class WindowTracker(Tracker):
    """The running network. With feedthrough, `observe` leaves D u[t] in the innovation."""

    def __init__(self, network: WindowFilter) -> None:
        self._network, self._has_delays = network, bool(network.input_delays.any())
        self._p, self._d = network.input_count, len(network.center)
        self.reset()

    def reset(self) -> Array:
        network = self._network
        self._window, self._state = np.zeros(network.encoder.shape[1]), np.zeros(len(network.encoder))
        taps = Taps.from_delays(network.input_delays)
        self._inputs = InputBuffer(network.input_std, network.input_correlation, taps)
        self._is_buffer_stale = False  # complete samples bypass the buffer
        self._y: Array | None = None
        return self.state

    @property
    def state(self) -> Array:
        """The predicted state, (h,)."""
        return self._state.copy()

    def observe(self, y: Any) -> Array:
        self._y = as_vector(y, "y", self._d - self._p, missing_ok=True).copy()
        innovation: Array = self._y - self._network.compute_outputs(self._state, np.zeros(self._p))
        innovation[np.isnan(self._y)] = 0.0
        return innovation

    def advance(self, u: Any = None) -> Array:
        return self.step(u, np.full(self._d - self._p, np.nan) if self._y is None else self._y)

    def step(self, u: Any, y: Any) -> Array:
        network, window, p, d = self._network, self._window, self._p, self._d
        if not (type(u) is type(y) is np.ndarray and u.shape == (p,) and y.shape == (d - p,)):
            u, y = as_vector(u, "u", p, missing_ok=True), as_vector(y, "y", d - p, missing_ok=True)
        row = np.concatenate((u, y)) - network.center
        bypass = not self._has_delays and isfinite(row.dot(row))
        if not bypass:
            as_vector(row, "The sample (u, y)", d, missing_ok=True)
            if self._is_buffer_stale:
                self._inputs.push(window[-d:][:p])
            row[:p] = self._inputs.push(row[:p])[0]
            if np.isnan(row).any():
                network.impute_outputs(row, self._state)
        window[:-d] = window[d:]
        window[-d:] = row
        self._state, self._y, self._is_buffer_stale = network.encoder.dot(window), None, bypass
        return np.asarray(self._state.copy())
