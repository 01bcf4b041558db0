"""The paper's random linear system."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from latentgym.core import linalg
from latentgym.core.limits import MAX_CHANNELS
from latentgym.core.validation import Array, as_count, as_optional_flag, as_positive
from latentgym.envs.linear_env import LinearEnv
from latentgym.statespace.system import LinearSystem


def make_random_env(
    states: int = 4,
    inputs: int = 2,
    outputs: int = 3,
    spectral_radius: float = 1.0,
    system_seed: int = 0,
    process_noise: Any = 0.05,
    sensor_noise: Any = 0.1,
    resample_system: bool = False,
    **settings: Any,
) -> LinearEnv:
    """Standard normal A, B and C, drawn from `system_seed` and scaled. The noise levels are W and V.

    With `resample_system`, each reset draws a new system from the reset's own random stream.
    """
    n = as_count(states, "states", maximum=2000)
    p = as_count(inputs, "inputs", maximum=MAX_CHANNELS)
    m = as_count(outputs, "outputs", maximum=MAX_CHANNELS)
    radius = as_positive(spectral_radius, "spectral_radius", zero_ok=True)
    draw = partial(draw_system, n, p, m, radius, process_noise, sensor_noise)
    system = draw(np.random.default_rng(as_count(system_seed, "system_seed", minimum=0)))
    if not as_optional_flag(resample_system, "resample_system"):
        return LinearEnv(system, **settings)
    if system_seed:
        raise ValueError("With resample_system=True the reset's seed draws the systems, so leave out system_seed.")
    return ResampledEnv(draw, system, **settings)


def draw_system(n: int, p: int, m: int, radius: float, W: Any, V: Any, rng: np.random.Generator) -> LinearSystem:
    A, B, C = (rng.standard_normal(shape) for shape in ((n, n), (n, p), (m, n)))
    A *= radius / linalg.compute_spectral_radius(A)
    return LinearSystem(A, B / np.sqrt(p), C / np.sqrt(m), W, V)


class ResampledEnv(LinearEnv):
    """`system` is that of the current episode, and `lg.Kalman(system)` its oracle."""

    def __init__(
        self, draw: Callable[[np.random.Generator], LinearSystem], system: LinearSystem, **settings: Any
    ) -> None:
        super().__init__(system, **settings)
        self._draw = draw

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        gym.Env.reset(self, seed=seed)
        self.system = self._draw(self.np_random)
        return super().reset(options=options)
