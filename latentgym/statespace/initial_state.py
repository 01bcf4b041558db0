"""The estimate of a run's initial state from its first outputs, by empirical Bayes."""

import numpy as np

from latentgym.core.linalg import compute_observability, replace_zero_scales
from latentgym.core.validation import Array
from latentgym.statespace.filtering import FilterMatrices, run_planned_filter
from latentgym.statespace.square_root_filter import make_excess_covariance

PRIOR_SCALES = np.concatenate([[0.0], np.logspace(-4, 28, 65)])  # from "no information" to noise-free data
MAX_PRIOR_HORIZON = 2000  # samples over which the output energy of an initial state is measured
SCALE_PENALTY = 2.0  # AIC's, for the fitted size of the prior


def estimate_initial_state(matrices: FilterMatrices, mean: Array, u: Array, input_std: Array, y: Array) -> Array:
    """Return the posterior mean (n,) of `x[0]` given the first outputs.

    The prior has the shape of the filter's initial covariance. Without one, it weights each direction by its
    output energy over the run. Its size maximises the marginal likelihood, so directions that `y` does not
    determine stay at `mean`.

    Args:
        matrices: the filter.
        mean: (n,) the prior mean.
        u: (T, p) the imputed input deviations of the whole run.
        input_std: (T, p) their errors; no rows if all are known.
        y: (k, m) the first outputs, with k at most T.
    """
    system, _, planner = matrices
    prior = planner.start.positive_factor
    has_prior = len(prior) > 0
    if not has_prior:
        prior = _make_energy_prior(system, len(mean), min(len(u), MAX_PRIOR_HORIZON))
    sample_count = int(np.sum(~np.isnan(y)))
    if not sample_count or not len(prior):
        return mean

    # The residuals are affine in x[0]: those from `mean`, plus the effect of each row of `prior` on zero signals.
    u = u[: len(y)]
    gains = planner.plan_gains(make_excess_covariance(prior[:0]), y, input_std[: len(y)])
    residuals = run_planned_filter(system, gains, np.array(mean), u, y).residuals.ravel()
    homogeneous = system.copy()
    homogeneous[:, 0] = 0.0
    zero_u = np.zeros(u.shape)
    zero_y = np.where(np.isnan(y), np.nan, 0.0)
    effects = [run_planned_filter(homogeneous, gains, row.copy(), zero_u, zero_y).residuals.ravel() for row in prior]

    left, singular_values, right = np.linalg.svd(np.array(effects), full_matrices=False)
    projections = right @ residuals
    variances = _choose_projection_variances(
        projections,
        singular_values,
        unexplained_squares=np.sum((residuals - projections @ right) ** 2),
        sample_count=sample_count,
        is_noise_fitted=sample_count > 2 * len(prior),
        is_scale_bounded=has_prior,
    )
    shrunk_projections = projections * (1 - 1 / variances)
    coefficients = left @ (shrunk_projections / singular_values.clip(1e-150))
    estimate: Array = mean - coefficients @ prior
    return estimate


def _make_energy_prior(system: Array, n: int, horizon: int) -> Array:
    """Return states (rank, n) whose free responses over `horizon` samples are orthonormal."""
    A = system[:n, 1 : 1 + n]
    C = system[n:, 1 : 1 + n]
    with np.errstate(over="ignore", invalid="ignore"):
        response = compute_observability(A, C, horizon).reshape(-1, n)
    response = response[np.abs(response).max(axis=1) < 1e100]
    scale = replace_zero_scales(np.linalg.norm(response, axis=0))
    _, energies, directions = np.linalg.svd(response / scale, full_matrices=False)
    states = directions / scale / energies.clip(1e-150)[:, None]
    return np.asarray(states[energies > 1e-13 * energies[0]])


def _choose_projection_variances(
    projections: Array,
    singular_values: Array,
    *,
    unexplained_squares: float,
    sample_count: int,
    is_noise_fitted: bool,
    is_scale_bounded: bool,
) -> Array:
    """Return the variance (k,) of each projection, under the one of `PRIOR_SCALES` with the best marginal likelihood.

    Args:
        projections: (k,) of the residuals, on the directions that the initial state can explain.
        singular_values: (k,) the effect of a unit prior on each projection.
        unexplained_squares: the sum of squares of the residuals outside those directions.
        sample_count: the number of observed values.
        is_noise_fitted: whether the samples also determine their own noise level.
        is_scale_bounded: whether the prior may not exceed the unit one. Otherwise, outputs that the model cannot
            follow would select a state far outside the filter's own prior.
    """
    relative_effects = singular_values / singular_values[0].clip(1e-150)
    variances = 1 + PRIOR_SCALES[:, None] * relative_effects**2
    squares = unexplained_squares + np.sum(projections**2 / variances, axis=1)
    if is_noise_fitted:
        misfit = sample_count * np.log(squares.clip(1e-300))
        prior_variances = PRIOR_SCALES * np.maximum(squares / sample_count, 1.0)
    else:
        misfit = squares
        prior_variances = PRIOR_SCALES
    if is_scale_bounded:
        misfit[prior_variances > singular_values[0] ** 2] = np.inf
    penalties = np.where(PRIOR_SCALES > 0, SCALE_PENALTY, 0.0)
    criteria = misfit + np.log(variances).sum(axis=1) + penalties
    return np.asarray(variances[np.argmin(criteria)])
