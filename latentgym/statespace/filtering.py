"""Batch filtering of one run, its likelihood, and the estimate of its initial state."""

from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import compute_observability, replace_zero_scales
from latentgym.core.recursion import iterate_chunks, propagate_state
from latentgym.core.validation import Array, Mask
from latentgym.statespace.square_root_filter import (
    ExcessCovariance,
    GainPlanner,
    Gains,
    apply_gains,
    make_excess_covariance,
)

PRIOR_SCALES = np.concatenate([[0.0], np.logspace(-4, 28, 65)])  # from "no information" to noise-free data


class Predictor(NamedTuple):
    """The steady filter x[t+1] = F x[t] + from_u u[t] + K y[t] + constant."""

    F: Array
    from_u: Array
    K: Array
    constant: Array


class FilterMatrices(NamedTuple):
    """A filter whose inputs are deviations from their offset."""

    system: Array  # [drift A B; y_offset C D]
    steady: Predictor
    planner: GainPlanner


class FilterResult(NamedTuple):
    states: Array  # (T, n): x[t|t-1]
    final_state: Array  # x[T|T-1]
    final_covariance: ExcessCovariance


def run_filter(matrices: FilterMatrices, start: Array, u: Array, input_std: Array, y: Array) -> FilterResult:
    """Filter imputed input deviations `u` (T, p), with errors `input_std`, and outputs `y` (T, m), which may be NaN."""
    state, excess, states = np.array(start), matrices.planner.start.copy(), np.empty((len(y), len(start)))
    has_gaps = bool(len(input_std) or np.isnan(y).any())
    for rows in iterate_chunks(len(y), len(matrices.system)):
        if has_gaps or not excess.is_zero:
            restarts = np.zeros(rows.stop - rows.start, dtype=bool)
            gains = matrices.planner.plan_gains(excess, y[rows], input_std[rows], restarts)
            varying = slice(rows.start, rows.start + int(np.flatnonzero(gains.indices).max(initial=-1)) + 1)
            regressors = run_planned_filter(matrices.system, gains, state, u[varying], y[varying])[0]
            states[varying] = regressors[:, 1 : 1 + len(state)]
            rows = slice(varying.stop, rows.stop)
        state = propagate_state(
            matrices.steady.F, compute_drive(matrices.steady, u[rows], y[rows], states[rows]), state
        )
    return FilterResult(states, state, excess)


def compute_drive(steady: Predictor, u: Array, y: Array, out: Array) -> Array:
    """Fill `out` (T, n) with what the samples add to the next state of the steady filter."""
    from_u, K, has_constant = (
        np.ascontiguousarray(steady.from_u.T),
        np.ascontiguousarray(steady.K.T),
        steady.constant.any(),
    )
    for rows in iterate_chunks(len(y), out.shape[1]):
        drive = np.dot(y[rows], K, out=out[rows])
        drive += np.dot(u[rows], from_u)
        if has_constant:
            drive += steady.constant
    return out


def run_planned_filter(
    system: Array, gains: Gains, state: Array, u: Array, y: Array, restarts: Mask | None = None
) -> tuple[Array, Array, Array]:
    """Return the regressors, innovations and residuals of `apply_gains`, advancing `state`."""
    regressors, innovations, residuals = np.empty((len(y), system.shape[1])), np.empty(y.shape), np.empty(y.shape)
    restarts = np.zeros(len(y), dtype=bool) if restarts is None else restarts
    y = np.require(y, requirements=("C", "W"))  # any other array type would compile the kernel again
    apply_gains(system, gains.matrices, gains.indices, restarts, state, u, y, regressors, innovations, residuals)
    return regressors, innovations, residuals


def compute_log_likelihood(matrices: FilterMatrices, start: Array, u: Array, input_std: Array, y: Array) -> float:
    """Return the log density of `y` by the prediction-error decomposition. The arguments are those of `run_filter`."""
    n, m = len(start), y.shape[1]
    state = np.array(start)
    excess = matrices.planner.start.copy()
    deviance = 0.0
    for rows in iterate_chunks(len(y), len(matrices.system)):
        restarts = np.zeros(rows.stop - rows.start, dtype=bool)
        gains = matrices.planner.plan_gains(excess, y[rows], input_std[rows], restarts)
        residuals = run_planned_filter(matrices.system, gains, state, u[rows], y[rows])[2]
        # A missing or redundant output has no row in the whitening matrix, and adds no dimension to the density.
        ranks = gains.matrices[:, n : n + m].any(axis=2).sum(axis=1)
        normalizers = gains.log_dets + ranks * np.log(2 * np.pi)
        deviance += normalizers[gains.indices].sum() + np.vdot(residuals, residuals)
    return -0.5 * float(deviance) if np.isfinite(deviance) else -np.inf


def estimate_initial_state(
    matrices: FilterMatrices, mean: Array, u: Array, input_std: Array, y: Array, horizon: int
) -> Array:
    """Return the posterior mean (n,) of x[0] given the first outputs `y` (k, m).

    The prior has the shape of the filter's initial covariance. Without one, it weights each direction by its
    output energy over `horizon` samples. Its size maximises the marginal likelihood, so directions that `y`
    does not determine stay at `mean`.
    """
    n, system, planner = len(mean), matrices.system, matrices.planner
    prior = planner.start.factors[0, : planner.start.counts[0]]
    has_prior = len(prior) > 0
    if not has_prior:
        with np.errstate(over="ignore", invalid="ignore"):
            response = compute_observability(system[:n, 1 : 1 + n], system[n:, 1 : 1 + n], horizon).reshape(-1, n)
        response = response[np.abs(response).max(axis=1) < 1e100]
        scale = replace_zero_scales(np.linalg.norm(response, axis=0))
        _, energies, directions = np.linalg.svd(response / scale, full_matrices=False)
        prior = (directions / scale / energies.clip(1e-150)[:, None])[energies > 1e-13 * energies[0]]
    count = int(np.sum(~np.isnan(y)))
    if not count or not len(prior):
        return mean
    gains = planner.plan_gains(make_excess_covariance(prior[:0]), y, input_std, np.zeros(len(y), dtype=bool))
    residuals = run_planned_filter(system, gains, np.array(mean), u, y)[2].ravel()
    homogeneous = system * (np.arange(system.shape[1]) > 0)
    effects = np.array([run_planned_filter(homogeneous, gains, row.copy(), 0 * u, 0 * y)[2].ravel() for row in prior])
    left, singular_values, right = np.linalg.svd(effects, full_matrices=False)
    projections = right @ residuals
    variances = 1 + PRIOR_SCALES[:, None] * (singular_values / singular_values[0].clip(1e-150)) ** 2
    squares = np.sum((residuals - projections @ right) ** 2) + np.sum(projections**2 / variances, axis=1)
    # With enough samples, `y` also determines its own noise level. The last term is AIC's, for the fitted size.
    misfit = count * np.log(squares.clip(1e-300)) if count > 2 * len(prior) else squares
    if has_prior:  # outputs that the model cannot follow must not buy a state far outside the filter's own prior
        prior_variances = PRIOR_SCALES * (np.maximum(squares / count, 1.0) if count > 2 * len(prior) else 1.0)
        misfit[prior_variances > singular_values[0] ** 2] = np.inf
    best = variances[np.argmin(misfit + np.log(variances).sum(axis=1) + 2 * (PRIOR_SCALES > 0))]
    estimate: Array = mean - (left @ (projections * (1 - 1 / best) / singular_values.clip(1e-150))) @ prior
    return estimate
