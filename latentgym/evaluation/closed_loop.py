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
GENERIC_RUN_STEPS = 2000  # for an env without a true filter, which is simulated step by step
LOOP_STREAM = 3  # the index of the loops' random stream
TRACE_SLICE = np.s_[:300, :3]  # the samples and channels that are kept for plots

type ControllerFactory = Callable[..., Any]


def as_controller_factories(controllers: Any) -> dict[str, ControllerFactory]:
    """Return factories by label, from a name, a function, a list of them, or a dict of labels to them."""
    if not isinstance(controllers, dict):
        sources = controllers if isinstance(controllers, list | tuple) else [controllers]
        controllers = {_get_controller_label(source): source for source in sources}
        if len(controllers) != len(sources) or not sources:
            raise ValueError("controllers must be one or more with distinct names; a dict can label them.")
    if any(hasattr(source, "act") and not isinstance(source, type) for source in controllers.values()):
        raise ValueError("controllers takes functions that build a controller from an estimator, not controllers.")
    return {
        label: source if callable(source) else CONTROLLERS[as_choice(source, "controller", CONTROLLERS)]
        for label, source in controllers.items()
    }


def _get_controller_label(source: Any) -> str:
    """Return the default label of a controller's name or factory."""
    return source if isinstance(source, str) else getattr(source, "__name__", "controller")


def get_design_settings(env: Any, output_weight: Any, input_weight: Any) -> dict[str, Any]:
    """Return a controller's arguments on `env`. A weight that is None comes from the env's own cost, or is 1."""
    input_count, output_count = get_sizes(env)
    has_custom_cost = isinstance(env.unwrapped, LinearEnv) and env.unwrapped.has_custom_cost
    if output_weight is None:
        output_weight = _compute_output_weight(env.unwrapped) if has_custom_cost else 1.0
    if input_weight is None:
        input_weight = env.unwrapped.cost.R if has_custom_cost else 1.0
    low, high = get_action_bounds(env)
    return {
        "output_weight": as_symmetric(output_weight, "output_weight", output_count),
        "input_weight": as_symmetric(input_weight, "input_weight", input_count),
        "from_zero": True,
        "action_limit": Bounds(low, high) if np.isfinite([low, high]).any() else None,
    }


def _compute_output_weight(env: LinearEnv) -> Array:
    """Return the output weight Qy (m, m) for which C' Qy C is the state weight of the env's cost."""
    C = env.system.C
    state_weight = env.cost.Q
    C_inverse = np.linalg.pinv(C)
    output_weight = C_inverse.T @ state_weight @ C_inverse
    is_exact = np.allclose(C.T @ output_weight @ C, state_weight, atol=1e-9 * abs(state_weight).max())
    if env.cost.S.any() or not is_exact:
        raise ValueError(
            "The env's cost weights states that its outputs do not measure, so a learned model cannot "
            "express it. Give output_weight and input_weight."
        )
    return np.asarray(output_weight)


def compute_stage_costs(run: Trajectory, settings: dict[str, Any]) -> Array:
    """Return y'Qy + u'Ru (T,), with the weights in the design `settings`."""
    output_costs = np.vecdot(run.y @ settings["output_weight"], run.y)
    input_costs = np.vecdot(run.u @ settings["input_weight"], run.u)
    return np.asarray(output_costs + input_costs)


def make_test_plant(env: LinearEnv, action_limit: Any, *, starts_at_rest: bool) -> LinearEnv:
    """Return an env with the system and noise of `env`, which starts at x = 0 or as `env` does."""
    return LinearEnv(
        env.system,
        None,
        initial_mean=0.0 if starts_at_rest else env.initial_mean,
        initial_cov=0.0 if starts_at_rest else env.initial_cov,
        action_limit=action_limit,
        noise=env.noise,
        noise_map=env.noise_map,
    )


class _LinearLoop:
    """Runs controllers on a trial's linear plant, all under the same noise.

    The plant starts at rest, and the first tenth of the run is not scored: with little noise and slow modes, a random
    initial state would dominate the cost. Without process noise, it is the only disturbance, and is kept.
    """

    def __init__(self, trial: Trial, steps: int, settings: dict[str, Any]) -> None:
        env = trial.env
        has_process_noise = bool(env.system.W.any())
        self._plant = make_test_plant(env, settings["action_limit"], starts_at_rest=has_process_noise)
        self._system = env.system
        self._steps = steps
        self._seed = trial.make_test_seed(LOOP_STREAM)
        self._settings = settings
        if has_process_noise:
            self.true_filter = Kalman(env.system)
            self._first_scored_step = steps // 10
            self._unstable_radius = 1.0
        else:
            self.true_filter = Kalman(env.system, env.initial_mean, env.initial_cov)
            self._first_scored_step = 0
            # An uncontrollable undamped mode stays on the unit circle, which is harmless if no noise drives it.
            self._unstable_radius = 1 + MARGINAL_DISCOUNT

    def run_controller(self, controller: Any) -> dict[str, Any]:
        """Return the mean `cost` and the `traces` of y and u. A `controller` of None applies zero action."""
        try:
            run = collect(self._plant, self._steps, self._seed, excitation=None, policy=controller)
        except DivergedError:
            return {"cost": np.inf}
        costs = compute_stage_costs(run, self._settings)
        return {"cost": costs[self._first_scored_step :].mean(), "traces": _get_traces(run)}

    def score_controller(self, controller: Any) -> dict[str, Any]:
        """Return the results of `run_controller`, with `stable` and `loop_radius`. An unstable loop costs infinity."""
        scores = self.run_controller(controller)
        radius = np.nan  # unknown for a controller without a linear law
        if hasattr(controller, "get_unconstrained_law"):
            closed_loop = close_loop(self._system, controller.get_unconstrained_law())
            radius = compute_spectral_radius(closed_loop.F)
        has_unstable_pole = radius >= self._unstable_radius
        is_stable = scores["cost"] < np.inf and not has_unstable_pole
        if not is_stable:
            scores["cost"] = np.inf
        return scores | {"stable": is_stable, "loop_radius": radius}


@dataclass(frozen=True)
class LoopCost:
    """The measure of control: the mean of y'Qy + u'Ru with a true filter, and otherwise the env's return per episode.

    Attributes:
        steps: The length of each closed-loop run, or None for the default.
        output_weight: Q, or None for the env's own.
        input_weight: R, or None for the env's own.
        make_controller: Builds a controller from an estimator and the design settings that it takes.
    """

    steps: int | None
    output_weight: Any
    input_weight: Any
    make_controller: ControllerFactory = LQG

    def __call__(self, trial: Trial) -> Scorer:
        """Run the reference loops of `trial`, and return the function that scores an estimator's controller."""
        if not has_continuous_actions(trial.env):
            raise ValueError(f"A linear controller needs continuous actions, not {trial.env.action_space}.")
        settings = get_design_settings(trial.env, self.output_weight, self.input_weight)
        if trial.has_true_filter:
            return self._make_cost_scorer(trial, settings)
        return self._make_return_scorer(trial, settings)

    def _build_controller(self, estimator: Estimator, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return the controller, and the columns that describe its design."""
        parameters = get_parameters(self.make_controller)
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            settings = {name: value for name, value in settings.items() if name in parameters}
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught_warnings:
            controller = self.make_controller(estimator, **settings)
        columns: dict[str, Any] = {"stability_probability": getattr(controller, "stability_probability", np.nan)}
        if caught_warnings:
            columns["warning"] = str(caught_warnings[0].message)
        return controller, columns

    def _make_cost_scorer(self, trial: Trial, settings: dict[str, Any]) -> Scorer:
        """Return the scorer that compares a loop's cost with the true LQG's and with that of zero action."""
        loop = _LinearLoop(trial, self.steps or LINEAR_RUN_STEPS, settings)
        optimal_scores = loop.score_controller(LQG(loop.true_filter, **settings))
        zero_action_cost = loop.run_controller(None)["cost"]

        def score_estimator(estimator: Estimator) -> dict[str, Any]:
            is_true_filter = isinstance(estimator, Kalman) and estimator.system is trial.env.system
            if is_true_filter and self.make_controller is LQG:
                scores = optimal_scores
            else:
                design_estimator = loop.true_filter if is_true_filter else estimator
                controller, design_columns = self._build_controller(design_estimator, settings)
                scores = loop.score_controller(controller) | design_columns
            return scores | {
                "cost_ratio": _compute_cost_ratio(scores["cost"], optimal_scores["cost"]),
                "zero_action_ratio": _compute_cost_ratio(scores["cost"], zero_action_cost),
                "state_size": _get_state_size(estimator),
            }

        return score_estimator

    def _make_return_scorer(self, trial: Trial, settings: dict[str, Any]) -> Scorer:
        """Return the scorer that runs as many episodes, from the same seeds, as zero action completes in `steps`."""
        seed = trial.make_test_seed(LOOP_STREAM)
        steps = self.steps or GENERIC_RUN_STEPS
        all_episodes = Collector(trial.env, excitation=None).run_episodes(seed, total_steps=steps)
        zero_action_episodes = [episode for episode in all_episodes if episode.has_ended] or all_episodes
        zero_action_return = np.mean([episode.total_reward for episode in zero_action_episodes])

        def score_estimator(estimator: Estimator) -> dict[str, Any]:
            controller, scores = self._build_controller(estimator, settings)
            scores["zero_action_return"] = zero_action_return
            scores["state_size"] = _get_state_size(estimator)
            collector = Collector(trial.env, excitation=None, policy=controller)
            try:
                episodes = collector.run_episodes(seed, len(zero_action_episodes), max_steps=steps)
            except DivergedError:
                return scores | {"env_return": -np.inf}
            scores["env_return"] = np.mean([episode.total_reward for episode in episodes])
            scores["traces"] = _get_traces(episodes[0].trajectory)
            return scores

        return score_estimator


def _compute_cost_ratio(cost: float, reference_cost: float) -> float:
    """Return `cost / reference_cost`, or NaN unless `reference_cost` is positive and finite."""
    return cost / reference_cost if 0 < reference_cost < np.inf else np.nan


def _get_traces(run: Trajectory) -> tuple[Array, Array]:
    """Return the parts of y and u that are plotted."""
    return run.y[TRACE_SLICE], run.u[TRACE_SLICE]


def _get_state_size(estimator: Estimator) -> float:
    """Return the order of the estimator's model, or NaN if it has none."""
    return estimator.model_.order if hasattr(estimator, "model_") else np.nan
