"""The features (state, innovation and optionally the measurement) that both estimated-state wrappers return."""

from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import replace_zero_scales
from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.base import Estimator


class FeatureScale(NamedTuple):
    """The statistics that standardise the features.

    Attributes:
        mean: of each feature.
        scale: its standard deviation, or 1 for a constant feature.
    """

    mean: Array
    scale: Array

    def standardize(self, features: Array) -> Array:
        """Return `features` (..., feature_count), centred and scaled."""
        standardized: Array = (features - self.mean) / self.scale
        return standardized


def count_features(state_size: int, output_count: int, *, include_raw: bool) -> int:
    """Return the size of a wrapper's observation."""
    raw_count = output_count if include_raw else 0
    return state_size + output_count + raw_count


def compute_feature_scale(
    estimator: Estimator, data: Trajectory | list[Trajectory] | FeatureScale | None, *, include_raw: bool
) -> FeatureScale | None:
    """Return the statistics of the features on `data`. None, or statistics from an env's spec, are returned as is."""
    if data is None or isinstance(data, FeatureScale):
        return data
    features = np.vstack([_compute_run_features(estimator, run, include_raw=include_raw) for run in as_runs(data)])
    return FeatureScale(np.nanmean(features, axis=0), replace_zero_scales(np.nanstd(features, axis=0)))


def compute_initial_state(estimator: Estimator, input_count: int, output_count: int) -> Array:
    """Return the estimator's state (h,) at t = 0.

    Raises:
        ValueError: if the estimator was fitted on other numbers of channels.
    """
    zero_sample = Trajectory(np.zeros((1, input_count)), np.zeros((1, output_count)))
    return np.array(estimator.estimate(zero_sample)[0])


def _compute_run_features(estimator: Estimator, run: Trajectory, *, include_raw: bool) -> Array:
    """Return the features (T, feature_count) of `run`, with NaN where an output is missing."""
    innovations = run.y - estimator.predict(run)
    parts = [estimator.estimate(run), innovations]
    if include_raw:
        parts.append(run.y)
    return np.hstack(parts)
