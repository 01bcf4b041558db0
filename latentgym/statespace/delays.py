"""Dead time. Each delayed input passes through a shift register, whose states follow the plant's own."""

import numpy as np

from latentgym.core.validation import Array, Indices


def shift_inputs(u: Array, delays: Indices, fill_value: float = np.nan) -> Array:
    """Return `u` (T, p) with each channel late by its delay."""
    if not delays.any():
        return u
    shifted = np.full(u.shape, fill_value)
    for channel, delay in enumerate(delays.clip(max=len(u))):
        shifted[delay:, channel] = u[: len(u) - delay, channel]
    return shifted


def get_register_taps(delays: Indices) -> tuple[Indices, Indices]:
    """Return the input channel and the lag that each delay state holds."""
    channels = np.repeat(np.arange(len(delays)), delays)
    return channels, np.arange(len(channels)) - (np.cumsum(delays) - delays)[channels] + 1


def append_delay_states(A: Array, B: Array, delays: Indices) -> tuple[Array, Array]:
    """Return A and B of x[t+1] = A x[t] + B u[t - delays], with the registers as further states."""
    n, (channels, lags) = len(A), get_register_taps(delays)
    states = n + np.arange(len(lags))
    full_A, full_B = np.pad(A, (0, len(lags))), np.pad(B * (delays == 0), ((0, len(lags)), (0, 0)))
    full_A[states[lags > 1], states[lags > 1] - 1] = 1.0
    full_A[:n, states[lags == delays[channels]]] = B[:, delays > 0]
    full_B[states[lags == 1], channels[lags == 1]] = 1.0
    return full_A, full_B


def remove_delay_states(A: Array, B: Array, delays: Indices) -> tuple[Array, Array]:
    """The inverse of `append_delay_states`."""
    n = len(A) - int(delays.sum())
    core_B = np.array(B[:n])
    core_B[:, delays > 0] = A[:n, (n + np.cumsum(delays) - 1)[delays > 0]]
    return A[:n, :n], core_B
