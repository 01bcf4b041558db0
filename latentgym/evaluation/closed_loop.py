"""The cost of each estimator's controller on the true plant, under the same noise."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from scipy.optimize import Bounds

from latentgym.control.lqg import LQG
from latentgym.core.linalg import compute_spectral_radius
from latentgym.core.riccati import MARGINAL_DISCOUNT
from latentgym.core.validation import Array, as_choice, as_symmetric
from latentgym.data.trajectory import Trajectory
from latentgym.envs.linear_env import LinearEnv
from latentgym.envs.wrappers import get_action_bounds, get_sizes, has_continuous_actions
from latentgym.estimators.base import Estimator, get_parameters
from latentgym.estimators.kalman import Kalman
from latentgym.evaluation.trial import Scorer, Trial
from latentgym.loading import CONTROLLERS
from latentgym.rollout.collector import Collector, DivergedError, collect
from latentgym.statespace.regulator import close_loop

LINEAR_RUN_STEPS = 10_000
STEPPED_RUN_STEPS = 2000
TRACE_SHAPE = np.s_[:300, :3]

type ControllerFactory = Callable[..., Any]


def as_controller_factories(controllers: Any) -> dict[str, ControllerFactory]:
    """Return labelled factories from a name, a function, a list of them or a dict."""
    if not isinstance(controllers, dict):
        listed = controllers if isinstance(controllers, list | tuple) else [controllers]
        controllers = {
            each if isinstance(each, str) else getattr(each, "__name__", "controller"): each for each in listed
        }
        if len(controllers) != len(listed) or not listed:
            raise ValueError("controllers must be one or more with distinct names; a dict can label them.")
    if any(hasattr(each, "act") and not isinstance(each, type) for each in controllers.values()):
        raise ValueError("controllers takes functions that build a controller from an estimator, not controllers.")
    return {
        label: each if callable(each) else CONTROLLERS[as_choice(each, "controller", CONTROLLERS)]
        for label, each in controllers.items()
    }


def get_design_settings(env: Any, output_weight: Any, input_weight: Any) -> dict[str, Any]:
    """Return a controller's arguments on `env`. A weight that is None comes from the env's own cost, or is 1."""
    (low, high), (Q, R) = get_action_bounds(env), _get_weights(env, output_weight, input_weight)
    limit = Bounds(low, high) if np.isfinite([low, high]).any() else None
    return {"output_weight": Q, "input_weight": R, "from_zero": True, "action_limit": limit}


def _get_weights(env: Any, Q: Any, R: Any) -> tuple[Array, Array]:
    p, m = get_sizes(env)
    if isinstance(env.unwrapped, LinearEnv) and env.unwrapped.has_custom_cost and (Q is None or R is None):
        cost, C = env.unwrapped.cost, env.unwrapped.system.C
        on_outputs = np.linalg.pinv(C).T @ cost.Q @ np.linalg.pinv(C)
        if Q is None and (cost.S.any() or not np.allclose(C.T @ on_outputs @ C, cost.Q, atol=1e-9 * abs(cost.Q).max())):
            raise ValueError(
                "The env's cost weights states that its outputs do not measure, so a learned model cannot "
                "express it. Give output_weight and input_weight."
            )
        Q, R = on_outputs if Q is None else Q, cost.R if R is None else R
    return as_symmetric(1.0 if Q is None else Q, "output_weight", m), as_symmetric(
        1.0 if R is None else R, "input_weight", p
    )


def compute_stage_costs(run: Trajectory, settings: dict[str, Any]) -> Array:
    """Return y'Qy + u'Ru (T,)."""
    return np.asarray(
        np.vecdot(run.y @ settings["output_weight"], run.y) + np.vecdot(run.u @ settings["input_weight"], run.u)
    )


@dataclass(frozen=True)
class LoopCost:
    """With a true filter: the mean of y'Qy + u'Ru. Otherwise: the env's own return per episode."""

    steps: int | None
    output_weight: Any
    input_weight: Any
    make_controller: ControllerFactory = LQG

    def __call__(self, trial: Trial) -> Scorer:
        if not has_continuous_actions(trial.env):
            raise ValueError(f"A linear controller needs continuous actions, not {trial.env.action_space}.")
        score = self._score_cost if trial.has_true_filter else self._score_return
        return score(trial, get_design_settings(trial.env, self.output_weight, self.input_weight))

    def _build_controller(self, estimator: Estimator, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return the controller, and the columns that describe its design."""
        parameters = get_parameters(self.make_controller)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            controller = self.make_controller(
                estimator, **{key: settings[key] for key in settings if takes_all or key in parameters}
            )
        columns: dict[str, Any] = {"stability_probability": getattr(controller, "stability_probability", np.nan)}
        return controller, columns | ({"warning": str(caught[0].message)} if caught else {})

    def _score_cost(self, trial: Trial, settings: dict[str, Any]) -> Scorer:
        """The plant starts at rest, and the first tenth of the run is left out: on a quiet plant with slow modes,
        a random start would outweigh the noise. Without process noise the start is all that there is to control."""
        env, steps, system = trial.env, self.steps or LINEAR_RUN_STEPS, trial.env.system
        start = (0.0, 0.0) if system.W.any() else (env.initial_mean, env.initial_cov)
        plant = LinearEnv(
            system,
            None,
            initial_mean=start[0],
            initial_cov=start[1],
            action_limit=settings["action_limit"],
            noise=env.noise,
            noise_map=env.noise_map,
        )
        first = steps // 10 * bool(system.W.any())

        def run(controller: Any) -> dict[str, Any]:
            try:
                loop = collect(plant, steps, trial.make_test_seed(3), excitation=None, policy=controller)
            except DivergedError:
                return {"cost": np.inf}
            cost = compute_stage_costs(loop, settings)[first:].mean()
            return {"cost": cost, "traces": (loop.y[TRACE_SHAPE], loop.u[TRACE_SHAPE])}

        def score_controller(controller: Any) -> dict[str, Any]:
            scores, radius = run(controller), np.nan
            if hasattr(controller, "get_unconstrained_law"):
                radius = compute_spectral_radius(close_loop(system, controller.get_unconstrained_law()).F)
            # An undamped mode that no controller can reach stays on the unit circle, and harms nothing unless driven.
            stable = scores["cost"] < np.inf and not radius >= 1 + MARGINAL_DISCOUNT * (not system.W.any())
            return scores | {"cost": scores["cost"] if stable else np.inf, "stable": stable, "loop_radius": radius}

        true_filter = Kalman(system) if system.W.any() else Kalman(system, *start)
        best, passive = score_controller(LQG(true_filter, **settings)), run(None)["cost"]

        def score(estimator: Estimator) -> dict[str, Any]:
            is_true = isinstance(estimator, Kalman) and estimator.system is system
            scores = best
            if not is_true or self.make_controller is not LQG:
                controller, columns = self._build_controller(true_filter if is_true else estimator, settings)
                scores = score_controller(controller) | columns
            return scores | {
                "cost_ratio": scores["cost"] / best["cost"] if 0 < best["cost"] < np.inf else np.nan,
                "zero_action_ratio": scores["cost"] / passive if 0 < passive < np.inf else np.nan,
                "state_size": _get_state_size(estimator),
            }

        return score

    def _score_return(self, trial: Trial, settings: dict[str, Any]) -> Scorer:
        """Every controller runs as many episodes, from the same seeds, as zero action needs for the run's steps."""
        seed, steps = trial.make_test_seed(3), self.steps or STEPPED_RUN_STEPS
        passive = Collector(trial.env, excitation=None).run_episodes(seed, total_steps=steps)
        passive = [episode for episode in passive if episode.has_ended] or passive

        def score(estimator: Estimator) -> dict[str, Any]:
            controller, scores = self._build_controller(estimator, settings)
            collector = Collector(trial.env, excitation=None, policy=controller)
            scores |= {
                "zero_action_return": np.mean([each.total_reward for each in passive]),
                "state_size": _get_state_size(estimator),
            }
            try:
                episodes = collector.run_episodes(seed, len(passive), max_steps=steps)
            except DivergedError:
                return scores | {"env_return": -np.inf}
            run = episodes[0].trajectory
            return scores | {
                "env_return": np.mean([each.total_reward for each in episodes]),
                "traces": (run.y[TRACE_SHAPE], run.u[TRACE_SHAPE]),
            }

        return score


def _get_state_size(estimator: Estimator) -> float:
    return estimator.model_.order if hasattr(estimator, "model_") else np.nan
