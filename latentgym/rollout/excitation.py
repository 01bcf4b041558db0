"""Input signals that excite a plant."""

from typing import Any

import numpy as np

from latentgym.core.linalg import compute_observability, replace_zero_scales
from latentgym.core.validation import Array, as_choice, as_per_channel, as_signal
from latentgym.envs.noise import gaussian
from latentgym.statespace.system import LinearSystem

_VISIBLE = 10.0


def _draw_gaussian(steps: int, inputs: int, rng: np.random.Generator) -> Array:
    return np.asarray(gaussian(rng, (steps, inputs)) / np.sqrt(inputs))


def _draw_prbs(steps: int, inputs: int, rng: np.random.Generator) -> Array:
    return np.asarray((2.0 * rng.integers(0, 2, (steps, inputs)) - 1) / np.sqrt(inputs))


def _draw_multisine(steps: int, inputs: int, rng: np.random.Generator) -> Array:
    """Every frequency that fits the record, at equal amplitude and random phase."""
    period = max(steps, 4)
    spectrum = np.exp(2j * np.pi * rng.random((period // 2 + 1, inputs)))
    spectrum[0] = 0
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


SIGNALS = {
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


def generate_excitation(excitation: Any, scale: Any, steps: int, inputs: int, seed: int | None) -> Array:
    """A new (steps, inputs) signal from a name, the user's array or None, times `scale`."""
    scale = as_per_channel(scale, "scale", inputs)
    if excitation is None or not inputs:
        return np.zeros((steps, inputs))
    if isinstance(excitation, str):
        name = as_choice(excitation.replace("_", "-"), "excitation", SIGNALS)
        signal = SIGNALS[name](steps, inputs, make_excitation_rng(seed))
        return signal if (scale == 1).all() else signal * scale
    signal = as_signal(excitation, "excitation", inputs, missing_ok=False)
    if len(signal) < steps:
        raise ValueError(f"The excitation has {len(signal)} rows, but {steps} steps are needed.")
    return np.asarray(signal[:steps] * scale)
