"""Regret during learning: against the true filter in predictions, and against the true LQG in cost."""

import warnings
from dataclasses import dataclass, replace
from math import log
from typing import Any, override

import gymnasium as gym
import numpy as np

from latentgym.control.lqg import LQG
from latentgym.core.validation import Array
from latentgym.envs.linear_env import LinearEnv
from latentgym.estimators.base import Estimator
from latentgym.estimators.kalman import Kalman
from latentgym.evaluation.closed_loop import compute_stage_costs, get_design_settings, make_test_plant
from latentgym.evaluation.metrics import count_parameters, whiten_errors
from latentgym.evaluation.trial import Scorer, Trial
from latentgym.rollout.collector import DivergedError, collect

START_UP_STEPS = 20  # not scored, because a learned filter's state has not converged yet
MAX_FINAL_STEPS = 2000
CURVE_POINTS = 400
PREDICTION_STREAM = 4  # the index of the excited run's random stream
CONTROL_STREAM = 5  # the index of the loops' random stream


def count_final_steps(steps: int) -> int:
    """Return how many of a run's last `steps` give its final scores."""
    return min(MAX_FINAL_STEPS, steps // 4)


class GainChange(gym.Wrapper[Array, Array, Array, Array]):
    """Multiplies the action by `gain` from step `change_step` of each episode on."""

    def __init__(self, env: LinearEnv, change_step: int, gain: float) -> None:
        super().__init__(env)
        self._change_step = change_step
        self._gain = gain

    @override
    def reset(self, **arguments: Any) -> tuple[Array, dict[str, Any]]:
        self._step_count = 0
        return self.env.reset(**arguments)

    @override
    def step(self, action: Array) -> Any:
        self._step_count += 1
        return self.env.step(action * self._gain if self._step_count > self._change_step else action)


class InformedLQG:
    """The true LQG of a `GainChange` env: it is redesigned for the new gain at `change_step`."""

    def __init__(self, env: LinearEnv, change_step: int, gain: float, settings: dict[str, Any]) -> None:
        self._system = env.system
        self._change_step = change_step
        self._gain = gain
        self._settings = settings

    def reset(self) -> None:
        """Start an episode with the LQG for the original gain."""
        self._controller = LQG(Kalman(self._system), **self._settings)
        self._step_count = 0

    def act(self, y: Array) -> Array:
        """Return the action (p,) for the measurement `y` (m,)."""
        if self._step_count == self._change_step:
            state = self._controller.get_law_state()
            changed_system = replace(self._system, B=self._gain * self._system.B)
            changed_filter = Kalman(changed_system, 0.0 if state is None else state)
            self._controller = LQG(changed_filter, **self._settings)
        self._step_count += 1
        return self._controller.act(y)


@dataclass(frozen=True)
class Regret:
    """The measure of online learning: each estimator continues on an excited run, and in its own closed loop.

    Both runs start with the plant at rest.

    Attributes:
        total_steps: The training length plus the length of each run.
        gain_change: Multiplies the inputs' gain halfway through each run, or None.
        output_weight: Q, or None for the env's own.
        input_weight: R, or None for the env's own.
    """

    total_steps: int
    gain_change: float | None
    output_weight: Any
    input_weight: Any

    def __call__(self, trial: Trial) -> Scorer:
        """Run the true filter and LQG on `trial`, and return the function that scores an estimator against them."""
        settings = get_design_settings(trial.env, self.output_weight, self.input_weight)
        reference = _RegretReference(trial, self.total_steps, self.gain_change, settings)
        return reference.score_estimator


class _RegretReference:
    """The predictions of a trial's true filter and the costs of its true LQG."""

    def __init__(self, trial: Trial, total_steps: int, gain: float | None, settings: dict[str, Any]) -> None:
        self._trial = trial
        self._settings = settings
        self._steps = total_steps - trial.steps
        true_filter = Kalman(trial.env.system)
        self._innovation_cov = true_filter.model_.innovation_cov
        self._efficient_regret = count_parameters(true_filter.model_) * log(total_steps / trial.steps)

        plant = make_test_plant(trial.env, settings["action_limit"], starts_at_rest=True)
        change_step = self._steps // 2
        self._plant = plant if gain is None else GainChange(plant, change_step, gain)
        run = collect(self._plant, self._steps, trial.make_test_seed(PREDICTION_STREAM), **trial.rollout)
        self._run = replace(run, x=None)

        effective_inputs = run.u.copy()
        if gain is not None:
            effective_inputs[change_step:] *= gain
        self._optimal_predictions = true_filter.predict(replace(self._run, u=effective_inputs))
        true_lqg = LQG(true_filter, **settings) if gain is None else InformedLQG(plant, change_step, gain, settings)
        self._optimal_costs = self._compute_costs(true_lqg)

    def score_estimator(self, estimator: Estimator) -> dict[str, Any]:
        """Return the regrets and final ratios, and `traces`: the steps, with both cumulative regrets at them."""
        predictions = estimator.predict(self._run)
        deviations = whiten_errors(predictions - self._optimal_predictions, self._innovation_cov)
        excess_errors = np.sum(deviations**2, axis=1)
        excess_errors[:START_UP_STEPS] = 0.0

        costs = np.full(self._steps, np.nan)
        if hasattr(estimator, "model_"):
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # a poor design shows in the costs
                costs = self._compute_costs(LQG(estimator, **self._settings))
        excess_costs = costs - self._optimal_costs

        final_rows = slice(-count_final_steps(self._steps), None)
        final_error = self._compute_mean_error(predictions, final_rows)
        optimal_final_error = self._compute_mean_error(self._optimal_predictions, final_rows)
        curve_rows = np.unique(np.linspace(0, self._steps - 1, CURVE_POINTS).astype(int))
        curve_steps = self._trial.steps + curve_rows + 1
        return {
            "prediction_regret": excess_errors.sum(),
            "relative_regret": excess_errors.sum() / self._efficient_regret,
            "final_error_ratio": final_error / optimal_final_error,
            "control_regret": excess_costs.sum(),
            "final_cost_ratio": costs[final_rows].mean() / self._optimal_costs[final_rows].mean(),
            "state_size": estimator.estimate(self._run[:2]).shape[1],
            "traces": (curve_steps, excess_errors.cumsum()[curve_rows], excess_costs.cumsum()[curve_rows]),
        }

    def _compute_mean_error(self, predictions: Array, rows: slice) -> np.float64:
        """Return the mean squared whitened error of `predictions` (T, m) over `rows`."""
        errors = whiten_errors(self._run.y - predictions, self._innovation_cov)
        return np.float64(np.mean(errors[rows] ** 2))

    def _compute_costs(self, controller: Any) -> Array:
        """Return the stage costs (T,) under `controller`. All are infinite if the loop diverges."""
        seed = self._trial.make_test_seed(CONTROL_STREAM)
        try:
            run = collect(self._plant, self._steps, seed, excitation=None, policy=controller)
        except DivergedError:
            return np.full(self._steps, np.inf)
        return compute_stage_costs(run, self._settings)
