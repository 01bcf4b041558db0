"""A Gymnasium wrapper whose observation is the estimated state."""

from typing import Any

import gymnasium as gym
import numpy as np

from latentgym.control.features import FeatureScale, compute_feature_scale, compute_initial_state, count_features
from latentgym.core.validation import Array, Limits, as_vector
from latentgym.data.trajectory import Trajectory
from latentgym.envs.wrappers import (
    find_sticky_wrapper,
    flatten_sample,
    get_action_bounds,
    get_sizes,
    has_continuous_actions,
)
from latentgym.estimators.base import Estimator


class EstimatedState(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Replaces each observation by an estimator's predicted state (h,) and its innovation (m,).

    ```text
    features[t] = (x[t|t-1], e[t]),    e[t] = y[t] - y[t|t-1]
    ```

    The predicted state summarises the past, and the innovation adds the newest measurement. The estimator restarts
    with the env, and receives the action after clipping to the action space.

    Args:
        env: any env. Spaces other than Box are flattened, so a Discrete one is one-hot.
        estimator: a fitted estimator.
        include_raw: append `y[t]` to the features; a missing output keeps its last value.
        normalise: a trajectory or a list of them, such as the training data. Each feature is then centred and
            scaled to unit variance on those data, which suits a neural policy.

    Attributes:
        observation_space: an unbounded Box of shape (h + m,), or (h + 2 m,) with `include_raw`.

    Raises:
        ValueError: if the estimator was fitted on other numbers of inputs or outputs than the env has.

    Examples:
        >>> import gymnasium as gym
        >>> import latentgym as lg
        >>> env = gym.make("latentgym/RandomLDS-v0")  # 4 states, 3 outputs
        >>> wrapped = lg.EstimatedState(env, lg.Kalman(env.unwrapped.system))
        >>> features, info = wrapped.reset(seed=0)
        >>> features.shape, info["measurement"].shape
        ((7,), (3,))
    """

    def __init__(
        self,
        env: gym.Env,
        estimator: Estimator,
        *,
        include_raw: bool = False,
        normalise: Trajectory | list[Trajectory] | FeatureScale | None = None,
    ) -> None:
        self._scale = compute_feature_scale(estimator, normalise, include_raw=include_raw)
        # The env's spec keeps a copy of each argument, so it gets the statistics and not the data.
        gym.utils.RecordConstructorArgs.__init__(
            self, estimator=estimator, include_raw=include_raw, normalise=self._scale
        )
        gym.Wrapper.__init__(self, env)
        self._input_count, output_count = get_sizes(env)
        self._action_limit = Limits(*get_action_bounds(env))
        self._is_continuous = has_continuous_actions(env)
        self._sticky_wrapper = find_sticky_wrapper(env)
        self._include_raw = include_raw
        self._tracker = estimator.online()
        self._initial_state = compute_initial_state(estimator, self._input_count, output_count)
        self._last_outputs = np.zeros(output_count)
        feature_count = count_features(len(self._initial_state), output_count, include_raw=include_raw)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (feature_count,), np.float64)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Reset the env, and restart the estimator.

        Args:
            seed: is passed to the env.
            options: are passed to the env.

        Returns:
            The features at t = 0, and the env's info with its own observation as "measurement".
        """
        observation, info = self.env.reset(seed=seed, options=options)
        self._tracker.restart()
        self._last_outputs = np.zeros_like(self._last_outputs)
        features = self._compute_features(self._initial_state, observation)
        return features, info | {"measurement": observation}

    def step(self, action: Any) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        """Step the env and the estimator.

        Args:
            action: a sample of the action space. A continuous one is clipped to its bounds.

        Returns:
            The next features; the env's reward, `terminated` and `truncated`; and its info with its own observation
                as "measurement".

        Raises:
            ValueError: if a continuous `action` has the wrong size or is not finite.
        """
        space = self.action_space
        if self._is_continuous:
            clipped = self._action_limit.clip(as_vector(action, "action", self._input_count))
            action = clipped.astype(space.dtype).reshape(space.shape or ())
        observation, reward, terminated, truncated, info = self.env.step(action)
        applied_action = self._sticky_wrapper.last_action if self._sticky_wrapper else action
        state = self._tracker.advance(flatten_sample(space, applied_action))
        features = self._compute_features(state, observation)
        return features, reward, terminated, truncated, info | {"measurement": observation}

    def _compute_features(self, state: Array, observation: Any) -> Array:
        """Pass `observation` to the tracker, whose predicted state is `state` (h,), and return the features."""
        y = flatten_sample(self.env.observation_space, observation)
        innovation = self._tracker.observe(y)
        parts = [state, innovation]
        if self._include_raw:
            self._last_outputs = np.where(np.isnan(y), self._last_outputs, y)
            parts.append(self._last_outputs)
        features = np.concatenate(parts, dtype=np.float64)
        return features if self._scale is None else self._scale.standardize(features)
