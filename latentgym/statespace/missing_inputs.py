"""The rule for missing inputs, which is the same when fitting and when filtering.

Each input is modelled as AR(1), with a standard deviation and a lag-one correlation. A correlation of 1
means that it is held: its last value is exact. Otherwise the imputed value decays to the mean, and is uncertain.
"""

import numpy as np

from latentgym.core.resumable import Resumable
from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Mask
from latentgym.statespace.delays import Taps, get_register_layout

MAX_ERROR_CORRELATION = 0.99  # bounds the variance of an input whose value was never observed


def extrapolate_inputs(last: Array, age: Array, std: Array, correlation: Array) -> tuple[Array, Array]:
    """Return the expected deviation from the mean, and its error, `age` samples after the deviation `last`.

    An infinite age means never observed. The filter takes the errors as white, so their variance is inflated
    by their correlation time, which gives their sum the right variance.
    """
    decay = np.where(np.isinf(age), 0.0, correlation**age)
    bounded = np.minimum(correlation, MAX_ERROR_CORRELATION)
    correlation_time = np.minimum(2 * age - 1, (1 + bounded) / (1 - bounded)).clip(0)
    return last * decay, std * np.sqrt((1 - decay**2) * correlation_time)


def find_last_observed(signal: Array, restarts: Mask | None = None) -> tuple[Array, Array]:
    """Return the last observed value (T, k) of each channel within its run, and its age; else 0 and infinity."""
    times = np.arange(len(signal))[:, None]
    latest = np.maximum.accumulate(np.where(np.isnan(signal), -1, times), axis=0)
    run_start = 0 if restarts is None else np.maximum.accumulate(np.where(restarts[:, None], times, 0), axis=0)
    is_known = latest >= run_start
    values = np.where(is_known, np.take_along_axis(signal, latest, axis=0), 0.0)
    ages = np.where(is_known, times - latest, np.inf)
    return values, ages


def impute_inputs(u: Array, std: Array, correlation: Array, restarts: Mask | None = None) -> tuple[Array, Array]:
    """Return the deviations `u` (T, p) without NaN, and their errors (T, p), or (0, p) if all are exact."""
    if not np.isnan(u).any():
        return np.ascontiguousarray(u), np.zeros((0, u.shape[1]))
    imputed, errors = extrapolate_inputs(*find_last_observed(u, restarts), std, correlation)
    return np.ascontiguousarray(imputed), np.ascontiguousarray(errors if errors.any() else errors[:0])


def impute_tap_signals(u: Array, std: Array, correlation: Array, taps: Taps) -> tuple[Array, Array]:
    """Return the signals (T, k) at `taps` of the imputed deviations `u` (T, p), and their errors (T, k) or (0, k).

    Inputs before the first row count as never observed. The filter takes the errors of different taps as
    independent, as their correlation could only be tracked with the registers in its covariance.
    """
    imputed, errors = impute_inputs(u, std, correlation)
    if not taps.lags.any():
        return imputed, errors
    initial_errors = extrapolate_inputs(np.zeros(len(std)), np.full(len(std), np.inf), std, correlation)[1]
    if not len(errors):
        errors = np.broadcast_to(0.0, u.shape)
    tap_errors = taps.read_signals(errors, initial_errors)
    return taps.read_signals(imputed, 0.0), tap_errors if tap_errors.any() else tap_errors[:0]


class InputBuffer(Resumable):
    """Computes `impute_tap_signals` one sample at a time.

    Args:
        std: The standard deviation (p,) of each input.
        correlation: The lag-one correlation (p,) of each input.
        taps: The k pairs (input, lag) that the model reads.
    """

    saved_fields = {"last_observed": "_last", "samples_since_observed": "_age", "imputed_history": "_history"}

    def __init__(self, std: Array, correlation: Array, taps: Taps) -> None:
        p = len(std)
        self._std = std
        self._correlation = correlation
        self._last = np.zeros(p)
        self._age = np.full(p, np.inf)
        # Row k, of shape (2, p), holds the imputed deviations and their errors from k samples ago.
        row_count = int(taps.lags.max(initial=0)) + 1
        self._history = np.tile(extrapolate_inputs(self._last, self._age, std, correlation), (row_count, 1, 1))
        # These are flat indices into `_history`.
        channels, lags = get_register_layout(taps)
        self._register_indices = 2 * p * (lags - 1) + channels
        self._tap_indices = 2 * p * taps.lags + taps.channels
        self._tap_error_indices = self._tap_indices + p

    @property
    def registers(self) -> Array:
        """The delay states."""
        return self._history.take(self._register_indices)

    @property
    def is_uncertain(self) -> bool:
        """Whether an imputed input has yet to reach the plant."""
        return bool(self._history.take(self._register_indices + len(self._std)).any())

    def fill(self, deviation: Array) -> None:
        """Continue as if every earlier input had been measured, at this `deviation` (p,)."""
        self._last = deviation.copy()
        self._age = np.zeros(len(deviation))
        self._history[:, 0] = deviation
        self._history[:, 1] = 0.0

    def shift(self, change: Array) -> None:
        """Add `change` (p,) to the deviations so far, as their offset has moved."""
        self._last = self._last + change
        self._history[:, 0] += change

    def push(self, deviation: Array) -> tuple[Array, Array]:
        """Append `u[t] - u_offset` (p,), and return the current signals (k,) at the taps, and their errors (k,)."""
        if _push_sample(self._history, self._last, self._age, deviation):
            self._history[0] = extrapolate_inputs(self._last, self._age, self._std, self._correlation)
        return self._history.take(self._tap_indices), self._history.take(self._tap_error_indices)


@compile_kernel
def _push_sample(history: Array, last: Array, age: Array, deviation: Array) -> bool:
    """Shift `history` by one row. Return whether an input is missing, which leaves row 0 to be imputed."""
    flat_history = history.reshape(-1)
    row_size = 2 * len(last)
    for index in range(len(flat_history) - 1, row_size - 1, -1):
        flat_history[index] = flat_history[index - row_size]

    has_missing = False
    for i in range(len(last)):
        if np.isnan(deviation[i]):
            age[i] += 1
            has_missing = True
        else:
            last[i] = deviation[i]
            age[i] = 0.0
            history[0, 0, i] = deviation[i]
            history[0, 1, i] = 0.0
    return has_missing
