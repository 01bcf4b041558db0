"""The filter of one run, and its likelihood.

```text
e[t]   = y[t] - (y_offset + C x[t] + D u[t])         0 where y[t] is missing
x[t+1] = drift + A x[t] + B u[t] + K[t] e[t]         K[t] comes from `GainPlanner`
```

Where `K[t]` is the steady K, the same update is the linear recursion of `Predictor`, which is faster.
"""

from typing import NamedTuple

import numpy as np

from latentgym.core.recursion import iterate_chunks, propagate_state
from latentgym.core.runtime import compile_kernel, compile_step
from latentgym.core.validation import Array, Indices, Mask
from latentgym.statespace.square_root_filter import ExcessCovariance, GainPlanner, Gains


class Predictor(NamedTuple):
    """The steady filter `x[t+1] = F x[t] + from_u u[t] + K y[t] + constant`.

    Attributes:
        F: (n, n), which is A - K C.
        from_u: (n, p), which is B - K D.
        K: (n, m).
        constant: (n,).
    """

    F: Array
    from_u: Array
    K: Array
    constant: Array


class FilterMatrices(NamedTuple):
    """A filter whose inputs are deviations from their offset.

    Attributes:
        system: `[drift A B; y_offset C D]`, (n + m, 1 + n + p).
        steady: the filter at its steady gain.
        planner: gives the gains after the start and after a gap.
    """

    system: Array
    steady: Predictor
    planner: GainPlanner


class FilterResult(NamedTuple):
    """The filter's states over one run.

    Attributes:
        states: `x[t|t-1]`, (T, n).
        final_state: `x[T|T-1]`, (n,).
        final_covariance: the excess covariance of `final_state`.
    """

    states: Array
    final_state: Array
    final_covariance: ExcessCovariance


class FilterSignals(NamedTuple):
    """What the filter computes at each sample.

    Attributes:
        regressors: `(1, x[t|t-1], u[t])`, (T, 1 + n + p).
        innovations: (T, m), which are 0 where the output is missing.
        residuals: (T, m) the whitened innovations.
    """

    regressors: Array
    innovations: Array
    residuals: Array


def run_filter(matrices: FilterMatrices, start: Array, u: Array, input_std: Array, y: Array) -> FilterResult:
    """Filter one run: with planned gains where they vary, and by the steady recursion after that.

    Args:
        matrices: the filter.
        start: (n,) the mean of the first state.
        u: (T, p) the imputed input deviations.
        input_std: (T, p) their errors; no rows if all are known.
        y: (T, m) the outputs, with NaN where missing.
    """
    system, steady, planner = matrices
    n = len(start)
    state = np.array(start)
    excess = planner.start.copy()
    states = np.empty((len(y), n))
    has_gaps = bool(len(input_std) or np.isnan(y).any())
    for rows in iterate_chunks(len(y), len(system)):
        steady_rows = rows
        if has_gaps or not excess.is_zero:
            gains = planner.plan_gains(excess, y[rows], input_std[rows])
            varying_rows = slice(rows.start, rows.start + gains.count_varying_rows())
            signals = run_planned_filter(system, gains, state, u[varying_rows], y[varying_rows])
            states[varying_rows] = signals.regressors[:, 1 : 1 + n]
            steady_rows = slice(varying_rows.stop, rows.stop)
        drive = compute_drive(steady, u[steady_rows], y[steady_rows], out=states[steady_rows])
        state = propagate_state(steady.F, drive, state)
    return FilterResult(states, state, excess)


def compute_drive(steady: Predictor, u: Array, y: Array, *, out: Array) -> Array:
    """Fill `out` (T, n) with `from_u u[t] + K y[t] + constant`, and return it."""
    from_u = np.ascontiguousarray(steady.from_u.T)
    from_y = np.ascontiguousarray(steady.K.T)
    has_constant = steady.constant.any()
    for rows in iterate_chunks(len(y), out.shape[1]):
        drive = np.dot(y[rows], from_y, out=out[rows])
        drive += np.dot(u[rows], from_u)
        if has_constant:
            drive += steady.constant
    return out


def compute_log_likelihood(matrices: FilterMatrices, start: Array, u: Array, input_std: Array, y: Array) -> float:
    """Return the log density of `y` by the prediction-error decomposition. The arguments are those of `run_filter`."""
    n = len(start)
    m = y.shape[1]
    state = np.array(start)
    excess = matrices.planner.start.copy()
    deviance = 0.0
    for rows in iterate_chunks(len(y), len(matrices.system)):
        gains = matrices.planner.plan_gains(excess, y[rows], input_std[rows])
        residuals = run_planned_filter(matrices.system, gains, state, u[rows], y[rows]).residuals
        # A missing or redundant output has no row in the whitening matrix, and adds no dimension to the density.
        ranks = gains.matrices[:, n : n + m].any(axis=2).sum(axis=1)
        normalizers = gains.log_dets + ranks * np.log(2 * np.pi)
        deviance += normalizers[gains.indices].sum() + np.vdot(residuals, residuals)
    return -0.5 * float(deviance) if np.isfinite(deviance) else -np.inf


def run_planned_filter(
    system: Array, gains: Gains, state: Array, u: Array, y: Array, restarts: Mask | None = None
) -> FilterSignals:
    """Run the filter under planned gains.

    Args:
        system: `[drift A B; y_offset C D]`.
        gains: planned for the gaps of `y`.
        state: (n,) the first state. It is advanced in place, past the last sample.
        u: (T, p) the input deviations.
        y: (T, m) the outputs, with NaN where missing.
        restarts: (T,) where the state is reset to 0; by default, nowhere.
    """
    signals = FilterSignals(np.empty((len(y), system.shape[1])), np.empty(y.shape), np.empty(y.shape))
    if restarts is None:
        restarts = np.zeros(len(y), dtype=bool)
    y = np.require(y, requirements=("C", "W"))  # any other array type would compile the kernel again
    _apply_gains(system, gains.matrices, gains.indices, restarts, state, u, y, *signals)
    return signals


@compile_kernel
def _apply_gains(
    system: Array,
    matrices: Array,
    indices: Indices,
    restarts: Mask,
    state: Array,
    u: Array,
    y: Array,
    regressors: Array,
    innovations: Array,
    residuals: Array,
) -> None:
    """Fill the arrays of `FilterSignals` by the module's equations, and advance `state`."""
    n = len(state)
    m = y.shape[1]
    prediction = np.empty(n + m)  # of (x[t+1], y[t])
    update = np.empty(n + m)  # the correction of x[t+1], then the residuals
    for t in range(len(y)):
        regressors[t, 0] = 1.0
        for i in range(n):
            regressors[t, 1 + i] = 0.0 if restarts[t] else state[i]
        for i in range(u.shape[1]):
            regressors[t, 1 + n + i] = u[t, i]
        for row in range(0, n + m, 4):
            _multiply_four_rows(system, row, regressors[t], prediction)

        for i in range(m):
            innovations[t, i] = 0.0 if np.isnan(y[t, i]) else y[t, i] - prediction[n + i]
        for row in range(0, n + m, 4):
            _multiply_four_rows(matrices[indices[t]], row, innovations[t], update)

        for i in range(n):
            state[i] = prediction[i] + update[i]
        for i in range(m):
            residuals[t, i] = update[n + i]


@compile_step
def _multiply_four_rows(matrix: Array, row0: int, vector: Array, out: Array) -> None:
    """Set four entries of `out`, from `row0` on, to those of `matrix @ vector`.

    The four rows share each load of `vector`. Past the end of `out`, its last row repeats.
    """
    last_row = len(out) - 1
    row1 = min(row0 + 1, last_row)
    row2 = min(row0 + 2, last_row)
    row3 = min(row0 + 3, last_row)
    sum0 = sum1 = sum2 = sum3 = 0.0
    for j in range(len(vector)):
        value = vector[j]
        sum0 += matrix[row0, j] * value
        sum1 += matrix[row1, j] * value
        sum2 += matrix[row2, j] * value
        sum3 += matrix[row3, j] * value
    out[row0] = sum0
    out[row1] = sum1
    out[row2] = sum2
    out[row3] = sum3
