"""Steps a ControlGym env under Gymnasium's API."""

import copy
from typing import Any, override

import gymnasium as gym
import numpy as np

from latentgym.core.validation import Array, as_vector
from latentgym.envs.linear_env import parse_reset_state


class _DiagonalNormalGenerator(np.random.Generator):
    """A generator that skips the SVD of a diagonal covariance, which costs more than a step of ControlGym's PDEs."""

    @override
    def multivariate_normal(self, mean: Any, cov: Any, *args: Any, **kwargs: Any) -> Any:
        variances = np.diag(cov)
        is_diagonal = np.count_nonzero(cov) == np.count_nonzero(variances)
        if args or kwargs or not is_diagonal:
            return super().multivariate_normal(mean, cov, *args, **kwargs)
        return mean + np.sqrt(variances) * self.standard_normal(len(mean))


class ControlGymAdapter(gym.Env[Array, Any]):
    """An env that runs a ControlGym env's own dynamics, observation and reward, including any overrides.

    Each observation measures the current state, the limits are enforced, and `reward_limit` terminates the episode.

    Attributes:
        source: a copy of the ControlGym env.
        dt: the sample time in seconds.
    """

    def __init__(self, source: Any, render_mode: str | None = None) -> None:
        if render_mode is not None:
            # Stable-Baselines3 retries without render_mode only after a TypeError.
            raise TypeError("ControlGym's nonlinear envs do not render, so they take no render_mode.")
        self.source = copy.deepcopy(source)
        self.dt = float(source.sample_time)
        self.action_space = source.action_space
        self.observation_space = source.observation_space
        # A linear plant's `step` and `_get_obs` take the disturbance as an argument; a PDE draws its own.
        self._disturbance_arguments: tuple[Array, ...] = ()

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.source.rng = _DiagonalNormalGenerator(self.np_random.bit_generator)
        self.source.reset()
        state = parse_reset_state(options, self.source.n_state)
        if state is not None:
            self.source.state = state
        return self._observe_state()

    @override
    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        source = self.source
        action = as_vector(action, "action", source.n_action).clip(-source.action_limit, source.action_limit)
        with np.errstate(over="ignore", invalid="ignore"):
            _, source_reward, *_ = source.step(action, *self._disturbance_arguments)
            observation, info = self._observe_state()
        reward = float(np.real(source_reward))
        is_within_limit = abs(reward) <= source.reward_limit  # False for NaN
        return observation, reward, not is_within_limit, False, info

    def _observe_state(self) -> tuple[Array, dict[str, Any]]:
        """Return the observation (m,) of the current state, and the info."""
        source = self.source
        if source.category == "linear":  # one draw feeds this observation and the next step
            disturbance = np.sqrt(source.noise_cov) * self.np_random.standard_normal(source.n_disturbance)
            self._disturbance_arguments = (disturbance,)
        # No public method observes the current state: `step` observes the previous one, and `reset` replaces it.
        observation = source._get_obs(*self._disturbance_arguments)
        observation = np.clip(observation, -source.observation_limit, source.observation_limit)
        return np.asarray(observation, dtype=float), {"state": np.array(source.state)}
