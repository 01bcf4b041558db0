"""The fixed-interval smoother, by the adjoint recursion (Durbin and Koopman 2012, section 4.4)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import compute_observability, compute_signed_factors, compute_spectral_radius
from latentgym.core.recursion import iterate_chunks
from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory
from latentgym.statespace.filtering import run_planned_filter
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.smoothing_kernel import propagate_adjoint
from latentgym.statespace.uncertainty import Estimate

# Of the prior's variance in an output to its innovation's. The rounding error grows as the square of this ratio.
MAX_PRIOR_RATIO = 1e5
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
    _add_prior_remainder(result, narrow, (1 - narrow_share) * model.initial_excess_cov, data, error_cov)
    return result


def _add_prior_remainder(
    result: _Smoothed, narrow: InnovationModel, remainder: Array, data: Trajectory, error_cov: Array
) -> None:
    """Update `result`, which `narrow` gave, in place for a prior covariance that is larger by `remainder` (n, n)."""
    # The remainder is L' S L for signs S, as an excess may be negative. Its posterior is L' (S + L N L')^-1 L.
    positive, negative = compute_signed_factors(remainder)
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
    """Filter forward in chunks, then correct each chunk backward. An empty `error_cov` leaves the states out."""
    u, y = model.select_signals(data)
    u, input_std = model.prepare_inputs(u)
    system, _, planner = model.filter_matrices
    core = model.core
    n = core.order
    state_count = len(error_cov)
    outputs = Estimate(np.empty(y.shape), np.zeros(y.shape))
    states = Estimate(np.empty((len(y), state_count)), np.empty((len(y), state_count)))

    state = np.array(model.initial_mean)
    excess = planner.start.copy()
    chunks = []
    for rows in iterate_chunks(len(y), len(system)):
        gains = planner.plan_gains(excess, y[rows], input_std[rows], covariances=True)
        regressors, _, residuals = run_planned_filter(system, gains, state, u[rows], y[rows])
        outputs.mean[rows] = regressors @ system[n:].T
        states.mean[rows] = regressors[:, 1 : 1 + state_count]
        # The copies release the unused entries of the tables.
        chunks.append((rows, gains.matrices.copy(), gains.covariances.copy(), gains.indices, residuals))

    noise = np.vstack([core.K @ core.noise_root, core.noise_root])
    from_state = np.ascontiguousarray(system[:, 1 : 1 + n])
    from_input = np.ascontiguousarray(system[:, 1 + n :])
    adjoint = np.zeros(n)
    adjoint_cov = np.zeros((n, n))
    for rows, matrices, covariances, indices, residuals in reversed(chunks):
        propagate_adjoint(
            from_state=from_state,
            from_input=from_input,
            noise_cov=noise @ noise.T,
            error_cov=error_cov,
            gains=matrices,
            excess=covariances,
            indices=indices,
            residuals=residuals,
            input_std=input_std[rows],
            missing=np.isnan(y[rows]),
            adjoint=adjoint,
            adjoint_cov=adjoint_cov,
            y=outputs.mean[rows],
            y_std=outputs.std[rows],
            x=states.mean[rows],
            x_std=states.std[rows],
        )
    filled_outputs = np.where(np.isnan(y), outputs.mean, y)
    return _Smoothed(Estimate(filled_outputs, outputs.std), states, adjoint, adjoint_cov)
