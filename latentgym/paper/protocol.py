"""The paper's settings, its published figures, and what every experiment shares."""

from dataclasses import dataclass, field
from typing import Any, cast

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from latentgym.core.files import PathLike
from latentgym.core.validation import Array
from latentgym.envs.linear_env import LinearEnv
from latentgym.envs.registry import as_env
from latentgym.estimators.base import Estimator
from latentgym.estimators.two_layer.estimator import TwoLayerAR
from latentgym.evaluation.metrics import apply_alignment, fit_alignment
from latentgym.evaluation.sweeps import sweep
from latentgym.evaluation.trial import Trial

STEPS = 10_000
HISTORY = 10
HORIZON = 5
TEST_STEPS = 1000
TEST_STREAM = 100  # the index of the test run's random stream
PUBLISHED_LOSS = (309.6, 0.666, 0.720, 0.618, 0.692, 0.653, 0.621, 0.623, 0.637, 0.646)  # for h = 1 to 10
PUBLISHED_R2 = {  # by env and horizon
    ("random", 1): 0.9985,
    ("random", 5): 0.9981,
    ("umv", 1): 0.995,
    ("umv", 5): 0.993,
    ("ac6", 1): 0.979,
    ("ac6", 5): 0.980,
}
BASELINES = {"LearnedKalman": "learned-kalman", "HoKalman": "ho-kalman"}


@dataclass
class Result:
    """An experiment's table, figure and remarks."""

    title: str
    table: pd.DataFrame
    figure: Figure
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        table = self.table.to_string(index=False, float_format=lambda value: f"{value:.5g}", na_rep="-")
        return "\n".join([self.title, table, *self.notes])


@dataclass(frozen=True)
class Protocol:
    """The options of all experiments.

    Attributes:
        solver: The network's solver, "exact" or "adam".
        seeds: The number of seeds, or None for each experiment's default.
        jobs: The number of joblib workers.
        cache: The directory of the sweeps' cache.
    """

    solver: str = "exact"
    seeds: int | None = None
    jobs: int | None = None
    cache: PathLike | None = None

    def make_network(
        self, hidden: int | None, *, history: int | None = HISTORY, horizon: int | None = HORIZON, **settings: Any
    ) -> TwoLayerAR:
        """Return the paper's network with `hidden` units. A size that is None is chosen from the data."""
        return TwoLayerAR(history, horizon, hidden, solver=self.solver, intercept=False, **settings)

    def run_sweep(
        self, envs: Any, estimators: Any, measure: Any, *, seeds: int, steps: Any = STEPS, **rollout: Any
    ) -> pd.DataFrame:
        """Return the rows of `lg.sweep`, or raise `ValueError` if an estimator fails. `seeds` is the default count."""
        runs = sweep(envs, estimators, steps, self.seeds or seeds, measure, jobs=self.jobs, cache=self.cache, **rollout)
        failures = runs[runs["error"] != ""]
        if not failures.empty:
            failure = failures.iloc[0]
            raise ValueError(f"{failure['estimator']} failed on {failure['env']}: {failure['error']}")
        return runs


def make_paper_env(name: str, **settings: Any) -> gym.Env:
    """Return the env `name`, with the paper's noise covariance if it is a ControlGym plant."""
    if name != "random":
        settings["noise_cov"] = 0.05
    return as_env(name, **settings)


def as_linear_env(env: gym.Env | str) -> LinearEnv:
    """Return the unwrapped linear env, from an env or its name."""
    return cast(LinearEnv, as_env(env).unwrapped)


def stack_lagged_signals(u: Array, y: Array, history: int) -> Array:
    """Return the regressors (T - history, (m + p) history): row t - history has y, then u, at lags 1 to `history`."""
    return np.hstack([signal[history - lag : len(signal) - lag] for signal in (y, u) for lag in range(1, history + 1)])


def align_states(states: Array, reference: Array) -> Array:
    """Return `states` (T, h) in the basis of `reference` (T, n), by a linear map fitted on the same rows."""
    return apply_alignment(states, fit_alignment(states, reference, intercept=False))


class PaperTest:
    """The paper's test: one run under a smooth input, with the alignment fitted on that same run.

    Attributes:
        reference: The Kalman state on the run, after the first `HISTORY` samples, (T, n).
    """

    def __init__(self, trial: Trial, excitation: str) -> None:
        self._run = trial.collect_test_runs(TEST_STREAM, TEST_STEPS, excitation=excitation)[0]
        self.reference = trial.env.system.steady_filter.model.estimate(self._run)[HISTORY:]

    def recover_states(self, estimator: Estimator) -> Array:
        """Return the estimator's states in the basis of `reference`, (T, n)."""
        return align_states(estimator.estimate(self._run)[HISTORY:], self.reference)


def tabulate_medians(runs: pd.DataFrame, index: str | list[str], score: str) -> pd.DataFrame:
    """Return the median of `score`, with a row per value of `index` and a column per estimator."""
    table = runs.pivot_table(values=score, index=index, columns="estimator", aggfunc="median", sort=False)
    return table.rename_axis(columns=None)


def fit_log_slope(curve: pd.Series) -> float:
    """Return the least-squares slope of `curve` against its index, on logarithmic axes."""
    slope, _ = np.polyfit(np.log(curve.index), np.log(curve), 1)
    return float(slope)
