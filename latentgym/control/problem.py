"""What a controller is asked to do, and the steady state at which that is done.

Offset-free tracking follows Muske and Badgwell (2002). A constant disturbance, or any model error at rest, shows as a
constant innovation: the bias. The target is the rest point that meets the set point under that bias.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from latentgym.core.linalg import compute_covariance_root
from latentgym.core.validation import Array, Mask
from latentgym.statespace.equilibrium import find_free_equilibria, shift_to_equilibrium, solve_steady_state
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.modes import find_undriven_modes, make_real_basis
from latentgym.statespace.regulator import Cost, make_output_cost

MAX_SLOW_DISTANCE = 0.02  # from z = 1: an undriven mode this slow is held at its estimate, as it will not decay


class Weights(NamedTuple):
    """The matrices in y'Qy + u'Ru + (change of u)' rate (change of u)."""

    output: Array
    input: Array
    rate: Array


class SignalLayout(NamedTuple):
    """The parts of the vector on which a control law acts. Its last entry is 1; all else is in deviations.

    Attributes:
        state: of the controller's filter: the model's core, the bias if there is one, and the delay states.
        previous: the last action.
        innovation: of that filter.
        disturbance: the measured inputs that cannot be moved.
        setpoint: the outputs to hold.
        slope: the set point's change per sample.
        anchor: moves the target's inputs, as far as that leaves the weighted outputs where they are.
        offset: is added to the action.
        size: of the vector.
    """

    state: slice
    previous: slice
    innovation: slice
    disturbance: slice
    setpoint: slice
    slope: slice
    anchor: slice
    offset: slice
    size: int


@dataclass(frozen=True, eq=False)
class ControlProblem:
    """A model with a cost.

    Attributes:
        model: the plant.
        manipulated: (p,) the inputs that the controller sets.
        cost: on the state and those inputs.
        weights: from which `cost` follows, unless it was given.
        has_setpoint: whether the target follows a set point, under a bias that the filter estimates.
        correction_gain: of the true Kalman filter, under a cost that was given.
    """

    model: InnovationModel
    manipulated: Mask
    cost: Cost
    weights: Weights
    has_setpoint: bool
    correction_gain: Array | None = None

    @property
    def bias_size(self) -> int:
        """The number of the filter's states beyond the model's."""
        return len(self.model.C) if self.has_setpoint else 0

    @cached_property
    def layout(self) -> SignalLayout:
        """Where each part of the signal lies."""
        m = len(self.model.C)
        p = int(self.manipulated.sum())
        sizes = [self.model.order + self.bias_size, p, m, len(self.manipulated) - p, m, m, p, p]
        stops = np.cumsum([0, *sizes]).tolist()
        return SignalLayout._make([*map(slice, stops, stops[1:], strict=False), stops[-1] + 1])

    def select(self, part: slice) -> Array:
        """Return the matrix that takes `part` from the signal."""
        return np.eye(part.stop - part.start, self.layout.size, part.start)

    def select_model_state(self) -> Array:
        """Return the matrix that takes the model's state from the signal."""
        first = self.model.core.order
        return np.delete(self.select(self.layout.state), slice(first, first + self.bias_size), axis=0)

    def select_bias(self) -> Array:
        """Return the matrix (m, size) that takes the bias from the signal; zero if the filter has none."""
        return np.eye(len(self.model.C), self.layout.size, self.model.core.order) * bool(self.bias_size)

    @cached_property
    def target(self) -> Array:
        """The rest point (x, u, y), as a matrix on the signal. Under a slope it moves along with the set point."""
        model = self.model
        layout = self.layout
        manipulated = self.manipulated
        n = model.order
        m = len(model.C)
        p = int(manipulated.sum())
        if not self.has_setpoint and manipulated.all():
            return np.zeros((n + p + m, layout.size))
        bias = self.select_bias()
        disturbance = self.select(layout.disturbance)
        output_offset = bias + model.D[:, ~manipulated] @ disturbance
        drift = model.K @ bias + model.B[:, ~manipulated] @ disturbance
        drift[:, -1] += model.drift

        slow = self.slow_modes
        dynamics = np.block([[model.A, model.B[:, manipulated]], [model.C, model.D[:, manipulated]]])
        dynamics[:n] -= slow @ (slow.T @ dynamics[:n])
        drift += slow @ (slow.T @ (self.select_model_state() - drift))
        input_weight = self.weights.input * (not self.has_setpoint)
        weight = compute_covariance_root(block_diag(self.weights.output, input_weight)).T
        expected = np.pad(self.select(layout.setpoint) - output_offset, ((0, p), (0, 0)))
        point = solve_steady_state(dynamics, drift, weight, expected)
        if self.has_setpoint:
            state_per_setpoint = point[:n, layout.setpoint]
            point[:, layout.slope] = solve_steady_state(dynamics, -state_per_setpoint, weight, np.zeros((m + p, m)))
            free = find_free_equilibria(dynamics, n, weight)
            point[:, layout.anchor] = free @ np.linalg.pinv(free[n:])
        return np.vstack([point, dynamics[n:] @ point + output_offset])

    @property
    def target_input(self) -> Array:
        """The rows of `target` for the manipulated inputs."""
        return self.target[self.model.order : -len(self.model.C)]

    def find_holding_action(self, y: Array, disturbance: Array) -> Array:
        """Return the action that holds the outputs `y` (m,) under the measured `disturbance`, if there is no load."""
        problem = self if self.has_setpoint else replace(self, has_setpoint=True)
        layout = problem.layout
        target = problem.target_input
        return np.asarray(target[:, layout.setpoint] @ y + target[:, layout.disturbance] @ disturbance + target[:, -1])

    @cached_property
    def slow_modes(self) -> Array:
        """Orthonormal columns (n, k) for the slow modes that the action cannot move."""
        core = self.model.core
        taps = self.model.taps
        poles, modes = find_undriven_modes(core.A, core.B[:, self.manipulated[taps.channels]])
        basis = make_real_basis(modes[np.abs(1 - poles) < MAX_SLOW_DISTANCE])
        return np.pad(basis, ((0, self.model.order - core.order), (0, 0)))


def pose_problem(
    model: InnovationModel, manipulated: Mask, weights: Weights, has_setpoint: bool, from_zero: bool
) -> ControlProblem:
    """Return the problem about the model's operating point or, with `from_zero`, about its cheapest equilibrium."""
    if from_zero:
        selection = np.eye(len(manipulated))[manipulated]
        weight = block_diag(weights.output, selection.T @ weights.input @ selection)
        model = shift_to_equilibrium(model, compute_covariance_root(weight).T)
    cost = make_output_cost(model.C, model.D[:, manipulated], weights.output, weights.input)
    return ControlProblem(model, manipulated, cost, weights, has_setpoint)
