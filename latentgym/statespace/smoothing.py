"""The fixed-interval smoother, by the adjoint recursion (Durbin and Koopman 2012, section 4.4)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import compute_observability, compute_signed_factors, compute_spectral_radius
from latentgym.core.recursion import iterate_chunks
from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Indices, Mask
from latentgym.data.trajectory import Trajectory
from latentgym.statespace.filtering import run_planned_filter
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.uncertainty import Estimate

STEADY_TOLERANCE = 1e-12  # of the adjoint's covariance, whose recursion is skipped once it is steady
MAX_PRIOR_RATIO = (
    1e5  # of the prior's variance in an output, to its innovation's; the rounding error grows as its square
)
FORGETTING_TIME_CONSTANTS = 40.0


class _Smoothed(NamedTuple):
    """The outputs (T, m) and the states (T, n), with the adjoint of x[0] and its covariance."""

    outputs: Estimate
    states: Estimate
    adjoint: Array
    adjoint_cov: Array


def smooth_outputs(model: InnovationModel, data: Trajectory) -> Estimate:
    """Return the outputs (T, m) with each gap filled from all samples. A measured value has deviation 0."""
    y = model.select_signals(data)[1]
    if not np.isnan(y).any():
        return Estimate(y.copy(), np.zeros(y.shape))
    return _smooth_under_any_prior(model, data, np.zeros((0, 0))).outputs


def smooth_states(model: InnovationModel, error_cov: Array, data: Trajectory) -> Estimate:
    """Return x[t|T] (T, n), for a model whose predicted state has the steady covariance `error_cov`."""
    return _smooth_under_any_prior(model, data, np.array(error_cov)).states


def _smooth_under_any_prior(model: InnovationModel, data: Trajectory, error_cov: Array) -> _Smoothed:
    """Run the recursion under a narrow part of the prior, and add the posterior of the remainder (de Jong, 1991).

    The recursion subtracts from the prior covariance, which would cancel all digits of a wide one.
    """
    narrow_share = _compute_narrow_share(model)
    if model.initial_excess_cov is None or narrow_share == 1:
        return _run_smoother(model, data, error_cov)
    narrow = replace(model, initial_excess_cov=narrow_share * model.initial_excess_cov)
    result = _run_smoother(narrow, data, error_cov)

    # The remainder is L' S L for signs S, as an excess may be negative. Its posterior is L' (S + L N L')^-1 L.
    positive, negative = compute_signed_factors((1 - narrow_share) * model.initial_excess_cov)
    factor = np.vstack([positive, negative])
    signs = np.repeat([1.0, -1.0], [len(positive), len(negative)])
    precisions, axes = np.linalg.eigh(np.diag(signs) + factor @ result.adjoint_cov @ factor.T)

    # The smoother is linear, so on zero signals it gives its response to an initial state.
    head = data[: _count_remembered_rows(narrow, data)]
    zero_data = replace(head, u=0 * head.u, y=0 * head.y)
    centered = replace(narrow, u_offset=0.0, y_offset=0.0, drift=0.0)  # type: ignore[arg-type]
    estimates = result.outputs, result.states
    variances = [each.std[: len(head)] ** 2 for each in estimates]
    for direction, precision in zip(axes.T @ factor, precisions, strict=True):
        response = _run_smoother(replace(centered, initial_mean=direction), zero_data, error_cov)
        for estimate, variance, change in zip(estimates, variances, (response.outputs, response.states), strict=True):
            estimate.mean[: len(head)] += change.mean * (direction @ result.adjoint) / precision
            variance += change.mean**2 / precision
    for estimate, variance in zip(estimates, variances, strict=True):
        estimate.std[: len(head)] = np.sqrt(variance.clip(0))
    return result


def _compute_narrow_share(model: InnovationModel) -> float:
    """Return the largest share of `initial_excess_cov`, at most 1, that keeps it within `MAX_PRIOR_RATIO`."""
    if model.initial_excess_cov is None:
        return 1.0
    noise_variances = model.innovation_cov.diagonal()
    responses = compute_observability(model.core.A, model.core.C, model.core.order)
    variances = np.vecdot(responses @ model.initial_excess_cov, responses)
    ratios = variances / np.where(noise_variances > 0, noise_variances, np.inf)
    return MAX_PRIOR_RATIO / max(float(ratios.max()), MAX_PRIOR_RATIO)


def _count_remembered_rows(model: InnovationModel, data: Trajectory) -> int:
    """Return the number of rows after which the filter has forgotten its initial state."""
    core = model.core
    radius = np.clip(compute_spectral_radius(core.A - core.K @ core.C), 0.1, 1 - 1e-12)
    required_count = core.order - FORGETTING_TIME_CONSTANTS / np.log(radius)
    complete_counts = np.cumsum(~np.isnan(data.y).any(axis=1))
    return int(np.searchsorted(complete_counts, required_count)) + 1


def _run_smoother(model: InnovationModel, data: Trajectory, error_cov: Array) -> _Smoothed:
    (u, y), core, (system, _, planner) = model.select_signals(data), model.core, model.filter_matrices
    u, input_std = model.prepare_inputs(u)
    n, m, state, excess, passes = core.order, len(core.C), np.array(model.initial_mean), planner.start.copy(), []
    outputs = Estimate(np.empty(y.shape), np.zeros(y.shape))
    states = Estimate(np.empty((len(y), len(error_cov))), np.empty((len(y), len(error_cov))))
    for rows in iterate_chunks(len(y), n + m):
        part, restarts = np.array(y[rows]), np.zeros(rows.stop - rows.start, dtype=bool)
        gains = planner.plan_gains(excess, part, input_std[rows], restarts, covariances=True)
        regressors, _, residuals = run_planned_filter(system, gains, state, u[rows], part)
        outputs.mean[rows], states.mean[rows] = regressors @ system[n:].T, regressors[:, 1 : 1 + len(error_cov)]
        passes.append((rows, gains.matrices.copy(), gains.covariances.copy(), gains.indices, residuals))
    noise = np.vstack([core.K @ core.noise_root, core.noise_root])
    from_state, from_input = np.ascontiguousarray(system[:, 1 : 1 + n]), np.ascontiguousarray(system[:, 1 + n :])
    adjoint, adjoint_cov = np.zeros(n), np.zeros((n, n))
    for rows, matrices, covariances, indices, residuals in reversed(passes):
        _propagate_adjoint(
            from_state, from_input, noise @ noise.T, error_cov, matrices, covariances, indices, residuals,
            input_std[rows], np.isnan(y[rows]), adjoint, adjoint_cov,
            outputs.mean[rows], outputs.std[rows], states.mean[rows], states.std[rows],
        )  # fmt: skip
    return _Smoothed(Estimate(np.where(np.isnan(y), outputs.mean, y), outputs.std), states, adjoint, adjoint_cov)


@compile_kernel
def _transform(outer: Array, inner: Array, work: Array, result: Array) -> None:
    """Set `result` to outer' inner outer. At these sizes a BLAS call costs more than the products."""
    rows, columns = outer.shape
    for i in range(rows):
        for j in range(columns):
            work[i, j] = 0.0
        for k in range(rows):
            for j in range(columns):
                work[i, j] += inner[i, k] * outer[k, j]
    for i in range(columns):
        for j in range(columns):
            result[i, j] = 0.0
        for k in range(rows):
            for j in range(columns):
                result[i, j] += outer[k, i] * work[k, j]


@compile_kernel
def _propagate_adjoint(
    from_state: Array, from_input: Array, noise_cov: Array, error_cov: Array, gains: Array, excess: Array,
    indices: Indices, residuals: Array, input_std: Array, missing: Mask, adjoint: Array, adjoint_cov: Array,
    y: Array, y_std: Array, x: Array, x_std: Array,
) -> None:  # fmt: skip
    """Correct the predictions `y` and `x`, last row first. `joint` is the adjoint of (x[t+1], y[t])."""
    size, n = from_state.shape
    m, is_steady = size - n, False
    joint, joint_cov, work = np.empty(size), np.empty((size, size)), np.empty((size, size))
    correction, previous, covariance = np.zeros((n, size)), np.empty((n, n)), np.empty((n, n))
    column, deviations = np.empty(size), np.empty(n)
    for t in range(len(indices) - 1, -1, -1):
        entry = indices[t]
        for i in range(n):
            joint[i] = adjoint[i]
        for j in range(m):
            total = 0.0
            for i in range(m):
                total += gains[entry, n + i, j] * residuals[t, i]
            for i in range(n):
                total -= gains[entry, i, j] * adjoint[i]
            joint[n + j] = total
        for i in range(n):
            total = 0.0
            for j in range(size):
                total += from_state[j, i] * joint[j]
            adjoint[i] = total
        if entry or not is_steady:
            for i in range(n):
                correction[i, i] = 1.0
                for j in range(m):
                    correction[i, n + j] = -gains[entry, i, j]
            _transform(correction, adjoint_cov, work, joint_cov)
            for i in range(m):
                for j in range(m):
                    for k in range(m):
                        joint_cov[n + i, n + j] += gains[entry, n + k, i] * gains[entry, n + k, j]
            _transform(from_state, joint_cov, work, previous)
            is_steady = not entry
            for i in range(n):
                is_steady &= abs(previous[i, i] - adjoint_cov[i, i]) <= STEADY_TOLERANCE * previous[i, i]
                for j in range(n):
                    adjoint_cov[i, j] = previous[i, j]
            if len(error_cov):
                for i in range(n):
                    for j in range(n):
                        covariance[i, j] = error_cov[i, j] + excess[entry, i, j]
                _transform(covariance, adjoint_cov, work, previous)
                for i in range(n):
                    deviations[i] = np.sqrt(max(covariance[i, i] - previous[i, i], 0.0))
        for i in range(len(error_cov)):
            x_std[t, i] = deviations[i]
            for j in range(n):
                x[t, i] += covariance[i, j] * adjoint[j]
        for channel in range(n, size):
            if not missing[t, channel - n]:
                continue
            for i in range(size):  # the covariance of (x[t+1], y[t]) with this output, before the measurement
                total = noise_cov[i, channel]
                for j in range(n):
                    for k in range(n):
                        total += from_state[i, j] * excess[entry, j, k] * from_state[channel, k]
                for j in range(from_input.shape[1] if len(input_std) else 0):
                    total += from_input[i, j] * input_std[t, j] ** 2 * from_input[channel, j]
                column[i] = total
            variance = column[channel]
            for i in range(size):
                y[t, channel - n] += column[i] * joint[i]
                for j in range(size):
                    variance -= column[i] * joint_cov[i, j] * column[j]
            y_std[t, channel - n] = np.sqrt(max(variance, 0.0))
