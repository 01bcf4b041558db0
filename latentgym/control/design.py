"""The unconstrained control law: a steady-state target, and the optimal regulator about it.

Offset-free tracking follows Muske and Badgwell (2002): a constant disturbance, or any model error at rest, shows
as a constant innovation, and the target is the rest point that meets the set point under it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from latentgym.core.linalg import compute_covariance_root
from latentgym.core.riccati import solve_regulator
from latentgym.core.validation import Array, Mask
from latentgym.statespace.equilibrium import shift_to_equilibrium, solve_steady_state
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.modes import find_undriven_modes, make_real_basis
from latentgym.statespace.regulator import Cost, LinearLaw, make_output_cost

MAX_SLOW_DISTANCE = 0.02  # from z = 1: an undriven mode this slow is held at its estimate, as it will not decay


class SignalLayout(NamedTuple):
    """The parts of the vector on which a control law acts. Its last entry is 1; all else is in deviations."""

    state: slice
    previous: slice  # the last action
    innovation: slice
    bias: slice  # the mean innovation
    disturbance: slice
    setpoint: slice
    size: int


@dataclass(frozen=True, eq=False)
class ControlProblem:
    model: InnovationModel
    manipulated: Mask  # (p,)
    cost: Cost  # on the state and the manipulated inputs
    output_weight: Array
    input_weight: Array
    rate_weight: Array
    has_setpoint: bool
    correction_gain: Array | None = None

    @cached_property
    def layout(self) -> SignalLayout:
        m, count = len(self.model.C), int(self.manipulated.sum())
        stops = np.cumsum([0, self.model.order, count, m, m, len(self.manipulated) - count, m]).tolist()
        return SignalLayout._make([*map(slice, stops, stops[1:], strict=False), stops[-1] + 1])

    def select(self, part: slice) -> Array:
        """Return the matrix that takes `part` from the signal."""
        return np.eye(part.stop - part.start, self.layout.size, part.start)

    @cached_property
    def target(self) -> Array:
        """The rest point (x, u, y), as a matrix on the signal."""
        model, layout, own = self.model, self.layout, self.manipulated
        n, m, p, core = model.order, len(model.C), int(own.sum()), model.core
        if not self.has_setpoint and own.all():
            return np.zeros((n + p + m, layout.size))
        bias, disturbance = self.select(layout.bias), self.select(layout.disturbance)
        drift, offset = model.K @ bias + model.B[:, ~own] @ disturbance, bias + model.D[:, ~own] @ disturbance
        drift[:, -1] += model.drift
        poles, modes = find_undriven_modes(core.A, core.B[:, own[model.taps.channels]])
        slow = np.pad(make_real_basis(modes[np.abs(1 - poles) < MAX_SLOW_DISTANCE]), ((0, n - core.order), (0, 0)))
        dynamics, held = np.block([[model.A, model.B[:, own]], [model.C, model.D[:, own]]]), self.select(layout.state)
        dynamics[:n] -= slow @ (slow.T @ dynamics[:n])
        weight = compute_covariance_root(block_diag(self.output_weight, self.input_weight * (not self.has_setpoint))).T
        expected = np.pad(self.select(layout.setpoint) - offset, ((0, p), (0, 0)))
        point = solve_steady_state(dynamics, drift + slow @ (slow.T @ (held - drift)), weight, expected)
        return np.vstack([point, dynamics[n:] @ point + offset])


def pose_problem(
    model: InnovationModel, own: Mask, Q: Array, R: Array, rate: Array, has_setpoint: bool, from_zero: bool
) -> ControlProblem:
    """Return the problem of y'Qy + u'Ru in the inputs `own`, about the operating point or the cheapest equilibrium."""
    if from_zero:
        weight = block_diag(Q, np.eye(len(own))[:, own] @ R @ np.eye(len(own))[own])
        model = shift_to_equilibrium(model, compute_covariance_root(weight).T)
    return ControlProblem(model, own, make_output_cost(model.C, model.D[:, own], Q, R), Q, R, rate, has_setpoint)


class Design(NamedTuple):
    """The regulator of z = (x, previous action), whose deviation from the target obeys z' = A z + B u."""

    A: Array
    B: Array
    gain: Array
    innovation_gain: Array
    hessian: Array  # the extra cost of a departure v from the law is v' hessian v
    deviation: Array  # of z, as a matrix on the signal
    action: Array  # likewise
    input_scale: float  # the factor on the input weight
    noise_cost: float  # the mean cost per sample that the noise causes under the law


def design_regulator(problem: ControlProblem, input_scale: float = 1.0) -> Design:
    """Return the optimal law for the input weight times `input_scale`.

    The innovation tells of the noise as well as the state, hence its gain. With feedthrough y[t] comes after u[t],
    so that gain is zero.
    """
    model, layout, (Q, R, S), rate = problem.model, problem.layout, problem.cost, problem.rate_weight
    n, p, A, B = model.order, len(R), model.A, model.B[:, problem.manipulated]
    R = R + (input_scale - 1) * problem.input_weight
    if rate.any():
        A, B, Q, R, S = (
            np.pad(A, (0, p)),
            np.vstack([B, np.eye(p)]),
            block_diag(Q, rate),
            R + rate,
            np.vstack([S, -rate]),
        )
    X, gain, hessian = solve_regulator(A, B, Q, R, S)
    coupling = 0.0 if problem.correction_gain is None else problem.cost.S.T @ problem.correction_gain
    innovation_gain = np.linalg.solve(hessian, B.T @ X[:, :n] @ model.K + coupling)
    innovation_gain *= not model.D[:, problem.manipulated].any()
    deviation = problem.select(slice(0, len(A))) - problem.target[: len(A)]
    surprise = problem.select(layout.innovation) - problem.select(layout.bias)
    action = problem.target[n : n + p] - gain @ deviation - innovation_gain @ surprise
    weight = problem.output_weight + model.K.T @ X[:n, :n] @ model.K - innovation_gain.T @ hessian @ innovation_gain
    noise_cost = max(float(np.vdot(weight, model.innovation_cov)), 0.0)
    return Design(A, B, gain, innovation_gain, hessian, deviation, action, input_scale, noise_cost)


def make_control_law(problem: ControlProblem, design: Design, adaptation: float, setpoint: Array) -> LinearLaw:
    """Return the controller at the steady filter gain, with any disturbance inputs at their operating point.

    Its state is x, then the previous action under a rate weight, then the mean innovation under a set point.
    """
    model, layout, own = problem.model, problem.layout, problem.manipulated
    n, m, u_offset = model.order, len(model.C), model.u_offset[own]
    size = len(design.A) + m * problem.has_setpoint
    signals = np.eye(size + m + 1)  # (s, y, 1)
    state, bias = signals[:n], signals[len(design.A) : size]
    innovation = signals[size:-1] - model.C @ state - np.outer(model.y_offset, signals[-1])
    to_signal = np.zeros((layout.size, len(signals)))
    to_signal[: len(design.A)], to_signal[layout.innovation] = signals[: len(design.A)], innovation
    to_signal[layout.bias][: len(bias)], to_signal[layout.setpoint, -1], to_signal[-1, -1] = bias, setpoint, 1.0
    update = [model.A @ state + model.K @ innovation + np.outer(model.drift, signals[-1])]
    from_applied = [(model.B - model.K @ model.D)[:, own]]
    if len(design.A) > n:
        update, from_applied = (
            [*update, np.zeros((len(u_offset), len(signals)))],
            [*from_applied, np.eye(len(u_offset))],
        )
    if problem.has_setpoint:
        update.append(bias + adaptation * (innovation - bias))
        from_applied.append(-adaptation * model.D[:, own])
    offset = np.outer(u_offset, signals[-1])
    return LinearLaw(
        design.action @ to_signal + offset,
        np.vstack(update) - np.vstack(from_applied) @ offset,
        np.vstack(from_applied),
    )
