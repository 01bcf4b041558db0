"""What `lg.MPC` returns for a nonlinear model, or for discrete actions."""

from typing import Any

import gymnasium as gym
import numpy as np
lazy from scipy.optimize import least_squares

from latentgym.control.filtering import GATE_DEVIATIONS
from latentgym.control.nonlinear_planning import Objective, PlanningProblem
from latentgym.control.specification import as_adaptation, as_rate_limit, select_manipulated_inputs
from latentgym.core.files import PathLike
from latentgym.core.linalg import compute_covariance_root
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import (
    Array,
    Limits,
    as_bounds,
    as_count,
    as_per_channel,
    as_signal,
    as_symmetric,
    as_vector,
)
from latentgym.nonlinear.equilibria import settle_filter
from latentgym.nonlinear.fitting import MAX_ABSORBED_LAG
from latentgym.nonlinear.model import NonlinearModel
from latentgym.nonlinear.stream import Stream
from latentgym.persistence.schema import SavedNonlinearController, save_content
from latentgym.statespace.outlier_gate import OutlierGate

DEFAULT_HORIZON = 25
MAX_VARIABLES = 500  # horizon x manipulated inputs
DEFAULT_INPUT_COST = 0.02  # of one standard deviation of the inputs, relative to that of one of the outputs
DEFAULT_ADAPTATION = 0.05
ASSIGNABLE = (
    *("horizon", "output_weight", "input_weight", "rate_weight", "setpoint"),
    *("action_limit", "rate_limit", "output_limit", "adaptation"),
)


class NonlinearMPC:
    """A model-predictive controller on a `NonlinearModel`. `lg.MPC` builds it, and describes the arguments.

    It minimises the same cost under the same limits as the linear controller, over `horizon` moves and with no terminal
    cost. Under a set point, the average innovation is expected to persist, and the inputs are measured from their own
    average. Both averages move at the rate `adaptation`, so the loop rests only where the outputs are at the set point.

    The set point, the limits, the weights, `horizon` and `adaptation` can be assigned while it runs. Assigning any
    other public attribute raises AttributeError.

    Attributes:
        model: the `NonlinearModel`.
    """

    model: NonlinearModel

    def __init__(
        self,
        model: NonlinearModel,
        horizon: int | None = None,
        output_weight: Any = 1.0,
        input_weight: Any = None,
        *,
        rate_weight: Any = 0.0,
        setpoint: Any = None,
        action_limit: Any = None,
        rate_limit: Any = None,
        output_limit: Any = None,
        disturbance_inputs: Any = (),
        adaptation: float | None = None,
        from_zero: bool = False,
        excitation: None = None,
        seed: int | None = 0,
    ) -> None:
        arguments = locals()
        if excitation is not None:
            raise ValueError("excitation applies to an AdaptiveKalman; lg.collect adds excitation to any policy.")
        vars(self)["model"] = model
        is_manipulated = select_manipulated_inputs(model.input_names, disturbance_inputs)
        self._disturbances = np.flatnonzero(~is_manipulated)
        self._manipulated = np.flatnonzero(is_manipulated)
        self._from_zero = bool(from_zero)
        self._seed = None if seed is None else as_count(seed, "seed", minimum=0)
        self._apply_settings({name: arguments[name] for name in ASSIGNABLE})
        self.reset()

    def __getattr__(self, name: str) -> Any:
        if name not in ASSIGNABLE:
            raise AttributeError(f"NonlinearMPC has no attribute {name!r}.")
        return self._settings[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ASSIGNABLE:
            self._apply_settings(self._given | {name: value})
        elif name.startswith("_"):
            super().__setattr__(name, value)
        else:
            raise AttributeError(f"{name!r} cannot be assigned; these can: {', '.join(ASSIGNABLE)}.")

    def reset(self, *, y: Any = None, u: Any = None) -> None:
        """Discard all samples.

        Args:
            y: (m,) the outputs at which the plant is at rest; by default the first measurement.
            u: the inputs that hold it there: the manipulated ones, or all in the model's order. By default they are
                those that the model needs for `y`, which is right if there is no load.

        Raises:
            ValueError: if `y` or `u` has the wrong size.
        """
        means = self.model.scaling.means[: len(self.model.input_names)]
        self._inputs = means.copy() if u is None else self._as_inputs(u, means)
        self._knows_rest_input = u is not None
        self._rng = np.random.default_rng(self._seed)
        self._stream = Stream(self.model)
        self._pending_outputs: Array | None = None
        self._planned_action: Array | None = None
        self._mean_innovation = np.zeros(len(self.model.output_names))
        self._mean_action = self._inputs[self._manipulated]
        self._plan = self._mean_action[None]
        self._is_started = False
        self._rest_outputs = None if y is None else as_vector(y, "y", len(self._mean_innovation)).copy()
        self._gate = OutlierGate(self.model.innovation_cov.diagonal(), GATE_DEVIATIONS)

    def act(self, y: Any, disturbance: Any = None, preview: Any = None) -> Any:
        """Take a measurement, and choose the action of the same sample.

        Args:
            y: (m,) the measurement `y[t]`, with NaN for a missing output.
            disturbance: the current values of the `disturbance_inputs`. NaN, or None for all, keeps the last value.
            preview: (k, m) the set points from this sample on. The last one becomes `setpoint`.

        Returns:
            The action `u[t]` (p,) within the limits, or a member of a discrete `action_limit`. With feedthrough, it is
            the one that `planned` returned for this sample, if that was called.

        Raises:
            ValueError: if an argument has the wrong size.
        """
        y = as_vector(y, "y", len(self._mean_innovation), missing_ok=True).copy()
        self._begin_sample(disturbance)
        if not self._is_started and not np.isnan(y).all():
            self._start_at_rest(y)
        if self.model.has_feedthrough:  # the innovation is not known before the action
            action = self._planned_action
            if action is None or preview is not None:
                action = self._choose_action(self._mean_innovation, preview)
            action = self._objective.action_limit.clip(action)
        else:
            innovation = self._stream.take_sample(self._inputs, y, advance=False)
            if (outliers := self._gate.find_outliers(innovation)) is not None:
                y[outliers] = np.nan
            action = self._choose_action(np.where(np.isnan(y), self._mean_innovation, innovation), preview)
        self._inputs[self._manipulated] = action
        self._pending_outputs = y
        self._planned_action = None
        return self._convert_action(action)

    def planned(self, disturbance: Any = None, preview: Any = None) -> Any:
        """Return the action of the next sample from the predicted state alone. The arguments are those of `act`."""
        self._begin_sample(disturbance)
        self._is_started |= self.model.has_feedthrough  # the next measurement is then not at rest
        self._planned_action = self._choose_action(self._mean_innovation, preview)
        return self._convert_action(self._planned_action)

    def applied(self, u: Any) -> None:
        """Report the input that reached the plant: the manipulated inputs, or all inputs in the model's order.

        Raises:
            ValueError: if the call does not follow `act`, or `u` has the wrong size.
        """
        if self._pending_outputs is None:
            raise ValueError("applied(u) must follow act(y).")
        self._inputs = self._as_inputs(u, self._inputs)

    def save(self, path: PathLike) -> None:
        """Write an .npz file, without pickle. `lg.load` returns the controller as after `reset`."""
        settings = {name: tuple(each) if isinstance(each, Limits) else each for name, each in self._given.items()}
        if isinstance(space := self.action_limit, gym.spaces.Discrete):
            settings["action_limit"] = [int(space.n), int(space.start)]
        settings |= {
            "disturbance_inputs": self._disturbances.tolist(),
            "from_zero": self._from_zero,
            "seed": self._seed,
        }
        save_content(path, SavedNonlinearController(self.model, settings))

    @classmethod
    def from_saved(cls, saved: SavedNonlinearController) -> NonlinearMPC:
        """Return the controller that `save` wrote."""
        settings: dict[str, Any] = {
            name: Limits(*each) if isinstance(each, tuple) else each for name, each in saved.settings.items()
        }
        if isinstance(sizes := settings["action_limit"], list):
            settings["action_limit"] = gym.spaces.Discrete(sizes[0], start=sizes[1])
        return cls(saved.model, **settings)

    def _apply_settings(self, given: dict[str, Any]) -> None:
        """Validate all the settings in `ASSIGNABLE`, fill in their defaults, and only then bring them into force."""
        m = len(self.model.output_names)
        size = len(self._manipulated)
        settings = dict(given)
        horizon = DEFAULT_HORIZON if given["horizon"] is None else given["horizon"]
        settings["horizon"] = as_count(horizon, "horizon", maximum=MAX_VARIABLES // size)
        settings["output_weight"] = as_symmetric(given["output_weight"], "output_weight", m)
        if given["input_weight"] is None:
            output_cost = settings["output_weight"].diagonal() @ self.model.scaling.output_scales**2
            input_variances = self.model.scaling.scales[self._manipulated] ** 2
            settings["input_weight"] = DEFAULT_INPUT_COST * output_cost / (size * input_variances)
        settings["input_weight"] = as_symmetric(settings["input_weight"], "input_weight", size)
        settings["rate_weight"] = as_symmetric(given["rate_weight"], "rate_weight", size)
        if given["setpoint"] is not None:
            settings["setpoint"] = as_per_channel(given["setpoint"], "setpoint", m)
        settings["rate_limit"] = as_rate_limit(given["rate_limit"], size)
        settings["output_limit"] = as_bounds(given["output_limit"], m, "output_limit")
        settings["adaptation"] = as_adaptation(given["adaptation"]) or DEFAULT_ADAPTATION

        if isinstance(given["action_limit"], gym.spaces.Discrete):
            choices = _list_choices(given["action_limit"], size, settings["rate_limit"])
            action_limit = Limits(choices.min(axis=0), choices.max(axis=0))
        else:
            choices = None
            action_limit = self._complete_action_limit(as_bounds(given["action_limit"], size))
            settings["action_limit"] = action_limit
        roots = [compute_covariance_root(settings[f"{name}_weight"]).T for name in ("output", "input", "rate")]
        limits = action_limit, settings["rate_limit"], settings["output_limit"]
        self._objective = Objective(roots[0], roots[1], roots[2], *limits, choices)
        self._given = given | {name: settings[name] for name in given if given[name] is not None}
        self._settings = settings

    def _complete_action_limit(self, limit: Limits) -> Limits:
        """Return `limit` with the training range wherever it is open, as the model knows nothing beyond that."""
        low, high = np.where(np.isfinite(limit), limit, self.model.input_range[:, self._manipulated])
        if (low > high).any():
            raise ValueError(f"action_limit={limit} lies outside the inputs' range in training; give both its bounds.")
        return Limits(low, high)

    def _as_inputs(self, u: Any, others: Array) -> Array:
        """Return all inputs (p,): `u`, or `others` with `u` as its manipulated ones."""
        if self._objective.choices is not None and np.ndim(u) == 0 and self.action_limit.contains(u):
            u = self._objective.choices[u - self.action_limit.start]
        if np.size(u) == len(others):
            return as_vector(u, "u", len(others)).copy()
        inputs = others.copy()
        inputs[self._manipulated] = as_vector(u, "u", len(self._manipulated))
        return inputs

    def _begin_sample(self, disturbance: Any) -> None:
        """Give the last sample to the filter, now that its input is final, and take the new disturbances."""
        measured = None
        if disturbance is not None:
            measured = as_vector(disturbance, "disturbance", len(self._disturbances), missing_ok=True)
        if self._pending_outputs is not None:
            innovation = self._stream.take_sample(self._inputs, self._pending_outputs, advance=True)
            is_measured = ~np.isnan(self._pending_outputs)
            self._mean_innovation += self.adaptation * is_measured * (innovation - self._mean_innovation)
            self._mean_action += self.adaptation * (self._inputs[self._manipulated] - self._mean_action)
            self._plan = self._plan[min(1, len(self._plan) - 1) :]
            self._pending_outputs = None
        if measured is not None:
            self._inputs[self._disturbances] = np.where(np.isnan(measured), self._inputs[self._disturbances], measured)
        if not self._is_started and self._rest_outputs is not None:  # only now are the disturbances known
            self._start_at_rest(self._rest_outputs)

    def _start_at_rest(self, y: Array) -> None:
        """Put the filter where a long time at `y` would have."""
        scaling = self.model.scaling

        def settle(action: Array) -> tuple[Array, Array]:
            inputs = self._as_inputs(action, self._inputs)
            (signals,), (outputs,), _ = scaling.make_record(inputs[None], y[None], is_at_rest=True)
            state, prediction = settle_filter(self.model.network, signals, outputs)
            return state, np.nan_to_num(outputs - prediction)

        action = self._inputs[self._manipulated]
        low, high = self._objective.action_limit
        if not self._knows_rest_input and self._objective.choices is None and (low < high).all():

            def compute_innovation(shares: Array) -> Array:
                return settle(low + shares * (high - low))[1]

            shares = least_squares(compute_innovation, np.full(len(low), 0.5), bounds=(0, 1)).x
            action = low + shares * (high - low)
        state, innovation = settle(action)
        self._inputs[self._manipulated] = action
        self._stream.z[: len(state)] = state
        self._stream.history[:] = scaling.standardize_inputs(self._inputs)
        if self._knows_rest_input:  # otherwise the plant may not be at rest, so the innovation shows no load
            self._mean_innovation = innovation * scaling.output_scales
        self._mean_action = action.copy()
        self._plan = action[None]
        self._is_started = True

    @limit_blas_threads
    def _choose_action(self, innovation: Array, preview: Any) -> Array:
        """Plan from this sample on, given its `innovation` (m,), and return the first move."""
        p = len(self._inputs)
        steps = self.horizon + max(len(self._stream.history), 1 + MAX_ABSORBED_LAG)  # so that the last move acts
        rest_point = np.zeros(len(self.model.scaling.means)) if self._from_zero else self.model.scaling.means
        if preview is not None:
            setpoints = as_signal(preview, "preview", len(innovation), missing_ok=False)
            self.setpoint = setpoints[-1]
        else:
            setpoints = (rest_point[p:] if self.setpoint is None else self.setpoint)[None]
        follows_loads = self.setpoint is not None or np.isfinite(self.output_limit).any()
        innovations = np.tile(self._mean_innovation if follows_loads else 0 * innovation, (steps, 1))
        innovations[0] = innovation
        problem = PlanningProblem(
            self._objective,
            self._stream,
            self._manipulated,
            self._inputs,
            input_reference=rest_point[self._manipulated] if self.setpoint is None else self._mean_action,
            targets=self.output_limit.clip(setpoints.take(np.arange(steps), axis=0, mode="clip")),
            innovations=innovations,
        )
        plan = self._plan.take(np.arange(self.horizon), axis=0, mode="clip")
        if (choices := self._objective.choices) is not None:
            plan = choices[np.abs(plan[:, None] - choices).sum(axis=2).argmin(axis=1)]
        self._plan = problem.find_plan(plan, self._rng)
        return np.array(self._plan[0])

    def _convert_action(self, action: Array) -> Any:
        if self._objective.choices is None:
            return action
        return self.action_limit.start + (self._objective.choices == action).all(axis=1).argmax()


def _list_choices(space: gym.spaces.Discrete[Any], input_count: int, rate_limit: Limits) -> Array:
    """Return the model's inputs (N, p) for each action: one-hot as `lg.collect` logs them, or else its number."""
    if np.isfinite(rate_limit).any():
        raise ValueError("rate_limit does not apply to discrete actions; use rate_weight.")
    if input_count not in (1, space.n):
        raise ValueError(
            f"action_limit has {space.n} actions, so the model needs 1 or {space.n} inputs, not {input_count}."
        )
    return np.eye(input_count) if input_count > 1 else space.start + np.arange(space.n, dtype=float)[:, None]
