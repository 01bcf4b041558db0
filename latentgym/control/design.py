"""The unconstrained control law: the optimal regulator about the target, on the estimates of a filter."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from latentgym.control.problem import ControlProblem
from latentgym.core.riccati import solve_regulator
from latentgym.core.validation import Array
from latentgym.statespace.load_filter import LoadFilter, append_bias_states
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.regulator import LinearLaw


class Regulator(NamedTuple):
    """The optimal feedback from z: the model's state and, under a rate weight, the previous action.

    Attributes:
        B: the effect of the action on z.
        cost: the cost from z on is z' cost z.
        gain: the action is -gain z.
        hessian: a departure v from that action adds v' hessian v to the cost.
        input_scale: the factor on the input weight.
    """

    B: Array
    cost: Array
    gain: Array
    hessian: Array
    input_scale: float


class Design(NamedTuple):
    """A regulator with its filter.

    Attributes:
        problem: that it solves.
        regulator: the feedback.
        load_filter: estimates the bias, if the problem has one.
        filter_model: whose steady filter gives the signal's state and innovation.
        innovation_gain: the action is the regulator's, less this times the innovation.
        action: the deviation of the action, as a matrix on the signal.
    """

    problem: ControlProblem
    regulator: Regulator
    load_filter: LoadFilter | None
    filter_model: InnovationModel
    innovation_gain: Array
    action: Array


def design_regulator(problem: ControlProblem, input_scale: float = 1.0) -> Regulator:
    """Return the optimal feedback for the input weight times `input_scale`."""
    Q, R, S = problem.cost
    rate = problem.weights.rate
    A = problem.model.A
    B = problem.model.B[:, problem.manipulated]
    R = R + (input_scale - 1) * problem.weights.input
    if rate.any():
        A = np.pad(A, (0, len(R)))
        B = np.vstack([B, np.eye(len(R))])
        Q = block_diag(Q, rate)
        R = R + rate
        S = np.vstack([S, -rate])
    return Regulator(B, *solve_regulator(A, B, Q, R, S), input_scale)


def make_design(problem: ControlProblem, regulator: Regulator, load_filter: LoadFilter | None = None) -> Design:
    """Return the law of `regulator` about the problem's target.

    The innovation tells of the noise as well as the state, hence its gain. With feedthrough y[t] comes after u[t], so
    that gain is zero.
    """
    model = problem.model
    layout = problem.layout
    size = len(regulator.B)
    filter_model = model if load_filter is None else append_bias_states(model, load_filter)
    previous_target = problem.target_input - problem.target_input[:, layout.setpoint] @ problem.select(layout.slope)
    state_deviation = problem.select_model_state() - problem.target[: model.order]
    deviation = np.vstack([state_deviation, problem.select(layout.previous) - previous_target])[:size]

    if problem.has_setpoint:  # the innovation moves the target too
        change = deviation[:, layout.state] @ filter_model.K
        input_change = problem.target_input[:, layout.state] @ filter_model.K
        coupling = -regulator.input_scale * problem.weights.input @ input_change
    else:
        change = np.pad(model.K, ((0, size - model.order), (0, 0)))
        coupling = np.zeros((len(regulator.gain), len(model.C)))
    if problem.correction_gain is not None:
        coupling += problem.cost.S.T @ problem.correction_gain
    innovation_gain = np.linalg.solve(regulator.hessian, regulator.B.T @ regulator.cost @ change + coupling)
    innovation_gain *= not model.D[:, problem.manipulated].any()
    action = problem.target_input - regulator.gain @ deviation - innovation_gain @ problem.select(layout.innovation)
    return Design(
        problem, regulator, load_filter, filter_model, innovation_gain, action + problem.select(layout.offset)
    )


def compute_noise_cost(design: Design) -> float:
    """Return the mean cost per sample that the model's noise causes under the best law for that noise."""
    model = design.problem.model
    regulator = design.regulator
    cost_rows = regulator.cost[:, : model.order] @ model.K
    weight = design.problem.weights.output + model.K.T @ cost_rows[: model.order]
    if not model.D[:, design.problem.manipulated].any():
        coupling = regulator.B.T @ cost_rows
        weight = weight - coupling.T @ np.linalg.solve(regulator.hessian, coupling)
    return max(float(np.vdot(weight, model.innovation_cov)), 0.0)


def make_control_law(design: Design, signal: Array | None = None) -> LinearLaw:
    """Return the controller at the steady filter gain, with any disturbance inputs at their operating point.

    Its state is the filter's, and then the previous action under a rate weight. The set point and the anchor are those
    in `signal`, or zero.
    """
    problem = design.problem
    model = design.filter_model
    layout = problem.layout
    manipulated = problem.manipulated
    n = model.order
    m = len(model.C)
    size = n + len(design.regulator.B) - problem.model.order
    sources = np.eye(size + m + 1)  # (s, y, 1)
    state = sources[:n]
    one = sources[-1]
    innovation = sources[size:-1] - model.C @ state - np.outer(model.y_offset, one)

    to_signal = np.zeros((layout.size, len(sources)))
    to_signal[:size] = sources[:size]
    to_signal[layout.innovation] = innovation
    to_signal[-1] = one
    if signal is not None:
        for part in (layout.setpoint, layout.anchor):
            to_signal[part, -1] = signal[part]

    update = model.A @ state + model.K @ innovation + np.outer(model.drift, one)
    update = np.pad(update, ((0, size - n), (0, 0)))
    from_applied = np.vstack([(model.B - model.K @ model.D)[:, manipulated], np.eye(len(design.action))])[:size]
    u_offset = np.outer(model.u_offset[manipulated], one)
    return LinearLaw(design.action @ to_signal + u_offset, update - from_applied @ u_offset, from_applied)
