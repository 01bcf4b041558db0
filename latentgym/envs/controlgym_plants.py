"""ControlGym's plants and PDEs, read from the installed package."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from latentgym.core.runtime import import_optional
from latentgym.core.validation import Array, as_positive
from latentgym.envs.controlgym_adapter import ControlGymAdapter
from latentgym.envs.linear_env import LinearEnv
from latentgym.statespace.system import LinearSystem

ENV_ARGUMENTS = ("cost", "initial_mean", "initial_cov", "noise", "render_mode")
INITIAL_STATE_SAMPLES = 200
UNLIMITED_REWARD = 1e15  # ControlGym's default for its PDEs, which only guards against overflow


def make_plant_env(
    plant: str,
    sample_time: float = 0.1,
    noise_cov: float = 0.1,
    random_init_state_cov: float = 0.1,
    init_state: Any = None,
    **settings: Any,
) -> LinearEnv:
    """The plant of `controlgym.make(plant, ...)`, whose arguments keep their names and defaults."""
    source_env = import_optional("controlgym", "controlgym").make(
        plant,
        sample_time=as_positive(sample_time, "sample_time"),
        noise_cov=as_positive(noise_cov, "noise_cov", zero_ok=True),
        random_init_state_cov=as_positive(random_init_state_cov, "random_init_state_cov", zero_ok=True),
        init_state=init_state,
    )
    return _convert(source_env, **settings)


def make_pde_env(pde: str, **settings: Any) -> gym.Env[Array, Any]:
    """The PDE of `controlgym.make(pde, ...)`. Its arguments keep their names and defaults; the rest go to the env."""
    shared = {name: settings.pop(name) for name in ENV_ARGUMENTS if name in settings}
    source = import_optional("controlgym", "controlgym").make(pde, **settings)
    if _is_linear(source):
        return _convert_pde(source, action_limit=source.action_limit, **shared)
    return _adapt(source, **shared)


def from_controlgym(env: Any, **settings: Any) -> gym.Env[Array, Any]:
    """Our env for a ControlGym env that you built, with its limits, seed and episode length.

    A linear one becomes an `lg.LinearEnv`, which has a true filter, and takes that class's `settings`. A
    nonlinear one, or one with an observation or reward limit, a target or an overridden method, is stepped as it is.
    """
    if isinstance(env, gym.Wrapper) or getattr(env, "category", None) not in ("linear", "pde"):
        raise ValueError("from_controlgym takes a bare ControlGym env; put any wrapper around its result.")
    if _is_linear(env):
        convert = _convert if env.category == "linear" else _convert_pde
        adapted: gym.Env[Array, Any] = gym.wrappers.TimeLimit(
            convert(env, **{"action_limit": env.action_limit} | settings), env.n_steps
        )
    else:
        adapted = _adapt(env, **settings)
    if env.seed is not None:
        adapted.reset(seed=env.seed)
    return adapted


def _is_linear(source: Any) -> bool:
    methods = source.step, source.reset, source._get_obs, source.get_reward
    is_original = all(getattr(method, "__module__", "").startswith("controlgym.") for method in methods)
    is_limited = np.isfinite(source.observation_limit) or source.reward_limit < UNLIMITED_REWARD
    return hasattr(source, "A") and is_original and not is_limited and not np.any(getattr(source, "target_state", 0))


def _adapt(source: Any, render_mode: str | None = None, **settings: Any) -> gym.Env[Array, Any]:
    if settings:
        raise ValueError(f"{list(settings)} apply only to linear envs without limits or overridden methods.")
    return gym.wrappers.TimeLimit(ControlGymAdapter(source, render_mode), source.n_steps)


def _convert(source: Any, **settings: Any) -> LinearEnv:
    # One disturbance feeds both state and sensors, so the two noises can be correlated.
    process, sensor = np.sqrt(source.noise_cov) * source.B1, np.sqrt(source.noise_cov) * source.D21
    noise = process @ process.T, sensor @ sensor.T, process @ sensor.T
    system = LinearSystem(source.A, source.B2, source.C, *noise, dt=source.sample_time)
    defaults = {
        "initial_mean": source.init_state,
        "initial_cov": source.random_init_state_cov,
        "noise_map": np.vstack([process, sensor]),
    }
    return _make_env(system, (source.Q, np.real(source.R), source.S), defaults | settings)


def _convert_pde(source: Any, **settings: Any) -> LinearEnv:
    """The start is Gaussian, with the moments of ControlGym's random initial profile."""
    source = copy.copy(source)
    source.rng = np.random.default_rng(0)
    starts = np.array([source.select_init_state() for _ in range(INITIAL_STATE_SAMPLES)])
    system = LinearSystem(
        source.A, source.B2, source.C, source.process_noise_cov, source.sensor_noise_cov, dt=source.sample_time
    )
    defaults = {"initial_mean": starts.mean(axis=0), "initial_cov": np.cov(starts.T)}
    if not source.process_noise_cov:
        defaults["noise_map"] = system.compute_noise_map()[:, len(system.A) :]
    return _make_env(system, (source.Q, source.R, np.zeros(system.B.shape)), defaults | settings)


def _make_env(system: LinearSystem, plant_cost: tuple[Any, Any, Any], settings: dict[str, Any]) -> LinearEnv:
    cost = settings.pop("cost", None)
    env = LinearEnv(system, plant_cost if cost is None else cost, **settings)
    env.has_custom_cost = cost is not None
    return env
