"""The LQG law of an innovation model, and the loop that it closes around a system."""

from typing import Any, NamedTuple

import numpy as np

from latentgym.core.validation import Array, as_matrix, as_symmetric
from latentgym.statespace.system import LinearSystem


class Cost(NamedTuple):
    """The stage cost x'Qx + u'Ru + 2x'Su."""

    Q: Array
    R: Array
    S: Array


class LinearLaw(NamedTuple):
    """A controller with state s, which starts at zero, and the signal v[t] = (s[t], y[t], 1)::

    u[t]   = action @ v[t]
    s[t+1] = update @ v[t] + from_applied @ (the input really applied at t)
    """

    action: Array
    update: Array
    from_applied: Array


def as_cost(cost: tuple[Any, Any, Any], n: int, p: int) -> Cost:
    Q, R, S = cost
    return Cost(as_symmetric(Q, "Q", n), as_symmetric(R, "R", p), as_matrix(S, "S", n, p))


def make_output_cost(C: Array, D: Array, output_weight: Array, input_weight: Array) -> Cost:
    """y'Qy + u'Ru, as a cost on the state."""
    return Cost(C.T @ output_weight @ C, input_weight + D.T @ output_weight @ D, C.T @ output_weight @ D)


class ClosedLoop(NamedTuple):
    """The joint state (x, s) of plant and controller, with r the signal added to the action::

    (x, s)[t+1] = F (x, s)[t] + (w[t], 0) + from_sensor v[t] + from_added r[t] + constant
    """

    F: Array
    from_sensor: Array
    from_added: Array
    constant: Array


def close_loop(system: LinearSystem, law: LinearLaw) -> ClosedLoop:
    n, size = len(system.A), len(law.update)
    from_added = np.vstack([system.B, law.from_applied])
    from_signal = from_added @ law.action
    from_signal[n:] += law.update
    from_sensor = from_signal[:, size:-1]
    F = np.hstack([from_sensor @ system.C, from_signal[:, :size]])
    F[:n, :n] += system.A
    return ClosedLoop(F, from_sensor, from_added, from_signal[:, -1])
