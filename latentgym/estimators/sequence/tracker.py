"""A trained sequence model, one sample at a time."""

from typing import Any, override

import numpy as np
lazy import torch

from latentgym.core.validation import Array, as_vector
from latentgym.estimators.base import Tracker
lazy from latentgym.estimators.sequence import training


class SequenceTracker(Tracker):
    """Runs a module over a sliding window. A missing value is replaced by the last one observed.

    Args:
        module: the trained module.
        mean: (p + m,) the mean of each channel, inputs first.
        scale: (p + m,) the standard deviation of each channel.
        readout: (m, h + 1) the map from the state to the outputs, with the intercept in its last column.
        context: the number of samples in the window.
    """

    def __init__(self, module: torch.nn.Module, mean: Array, scale: Array, readout: Array, context: int) -> None:
        self._module = module
        self._mean = mean
        self._scale = scale
        self._readout = readout
        self._context = context
        self._output_count = len(readout)
        self._input_count = len(mean) - len(readout)
        self.reset()

    @override
    def reset(self) -> Array:
        self._window = np.zeros((self._context, len(self._mean)))
        self._y = np.full(self._output_count, np.nan)
        return self._update_state()

    @override
    def observe(self, y: Any) -> Array:
        self._y = as_vector(y, "y", self._output_count, missing_ok=True).copy()
        innovation = self._y - self._readout[:, :-1] @ self._state - self._readout[:, -1]
        return np.asarray(np.nan_to_num(innovation))

    @override
    def advance(self, u: Any = None) -> Array:
        u = as_vector(u, "u", self._input_count, missing_ok=True)
        row = (np.concatenate([u, self._y]) - self._mean) / self._scale
        filled_row = np.where(np.isnan(row), self._window[-1], row)
        self._window = np.vstack([self._window[1:], filled_row])
        self._y = np.full(self._output_count, np.nan)
        return self._update_state()

    def _update_state(self) -> Array:
        """Run the module on the window, and return a copy of the new state (h,)."""
        self._state: Array = training.compute_last_states(self._module, self._window[None])[0]
        return np.array(self._state)
