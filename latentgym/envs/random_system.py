"""The paper's random linear system."""

from collections.abc import Callable
from functools import partial
from typing import Any, override

import gymnasium as gym
import numpy as np

from latentgym.core.limits import MAX_CHANNELS
from latentgym.core.linalg import compute_spectral_radius
from latentgym.core.validation import Array, as_count, as_optional_flag, as_positive
from latentgym.envs.linear_env import LinearEnv
from latentgym.statespace.system import LinearSystem

MAX_STATES = 2000

type SystemSampler = Callable[[np.random.Generator], LinearSystem]


def make_random_env(
    states: int = 4,
    inputs: int = 2,
    outputs: int = 3,
    spectral_radius: float = 1.0,
    *,
    system_seed: int = 0,
    process_noise: Any = 0.05,
    sensor_noise: Any = 0.1,
    resample_system: bool = False,
    **settings: Any,
) -> LinearEnv:
    """Return the env of a system from `draw_system`.

    Args:
        states: n.
        inputs: p.
        outputs: m.
        spectral_radius: of A.
        system_seed: fixes A, B and C.
        process_noise: the covariance W; a number, a diagonal or a matrix.
        sensor_noise: the covariance V, likewise.
        resample_system: draw a new system at each reset, from the env's own generator.
        **settings: further arguments of `LinearEnv`.
    """
    sample_system = partial(
        draw_system,
        n=as_count(states, "states", maximum=MAX_STATES),
        p=as_count(inputs, "inputs", maximum=MAX_CHANNELS),
        m=as_count(outputs, "outputs", maximum=MAX_CHANNELS),
        spectral_radius=as_positive(spectral_radius, "spectral_radius", zero_ok=True),
        W=process_noise,
        V=sensor_noise,
    )
    rng = np.random.default_rng(as_count(system_seed, "system_seed", minimum=0))
    system = sample_system(rng)
    if not as_optional_flag(resample_system, "resample_system"):
        return LinearEnv(system, **settings)
    if system_seed:
        raise ValueError("With resample_system=True the reset's seed draws the systems, so leave out system_seed.")
    return ResampledEnv(sample_system, system, **settings)


def draw_system(
    rng: np.random.Generator, *, n: int, p: int, m: int, spectral_radius: float, W: Any, V: Any
) -> LinearSystem:
    """Return a system with standard normal A, B and C, scaled to `spectral_radius`, by 1/sqrt(p) and by 1/sqrt(m)."""
    A = rng.standard_normal((n, n))
    A *= spectral_radius / compute_spectral_radius(A)
    B = rng.standard_normal((n, p)) / np.sqrt(p)
    C = rng.standard_normal((m, n)) / np.sqrt(m)
    return LinearSystem(A, B, C, W, V)


class ResampledEnv(LinearEnv):
    """A `LinearEnv` that draws a new system at each reset. `system` is that of the current episode."""

    def __init__(self, sample_system: SystemSampler, system: LinearSystem, **settings: Any) -> None:
        super().__init__(system, **settings)
        self._sample_system = sample_system

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        gym.Env.reset(self, seed=seed)  # only seeds the generator, from which the system is drawn first
        self.system = self._sample_system(self.np_random)
        return super().reset(options=options)
