"""The compiled backward pass of the smoother (Durbin and Koopman 2012, section 4.4).

The adjoint r of a state, with covariance N, turns its prediction into the smoothed value. With the filter's gain K,
whitening matrix W and whitened innovation z at one sample, one step back is:

```text
q = [r; W'z - K'r]       Q = [I -K]' N [I -K] + diag(0, W'W)        the joint adjoint, of (x[t+1], y[t])
r = [A; C]' q            N = [A; C]' Q [A; C]                       the adjoint of x[t]
```

A quantity whose covariance with the adjoint's variable is c gains c'r in its mean, and loses c'N c of its variance.
"""

import numpy as np

from latentgym.core.runtime import compile_kernel, compile_step
from latentgym.core.validation import Array, Indices, Mask

STEADY_TOLERANCE = 1e-12  # of the adjoint's covariance, whose recursion is skipped once it is steady


@compile_kernel
def propagate_adjoint(
    from_state: Array,
    from_input: Array,
    noise_cov: Array,
    error_cov: Array,
    gains: Array,
    excess: Array,
    indices: Indices,
    residuals: Array,
    input_std: Array,
    missing: Mask,
    adjoint: Array,
    adjoint_cov: Array,
    y: Array,
    y_std: Array,
    x: Array,
    x_std: Array,
) -> None:
    """Turn the predictions `y` and `x` into smoothed values, last row first.

    Args:
        from_state: `[A; C]`, (n + m, n).
        from_input: `[B; D]`, (n + m, p).
        noise_cov: (n + m, n + m) the covariance of (K e, e) in the steady filter.
        error_cov: (n, n) the steady covariance of the predicted state; (0, 0) to leave the states out.
        gains: `Gains.matrices`.
        excess: `Gains.covariances`.
        indices: `Gains.indices`.
        residuals: (T, m) the whitened innovations.
        input_std: (T, p) the error of each imputed input, or no rows.
        missing: (T, m) whether each output is missing.
        adjoint: (n,) r after the last row, replaced by r of the first.
        adjoint_cov: (n, n) N, likewise.
        y: (T, m) the predicted outputs, corrected in place where they are missing.
        y_std: (T, m) receives the standard deviations of those.
        x: (T, n) the predicted states, corrected in place.
        x_std: (T, n) receives their standard deviations.
    """
    size, n = from_state.shape
    has_states = len(error_cov) > 0
    joint = np.empty(size)
    joint_cov = np.empty((size, size))
    earlier_cov = np.empty((n, n))
    state_cov = np.empty((n, n))
    state_std = np.empty(n)
    cross_cov = np.empty(size)
    correction = np.zeros((n, size))
    work = np.empty((size, size))
    is_steady = False
    for t in range(len(indices) - 1, -1, -1):
        entry = indices[t]
        _compute_joint_adjoint(gains[entry], residuals[t], adjoint, joint)
        _multiply_transposed(from_state, joint, adjoint)
        if entry != 0 or not is_steady:
            _compute_joint_covariance(gains[entry], adjoint_cov, correction, work, joint_cov)
            _transform_covariance(from_state, joint_cov, work, earlier_cov)
            has_converged = _replace_covariance(adjoint_cov, earlier_cov)
            is_steady = has_converged and entry == 0
            if has_states:
                _compute_state_std(error_cov, excess[entry], adjoint_cov, state_cov, state_std)
        if has_states:
            _correct_state(state_cov, state_std, adjoint, x[t], x_std[t])
        for output in range(size - n):
            if missing[t, output]:
                column = n + output
                _compute_cross_covariance(from_state, noise_cov, excess[entry], column, cross_cov)
                if len(input_std):
                    _add_input_errors(from_input, input_std[t], column, cross_cov)
                change, y_std[t, output] = _smooth_output(cross_cov, column, joint, joint_cov)
                y[t, output] += change


@compile_step
def _compute_joint_adjoint(gain: Array, residual: Array, adjoint: Array, joint: Array) -> None:
    """Set `joint` (n + m,) to `q = [r; W'z - K'r]`, where `gain` is `[K; W]`."""
    n = len(adjoint)
    m = len(residual)
    for i in range(n):
        joint[i] = adjoint[i]
    for j in range(m):
        total = 0.0
        for i in range(m):
            total += gain[n + i, j] * residual[i]
        for i in range(n):
            total -= gain[i, j] * adjoint[i]
        joint[n + j] = total


@compile_step
def _multiply_transposed(matrix: Array, vector: Array, out: Array) -> None:
    """Set `out` to `matrix.T @ vector`."""
    for i in range(len(out)):
        total = 0.0
        for j in range(len(vector)):
            total += matrix[j, i] * vector[j]
        out[i] = total


@compile_step
def _compute_joint_covariance(gain: Array, adjoint_cov: Array, correction: Array, work: Array, out: Array) -> None:
    """Set `out` to `Q = [I -K]' N [I -K] + diag(0, W'W)`. `correction` starts as zeros, and receives `[I -K]`."""
    n = len(adjoint_cov)
    m = gain.shape[1]
    for i in range(n):
        correction[i, i] = 1.0
        for j in range(m):
            correction[i, n + j] = -gain[i, j]
    _transform_covariance(correction, adjoint_cov, work, out)
    for i in range(m):
        for j in range(m):
            for k in range(m):
                out[n + i, n + j] += gain[n + k, i] * gain[n + k, j]


@compile_step
def _transform_covariance(outer: Array, inner: Array, work: Array, out: Array) -> None:
    """Set `out` to `outer.T @ inner @ outer`. At these sizes a BLAS call costs more than the products."""
    row_count, column_count = outer.shape
    for i in range(row_count):
        for j in range(column_count):
            work[i, j] = 0.0
        for k in range(row_count):
            for j in range(column_count):
                work[i, j] += inner[i, k] * outer[k, j]
    for i in range(column_count):
        for j in range(column_count):
            out[i, j] = 0.0
        for k in range(row_count):
            for j in range(column_count):
                out[i, j] += outer[k, i] * work[k, j]


@compile_step
def _replace_covariance(covariance: Array, replacement: Array) -> bool:
    """Copy `replacement` into `covariance`, and return whether no variance changed beyond `STEADY_TOLERANCE`."""
    has_converged = True
    for i in range(len(covariance)):
        has_converged &= abs(replacement[i, i] - covariance[i, i]) <= STEADY_TOLERANCE * replacement[i, i]
        for j in range(len(covariance)):
            covariance[i, j] = replacement[i, j]
    return has_converged


@compile_step
def _compute_state_std(error_cov: Array, excess: Array, adjoint_cov: Array, state_cov: Array, state_std: Array) -> None:
    """Set `state_cov` to the predicted state's covariance P, and `state_std` to the root of diag(P - P N P)."""
    n = len(state_cov)
    for i in range(n):
        for j in range(n):
            state_cov[i, j] = error_cov[i, j] + excess[i, j]
    for i in range(n):
        variance = state_cov[i, i]
        for j in range(n):
            total = 0.0
            for k in range(n):
                total += adjoint_cov[j, k] * state_cov[i, k]
            variance -= state_cov[i, j] * total
        state_std[i] = np.sqrt(max(variance, 0.0))


@compile_step
def _correct_state(state_cov: Array, state_std: Array, adjoint: Array, x: Array, x_std: Array) -> None:
    """Add P r to the state `x` (n,), and copy `state_std` into `x_std`."""
    for i in range(len(x)):
        x_std[i] = state_std[i]
        for j in range(len(x)):
            x[i] += state_cov[i, j] * adjoint[j]


@compile_step
def _compute_cross_covariance(from_state: Array, noise_cov: Array, excess: Array, column: int, out: Array) -> None:
    """Set `out` (n + m,) to one column of the covariance of `(x[t+1], y[t])` before the measurement."""
    size, n = from_state.shape
    for i in range(size):
        total = noise_cov[i, column]
        for j in range(n):
            for k in range(n):
                total += from_state[i, j] * excess[j, k] * from_state[column, k]
        out[i] = total


@compile_step
def _add_input_errors(from_input: Array, input_std: Array, column: int, cross_cov: Array) -> None:
    """Add one column of `[B; D] diag(input_std)^2 [B; D]'` to `cross_cov`."""
    for i in range(len(cross_cov)):
        for j in range(len(input_std)):
            cross_cov[i] += from_input[i, j] * input_std[j] ** 2 * from_input[column, j]


@compile_step
def _smooth_output(cross_cov: Array, column: int, joint: Array, joint_cov: Array) -> tuple[float, float]:
    """Return the change c'q of a missing output and its standard deviation, for c = `cross_cov`."""
    change = 0.0
    variance = cross_cov[column]
    for i in range(len(joint)):
        change += cross_cov[i] * joint[i]
        for j in range(len(joint)):
            variance -= cross_cov[i] * joint_cov[i, j] * cross_cov[j]
    return change, np.sqrt(max(variance, 0.0))
