"""Finds the inputs over a horizon that minimise a nonlinear model's cost.

Random changes of the last plan find a better local minimum of the cost, such as a swing-up. Levenberg-Marquardt
steps then converge to that minimum, so that the action at rest has no noise of its own.
"""

from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np

from latentgym.core.validation import Array, Limits
from latentgym.identification import LinearBounds, Problem, minimize_cost
from latentgym.nonlinear.network import run_ahead
from latentgym.nonlinear.stream import Stream

SAMPLE_COUNT = 48  # in each round of random changes
CONTINUOUS_ROUNDS = 2
DISCRETE_ROUNDS = 5
MAX_SEGMENTS = 3  # of constant input, that one change writes into a plan
EXTREME_SHARE = 0.6  # of those inputs that are at a limit
ITERATIONS = 2
DIFFERENCE_STEP = 1e-5  # standard deviations of an input
LIMIT_WEIGHT = 100.0  # on an output's excess over its limit, relative to the largest weight on an output


class Objective(NamedTuple):
    """The cost of a plan is the sum of squares of each root times its signal, in the user's units.

    Attributes:
        output_root: (m, m) on the outputs less their targets.
        input_root: (k, k) on the k manipulated inputs less their reference.
        rate_root: (k, k) on their changes.
        action_limit: (k,) each, all finite.
        rate_limit: (k,) each.
        output_limit: (m,) each.
        choices: (N, k) the only actions allowed, or None if they are continuous.
    """

    output_root: Array
    input_root: Array
    rate_root: Array
    action_limit: Limits
    rate_limit: Limits
    output_limit: Limits
    choices: Array | None


class _Point(NamedTuple):
    plan: Array
    cost: float


class _Quadratic(NamedTuple):
    plan: Array
    gradient: Array
    information: Array


@dataclass
class PlanningProblem(Problem[_Point, _Quadratic]):
    """The choice of a plan (horizon, k) at one sample. Its last move is held until the dead time has passed.

    Attributes:
        objective: the cost and the limits.
        stream: the filter, before this sample.
        manipulated: the indices (k,) of the planned inputs.
        inputs: (p,) the last action, with the present values of the other inputs.
        input_reference: (k,) from which the planned inputs are measured.
        targets: (steps, m) for the outputs.
        innovations: (steps, m) that are expected, in the user's units.
    """

    objective: Objective
    stream: Stream
    manipulated: Array
    inputs: Array
    input_reference: Array
    targets: Array
    innovations: Array

    is_near_bound = True  # the limits count from the first step

    def __post_init__(self) -> None:
        model = self.stream.model
        self._previous = self.inputs[self.manipulated]
        self._input_scales = model.scaling.scales[self.manipulated]
        # In units of the noise's cost, the optimiser's tolerance is an error well below that noise.
        root = self.objective.output_root
        output_scales = model.scaling.output_scales
        signal_cost = np.sum((root * output_scales) ** 2) + np.sum(
            (self.objective.input_root * self._input_scales) ** 2
        )
        self._unit = np.sqrt(np.trace(root @ model.innovation_cov @ root.T) + 1e-9 * signal_cost + 1e-300)
        self._limit_weights = LIMIT_WEIGHT * np.sqrt(signal_cost) / output_scales

    def find_plan(self, plan: Array, rng: np.random.Generator) -> Array:
        """Return a plan that is at least as good as `plan`, once that is within the limits."""
        is_discrete = self.objective.choices is not None
        for _ in range(DISCRETE_ROUNDS if is_discrete else CONTINUOUS_ROUNDS):
            plans = self._enforce_limits(self._vary_plan(plan, rng))
            costs = np.sum(self._compute_residuals(plans) ** 2, axis=1)
            plan = plans[costs.argmin()]
        if is_discrete:
            return plan
        return minimize_cost(self, _Point(plan, costs.min()), max_iterations=ITERATIONS)[0].plan

    @override
    def linearize(self, point: _Point) -> _Quadratic:
        changes = np.eye(point.plan.size + 1, point.plan.size, -1).reshape(-1, *point.plan.shape)
        residuals = self._compute_residuals(point.plan + DIFFERENCE_STEP * self._input_scales * changes)
        jacobian = (residuals[1:] - residuals[0]) / DIFFERENCE_STEP
        information = jacobian @ jacobian.T
        # The damping is relative to this.
        self.count = max(int(np.median(information.diagonal())), 1)
        return _Quadratic(point.plan, jacobian @ residuals[0], information)

    @override
    def linearize_bounds(self, quadratic: _Quadratic) -> LinearBounds:
        plan = quadratic.plan
        to_actions = np.diag(np.tile(self._input_scales, len(plan)))
        to_rates = to_actions - np.eye(plan.size, k=-plan.shape[1]) @ to_actions
        rates = np.diff(plan, axis=0, prepend=self._previous[None])
        action_limit = self.objective.action_limit
        rate_limit = self.objective.rate_limit
        normals = np.vstack([to_actions, -to_actions, to_rates, -to_rates])
        slacks = np.ravel(
            [action_limit.ub - plan, plan - action_limit.lb, rate_limit.ub - rates, rates - rate_limit.lb]
        )
        is_finite = np.isfinite(slacks)
        return LinearBounds(normals[is_finite], slacks[is_finite].clip(0))

    @override
    def try_step(self, quadratic: _Quadratic, step: Array) -> _Point:
        plans = self._enforce_limits(quadratic.plan + self._input_scales * step.reshape(1, *quadratic.plan.shape))
        return _Point(plans[0], np.sum(self._compute_residuals(plans) ** 2))

    def _vary_plan(self, plan: Array, rng: np.random.Generator) -> Array:
        """Return `plan`, and copies in which a few segments are constant at random actions."""
        horizon, action_size = plan.shape
        shape = (SAMPLE_COUNT, MAX_SEGMENTS)
        if self.objective.choices is None:
            low, high = self.objective.action_limit
            shares = (0.5 + (rng.random((*shape, action_size)) - 0.5) / (1 - EXTREME_SHARE)).clip(0, 1)
            actions = low + shares * (high - low)
        else:
            actions = rng.choice(self.objective.choices, shape)
        lengths = np.ceil(horizon ** rng.random(shape))
        starts = rng.integers(-lengths // 2, horizon)
        is_used = np.arange(MAX_SEGMENTS) <= rng.integers(MAX_SEGMENTS, size=(SAMPLE_COUNT, 1))
        is_used[0] = False
        offsets = np.arange(horizon) - starts[:, :, None]
        is_inside = is_used[:, :, None] & (offsets >= 0) & (offsets < lengths[:, :, None])
        plans = np.tile(plan, (SAMPLE_COUNT, 1, 1))
        for segment in range(MAX_SEGMENTS):
            np.copyto(plans, actions[:, segment, None], where=is_inside[:, segment, :, None])
        return plans

    def _enforce_limits(self, plans: Array) -> Array:
        """Return `plans` (N, horizon, k) within the rate limit and, before all, the action limit."""
        action_limit = self.objective.action_limit
        rate_limit = self.objective.rate_limit
        if not np.isfinite(rate_limit).any():
            return action_limit.clip(plans)
        previous = self._previous
        for step in range(plans.shape[1]):
            plans[:, step] = action_limit.clip(previous + rate_limit.clip(plans[:, step] - previous))
            previous = plans[:, step]
        return plans

    def _compute_residuals(self, plans: Array) -> Array:
        """Return a row for each of the `plans` (N, horizon, k), whose sum of squares is its cost."""
        objective = self.objective
        outputs = self._predict_outputs(plans)
        rates = np.diff(plans, axis=1, prepend=np.broadcast_to(self._previous, plans[:, :1].shape))
        parts = [
            (outputs - self.targets) @ objective.output_root.T,
            (outputs - objective.output_limit.clip(outputs)) * self._limit_weights,
            (plans - self.input_reference) @ objective.input_root.T,
            rates @ objective.rate_root.T,
        ]
        return np.asarray(np.hstack([part.reshape(len(plans), -1) for part in parts]) / self._unit)

    def _predict_outputs(self, plans: Array) -> Array:
        """Return the outputs (N, steps, m) under `plans`, from this sample on."""
        model = self.stream.model
        taps = model.scaling.taps
        p = len(self.inputs)
        steps = len(self.targets)
        past = self.stream.history[::-1]
        inputs = np.empty((len(plans), len(past) + steps, p))
        inputs[:, len(past) :] = self.inputs
        inputs[:, len(past) :, self.manipulated] = plans.take(np.arange(steps), axis=1, mode="clip")
        inputs[:, len(past) :] = model.scaling.standardize_inputs(inputs[:, len(past) :])
        inputs[:, : len(past)] = past
        signals = inputs[:, len(past) + np.arange(steps)[:, None] - taps.lags, taps.channels]

        states = np.tile(self.stream.z[: len(model.network.K)], (len(plans), 1))
        noise = np.tile(self.innovations / model.scaling.output_scales, (len(plans), 1, 1))
        origins = steps * np.arange(len(plans))
        signals = np.ascontiguousarray(signals).reshape(len(plans) * steps, -1)
        return model.scaling.restore_outputs(run_ahead(model.network, states, signals, origins, noise))
