"""Input signals that excite a plant."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from latentgym.core.linalg import compute_observability, replace_zero_scales
from latentgym.core.validation import Array, as_choice, as_count, as_per_channel, as_signal, as_vector
from latentgym.envs.noise import gaussian
from latentgym.statespace.system import LinearSystem

_VISIBLE = 10.0

type SignalFunction = Callable[[int, int, np.random.Generator], Array]  # (steps, inputs, rng) to (steps, inputs)


def _draw_gaussian(steps: int, inputs: int, rng: np.random.Generator) -> Array:
    return np.asarray(gaussian(rng, (steps, inputs)) / np.sqrt(inputs))


def _draw_prbs(steps: int, inputs: int, rng: np.random.Generator, hold: int = 1) -> Array:
    if hold > 1 and hold >= steps:
        raise ValueError(f"hold={hold} leaves the input constant over {steps} steps.")
    signs = 2.0 * rng.integers(0, 2, (-(-steps // hold), inputs)) - 1
    return np.asarray(signs[np.arange(steps) // hold] / np.sqrt(inputs))


def _draw_multisine(
    steps: int, inputs: int, rng: np.random.Generator, band: tuple[float, float] = (0.0, np.inf)
) -> Array:
    """Every frequency in `band` (rad/sample) that fits the record, at equal amplitude and random phase."""
    period = max(steps, 4)
    omega = 2 * np.pi * np.fft.rfftfreq(period)
    is_in_band = (omega > 0) & (omega >= band[0]) & (omega <= band[1])
    if not is_in_band.any():
        raise ValueError(f"No frequency in band fits a record of {steps} steps. Widen the band, or record longer.")
    spectrum = np.exp(2j * np.pi * rng.random((len(omega), inputs))) * is_in_band[:, None]
    signal = np.fft.irfft(spectrum, period, axis=0)
    return np.asarray(signal[:steps] / (signal.std(axis=0) * np.sqrt(inputs)))


def _draw_chirp(steps: int, inputs: int, rng: np.random.Generator) -> Array:
    """A sweep from zero to the Nyquist frequency; each input starts elsewhere in it, to tell them apart."""
    position = (np.arange(steps)[:, None] + steps * np.arange(inputs) / inputs) % steps
    return np.asarray(np.sqrt(2 / inputs) * np.sin(np.pi * position**2 / (2 * steps) + 2 * np.pi * rng.random(inputs)))


def _make_ramp(steps: int, inputs: int, rng: np.random.Generator) -> Array:
    return np.outer(2 * np.arange(1, steps + 1) / steps, np.ones(inputs))


def _make_ramp_sine(steps: int, inputs: int, rng: np.random.Generator) -> Array:
    return _make_ramp(steps, inputs, rng) * np.sin(2 * np.pi * np.arange(steps) / 40)[:, None]


SIGNALS: dict[str, SignalFunction] = {
    "gaussian": _draw_gaussian,
    "prbs": _draw_prbs,
    "multisine": _draw_multisine,
    "chirp": _draw_chirp,
    "ramp": _make_ramp,
    "ramp-sine": _make_ramp_sine,
}


def compute_excitation_scale(system: LinearSystem) -> Array:
    """A scale per input (p,): 1, or more where unit excitation is small beside the plant's own noise."""
    model = system.steady_filter.model
    F, from_u, _, _ = model.get_predictor()
    whitened = np.linalg.solve(model.noise_root, model.C)
    # What a unit pulse adds to the squared one-step errors of a filter that does not know of it.
    visibility = np.sum((compute_observability(F, whitened, 500) @ from_u) ** 2, axis=(0, 1)) / from_u.shape[1]
    return np.sqrt(_VISIBLE / replace_zero_scales(visibility)).clip(1.0)


def make_excitation_rng(seed: int | None) -> np.random.Generator:
    """The env draws its noise from the seed itself; this is an independent child stream."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))


def shape_excitation(excitation: Any, hold: Any, band: Any, dt: float | None) -> Any:
    """Return `excitation`, or its signal function with `hold` (samples) or `band` (rad/s, or rad/sample) bound."""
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


def generate_excitation(excitation: Any, scale: Any, steps: int, inputs: int, seed: int | None) -> Array:
    """A new (steps, inputs) signal from a name, a signal function, the user's array or None, times `scale`."""
    scale = as_per_channel(scale, "scale", inputs)
    if excitation is None or not inputs:
        return np.zeros((steps, inputs))
    if isinstance(excitation, str):
        excitation = SIGNALS[as_choice(excitation.replace("_", "-"), "excitation", SIGNALS)]
    if callable(excitation):
        signal: Array = excitation(steps, inputs, make_excitation_rng(seed))
        return signal if (scale == 1).all() else signal * scale
    signal = as_signal(excitation, "excitation", inputs, missing_ok=False)
    if len(signal) < steps:
        raise ValueError(f"The excitation has {len(signal)} rows, but {steps} steps are needed.")
    return np.asarray(signal[:steps] * scale)
