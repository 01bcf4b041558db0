"""One step of a linear env, as a single matrix-vector product.

With n states, p inputs, m outputs and k unit noises, the product is

```text
(x[t+1], y[t+1], [Q S; S' R] (x[t], u[t])) = transition @ (x[t], u[t], d[t], d[t+1])
```

The vector on the right is called `signals`. The unit noise `d[t]` enters both `y[t]` and `x[t+1]`.
"""

import numpy as np

from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array
from latentgym.statespace.regulator import Cost
from latentgym.statespace.system import LinearSystem


def make_transition(system: LinearSystem, noise_map: Array, cost: Cost) -> Array:
    """Return the matrix `transition`, (2 n + m + p, n + p + 2 k). `noise_map` (n + m, k) maps d to (w, v)."""
    m, n = system.C.shape
    p = system.B.shape[1]
    k = noise_map.shape[1]
    to_next_state = np.hstack([system.A, system.B, noise_map[:n]])
    transition = np.zeros((2 * n + m + p, n + p + 2 * k))
    transition[:n, : n + p + k] = to_next_state
    transition[n : n + m] = np.hstack([system.C @ to_next_state, noise_map[n:]])
    transition[n + m :, : n + p] = np.block([[cost.Q, cost.S], [cost.S.T, cost.R]])
    return transition


@compile_kernel
def advance_signals(
    transition: Array, bounds: Array, signals: Array, action: Array, noise: Array, state: Array, y: Array
) -> float:
    """Advance `signals` by one step, in place.

    Args:
        transition: from `make_transition`.
        bounds: (2, p) the lower and the upper bounds of the action.
        signals: (n + p + 2 k,); NaN before the first reset.
        action: (p,) the input before clipping.
        noise: (k,) the unit noise of the next sample.
        state: (n,) receives the next state.
        y: (m,) receives the next output.

    Returns:
        The stage cost. It is NaN, and no step is taken, before the first reset or if `action` is not finite.
    """
    action_start = len(state)
    noise_start = action_start + len(action)
    next_noise_start = noise_start + len(noise)
    if np.isnan(signals[noise_start]):
        return np.nan
    for i in range(len(action)):
        if not np.isfinite(action[i]):
            return np.nan
        signals[action_start + i] = min(max(action[i], bounds[0, i]), bounds[1, i])
    _copy_into(signals, next_noise_start, noise)
    cost = _apply_transition(transition, signals, state, y)
    _copy_into(signals, 0, state)
    _copy_into(signals, noise_start, noise)
    return cost


@compile_kernel
def _apply_transition(transition: Array, signals: Array, state: Array, y: Array) -> float:
    """Write the next state and output into `state` and `y`, and return the stage cost."""
    output_start = len(state)
    cost_start = output_start + len(y)
    cost = 0.0
    for row in range(len(transition)):
        product = 0.0
        for column in range(len(signals)):
            product += transition[row, column] * signals[column]
        if row < output_start:
            state[row] = product
        elif row < cost_start:
            y[row - output_start] = product
        else:
            cost += product * signals[row - cost_start]
    return cost


@compile_kernel
def _copy_into(destination: Array, start: int, values: Array) -> None:
    """Copy `values` to `destination` from the index `start` on. A slice assignment takes seconds to compile."""
    for i in range(len(values)):
        destination[start + i] = values[i]
