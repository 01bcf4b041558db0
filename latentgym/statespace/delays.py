"""Dead time. Each delayed input passes through one shift register, whose states follow the plant's own.

The plant reads each register at one or more taps, so each input-output pair can have its own dead time.
A fractional dead time is two adjacent taps.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from latentgym.core.limits import MAX_DELAY
from latentgym.core.validation import Array, Indices, as_floats, as_per_channel


class Taps(NamedTuple):
    """The k delayed signals that a plant reads: tap i is input `channels[i]`, `lags[i]` samples late.

    Taps are distinct and sorted by (channel, lag), and each of the p inputs has at least one.
    """

    channels: Indices  # (k,)
    lags: Indices  # (k,)

    @classmethod
    def from_delays(cls, delays: ArrayLike) -> Taps:
        """Return one tap per input, at the lags `delays` (p,)."""
        lags = np.asarray(delays, dtype=np.int64)
        return cls(np.arange(len(lags)), lags)

    @property
    def input_count(self) -> int:
        """p, the number of inputs."""
        return int(self.channels[-1]) + 1 if len(self.channels) else 0

    @property
    def first_indices(self) -> Indices:
        """(p,): the index of each input's first tap."""
        return np.searchsorted(self.channels, np.arange(self.input_count))

    @property
    def delays(self) -> Indices:
        """(p,): the smallest lag of each input."""
        return self.lags[self.first_indices]

    @property
    def register_lengths(self) -> Indices:
        """(p,): the largest lag of each input."""
        stops = np.searchsorted(self.channels, np.arange(self.input_count), side="right")
        return self.lags[stops - 1]

    @property
    def source_indices(self) -> Indices:
        """(k,): the index of each tap's signal in the vector (delay states, u[t])."""
        return self.locate_sources(self.register_lengths)

    def locate_sources(self, register_lengths: Indices) -> Indices:
        """Return `source_indices` for registers of these lengths (p,), which must reach every tap."""
        register_starts = np.cumsum(register_lengths) - register_lengths
        in_registers = register_starts[self.channels] + self.lags - 1
        in_inputs = register_lengths.sum() + self.channels
        return np.where(self.lags > 0, in_registers, in_inputs)

    def with_delays(self, delays: Indices | int) -> Taps:
        """Return the taps with those of each input moved together, so that its smallest lag is `delays` (p,)."""
        shifts = delays - self.delays
        return Taps(self.channels, self.lags + shifts[self.channels])

    def read_signals(self, u: Array, fill_value: Array | float = np.nan) -> Array:
        """Return the signals at the taps.

        Args:
            u: (T, p) inputs.
            fill_value: the inputs before the first row; a number, or (p,).

        Returns:
            (T, k). If no tap has a lag, this is `u` itself.
        """
        if not self.lags.any():
            return u
        fill_values = np.broadcast_to(fill_value, u.shape[1])
        signals = np.empty((len(u), len(self.lags)))
        for tap, (channel, lag) in enumerate(zip(self.channels, self.lags.clip(max=len(u)), strict=True)):
            signals[:lag, tap] = fill_values[channel]
            signals[lag:, tap] = u[: len(u) - lag, channel]
        return signals

    def sum_by_input(self, values: Array, axis: int = -1) -> Array:
        """Return `values` with the k entries along `axis` summed over each input's taps, which leaves p."""
        if len(self.channels) == self.input_count:
            return values
        return np.add.reduceat(values, self.first_indices, axis=axis)

    def combine_responses(self, responses: Array, points: Array) -> Array:
        """Return the transfer functions from the inputs, given those from the taps.

        Args:
            responses: (N, m, k, ...) values at `points`.
            points: (N,) values of z.

        Returns:
            (N, m, p, ...): the sum over each input's taps of `responses * z ** -lag`.
        """
        factors = points[:, None] ** -self.lags
        factors = np.expand_dims(factors, (1, *range(3, responses.ndim)))
        return self.sum_by_input(responses * factors, axis=2)


def as_lags(value: ArrayLike, name: str, size: int) -> Indices:
    """Return `size` validated, read-only lags in samples. A scalar is broadcast."""
    lags = as_per_channel(value, name, size)
    if lags.any() and ((lags % 1 != 0) | (lags < 0) | (lags > MAX_DELAY)).any():
        raise ValueError(f"{name} must be whole numbers of samples from 0 to {MAX_DELAY:,}, not {lags}.")
    integers = lags.astype(np.int64)
    integers.flags.writeable = False
    return integers


def as_taps(value: Any, name: str, input_count: int) -> Taps:
    """Return a validated, read-only copy of the pair (channels, lags), for a model with `input_count` inputs."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be Taps(channels, lags), not {value!r}.")
    channels = as_floats(value[0], f"{name}.channels").ravel()
    lags = as_lags(value[1], f"{name}.lags", len(channels))
    if set(channels.tolist()) != set(range(input_count)):
        raise ValueError(
            f"{name}.channels={channels} must hold each index of the {input_count} input(s), and no other value. "
            "Give an input without any effect one tap with a zero column in B."
        )
    channels = channels.astype(np.int64)
    channels.flags.writeable = False
    sort_keys = channels * (MAX_DELAY + 1) + lags
    if (np.diff(sort_keys) <= 0).any():
        raise ValueError(
            f"{name} has channels={channels} and lags={lags}; sort the taps by (channel, lag), and merge duplicates."
        )
    return Taps(channels, lags)


def as_dead_time(input_delays: ArrayLike, input_taps: Taps | None, input_count: int) -> tuple[Indices, Taps | None]:
    """Return the validated `input_delays` and `input_taps` of a model. The latter is None for one tap per input."""
    delays = as_lags(input_delays, "input_delays", input_count)
    if input_taps is None:
        return delays, None
    taps = as_taps(input_taps, "input_taps", input_count)
    smallest_lags = as_lags(taps.delays, "input_delays", input_count)
    is_default = np.ndim(input_delays) == 0 and not delays.any()
    if not is_default and (delays != smallest_lags).any():
        raise ValueError(
            f"input_delays={delays}, but the smallest lags of input_taps are {smallest_lags}. Leave input_delays "
            "out, or call with_input_delays to move the taps."
        )
    return smallest_lags, taps if len(taps.lags) > input_count else None


def shift_inputs(u: Array, delays: Indices, fill_value: float = np.nan) -> Array:
    """Return `u` (T, p) with each channel late by its delay."""
    return Taps.from_delays(delays).read_signals(u, fill_value)


def get_register_layout(taps: Taps) -> tuple[Indices, Indices]:
    """Return the input channel and the lag that each delay state holds."""
    lengths = taps.register_lengths
    register_starts = np.cumsum(lengths) - lengths
    channels = np.repeat(np.arange(len(lengths)), lengths)
    return channels, np.arange(len(channels)) - register_starts[channels] + 1


def append_delay_states(A: Array, B: Array, taps: Taps) -> tuple[Array, Array]:
    """Return A and B of x[t+1] = A x[t] + B (tap signals), for `B` (n, k), with the registers as further states."""
    n = len(A)
    channels, lags = get_register_layout(taps)
    order = n + len(lags)
    delay_states = np.arange(n, order)
    sources = np.where(lags > 1, delay_states - 1, order + channels)
    transition = np.zeros((order, order + taps.input_count))  # [A B]
    transition[:n, :n] = A
    transition[:n, n + taps.source_indices] = B
    transition[delay_states, sources] = 1.0
    return transition[:, :order], transition[:, order:]


def remove_delay_states(A: Array, B: Array, taps: Taps) -> tuple[Array, Array]:
    """The inverse of `append_delay_states`."""
    n = len(A) - int(taps.register_lengths.sum())
    from_sources = np.hstack([A[:n, n:], B[:n]])
    return A[:n, :n], from_sources[:, taps.source_indices]
