"""The LQG law of an innovation model, and the loop that it closes around a system."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from latentgym.core.validation import Array, as_matrix, as_symmetric


class Cost(NamedTuple):
    """The stage cost x'Qx + u'Ru + 2x'Su."""

    Q: Array
    R: Array
    S: Array


class LinearLaw(NamedTuple):
    """A controller with a state s, which starts at zero.

    ```text
    v[t]   = (s[t], y[t], 1)
    u[t]   = action @ v[t]
    s[t+1] = update @ v[t] + from_applied @ (the input really applied at t)
    ```
    """

    action: Array
    update: Array
    from_applied: Array


def as_cost(cost: tuple[Any, Any, Any], n: int, p: int) -> Cost:
    """Return the validated weights (Q, R, S) for n states and p inputs."""
    Q, R, S = cost
    return Cost(as_symmetric(Q, "Q", n), as_symmetric(R, "R", p), as_matrix(S, "S", n, p))


def make_output_cost(C: Array, D: Array, output_weight: Array, input_weight: Array) -> Cost:
    """Return y'Qy + u'Ru as a cost on the state."""
    return Cost(C.T @ output_weight @ C, input_weight + D.T @ output_weight @ D, C.T @ output_weight @ D)


class Plant(Protocol):
    """The plant `x[t+1] = A x[t] + B w[t]`, `y[t] = C x[t] + D w[t]`. Leading axes hold a stack of plants."""

    @property
    def A(self) -> Array:
        """The state matrix, (..., n, n)."""

    @property
    def B(self) -> Array:
        """The input matrix, (..., n, p)."""

    @property
    def C(self) -> Array:
        """The output matrix, (..., m, n)."""

    @property
    def D(self) -> Array:
        """The feedthrough, (..., m, p)."""


class ClosedLoop(NamedTuple):
    """The joint state (x, s) of plant and controller.

    ```text
    (x, s)[t+1] = F (x, s)[t] + from_sensor v[t] + from_added r[t] + from_plant_input d[t] + constant
    ```

    Here v is added to the measurement, r to the action, and d to the plant's input without the controller's knowledge.
    """

    F: Array
    from_sensor: Array
    from_added: Array
    from_plant_input: Array
    constant: Array


def close_loop(plant: Plant, law: LinearLaw, to_plant_input: Array | None = None) -> ClosedLoop:
    """Return the loop of `law` around `plant`. Under feedthrough, the action must not depend on y[t].

    Args:
        plant: or a stack of them.
        law: the controller.
        to_plant_input: gives the plant's input w from (s, the applied action); by default it is that action.
    """
    n = plant.A.shape[-1]
    size = len(law.update)
    action_size = len(law.action)
    if to_plant_input is None:
        to_plant_input = np.eye(action_size, size + action_size, size)
    own_update = np.pad(law.update, ((n, 0), (0, 0)))  # of (x, s), from (s, y, 1)
    from_plant_input = np.concatenate([plant.B, law.update[:, size:-1] @ plant.D], axis=-2)
    from_added = from_plant_input @ to_plant_input[:, size:] + np.pad(law.from_applied, ((n, 0), (0, 0)))
    from_signal = from_added @ law.action + own_update
    from_sensor = from_signal[..., size:-1]
    from_controller = from_signal[..., :size] + from_plant_input @ to_plant_input[:, :size]
    F = np.concatenate([from_sensor @ plant.C, from_controller], axis=-1)
    F[..., :n, :n] += plant.A
    return ClosedLoop(F, from_sensor, from_added, from_plant_input, from_signal[..., -1])
