"""How much of a true state some features hold, by a linear and by a nonlinear probe."""

from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import replace_zero_scales
from latentgym.core.validation import Array

RANDOM_FEATURE_COUNT = 300
RIDGE = 1e-5  # relative to the number of rows


class StateRecovery(NamedTuple):
    """The held-out R² of each probe, averaged over the entries of the state."""

    linear_r2: float
    nonlinear_r2: float


def score_state_recovery(features: Array, states: Array) -> StateRecovery:
    """Fit both probes from `features` (T, h) to `states` (T, n) on the first two thirds of the rows; score the rest.

    The nonlinear probe is a ridge regression on the features and on random tanh functions of them.
    """
    split = 2 * len(features) // 3
    centered = features - features[:split].mean(axis=0)
    standardized = centered / replace_zero_scales(centered[:split].std(axis=0))
    linear = np.column_stack([standardized, np.ones(len(features))])
    weights = np.random.default_rng(0).standard_normal((linear.shape[1], RANDOM_FEATURE_COUNT))
    nonlinear = np.hstack([linear, np.tanh(linear @ weights * (2 / linear.shape[1]) ** 0.5)])

    def compute_r2(regressors: Array, ridge: float) -> float:
        training = regressors[:split]
        gram = training.T @ training + ridge * split * np.eye(training.shape[1])
        errors = states[split:] - regressors[split:] @ np.linalg.solve(gram, training.T @ states[:split])
        return float(1 - np.mean(np.mean(errors**2, axis=0) / states[split:].var(axis=0)))

    return StateRecovery(compute_r2(linear, RIDGE**2), compute_r2(nonlinear, RIDGE))
