"""`EstimatedState` for a vector env."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from latentgym.control.wrapper import FeatureScale, compute_feature_scale, compute_start_state
from latentgym.core.validation import Array, Mask, as_floats
from latentgym.data.trajectory import Trajectory
from latentgym.envs.wrappers import flatten_sample
from latentgym.estimators.base import Estimator
from latentgym.estimators.batch_tracker import make_batch_tracker


class VectorEstimatedState(gym.vector.VectorWrapper):
    """Turns each env's observation into (x[t|t-1], e[t]), of shape (num_envs, h + m), as `lg.EstimatedState` does.

    Each stream's filter resets with its own env, in every autoreset mode, and NaN is a missing sensor.
    """

    def __init__(
        self,
        env: gym.vector.VectorEnv[Any, Any, Any],
        estimator: Estimator,
        *,
        include_raw: bool = False,
        normalise: Trajectory | list[Trajectory] | FeatureScale | None = None,
    ) -> None:
        super().__init__(env)
        p, m = gym.spaces.flatdim(env.single_action_space), gym.spaces.flatdim(env.single_observation_space)
        start = compute_start_state(estimator, p, m)
        self._trackers, self._include_raw = make_batch_tracker(estimator, env.num_envs, start), include_raw
        self._scale = None if normalise is None else compute_feature_scale(estimator, normalise, include_raw)
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._all_envs, self._has_ended = np.ones(env.num_envs, dtype=bool), np.zeros(env.num_envs, dtype=bool)
        self._latest, self._features = (
            np.zeros((env.num_envs, m)),
            np.zeros((env.num_envs, len(start) + m * (1 + include_raw))),
        )
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, self._features.shape[1:], np.float64)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        mask = np.array((options or {}).get("reset_mask", self._all_envs))
        observations, info = self.env.reset(seed=seed, options=options)
        self._has_ended &= ~mask
        self._restart(mask)
        features = self._observe(
            _flatten_batch(self.env.observation_space, self.env.single_observation_space, observations), mask
        )
        return features, info | {"measurement": observations, "_measurement": mask}

    def step(self, actions: Any) -> tuple[Array, Any, Any, Any, dict[str, Any]]:
        env, space = self.env, self.env.action_space
        if isinstance(space, gym.spaces.Box):
            actions = np.minimum(np.maximum(as_floats(actions, "actions").reshape(space.shape), space.low), space.high)
            if np.isnan(actions := actions.astype(space.dtype, copy=False)).any():
                raise ValueError("actions must not hold NaN.")
        observations, rewards, terminated, truncated, info = env.step(actions)
        self._trackers.advance(_flatten_batch(space, env.single_action_space, actions))
        y = _flatten_batch(env.observation_space, env.single_observation_space, observations)
        if self._mode is AutoresetMode.NEXT_STEP and self._has_ended.any():
            self._restart(self._has_ended)
        self._has_ended = ended = terminated | truncated
        if self._mode is AutoresetMode.SAME_STEP and ended.any():
            last, final = y.copy(), np.full(len(y), None)
            last[ended] = [flatten_sample(env.single_observation_space, each) for each in info["final_obs"][ended]]
            final[ended] = np.fromiter(self._observe(last, ended)[ended], object)
            info = info | {"final_obs": final}
            self._restart(ended)
        info = info | {"measurement": observations, "_measurement": self._all_envs}
        return self._observe(y, self._all_envs), rewards, terminated, truncated, info

    def _restart(self, mask: Mask) -> None:
        self._trackers.reset(mask)
        self._latest[mask] = 0.0

    def _observe(self, y: Array, mask: Mask) -> Array:
        """Return the features, of which only the rows in `mask` are new."""
        parts = [self._trackers.states, self._trackers.observe(y, mask)]
        if self._include_raw:
            self._latest = np.where(np.isnan(y) | ~mask[:, None], self._latest, y)
            parts.append(self._latest)
        features = np.concatenate(parts, axis=1)
        if self._scale is not None:
            features = (features - self._scale.mean) / self._scale.scale
        self._features = features if mask.all() else np.where(mask[:, None], features, self._features)
        return self._features.copy()


def _flatten_batch(batched: gym.Space[Any], single: gym.Space[Any], values: Any) -> Array:
    if isinstance(single, gym.spaces.Box):
        return np.asarray(values, dtype=float).reshape(len(values), -1)
    return np.array([flatten_sample(single, each) for each in iterate(batched, values)])
