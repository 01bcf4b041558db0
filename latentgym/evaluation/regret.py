"""What an estimator loses while it learns: against the true filter in predictions, and the true LQG in cost."""

import warnings
from dataclasses import dataclass, replace
from math import log
from typing import Any

import gymnasium as gym
import numpy as np

from latentgym.control.lqg import LQG
from latentgym.core.validation import Array
from latentgym.envs.linear_env import LinearEnv
from latentgym.estimators.base import Estimator
from latentgym.estimators.kalman import Kalman
from latentgym.evaluation.closed_loop import compute_stage_costs, get_design_settings
from latentgym.evaluation.metrics import count_parameters, whiten_errors
from latentgym.evaluation.trial import Scorer, Trial
from latentgym.rollout.collector import DivergedError, collect

START_UP_STEPS = 20  # in which a learned filter has yet to find the state
FINAL_STEPS = 2000
CURVE_POINTS = 400


class GainChange(gym.Wrapper[Array, Array, Array, Array]):
    """From step `first_step` of each episode on, the plant gets `gain` times the action."""

    def __init__(self, env: LinearEnv, first_step: int, gain: float) -> None:
        super().__init__(env)
        self._first_step, self._gain = first_step, gain

    def reset(self, **arguments: Any) -> tuple[Array, dict[str, Any]]:
        self._step_count = 0
        return self.env.reset(**arguments)

    def step(self, action: Array) -> Any:
        self._step_count += 1
        return self.env.step(action * self._gain if self._step_count > self._first_step else action)


class InformedLQG:
    """The true LQG, which is told of the change."""

    def __init__(self, env: LinearEnv, first_step: int, gain: float, settings: dict[str, Any]) -> None:
        self._system, self._first_step, self._gain, self._settings = env.system, first_step, gain, settings

    def reset(self) -> None:
        self._controller, self._step_count = LQG(Kalman(self._system), **self._settings), 0

    def act(self, y: Array) -> Array:
        if self._step_count == self._first_step:
            state, changed = self._controller.get_law_state(), replace(self._system, B=self._gain * self._system.B)
            self._controller = LQG(Kalman(changed, 0.0 if state is None else state), **self._settings)
        self._step_count += 1
        return self._controller.act(y)


@dataclass(frozen=True)
class Regret:
    """Each estimator goes on from its training data, to `total_steps`: on an excited run, and in a loop of its own.

    Both start with the plant at rest. With a `gain_change`, the inputs' gain is multiplied by it halfway through.
    """

    total_steps: int
    gain_change: float | None
    output_weight: Any
    input_weight: Any

    def __call__(self, trial: Trial) -> Scorer:
        env, steps, gain = trial.env, self.total_steps - trial.steps, self.gain_change
        settings = get_design_settings(env, self.output_weight, self.input_weight)
        rest = LinearEnv(
            env.system,
            None,
            initial_mean=0.0,
            initial_cov=0.0,
            action_limit=settings["action_limit"],
            noise=env.noise,
            noise_map=env.noise_map,
        )
        plant, true_filter = rest if gain is None else GainChange(rest, steps // 2, gain), Kalman(env.system)
        run = replace(collect(plant, steps, trial.make_test_seed(4), **trial.rollout), x=None)
        gains = np.where(np.arange(steps) < steps // 2, 1.0, 1.0 if gain is None else gain)[:, None]
        optimal, covariance = true_filter.predict(replace(run, u=gains * run.u)), true_filter.model_.innovation_cov
        rows, final = (
            np.unique(np.linspace(0, steps - 1, CURVE_POINTS).astype(int)),
            np.s_[-min(FINAL_STEPS, steps // 4) :],
        )

        def compute_costs(controller: Any) -> Array:
            try:
                loop = collect(plant, steps, trial.make_test_seed(5), excitation=None, policy=controller)
            except DivergedError:
                return np.full(steps, np.inf)
            return compute_stage_costs(loop, settings)

        best = compute_costs(
            LQG(true_filter, **settings) if gain is None else InformedLQG(rest, steps // 2, gain, settings)
        )

        def score(estimator: Estimator) -> dict[str, Any]:
            predictions, costs = estimator.predict(run), np.full(steps, np.nan)
            excess = np.sum(whiten_errors(predictions - optimal, covariance) ** 2, axis=1)
            excess[:START_UP_STEPS] = 0.0
            if hasattr(estimator, "model_"):
                with warnings.catch_warnings(action="ignore", category=UserWarning):  # the costs tell
                    costs = compute_costs(LQG(estimator, **settings))
            errors = [np.mean(whiten_errors(run.y - each, covariance)[final] ** 2) for each in (predictions, optimal)]
            return {
                "prediction_regret": excess.sum(),
                "relative_regret": excess.sum()
                / (count_parameters(true_filter.model_) * log(self.total_steps / trial.steps)),
                "final_error_ratio": errors[0] / errors[1],
                "control_regret": np.sum(costs - best),
                "final_cost_ratio": costs[final].mean() / best[final].mean(),
                "state_size": estimator.estimate(run[:2]).shape[1],
                "traces": (trial.steps + rows + 1, excess.cumsum()[rows], np.cumsum(costs - best)[rows]),
            }

        return score
