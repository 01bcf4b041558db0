"""Scores features against a reference state, by linear maps that are fitted on some runs and tested on others."""

from collections.abc import Callable
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from latentgym.core.linalg import compute_gramian, replace_zero_scales
from latentgym.core.validation import Array, as_count, as_signal
from latentgym.data.trajectory import Trajectory
from latentgym.estimators.base import Estimator
from latentgym.estimators.kalman import Kalman
from latentgym.evaluation.metrics import apply_alignment, compute_r_squared, fit_alignment
from latentgym.evaluation.specs import copy_without_state
from latentgym.evaluation.trial import Trial, as_trial_env, choose_rollout
from latentgym.rollout.collector import StateGetter
from latentgym.statespace.holdout import compute_known_mean, count_start_rows
from latentgym.statespace.model import InnovationModel

type Encoder = Callable[[Trajectory], ArrayLike]

RUN_COUNT = 4  # for fitting, and again for testing: a slow mode can stay small within one run
RUN_STEPS = 1000
START_UP_STEPS = 200
UNDAMPED_HORIZON = 10_000  # samples over which a state error counts, if it does not decay in the true filter
RANK_TOLERANCE = 1e-10  # relative singular value below which a direction of the features is rounding error


@dataclass(frozen=True)
class StateScores:
    """How well features match a reference state. A match has both a low `state_error` and a high `reverse_r2`.

    Attributes:
        state_error: The mean of `e' Wo e`, where e is the Kalman state that the features leave unexplained and
            `Wo = F' Wo F + C' Σ⁻¹ C`. It is the cost of that error in future predictions, in innovation variances,
            and does not depend on the plant's basis. It is NaN without a true filter.
        reverse_r2: The R² of the whitened features given the state: the fraction of them that the state explains.
        r2_mean: The mean R² of the state's coordinates given the features. It depends on the basis.
        r2_worst: The lowest R² of any coordinate.
        state_size: The number of features, h.
        recovered: The features mapped to the state on the test runs, (T, n).
    """

    state_error: float
    reverse_r2: float
    r2_mean: float
    r2_worst: float
    state_size: int
    recovered: Array = field(repr=False, compare=False)


def probe_states(
    encoder: Estimator | Encoder,
    env: gym.Env | str,
    seed: int = 0,
    *,
    scale: ArrayLike = 1.0,
    feedback: bool | None = None,
    get_state: StateGetter | None = None,
) -> StateScores:
    """Score features against the true Kalman state of `env`, on new runs.

    Args:
        encoder: A fitted estimator, or a function from a `Trajectory` to features (T, h), such as a layer of your
            own network. Row t should use only samples before t, as the predicted state does.
        env: An env or its name. Without a true filter, the reference is `info["state"]`.
        seed: The seed of the runs.
        scale: Multiplies the excitation, as in `lg.collect`.
        feedback: Whether to collect under the true LQG. By default it is used if open loop diverges.
        get_state: A function from the env to the state (n,) to use as the reference.

    Returns:
        The scores, from linear maps that are fitted on other runs than they are scored on.

    Raises:
        ValueError: If the env has no reference state, or the features are not a finite array (T, h).

    Examples:
        >>> import latentgym as lg
        >>> estimator = lg.HoKalman().fit(lg.collect("random", 2000))
        >>> lg.probe_states(estimator, "random").r2_mean > 0.95
        True
    """
    encode = encoder.estimate if isinstance(encoder, Estimator) else encoder
    if not callable(encode):
        raise ValueError(f"encoder must be a fitted estimator or a function, not {type(encoder).__name__}.")
    env = as_trial_env(env, get_state)
    seed = as_count(seed, "seed", minimum=0)
    rollout = choose_rollout(env, {"scale": scale, "feedback": feedback, "get_state": get_state}, RUN_STEPS, [seed])
    return StateProbe(Trial(env, RUN_STEPS, seed, rollout)).score_encoder(encode)


class StateProbe:
    """New runs of a trial's env, with their Kalman state or else their ground truth.

    Attributes:
        true_filter: The env's Kalman filter, if it has one.
        fit_runs: The runs on which the linear maps are fitted.
        test_runs: The runs on which they are scored.
        test_states: The reference state (T, n) on the scored rows of `test_runs`, if the env has one.
    """

    def __init__(self, trial: Trial, start_up: int = START_UP_STEPS) -> None:
        self.true_filter: Kalman | None = None
        self.test_states: Array | None = None
        self._start_up: int | None = None
        self._error_weight: Array | None = None
        if trial.has_true_filter:
            self._prepare_kalman_states(trial, start_up)
        else:
            self._prepare_ground_truth(trial)

    def _prepare_kalman_states(self, trial: Trial, start_up: int) -> None:
        """Collect the runs, with the true filter's state as the reference."""
        self.true_filter = Kalman(trial.env.system, trial.env.initial_mean, trial.env.initial_cov)
        runs = [trial.collect_test_runs(stream, start_up + RUN_STEPS)[0] for stream in range(2 * RUN_COUNT)]
        self.fit_runs = runs[:RUN_COUNT]
        self.test_runs = runs[RUN_COUNT:]
        self._start_up = start_up
        model = self.true_filter.model_
        self._error_weight = _compute_error_weight(model)
        self._fit_states = self.stack_features(self.fit_runs, model.estimate)
        self.test_states = self.stack_features(self.test_runs, model.estimate)

    def _prepare_ground_truth(self, trial: Trial) -> None:
        """Collect the runs, with their recorded state, if any, as the reference."""
        self.fit_runs = trial.collect_test_runs(0, 2 * RUN_STEPS)
        self.test_runs = trial.collect_test_runs(1, 2 * RUN_STEPS)
        if self.test_runs[0].x is not None:
            self._fit_states = _stack_recorded_states(self.fit_runs)
            self.test_states = _stack_recorded_states(self.test_runs)

    def stack_features(self, runs: list[Trajectory], encode: Encoder) -> Array:
        """Return `encode(run)` of all runs after the filters' start-up, (T, h). `encode` never gets the true state."""
        parts = []
        for run in runs:
            features = as_signal(encode(copy_without_state(run)), "The encoder's result")
            if len(features) != len(run):
                raise ValueError(f"The encoder gave {len(features)} rows for {len(run)} samples; it must give (T, h).")
            first_row = self._start_up or count_start_rows(run)
            parts.append(features[first_row:])
        return np.vstack(parts)

    def score_encoder(self, encode: Encoder) -> StateScores:
        """Return the scores of the features that `encode` gives."""
        if self.test_states is None:
            raise ValueError('The env has no true filter and no info["state"]; pass get_state.')
        fit_features = self.stack_features(self.fit_runs, encode)
        test_features = self.stack_features(self.test_runs, encode)
        if not (np.isfinite(test_features).all() and np.isfinite(fit_features).all()):
            raise ValueError("Its states are not finite.")

        recovered = apply_alignment(test_features, fit_alignment(fit_features, self._fit_states))
        r_squared = compute_r_squared(self.test_states, recovered)
        state_error = np.nan
        if self._error_weight is not None:
            errors = self.test_states - recovered
            state_error = float(np.mean(np.sum(errors @ self._error_weight * errors, axis=1)))

        explained_features = apply_alignment(self.test_states, fit_alignment(self._fit_states, fit_features))
        return StateScores(
            state_error=state_error,
            reverse_r2=_compute_whitened_r_squared(test_features, explained_features),
            r2_mean=compute_known_mean(r_squared),
            r2_worst=float(np.fmin.reduce(r_squared)),
            state_size=test_features.shape[1],
            recovered=recovered,
        )


def _stack_recorded_states(runs: list[Trajectory]) -> Array:
    """Return x of all runs after their start rows, (T, n)."""
    return np.vstack([np.asarray(run.x)[count_start_rows(run) :] for run in runs])


def _compute_error_weight(model: InnovationModel) -> Array:
    """Return the predictor's observability Gramian Wo = F' Wo F + C' Σ⁻¹ C, (n, n)."""
    whitened_C = np.linalg.solve(model.noise_root, model.C)
    output_weight = whitened_C.T @ whitened_C
    F = model.get_predictor().F
    try:
        return compute_gramian(F, output_weight, doublings=20)
    except np.linalg.LinAlgError:  # F has an undamped mode
        return compute_gramian(F * (1 - 1 / UNDAMPED_HORIZON), output_weight)


def _compute_whitened_r_squared(features: Array, estimate: Array) -> float:
    """Return the R² of `estimate` (T, h), averaged over the principal directions of `features` (T, h)."""
    centered = features - features.mean(axis=0)
    scale = replace_zero_scales(np.linalg.norm(centered, axis=0))
    _, singular_values, directions = np.linalg.svd(centered / scale, full_matrices=False)
    is_significant = singular_values > RANK_TOLERANCE * singular_values[0]
    if not is_significant.any():
        return np.nan
    scaled_errors = (features - estimate) / scale
    whitened_errors = scaled_errors @ directions[is_significant].T / singular_values[is_significant]
    return float(1 - np.sum(whitened_errors**2) / np.count_nonzero(is_significant))
