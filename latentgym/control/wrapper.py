"""A Gymnasium wrapper that shows a policy the estimated state."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from latentgym.core.linalg import replace_zero_scales
from latentgym.core.validation import Array, as_vector
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.envs.wrappers import (
    find_sticky_wrapper,
    flatten_sample,
    get_action_bounds,
    get_sizes,
    has_continuous_actions,
)
from latentgym.estimators.base import Estimator


class FeatureScale(NamedTuple):
    mean: Array
    scale: Array


def compute_feature_scale(
    estimator: Estimator, data: Trajectory | list[Trajectory] | FeatureScale, include_raw: bool
) -> FeatureScale:
    """Return the mean and the deviation of each feature on `data`."""
    if isinstance(data, FeatureScale):
        return data
    features = np.vstack(
        [
            np.hstack([estimator.estimate(run), run.y - estimator.predict(run), *[run.y] * include_raw])
            for run in as_runs(data)
        ]
    )
    return FeatureScale(np.nanmean(features, axis=0), replace_zero_scales(np.nanstd(features, axis=0)))


def compute_start_state(estimator: Estimator, input_count: int, output_count: int) -> Array:
    """Return the state at t = 0. One blank sample also refuses an estimator that was fitted on other channels."""
    return np.array(estimator.estimate(Trajectory(np.zeros((1, input_count)), np.zeros((1, output_count))))[0])


class EstimatedState(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Turns each observation y[t] into (x[t|t-1], e[t]), of shape (h + m,).

    The predicted state sums up the past, and the innovation brings in the newest measurement. The
    estimator restarts with the env and is fed the action as clipped to the action space. The raw
    observation is in `info["measurement"]`.

    Args:
        env: any env. Other spaces than Box are flattened, so a Discrete one is one-hot.
        estimator: a fitted estimator.
        include_raw: append y[t] too, for shape (h + 2 m,); a missing output keeps its last value.
        normalise: a Trajectory or a list of them, such as the training data. Each feature is then
            centred and scaled to unit variance on those data, as a neural policy prefers.
    """

    def __init__(
        self,
        env: gym.Env,
        estimator: Estimator,
        *,
        include_raw: bool = False,
        normalise: Trajectory | list[Trajectory] | FeatureScale | None = None,
    ) -> None:
        # The env's spec keeps a copy of each argument, so it gets the statistics and not the data.
        normalise = None if normalise is None else compute_feature_scale(estimator, normalise, include_raw)
        gym.utils.RecordConstructorArgs.__init__(
            self, estimator=estimator, include_raw=include_raw, normalise=normalise
        )
        gym.Wrapper.__init__(self, env)
        self._inputs, outputs = get_sizes(env)
        self._low, self._high = get_action_bounds(env)
        self._tracker, self._include_raw = estimator.online(), include_raw
        self._latest, self._sticky = np.zeros(outputs), find_sticky_wrapper(env)
        self._is_continuous = has_continuous_actions(env)
        self._start = compute_start_state(estimator, self._inputs, outputs)
        size = len(self._start) + outputs * (1 + include_raw)
        self._scale = normalise or FeatureScale(np.zeros(size), np.ones(size))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float64)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._tracker.restart()
        self._latest = np.zeros_like(self._latest)
        return self._compute_features(self._start, observation), info | {"measurement": observation}

    def step(self, action: Any) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        space = self.action_space
        if self._is_continuous:
            action = np.minimum(np.maximum(as_vector(action, "action", self._inputs), self._low), self._high)
            action = action.astype(space.dtype).reshape(space.shape or ())
        observation, reward, terminated, truncated, info = self.env.step(action)
        applied = flatten_sample(space, self._sticky.last_action if self._sticky else action)
        features = self._compute_features(self._tracker.advance(applied), observation)
        return features, reward, terminated, truncated, info | {"measurement": observation}

    def _compute_features(self, state: Array, observation: Any) -> Array:
        y = flatten_sample(self.env.observation_space, observation)
        parts = [state, self._tracker.observe(y)]
        if self._include_raw:
            self._latest = np.where(np.isnan(y), self._latest, y)
            parts.append(self._latest)
        return np.asarray((np.concatenate(parts) - self._scale.mean) / self._scale.scale)
