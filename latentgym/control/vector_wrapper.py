"""`EstimatedState` for a vector env."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from latentgym.control.features import FeatureScale, compute_feature_scale, compute_initial_state, count_features
from latentgym.core.validation import Array, Limits, Mask, as_floats
from latentgym.data.trajectory import Trajectory
from latentgym.envs.wrappers import flatten_sample
from latentgym.estimators.base import Estimator
from latentgym.estimators.batch_tracker import make_batch_tracker


class VectorEstimatedState(gym.vector.VectorWrapper):
    """Replaces each env's observation by a predicted state (h,) and an innovation (m,), as `lg.EstimatedState` does.

    Each env has its own filter, which restarts with that env in every autoreset mode. NaN marks a missing output.

    Args:
        env: any vector env. Spaces other than Box are flattened, so a Discrete one is one-hot.
        estimator: a fitted estimator.
        include_raw: append `y[t]` to the features; a missing output keeps its last value.
        normalise: a trajectory or a list of them, on which each feature is centred and scaled to unit variance.

    Attributes:
        single_observation_space: an unbounded Box of shape (h + m,), or (h + 2 m,) with `include_raw`.
        observation_space: the same with a leading axis of `num_envs`.

    Raises:
        ValueError: if the estimator was fitted on other numbers of inputs or outputs than the env has.

    Examples:
        >>> import gymnasium as gym
        >>> import latentgym as lg
        >>> envs = gym.make_vec("latentgym/RandomLDS-v0", num_envs=8)  # 4 states, 3 outputs
        >>> wrapped = lg.VectorEstimatedState(envs, lg.Kalman(envs.unwrapped.systems[0]))
        >>> features, info = wrapped.reset(seed=0)
        >>> features.shape
        (8, 7)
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
        input_count = gym.spaces.flatdim(env.single_action_space)
        output_count = gym.spaces.flatdim(env.single_observation_space)
        initial_state = compute_initial_state(estimator, input_count, output_count)
        feature_count = count_features(len(initial_state), output_count, include_raw=include_raw)
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (feature_count,), np.float64)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)

        self._trackers = make_batch_tracker(estimator, env.num_envs, initial_state)
        self._include_raw = include_raw
        self._scale = compute_feature_scale(estimator, normalise, include_raw=include_raw)
        self._autoreset_mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._all_envs = np.ones(env.num_envs, dtype=bool)
        self._has_ended = np.zeros(env.num_envs, dtype=bool)
        self._last_outputs = np.zeros((env.num_envs, output_count))
        self._features = np.zeros((env.num_envs, feature_count))

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Reset the envs, and restart their filters.

        Args:
            seed: is passed to the vector env.
            options: are passed to the vector env. With a "reset_mask" (num_envs,), the other envs continue.

        Returns:
            The features, with one row per env, and the info with the envs' own observations as "measurement".
        """
        # The mask is read first, because Gymnasium's vector envs remove it from `options`.
        mask = np.array((options or {}).get("reset_mask", self._all_envs))
        observations, info = self.env.reset(seed=seed, options=options)
        self._has_ended &= ~mask
        self._restart_filters(mask)
        features = self._update_features(self._flatten_observations(observations), mask)
        return features, info | {"measurement": observations, "_measurement": mask}

    def step(self, actions: Any) -> tuple[Array, Any, Any, Any, dict[str, Any]]:
        """Step the envs and their filters.

        Args:
            actions: a sample of the batched action space. Those of a Box are clipped to its bounds.

        Returns:
            The next features, with one row per env; the rewards, `terminated` and `truncated`, each (num_envs,); and
                the info with the envs' own observations as "measurement". Its "final_obs", if any, holds features.

        Raises:
            ValueError: if the `actions` of a Box have the wrong size or are not finite.
        """
        env = self.env
        actions = _clip_actions(env.action_space, actions)
        observations, rewards, terminated, truncated, info = env.step(actions)
        self._trackers.advance(_flatten_batch(env.action_space, env.single_action_space, actions))
        y = self._flatten_observations(observations)

        if self._autoreset_mode is AutoresetMode.NEXT_STEP and self._has_ended.any():
            self._restart_filters(self._has_ended)  # for those envs, this step was a reset
        self._has_ended = terminated | truncated
        if self._autoreset_mode is AutoresetMode.SAME_STEP and self._has_ended.any():
            info = info | {"final_obs": self._compute_final_features(y, info["final_obs"])}
            self._restart_filters(self._has_ended)

        features = self._update_features(y, self._all_envs)
        info = info | {"measurement": observations, "_measurement": self._all_envs}
        return features, rewards, terminated, truncated, info

    def _flatten_observations(self, observations: Any) -> Array:
        """Return the inner env's `observations` as an array (num_envs, m)."""
        return _flatten_batch(self.env.observation_space, self.env.single_observation_space, observations)

    def _restart_filters(self, mask: Mask) -> None:
        """Return the filters of the envs in `mask` to their initial state."""
        self._trackers.reset(mask)
        self._last_outputs[mask] = 0.0

    def _update_features(self, y: Array, mask: Mask) -> Array:
        """Pass `y` (num_envs, m) to the filters in `mask`, and return the features. The other rows stay as before."""
        states = self._trackers.states
        innovations = self._trackers.observe(y, mask)
        parts = [states, innovations]
        if self._include_raw:
            keeps_last_output = np.isnan(y) | ~mask[:, None]
            self._last_outputs = np.where(keeps_last_output, self._last_outputs, y)
            parts.append(self._last_outputs)
        features = np.concatenate(parts, axis=1)
        if self._scale is not None:
            features = self._scale.standardize(features)
        self._features = features if mask.all() else np.where(mask[:, None], features, self._features)
        return self._features.copy()

    def _compute_final_features(self, y: Array, final_observations: Array) -> Array:
        """Return an object array (num_envs,) with the last features of each ended episode, and None elsewhere.

        Args:
            y: (num_envs, m) the current outputs, which for an ended env belong to its next episode.
            final_observations: the inner env's `info["final_obs"]`.
        """
        ended_indices = np.flatnonzero(self._has_ended).tolist()
        space = self.env.single_observation_space
        final_outputs = y.copy()
        final_outputs[ended_indices] = [flatten_sample(space, final_observations[index]) for index in ended_indices]
        features = self._update_features(final_outputs, self._has_ended)
        final_features = np.full(self.num_envs, None)
        for index in ended_indices:
            final_features[index] = features[index]
        return final_features


def _clip_actions(space: gym.Space[Any], actions: Any) -> Any:
    """Return `actions` within the bounds of a Box, in its shape and dtype. Those of other spaces are unchanged."""
    if not isinstance(space, gym.spaces.Box):
        return actions
    finite_actions = as_floats(actions, "actions").reshape(space.shape)
    clipped = Limits(space.low, space.high).clip(finite_actions)
    return clipped.astype(space.dtype, copy=False)


def _flatten_batch(batched_space: gym.Space[Any], single_space: gym.Space[Any], batch: Any) -> Array:
    """Return a sample of `batched_space` as floats, with one flattened sample of `single_space` per row."""
    if isinstance(single_space, gym.spaces.Box):
        return np.asarray(batch, dtype=float).reshape(len(batch), -1)
    return np.array([flatten_sample(single_space, sample) for sample in iterate(batched_space, batch)])
