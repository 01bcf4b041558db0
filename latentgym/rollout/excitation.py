"""Input signals that excite a plant.

Each signal function returns an array (steps, input_count). The random signals have a total power of 1 over all inputs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from latentgym.core.linalg import compute_observability, replace_zero_scales
from latentgym.core.validation import Array, as_choice, as_count, as_per_channel, as_signal, as_vector
from latentgym.envs.noise import draw_gaussian
from latentgym.statespace.system import LinearSystem

MIN_SIGNAL_TO_NOISE_RATIO = 10.0  # of each input's effect on the innovations, in power
IMPULSE_RESPONSE_STEPS = 500
MIN_MULTISINE_PERIOD = 4  # samples
RAMP_SINE_PERIOD = 40  # samples

type SignalFunction = Callable[[int, int, np.random.Generator], Array]


def _draw_white_noise(steps: int, input_count: int, rng: np.random.Generator) -> Array:
    """Return Gaussian white noise."""
    return np.asarray(draw_gaussian(rng, (steps, input_count)) / np.sqrt(input_count))


def _draw_prbs(steps: int, input_count: int, rng: np.random.Generator, *, hold: int = 1) -> Array:
    """Return a random binary signal that holds each sign for `hold` samples."""
    if hold > 1 and hold >= steps:
        raise ValueError(f"hold={hold} leaves the input constant over {steps} steps.")
    bits = rng.integers(0, 2, (math.ceil(steps / hold), input_count))
    signs = 2.0 * bits - 1
    return np.asarray(signs[np.arange(steps) // hold] / np.sqrt(input_count))


def _draw_multisine(
    steps: int, input_count: int, rng: np.random.Generator, *, band: tuple[float, float] = (0.0, np.inf)
) -> Array:
    """Return the sum of the record's DFT frequencies in `band` (rad/sample), at equal amplitudes and random phases."""
    period = max(steps, MIN_MULTISINE_PERIOD)
    omega = 2 * np.pi * np.fft.rfftfreq(period)
    low, high = band
    is_in_band = (omega > 0) & (omega >= low) & (omega <= high)
    if not is_in_band.any():
        raise ValueError(f"No frequency in band fits a record of {steps} steps. Widen the band, or record longer.")
    spectrum = np.exp(2j * np.pi * rng.random((len(omega), input_count)))
    spectrum[~is_in_band] = 0.0
    signal = np.fft.irfft(spectrum, period, axis=0)
    return np.asarray(signal[:steps] / (signal.std(axis=0) * np.sqrt(input_count)))


def _draw_chirp(steps: int, input_count: int, rng: np.random.Generator) -> Array:
    """Return a linear sweep from zero to the Nyquist frequency, with a random initial phase."""
    # Each input has its own cyclic shift, so that the inputs are uncorrelated.
    shifts = steps * np.arange(input_count) / input_count
    sweep_times = (np.arange(steps)[:, None] + shifts) % steps
    initial_phases = 2 * np.pi * rng.random(input_count)
    phases = np.pi * sweep_times**2 / (2 * steps) + initial_phases
    return np.asarray(np.sqrt(2 / input_count) * np.sin(phases))


def _make_ramp(steps: int, input_count: int, rng: np.random.Generator) -> Array:
    """Return the paper's ramp, which rises to 2 on every input."""
    ramp = 2 * np.arange(1, steps + 1) / steps
    return np.outer(ramp, np.ones(input_count))


def _make_ramp_sine(steps: int, input_count: int, rng: np.random.Generator) -> Array:
    """Return a sine whose amplitude is the ramp."""
    sine = np.sin(2 * np.pi * np.arange(steps) / RAMP_SINE_PERIOD)
    return _make_ramp(steps, input_count, rng) * sine[:, None]


SIGNALS: dict[str, SignalFunction] = {
    "gaussian": _draw_white_noise,
    "prbs": _draw_prbs,
    "multisine": _draw_multisine,
    "chirp": _draw_chirp,
    "ramp": _make_ramp,
    "ramp-sine": _make_ramp_sine,
}


def compute_excitation_scale(system: LinearSystem) -> Array:
    """Return the smallest scale (p,), at least 1, at which white excitation reaches `MIN_SIGNAL_TO_NOISE_RATIO`."""
    model = system.steady_filter.model
    F, from_input, _, _ = model.get_predictor()
    input_count = from_input.shape[1]
    whitened_C = np.linalg.solve(model.noise_root, model.C)
    # The response of the whitened innovations to a unit pulse that the filter is not given.
    impulse_response = compute_observability(F, whitened_C, IMPULSE_RESPONSE_STEPS) @ from_input
    signal_to_noise = np.sum(impulse_response**2, axis=(0, 1)) / input_count
    scale = np.sqrt(MIN_SIGNAL_TO_NOISE_RATIO / replace_zero_scales(signal_to_noise))
    return scale.clip(min=1.0)


def make_excitation_rng(seed: int | None) -> np.random.Generator:
    """Return a generator that is independent of the env's, which is seeded with `seed` itself."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))


def bind_excitation_options(excitation: Any, *, hold: Any, band: Any, dt: float | None) -> Any:
    """Return the signal function of `excitation` with `hold` or `band` bound; without either, `excitation` itself.

    Args:
        excitation: the argument of `collect`.
        hold: the number of samples for which "prbs" holds each sign, or None.
        band: the lowest and the highest frequency of "multisine", or None.
        dt: the sample time. `band` is in rad/s, or in rad/sample if this is None.
    """
    name = excitation if isinstance(excitation, str) else None
    if hold is not None and name != "prbs":
        raise ValueError('hold applies only to excitation="prbs".')
    if band is not None and name != "multisine":
        raise ValueError('band applies only to excitation="multisine".')
    if hold is not None:
        return partial(_draw_prbs, hold=as_count(hold, "hold"))
    if band is None:
        return excitation
    low, high = as_vector(band, "band", 2) * (dt or 1.0)
    if not 0 <= low < min(high, np.pi):
        raise ValueError(
            f"band must be (low, high) with 0 <= low < high, and low below the Nyquist frequency; got {band}."
        )
    return partial(_draw_multisine, band=(low, high))


def generate_excitation(excitation: Any, scale: Any, steps: int, input_count: int, seed: int | None) -> Array:
    """Return a signal (steps, input_count), which the caller may overwrite.

    Args:
        excitation: a name in `SIGNALS`, a signal function, an array of at least `steps` rows, or None for zeros.
        scale: multiplies the signal; a number, or one per input.
        steps: the number of rows.
        input_count: the number of columns.
        seed: fixes a random signal.
    """
    scale = as_per_channel(scale, "scale", input_count)
    if excitation is None or not input_count:
        return np.zeros((steps, input_count))
    if isinstance(excitation, str):
        name = as_choice(excitation.replace("_", "-"), "excitation", SIGNALS)
        excitation = SIGNALS[name]
    if callable(excitation):
        signal: Array = excitation(steps, input_count, make_excitation_rng(seed))
        return signal if (scale == 1).all() else signal * scale
    signal = as_signal(excitation, "excitation", input_count, missing_ok=False)
    if len(signal) < steps:
        raise ValueError(f"The excitation has {len(signal)} rows, but {steps} steps are needed.")
    return np.asarray(signal[:steps] * scale)
