"""Envs for ControlGym's linear plants, for its PDEs, and for a ControlGym env that the user built."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from latentgym.core.runtime import import_optional
from latentgym.core.validation import Array, as_positive, as_vector
from latentgym.envs.controlgym_adapter import ControlGymAdapter
from latentgym.envs.controlgym_data import PlantMatrices, read_plant
from latentgym.envs.linear_env import LinearEnv
from latentgym.statespace.regulator import Cost
from latentgym.statespace.system import LinearSystem

LINEAR_ENV_ARGUMENTS = ("cost", "initial_mean", "initial_cov", "noise", "render_mode")
INITIAL_STATE_SAMPLES = 200
UNLIMITED_REWARD = 1e15  # ControlGym's default for its PDEs, which only guards against overflow


def make_plant_env(
    plant: str,
    *,
    sample_time: float = 0.1,
    noise_cov: float = 0.1,
    random_init_state_cov: float = 0.1,
    init_state: Any = None,
    **settings: Any,
) -> LinearEnv:
    """Return the plant of `controlgym.make(plant, ...)`, without importing ControlGym.

    Args:
        plant: its name, such as "umv".
        sample_time: in seconds.
        noise_cov: the variance of each entry of the disturbance.
        random_init_state_cov: the variance of each entry of the initial state.
        init_state: (n,) the mean of the initial state; by default the plant's own, or zero.
        **settings: further arguments of `LinearEnv`.
    """
    sample_time = as_positive(sample_time, "sample_time")
    noise_cov = as_positive(noise_cov, "noise_cov", zero_ok=True)
    initial_cov = as_positive(random_init_state_cov, "random_init_state_cov", zero_ok=True)
    matrices = read_plant(plant, sample_time)
    if init_state is not None:
        matrices = matrices._replace(initial_mean=as_vector(init_state, "init_state", len(matrices.A)))
    return _make_disturbed_env(matrices, sample_time, noise_cov, {"initial_cov": initial_cov} | settings)


def make_pde_env(pde: str, **settings: Any) -> gym.Env[Array, Any]:
    """Return the PDE of `controlgym.make(pde, **settings)`. The `LINEAR_ENV_ARGUMENTS` go to the env instead."""
    env_settings = {name: settings.pop(name) for name in LINEAR_ENV_ARGUMENTS if name in settings}
    source = import_optional("controlgym", "controlgym").make(pde, **settings)
    if _is_linear(source):
        return _convert_pde(source, {"action_limit": source.action_limit} | env_settings)
    return _make_adapter(source, **env_settings)


def from_controlgym(env: Any, **settings: Any) -> gym.Env[Array, Any]:
    """Convert a ControlGym env to one that follows Gymnasium's API, with the same limits, seed and episode length.

    A linear env becomes an `lg.LinearEnv`, which has a true filter. A nonlinear one, or one with an observation limit,
    a reward limit, a target state or an overridden method, runs ControlGym's own code on a copy of `env`.
    Either way each observation measures the current state, whereas ControlGym returns it one step late.

    Args:
        env: the result of `controlgym.make`, without wrappers.
        **settings: keyword arguments of `lg.LinearEnv`, such as `cost` or `noise`; for a linear env only.

    Returns:
        The env inside a `TimeLimit` of `env.n_steps`.

    Raises:
        ValueError: if `env` is wrapped or is not a ControlGym env, or if `settings` are given for a nonlinear env.

    Examples:
        >>> import warnings
        >>> import latentgym as lg
        >>> with warnings.catch_warnings():  # the import turns every warning into an error
        ...     import controlgym
        >>> env = lg.from_controlgym(controlgym.make("he1", sample_time=0.2))
        >>> env.unwrapped.system.dt
        0.2
    """
    if isinstance(env, gym.Wrapper) or getattr(env, "category", None) not in ("linear", "pde"):
        raise ValueError("from_controlgym takes a bare ControlGym env; put any wrapper around its result.")
    converted: gym.Env[Array, Any]
    if _is_linear(env):
        convert = _convert_plant if env.category == "linear" else _convert_pde
        linear_env = convert(env, {"action_limit": env.action_limit} | settings)
        converted = gym.wrappers.TimeLimit(linear_env, env.n_steps)
    else:
        converted = _make_adapter(env, **settings)
    if env.seed is not None:
        converted.reset(seed=env.seed)
    return converted


def _is_linear(source: Any) -> bool:
    """Return whether the matrices of the ControlGym env `source` describe all of its behaviour."""
    # `_get_obs` is private, but it is the method that a subclass overrides to change the sensors.
    methods = (source.step, source.reset, source._get_obs, source.get_reward)
    has_override = not all(getattr(method, "__module__", "").startswith("controlgym.") for method in methods)
    has_limit = np.isfinite(source.observation_limit) or source.reward_limit < UNLIMITED_REWARD
    has_target = np.any(getattr(source, "target_state", 0))
    return hasattr(source, "A") and not (has_override or has_limit or has_target)


def _make_adapter(source: Any, render_mode: str | None = None, **settings: Any) -> gym.Env[Array, Any]:
    """Return an env that steps `source` itself, with its episode length."""
    if settings:
        raise ValueError(f"{list(settings)} apply only to linear envs without limits or overridden methods.")
    return gym.wrappers.TimeLimit(ControlGymAdapter(source, render_mode), source.n_steps)


def _convert_plant(source: Any, settings: dict[str, Any]) -> LinearEnv:
    """Return the `LinearEnv` of a linear ControlGym plant."""
    # ControlGym takes R from `np.linalg.eig` on some plants, which can give it a complex dtype.
    cost = Cost(source.Q, np.real(source.R), source.S)
    matrices = PlantMatrices(source.A, source.B1, source.B2, source.C, source.D21, cost, source.init_state)
    defaults = {"initial_cov": source.random_init_state_cov}
    return _make_disturbed_env(matrices, source.sample_time, source.noise_cov, defaults | settings)


def _make_disturbed_env(
    plant: PlantMatrices, sample_time: float, noise_cov: float, settings: dict[str, Any]
) -> LinearEnv:
    """Return the `LinearEnv` of `plant` under a white disturbance of covariance `noise_cov` times the identity."""
    # One disturbance feeds both the state and the sensors, so the two noises can be correlated.
    process_map = np.sqrt(noise_cov) * plant.B1
    sensor_map = np.sqrt(noise_cov) * plant.D21
    system = LinearSystem(
        plant.A,
        plant.B2,
        plant.C,
        W=process_map @ process_map.T,
        V=sensor_map @ sensor_map.T,
        S=process_map @ sensor_map.T,
        dt=sample_time,
    )
    defaults = {"initial_mean": plant.initial_mean, "noise_map": np.vstack([process_map, sensor_map])}
    return _make_env_with_default_cost(system, plant.cost, defaults | settings)


def _convert_pde(source: Any, settings: dict[str, Any]) -> LinearEnv:
    """Return the `LinearEnv` of a linear PDE. Its Gaussian start has the moments of ControlGym's initial profiles."""
    source = copy.copy(source)  # so that the caller's env keeps its generator
    source.rng = np.random.default_rng(0)
    initial_states = np.array([source.select_init_state() for _ in range(INITIAL_STATE_SAMPLES)])
    system = LinearSystem(
        source.A, source.B2, source.C, W=source.process_noise_cov, V=source.sensor_noise_cov, dt=source.sample_time
    )
    defaults = {"initial_mean": initial_states.mean(axis=0), "initial_cov": np.cov(initial_states.T)}
    if not source.process_noise_cov:
        # Without the n zero columns, a step draws only the sensor noise.
        defaults["noise_map"] = system.compute_noise_map()[:, len(system.A) :]
    cost = Cost(source.Q, source.R, np.zeros(system.B.shape))
    return _make_env_with_default_cost(system, cost, defaults | settings)


def _make_env_with_default_cost(system: LinearSystem, default_cost: Cost, settings: dict[str, Any]) -> LinearEnv:
    """Return a `LinearEnv` whose cost is `default_cost`, unless `settings` has one."""
    custom_cost = settings.pop("cost", None)
    env = LinearEnv(system, default_cost if custom_cost is None else custom_cost, **settings)
    env.has_custom_cost = custom_cost is not None
    return env
