"""Networks that are linear models: the start of training (Schoukens, arXiv 2103.14516), and its baseline."""

import numpy as np

from latentgym.core.validation import Array, Mask
from latentgym.identification import FitOptions, identify
from latentgym.nonlinear.network import Network, run_network
from latentgym.nonlinear.record import Record
from latentgym.nonlinear.training import flatten_weights, set_limits
from latentgym.statespace.model import InnovationModel

OUTPUT_UNIT_SHARE = 1 / 3  # of the hidden units, which may act on the outputs


def convert_linear_model(core: InnovationModel, means: Array, scales: Array) -> Network:
    """Return `core` as a network without limits, on the signals `((u, y) - means) / scales`."""
    m, p = core.D.shape
    n = core.order
    u_shift = means[:p] - core.u_offset
    y_scales = scales[p:, None]
    state_rows = np.column_stack([core.A, core.B * scales[:p], core.drift + core.B @ u_shift])
    output_rows = np.column_stack([core.C, core.D * scales[:p], core.y_offset - means[p:] + core.D @ u_shift])
    M = np.vstack([state_rows, output_rows / y_scales])
    K = np.ascontiguousarray(core.K * y_scales.T)
    return Network(M, np.zeros((0, n + p + 1)), np.zeros((n + m, 0)), K, np.full(n, np.inf), np.ones(p + m))


def fit_linear_model(record: Record, feedthrough: Mask, method: str, order: int | None = None) -> InnovationModel:
    """Return the linear model of `record` by that `method`, with `feedthrough` (p,) from those inputs.

    Raises:
        ValueError: if `record` is too short.
    """
    inputs = np.flatnonzero(feedthrough).tolist()
    options = FitOptions(methods=(method,), order=order, feedthrough=inputs or False, intercept=True, polish=True)
    return identify(record.list_runs(), options).model


def whiten_states(model: InnovationModel, record: Record) -> Network:
    """Return the linear `model` of `record` as a network whose states are white there, with its limits set."""
    network = convert_linear_model(model, np.zeros(record.width), np.ones(record.width))
    order = len(network.K)
    states = run_network(network, *record)[0]
    moments = states.T @ states / len(states)
    root = np.linalg.cholesky(moments + 1e-9 * (moments.trace() + 1e-9) * np.eye(order))
    M = network.M.copy()
    M[:order] = np.linalg.solve(root, M[:order])
    M[:, :order] = M[:, :order] @ root
    return set_limits(network._replace(M=M, K=np.linalg.solve(root, network.K)), record)


def add_hidden_units(linear: Network, count: int, feedthrough: Mask, rng: np.random.Generator) -> tuple[Network, Mask]:
    """Return `linear` with random hidden units that have no effect yet, and which of its weights may change.

    An output must not depend on an input that lacks `feedthrough` (p,). Under feedback that input would reveal it. So
    the units that act on the outputs do not see such inputs, and the other units act only on the states.
    """
    n = len(linear.K)
    row_count, width = linear.M.shape
    is_state_row = np.arange(row_count) < n
    is_output_unit = np.arange(count) < (count if feedthrough.all() else np.ceil(OUTPUT_UNIT_SHARE * count))
    may_reach_output = np.concatenate([np.ones(n, dtype=bool), feedthrough, [True]])
    free = linear._replace(
        M=is_state_row[:, None] | may_reach_output,
        W1=~is_output_unit[:, None] | may_reach_output,
        W2=is_state_row[:, None] | is_output_unit,
        K=np.ones(linear.K.shape, dtype=bool),
    )
    W1 = np.where(free.W1, rng.standard_normal((count, width)) / width**0.5, 0.0)
    return linear._replace(W1=W1, W2=np.zeros((row_count, count))), flatten_weights(free)
