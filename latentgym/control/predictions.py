"""Predicts the loop of a design, as a linear function of the signal and of planned departures from the law.

With u[k] = law + v[k], the infinite-horizon cost is a constant plus the sum of v[k]' H v[k] (Rossiter, Kouvaritakis and
Rice, 1998). The moves w[k] are the departures in units of equal cost, so that this sum is |w|².
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from latentgym.control.design import Design
from latentgym.core.linalg import compute_observability, invert_triangular
from latentgym.core.validation import Array
from latentgym.statespace.modes import REST_POINT


class Predictions(NamedTuple):
    """All are in deviations. There are N moves of p inputs, and the signal has S entries.

    Attributes:
        to_departure: (p, p) from a move to its departure v.
        outputs: (length, m, N p + S) y[t + k], from (moves, signal).
        inputs: (length, p, N p + S) u[t + k].
        rest_outputs: (m, p + S) where the outputs settle, from (a move that is held for ever, signal).
        rest_inputs: (p, p + S) where the inputs settle.
    """

    to_departure: Array
    outputs: Array
    inputs: Array
    rest_outputs: Array
    rest_inputs: Array


def predict_loop(design: Design, horizon: int, length: int) -> Predictions:
    """Return the predictions for `length` samples, of which the first `horizon` have a move."""
    problem = design.problem
    m = len(problem.model.C)
    p = len(design.action)
    to_departure = invert_triangular(np.linalg.cholesky(design.regulator.hessian), lower=True).T
    transition, from_departure, readout, direct = _describe_loop(design)

    free = compute_observability(transition, readout, length)
    pulse = np.concatenate([[direct], free[:-1] @ from_departure]) @ to_departure
    forced = np.zeros((length, m + p, horizon, p))
    for move in range(horizon):
        forced[move:, :, move] = pulse[: length - move]
    responses = np.concatenate([forced.reshape(length, m + p, -1), free], axis=2)

    rest = readout @ _compute_rest_signal(design, transition)
    rest = np.hstack([rest[:, problem.layout.offset] @ to_departure, rest])
    return Predictions(to_departure, responses[:, :m], responses[:, m:], rest[:m], rest[m:])


def compute_preview_map(design: Design, predictions: Predictions) -> Array:
    """Return (length, N p, m): the best moves for a set point at t + k that differs from the signal's by one."""
    problem = design.problem
    m = len(problem.model.C)
    responses = np.concatenate([predictions.outputs, predictions.inputs], axis=1)[..., : -problem.layout.size]
    weight = block_diag(problem.weights.output, design.regulator.input_scale * problem.weights.input)
    # The target's rows are (x, u, y), and those of `responses` are (y, u).
    target_change = np.roll(problem.target[problem.model.order :, problem.layout.setpoint], m, axis=0)
    return np.asarray(responses.mT @ weight @ target_change)


def _describe_loop(design: Design) -> tuple[Array, Array, Array, Array]:
    """Return the matrices from (signal, departure) to the next signal, and to (y, u). Later innovations are zero."""
    problem = design.problem
    model = design.filter_model
    layout = problem.layout
    manipulated = problem.manipulated
    state = problem.select(layout.state)
    innovation = problem.select(layout.innovation)
    inputs = np.zeros((len(manipulated), layout.size))
    inputs[manipulated] = design.action
    inputs[~manipulated] = problem.select(layout.disturbance)

    transition = np.eye(layout.size)
    transition[layout.state] = model.A @ state + model.B @ inputs + model.K @ innovation
    transition[layout.state, -1] += model.drift
    transition[layout.previous] = design.action
    transition[layout.innovation] = 0.0
    transition[layout.setpoint] += problem.select(layout.slope)
    from_departure = state.T @ model.B[:, manipulated] + problem.select(layout.previous).T
    readout = np.vstack([model.C @ state + model.D @ inputs + innovation, design.action])
    direct = np.vstack([model.D[:, manipulated], np.eye(len(design.action))])
    return transition, from_departure, readout, direct


def _compute_rest_signal(design: Design, transition: Array) -> Array:
    """Return the matrix from the signal to its limit. The set point and slow undriven modes stay where they are.

    With z the model's state and the previous action, and c the other entries, the limit solves z = T_zz z + T_zc c.
    """
    problem = design.problem
    layout = problem.layout
    transition = transition.copy()
    transition[:, layout.slope] = 0.0
    moving = np.vstack([problem.select_model_state(), problem.select(layout.previous)])
    slow = np.pad(problem.slow_modes, ((0, len(design.action)), (0, 0)))
    constant = transition - moving.T @ (moving @ transition)
    following = moving @ transition
    following -= slow @ (slow.T @ following)
    drive = following @ constant + slow @ (slow.T @ moving @ transition)
    rest = np.linalg.solve(REST_POINT * np.eye(len(moving)) - following @ moving.T, drive)
    return np.asarray(moving.T @ rest + constant)
