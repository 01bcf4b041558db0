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

STEPS, HISTORY, HORIZON, TEST_STEPS = 10_000, 10, 5, 1000
PUBLISHED_LOSS = (309.6, 0.666, 0.720, 0.618, 0.692, 0.653, 0.621, 0.623, 0.637, 0.646)
PUBLISHED_R2 = {
    ("random", 1): 0.9985, ("random", 5): 0.9981,
    ("umv", 1): 0.995, ("umv", 5): 0.993,
    ("ac6", 1): 0.979, ("ac6", 5): 0.980,
}  # fmt: skip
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
    """How to run: the solver, the sweep's options, and how many seeds (None for each experiment's own)."""

    solver: str = "exact"
    seeds: int | None = None
    jobs: int | None = None
    cache: PathLike | None = None

    def make_network(
        self, hidden: int | None, history: int | None = HISTORY, horizon: int | None = HORIZON, **recipe: Any
    ) -> TwoLayerAR:
        return TwoLayerAR(history, horizon, hidden, self.solver, intercept=False, **recipe)

    def sweep(
        self, envs: Any, estimators: Any, measure: Any, seeds: int, *, steps: Any = STEPS, **rollout: Any
    ) -> pd.DataFrame:
        runs = sweep(envs, estimators, steps, self.seeds or seeds, measure, jobs=self.jobs, cache=self.cache, **rollout)
        if (failed := runs[runs["error"] != ""]).size:
            raise ValueError(
                f"{failed['estimator'].iloc[0]} failed on {failed['env'].iloc[0]}: {failed['error'].iloc[0]}"
            )
        return runs


def make_paper_env(name: str, **settings: Any) -> gym.Env:
    return as_env(name, **settings if name == "random" else settings | {"noise_cov": 0.05})


def as_linear(env: gym.Env | str) -> LinearEnv:
    return cast(LinearEnv, as_env(env).unwrapped)


def stack_lagged_signals(u: Array, y: Array, history: int) -> Array:
    """z[t] for t = history, ..., T - 1: (T - history, (m + p) history)."""
    return np.hstack([signal[history - lag : len(signal) - lag] for signal in (y, u) for lag in range(1, history + 1)])


class PaperTest:
    """The paper's test: one run under a smooth input, with the alignment fitted on that same run."""

    def __init__(self, trial: Trial, excitation: str) -> None:
        self._run = trial.collect_test_runs(100, TEST_STEPS, excitation=excitation)[0]
        self.reference = trial.env.system.steady_filter.model.estimate(self._run)[HISTORY:]

    def recover_states(self, estimator: Estimator) -> Array:
        """The estimator's states in the true basis, beside `reference`."""
        states = estimator.estimate(self._run)[HISTORY:]
        return apply_alignment(states, fit_alignment(states, self.reference, intercept=False))


def tabulate_medians(runs: pd.DataFrame, rows: str | list[str], score: str) -> pd.DataFrame:
    """A column per estimator."""
    return runs.pivot_table(score, rows, "estimator", "median", sort=False).rename_axis(columns=None)


def fit_log_slope(curve: pd.Series) -> float:
    return float(np.polyfit(np.log(curve.index), np.log(curve), 1)[0])
