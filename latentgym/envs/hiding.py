"""Makes an env partially observed."""

from collections.abc import Sequence
from typing import Any, override

import gymnasium as gym
import numpy as np

from latentgym.core.validation import Array, as_per_channel
from latentgym.data.channels import make_default_names, select_channels


class HideObservations(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Removes entries from an env's observations, and adds sensor noise to the rest.

    The full observation, without noise, is in `info["state"]`. The seed of `reset` fixes the noise too.

    Args:
        env: any env. Its observations are flattened.
        indices: the entries to remove, from 0.
        noise: the standard deviation of the Gaussian noise: one number, or one for each entry that remains.

    Raises:
        ValueError: if an index is out of range, no entry remains, or `noise` is negative.

    Examples:
        >>> import gymnasium as gym
        >>> import latentgym as lg
        >>> env = lg.HideObservations(gym.make("Pendulum-v1"), indices=[2], noise=0.01)
        >>> observation, info = env.reset(seed=0)
        >>> observation.shape, info["state"].shape
        ((2,), (3,))
    """

    def __init__(self, env: gym.Env[Any, Any], indices: Sequence[int], noise: Any = 0.0) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, indices=indices, noise=noise)
        super().__init__(env)
        space: Any = gym.spaces.flatten_space(env.observation_space)
        self._is_visible = ~select_channels(indices, make_default_names("y", len(space.low)), "indices")
        if not self._is_visible.any():
            raise ValueError(f"indices={indices} hides the whole observation.")
        self._noise = as_per_channel(noise, "noise", int(self._is_visible.sum()))
        if (self._noise < 0).any():
            raise ValueError(f"noise is a standard deviation, so it cannot be {noise}.")
        low = np.where(self._noise > 0, -np.inf, space.low[self._is_visible].astype(float))
        high = np.where(self._noise > 0, np.inf, space.high[self._is_visible].astype(float))
        self.observation_space = gym.spaces.Box(low, high, dtype=np.float64)
        self._rng = np.random.default_rng()

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:  # a stream of its own leaves the env's draws as they are without the wrapper
            self._rng = self.env.np_random.spawn(2)[1]
        return self._hide(observation, info)

    @override
    def step(self, action: Any) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        visible, info = self._hide(observation, info)
        return visible, reward, terminated, truncated, info

    def _hide(self, observation: Any, info: dict[str, Any]) -> tuple[Array, dict[str, Any]]:
        state = np.array(gym.spaces.flatten(self.env.observation_space, observation), dtype=float)
        visible = state[self._is_visible] + self._noise * self._rng.standard_normal(len(self._noise))
        return visible, info | {"state": state}
