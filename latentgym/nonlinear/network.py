"""The nonlinear filter's equations, on standardised signals.

```text
z = (x[t], u[t], 1)
(x[t+1], yhat[t]) = M z + W2 tanh(W1 z)
x[t+1] += K (y[t] - yhat[t])                  where y[t] is measured
```

The state is then held within limits, so that no run diverges. Here n counts the states, p the inputs (one per tap),
m the outputs and h the hidden units.

Training needs the derivatives of `yhat` in the k weights, which are numbered row by row in the order M, W1, W2, K.
With `S = dx/d(weights)`, they are carried forward along the filter:

```text
N = d(M z + W2 tanh(W1 z))/d(weights) + (M + W2 diag(1 - hidden²) W1)[:, :n] S
S = N[:n] - K N[n:] + dK (y - yhat)
```

All the kernels are in this file, as numba's cache does not notice a change to a step in another.
"""

from typing import NamedTuple

import numpy as np

from latentgym.core.runtime import compile_kernel, compile_step
from latentgym.core.validation import Array, Indices, Mask


class Network(NamedTuple):
    """The weights.

    Attributes:
        M: (n + m, n + p + 1).
        W1: (h, n + p + 1).
        W2: (n + m, h).
        K: (n, m).
        state_limits: (n,) magnitudes. They widen in proportion where a signal leaves its range.
        signal_ranges: (p + m,) the largest magnitude of each signal in training.
    """

    M: Array
    W1: Array
    W2: Array
    K: Array
    state_limits: Array
    signal_ranges: Array


@compile_step
def _evaluate_network(network: Network, z: Array, hidden: Array, result: Array) -> None:
    """Write `hidden` (h,) = tanh(W1 z), and `result` (n + m,) = M z + W2 hidden."""
    for unit in range(len(hidden)):
        total = 0.0
        for column in range(len(z)):
            total += network.W1[unit, column] * z[column]
        hidden[unit] = 1 - 2 / (np.exp(2 * min(total, 30.0)) + 1)  # twice as fast as np.tanh
    for row in range(len(result)):
        total = 0.0
        for column in range(len(z)):
            total += network.M[row, column] * z[column]
        for unit in range(len(hidden)):
            total += network.W2[row, unit] * hidden[unit]
        result[row] = total


@compile_step
def _advance_state(network: Network, z: Array, result: Array, y: Array) -> None:
    """Write x[t+1] into `z`, from the `result` of `_evaluate_network` and from `y` (m,), which may have NaN."""
    n, m = network.K.shape
    p = len(z) - n - 1
    widening = 1.0
    is_measured = False
    for index in range(p):
        widening = max(widening, abs(z[n + index]) / network.signal_ranges[index])
    for output in range(m):
        if not np.isnan(y[output]):
            is_measured = True
            widening = max(widening, abs(y[output]) / network.signal_ranges[p + output])
    for row in range(n):
        value = result[row]
        for output in range(m):
            if not np.isnan(y[output]):
                value += network.K[row, output] * (y[output] - result[n + output])
        limit = widening * network.state_limits[row]
        if not is_measured:  # a state that the measurements took further out does not jump back
            limit = max(limit, abs(z[row]))
        z[row] = min(max(value, -limit), limit)


@compile_step
def _load_inputs(z: Array, u: Array) -> None:
    """Write `u` (p,) into its place in `z`."""
    first = len(z) - 1 - len(u)
    for index in range(len(u)):
        z[first + index] = u[index]


@compile_kernel
def run_network(network: Network, u: Array, y: Array, is_start: Mask) -> tuple[Array, Array]:
    """Return the predicted states (T + 1, n) and outputs (T, m). The state is zero at first and at `is_start`."""
    n, m = network.K.shape
    states = np.empty((len(y) + 1, n))
    predictions = np.empty((len(y), m))
    z = np.ones(network.M.shape[1])
    hidden = np.empty(len(network.W1))
    result = np.empty(n + m)
    for t in range(len(y) + 1):
        for row in range(n):
            if t == 0 or (t < len(y) and is_start[t]):
                z[row] = 0.0
            states[t, row] = z[row]
        if t < len(y):
            _load_inputs(z, u[t])
            _evaluate_network(network, z, hidden, result)
            for output in range(m):
                predictions[t, output] = result[n + output]
            _advance_state(network, z, result, y[t])
    return states, predictions


@compile_kernel
def run_ahead(network: Network, states: Array, u: Array, origins: Indices, noise: Array) -> Array:
    """Return free runs (N, steps, m). Run i starts from `states[i]`, at row `origins[i]` of `u`.

    `noise` (N, steps, m) holds the innovations, or NaN for none. A run that reaches the end of `u` goes on as NaN.
    """
    n, m = network.K.shape
    outputs = np.full(noise.shape, np.nan)
    z = np.ones(network.M.shape[1])
    hidden = np.empty(len(network.W1))
    result = np.empty(n + m)
    y = np.empty(m)
    for run in range(len(origins)):
        for row in range(n):
            z[row] = states[run, row]
        for step in range(min(noise.shape[1], len(u) - origins[run])):
            _load_inputs(z, u[origins[run] + step])
            _evaluate_network(network, z, hidden, result)
            for output in range(m):
                y[output] = result[n + output] + noise[run, step, output]
                outputs[run, step, output] = result[n + output] if np.isnan(y[output]) else y[output]
            _advance_state(network, z, result, y)
    return outputs


@compile_kernel
def take_sample(
    M: Array,
    W1: Array,
    W2: Array,
    K: Array,
    state_limits: Array,
    signal_ranges: Array,
    scaling: Array,
    taps: Indices,
    z: Array,
    history: Array,
    u: Array,
    y: Array,
    advance: bool,
) -> Array:
    """Return one innovation; see `Stream`. The network comes in parts, as numba is slow to inspect a tuple."""
    network = Network(M, W1, W2, K, state_limits, signal_ranges)
    n, m = K.shape
    p = len(u)
    signals = np.empty(p + m)
    inputs = signals[:p]
    outputs = signals[p:]
    for channel in range(p):
        inputs[channel] = (
            history[0, channel] if np.isnan(u[channel]) else (u[channel] - scaling[0, channel]) / scaling[1, channel]
        )
    for output in range(m):
        outputs[output] = (y[output] - scaling[0, p + output]) / scaling[1, p + output]
    for tap in range(taps.shape[1]):
        channel, lag = taps[0, tap], taps[1, tap]
        z[n + tap] = history[lag - 1, channel] if lag else inputs[channel]
    result = np.empty(n + m)
    _evaluate_network(network, z, np.empty(len(W1)), result)
    if advance:
        _advance_state(network, z, result, outputs)
        for channel in range(p):
            for lag in range(len(history) - 1, 0, -1):
                history[lag, channel] = history[lag - 1, channel]
            history[0, channel] = inputs[channel]
    for output in range(m):
        outputs[output] = (
            0.0 if np.isnan(y[output]) else (outputs[output] - result[n + output]) * scaling[1, p + output]
        )
    return outputs


@compile_step
def _differentiate_result(network: Network, z: Array, hidden: Array, S: Array, N: Array) -> None:
    """Write N (n + m, k), from S (n, k)."""
    width = len(z)
    unit_count = len(hidden)
    first_inner = network.M.size
    first_outer = first_inner + network.W1.size
    for row in range(len(N)):
        for index in range(N.shape[1]):
            N[row, index] = 0.0
        for state in range(len(S)):
            slope = network.M[row, state]
            for unit in range(unit_count):
                slope += network.W2[row, unit] * (1 - hidden[unit] ** 2) * network.W1[unit, state]
            for index in range(N.shape[1]):
                N[row, index] += slope * S[state, index]
        for column in range(width):
            N[row, row * width + column] += z[column]
        for unit in range(unit_count):
            N[row, first_outer + row * unit_count + unit] += hidden[unit]
            slope = network.W2[row, unit] * (1 - hidden[unit] ** 2)
            for column in range(width):
                N[row, first_inner + unit * width + column] += slope * z[column]


@compile_step
def _differentiate_state(network: Network, z: Array, result: Array, y: Array, N: Array, S: Array) -> None:
    """Write the next S. `z` holds the next state, which does not respond where it is at its limit."""
    n, m = network.K.shape
    first_gain = N.shape[1] - n * m
    for row in range(n):
        is_free = abs(z[row]) < network.state_limits[row]
        for index in range(N.shape[1]):
            S[row, index] = N[row, index] if is_free else 0.0
        for output in range(m):
            if is_free and not np.isnan(y[output]):
                S[row, first_gain + row * m + output] += y[output] - result[n + output]
                gain = network.K[row, output]
                for index in range(N.shape[1]):
                    S[row, index] -= gain * N[n + output, index]


@compile_kernel
def differentiate_predictions(
    network: Network, u: Array, y: Array, is_start: Mask, weights: Array, columns: Indices
) -> Array:
    """Return the Jacobian (T, m, len(columns)) of `weights * yhat`, for the weights numbered `columns`.

    `u`, `y` and `is_start` are as for `run_network`, and `weights` is (T, m).
    """
    n, m = network.K.shape
    weight_count = network.M.size + network.W1.size + network.W2.size + network.K.size
    jacobian = np.empty((len(y), m, len(columns)))
    S = np.zeros((n, weight_count))
    N = np.empty((n + m, weight_count))
    z = np.ones(network.M.shape[1])
    hidden = np.empty(len(network.W1))
    result = np.empty(n + m)
    for t in range(len(y)):
        if t == 0 or is_start[t]:
            z[:n] = 0.0
            S[:] = 0.0
        _load_inputs(z, u[t])
        _evaluate_network(network, z, hidden, result)
        _differentiate_result(network, z, hidden, S, N)
        for output in range(m):
            for index in range(len(columns)):
                jacobian[t, output, index] = weights[t, output] * N[n + output, columns[index]]
        _advance_state(network, z, result, y[t])
        _differentiate_state(network, z, result, y[t], N, S)
    return jacobian
