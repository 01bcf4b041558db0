"""Scores features against a reference state, by linear maps that are fitted on some runs and tested on others."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from latentgym.core.linalg import compute_gramian, replace_zero_scales
from latentgym.core.validation import Array, as_count, as_signal
from latentgym.data.trajectory import Trajectory
from latentgym.envs.registry import as_env
from latentgym.envs.wrappers import get_plain_linear_env
from latentgym.estimators.base import Estimator
from latentgym.estimators.kalman import Kalman
from latentgym.evaluation.metrics import apply_alignment, compute_r_squared, fit_alignment
from latentgym.evaluation.trial import Trial, choose_rollout
from latentgym.rollout.collector import StateGetter
from latentgym.statespace.holdout import compute_known_mean, count_start_rows

type Encoder = Callable[[Trajectory], ArrayLike]

RUN_COUNT = 4  # for fitting, and again for testing: a slow mode can stay small within one run
RUN_STEPS = 1000
START_UP_STEPS = 200
UNDAMPED_HORIZON = 10_000  # samples over which an error counts, if the true filter never forgets it
MIN_FEATURE_SHARE = 1e-10  # relative size below which a direction of the features is rounding


@dataclass(frozen=True)
class StateScores:
    """A learned state needs both a low `state_error` and a high `reverse_r2`.

    Attributes:
        state_error: the mean of e' Wo e, where e is the Kalman state that the features leave unexplained and
            Wo = F' Wo F + C' Σ⁻¹ C. It is the cost of that error in future predictions, in innovation variances,
            and does not depend on the plant's basis. NaN without a true filter.
        reverse_r2: the R² of the whitened features given the state: how much of them is state.
        r2_mean, r2_worst: over the coordinates of the state, which depend on its basis.
    """

    state_error: float
    reverse_r2: float
    r2_mean: float
    r2_worst: float
    state_size: int
    recovered: Array = field(repr=False, compare=False)  # (T, n): the features mapped to the state, on the test runs


class StateProbe:
    """Fresh runs of a trial's env, with their Kalman state or else their ground truth."""

    def __init__(self, trial: Trial, start_up: int = START_UP_STEPS) -> None:
        self.true_filter: Kalman | None = None
        if trial.has_true_filter:
            self.true_filter = Kalman(trial.env.system, trial.env.initial_mean, trial.env.initial_cov)
            runs = [trial.collect_test_runs(stream, start_up + RUN_STEPS)[0] for stream in range(2 * RUN_COUNT)]
            self.fit_runs, self.test_runs = runs[:RUN_COUNT], runs[RUN_COUNT:]
        else:
            self.fit_runs, self.test_runs = (trial.collect_test_runs(stream, 2 * RUN_STEPS) for stream in (0, 1))
        self._start_up, self._weight = start_up if self.true_filter else None, None
        self.states: Array | None = None
        if self.true_filter is not None:
            model = self.true_filter.model_
            whitened, F = np.linalg.solve(model.noise_root, model.C), model.get_predictor().F
            try:
                self._weight = compute_gramian(F, whitened.T @ whitened, doublings=20)
            except np.linalg.LinAlgError:
                self._weight = compute_gramian(F * (1 - 1 / UNDAMPED_HORIZON), whitened.T @ whitened)
            self._fit_states, self.states = (
                self.stack(runs, model.estimate) for runs in (self.fit_runs, self.test_runs)
            )
        elif self.test_runs[0].x is not None:
            self._fit_states, self.states = (
                np.vstack([np.asarray(run.x)[count_start_rows(run) :] for run in runs])
                for runs in (self.fit_runs, self.test_runs)
            )

    def stack(self, runs: list[Trajectory], encode: Encoder) -> Array:
        """Return `encode(run)` of all runs, after the filters' start-up. `encode` never sees the true state."""
        parts = []
        for run in runs:
            features = as_signal(encode(replace(run, u=run.u.copy(), y=run.y.copy(), x=None)), "The encoder's result")
            if len(features) != len(run):
                raise ValueError(f"The encoder gave {len(features)} rows for {len(run)} samples; it must give (T, h).")
            parts.append(features[self._start_up or count_start_rows(run) :])
        return np.vstack(parts)

    def score(self, encode: Encoder) -> StateScores:
        if self.states is None:
            raise ValueError('The env has no true filter and no info["state"]; pass get_state.')
        fit_features, features = self.stack(self.fit_runs, encode), self.stack(self.test_runs, encode)
        if not (np.isfinite(features).all() and np.isfinite(fit_features).all()):
            raise ValueError("Its states are not finite.")
        recovered = apply_alignment(features, fit_alignment(fit_features, self._fit_states))
        errors, r2 = self.states - recovered, compute_r_squared(self.states, recovered)
        state_error = np.nan if self._weight is None else float(np.mean(np.sum(errors @ self._weight * errors, axis=1)))

        centered = features - features.mean(axis=0)
        scale = replace_zero_scales(np.linalg.norm(centered, axis=0))
        _, singular_values, axes = np.linalg.svd(centered / scale, full_matrices=False)
        kept = singular_values > MIN_FEATURE_SHARE * singular_values[0]
        unexplained = features - apply_alignment(self.states, fit_alignment(self._fit_states, fit_features))
        whitened = unexplained / scale @ axes[kept].T / singular_values[kept]
        reverse_r2 = float(1 - np.sum(whitened**2) / kept.sum()) if kept.any() else np.nan
        return StateScores(
            state_error, reverse_r2, compute_known_mean(r2), float(np.fmin.reduce(r2)), features.shape[1], recovered
        )


def probe_states(
    encoder: Estimator | Encoder,
    env: gym.Env | str,
    seed: int = 0,
    *,
    scale: ArrayLike = 1.0,
    feedback: bool | None = None,
    get_state: StateGetter | None = None,
) -> StateScores:
    """Score features against the true Kalman state of `env`, on fresh runs.

    Args:
        encoder: a fitted estimator, or a function from a Trajectory to features (T, h), such as a layer of your
            own network. Row t should use only samples before t, as the predicted state does.
        env: an env or its name. Without a true filter, the reference is `get_state(env)` or `info["state"]`.

    See `lg.collect` for `scale` and `feedback`; the latter is used where open loop diverges.
    """
    if not callable(encode := encoder.estimate if isinstance(encoder, Estimator) else encoder):
        raise ValueError(f"encoder must be a fitted estimator or a function, not {type(encoder).__name__}.")
    env, seed = as_trial_env(env, get_state), as_count(seed, "seed", minimum=0)
    rollout = {"scale": scale, "feedback": feedback, "get_state": get_state}
    return StateProbe(Trial(env, RUN_STEPS, seed, choose_rollout(env, rollout, RUN_STEPS, [seed]))).score(encode)


def as_trial_env(env: gym.Env | str, get_state: StateGetter | None = None) -> gym.Env:
    """The bare linear env, if its true filter is the reference; otherwise the env as it is."""
    env = as_env(env)
    core = get_plain_linear_env(env)
    if get_state is None:
        return core or env
    return gym.Wrapper(env) if core is env else env
