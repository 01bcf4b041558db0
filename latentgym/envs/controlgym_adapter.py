"""Steps a ControlGym env under Gymnasium's contract."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from latentgym.core.validation import Array, as_choice, as_vector


class _IsotropicGenerator(np.random.Generator):
    """ControlGym draws its noise through an SVD of a multiple of the identity, which costs more than a PDE step."""

    def multivariate_normal(self, mean: Any, cov: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or np.count_nonzero(cov) > np.count_nonzero(np.diag(cov)):
            return super().multivariate_normal(mean, cov, *args, **kwargs)
        return mean + np.sqrt(np.diag(cov)) * self.standard_normal(len(mean))


class ControlGymAdapter(gym.Env[Array, Any]):
    """Each observation measures the current state, limits are enforced, and `reward_limit` terminates the episode.

    The source's own dynamics, observation and reward run, so overriding them has its effect.
    """

    def __init__(self, source: Any, render_mode: str | None = None) -> None:
        if render_mode is not None:
            raise TypeError("ControlGym's nonlinear envs do not render, so they take no render_mode.")
        self.source, self.dt = copy.deepcopy(source), float(source.sample_time)
        self.action_space, self.observation_space = source.action_space, source.observation_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.source.rng = _IsotropicGenerator(self.np_random.bit_generator)
        self.source.reset()
        for name, value in (options or {}).items():
            label = f"options[{as_choice(name, 'reset option', ['state'])!r}]"
            self.source.state = as_vector(value, label, self.source.n_state).copy()
        return self._observe()

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        source = self.source
        action = as_vector(action, "action", source.n_action).clip(-source.action_limit, source.action_limit)
        with np.errstate(over="ignore", invalid="ignore"):
            reward = float(np.real(source.step(action, *self._disturbance)[1]))
            observation, info = self._observe()
        return observation, reward, not abs(reward) <= source.reward_limit, False, info

    def _observe(self) -> tuple[Array, dict[str, Any]]:
        source = self.source
        self._disturbance: tuple[Array, ...] = ()
        if source.category == "linear":  # one draw feeds this observation and the next step
            self._disturbance = (np.sqrt(source.noise_cov) * self.np_random.standard_normal(source.n_disturbance),)
        observation = np.clip(source._get_obs(*self._disturbance), -source.observation_limit, source.observation_limit)
        return np.asarray(observation, dtype=float), {"state": np.array(source.state)}
