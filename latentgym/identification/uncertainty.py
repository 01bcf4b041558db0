"""The uncertainty of a fit: the inverse information, widened for coloured residuals and for the choice of order.

Reference: Ljung, *System Identification* (1999), chapter 9.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag, null_space
from scipy.special import chdtri, expit
lazy from scipy import fft
lazy from scipy.ndimage import uniform_filter1d

from latentgym.core.linalg import compute_spectral_radius, invert_triangular
from latentgym.core.recursion import propagate_batch
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import Array
from latentgym.identification import diagnostics
from latentgym.identification.budget import WorkBudget
from latentgym.identification.candidates import Candidate, fill_gaps
from latentgym.identification.conversion import ModelContext, convert_to_model, convert_with_maps, make_context
from latentgym.identification.likelihood.directions import Directions, make_directions
from latentgym.identification.likelihood.objective import Evaluation, Objective
from latentgym.identification.likelihood.optimizer import MAX_PARAMETERS, FitResult, Status, minimize_prediction_error
from latentgym.identification.likelihood.realization import Realization, compute_whitened_predictor
from latentgym.identification.likelihood.sample_objective import SampleObjective
from latentgym.identification.model_error import POLES, filter_through_lags, fit_model_error
from latentgym.identification.pipeline import Identification
from latentgym.identification.state_space.order_search import make_subspace_builder
from latentgym.identification.state_space.subspace import compute_encoder, compute_predictor_hankel
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.modes import find_undriven_modes
from latentgym.statespace.uncertainty import ModelError, ModelUncertainty

RIDGE = 1e-9  # relative to the information of a well-determined direction; it keeps the others finite
MAX_JACOBIAN_VALUES = 4e6
MAX_MODEL_ERROR_ROWS = 50_000
ALTERNATIVE_WORK_SHARE = 0.1
MAX_ALTERNATIVE_WEIGHT = 0.5
MIN_ALTERNATIVE_WEIGHT = 0.02
MAX_UNDITHERED_CHANGE_SHARE = 0.5
SPECTRUM_WINDOW = 15  # frequency bins
CHANGE_SEGMENTS = 10
CHANGE_LEVEL = 1e-5


def exceeds_parameter_limit(order: int, p: int, m: int) -> bool:
    return order * (2 * m + p) > MAX_PARAMETERS


@limit_blas_threads
def estimate_uncertainty(result: Identification) -> ModelUncertainty | None:
    """Return the uncertainty of `result.model`; None past `MAX_PARAMETERS`."""
    candidate, evaluation = result.candidate, result.candidate.fit.evaluation
    objective, model = candidate.objective, evaluation.model
    if exceeds_parameter_limit(model.order, model.p, model.m):
        return None
    objective.budget = candidate.samples.budget = WorkBudget(candidate.dataset.signals.size)
    directions, left, right, root = _invert_information(objective, evaluation)
    jacobian, residuals = _compute_jacobian(candidate.samples, directions)
    jacobian = jacobian @ root
    excess = _compute_excess_information(jacobian, residuals) * objective.count / max(residuals.any(axis=1).sum(), 1)
    root = root @ np.linalg.cholesky(np.eye(len(excess)) + excess)
    context = make_context(candidate.dataset, result.transform, candidate.delays)
    if objective.has_free_covariance:  # these directions change the innovation covariance, and not K
        right[:, -(model.m**2) :] = 0.0
    _, uncertainty = _convert_errors(evaluation, context, *_append_quantization_errors(candidate, left, right, root))
    uncertainty = replace(
        uncertainty, change_sample=_find_change(jacobian, residuals), model_error=_estimate_model_error(result)
    )
    fit, weight = _fit_alternative(candidate)
    if fit is None or weight < MIN_ALTERNATIVE_WEIGHT:
        return uncertainty
    alternative = convert_to_model(fit.evaluation, context)
    return replace(uncertainty, alternative=alternative, alternative_weight=min(weight, MAX_ALTERNATIVE_WEIGHT))


def estimate_asymptotic_uncertainty(
    objective: Objective, evaluation: Evaluation, context: ModelContext
) -> tuple[InnovationModel, ModelUncertainty | None]:
    """Return the model and its uncertainty from the information alone, which needs no samples."""
    if exceeds_parameter_limit(evaluation.model.order, evaluation.model.p, evaluation.model.m):
        return convert_to_model(evaluation, context), None
    return _convert_errors(evaluation, context, *_invert_information(objective, evaluation)[1:])


def _invert_information(objective: Objective, evaluation: Evaluation) -> tuple[Directions, Array, Array, Array]:
    """Return the directions, their two factors, and a root of their covariance."""
    directions = make_directions(evaluation.model, evaluation.sample, objective.has_free_covariance)
    information, (left, right) = objective.linearize(directions).information, directions.flatten()
    free = _find_free_directions(evaluation.model, left, right)
    values, vectors = np.linalg.eigh(free.T @ information @ free)
    # Repeated values of a quantised sensor are no new evidence.
    root = free @ vectors / np.sqrt(values.clip(0) / objective.redundancy + RIDGE * objective.count)
    return directions, left, right, root


def _convert_errors(
    evaluation: Evaluation, context: ModelContext, left: Array, right: Array, root: Array
) -> tuple[InnovationModel, ModelUncertainty]:
    model, compute_maps = convert_with_maps(evaluation, context)
    to_rows, from_signals = compute_maps()
    square_root = np.pad(root, ((0, 0), (0, len(root) - root.shape[1])))
    return model, ModelUncertainty(to_rows @ left, from_signals.T @ right, square_root)


def _estimate_model_error(result: Identification) -> ModelError | None:
    candidate, dataset = result.candidate, result.candidate.dataset
    length = min(len(dataset), MAX_MODEL_ERROR_ROWS)
    if length < len(dataset):
        head = dataset.take_head(length)
        candidate = replace(
            candidate,
            dataset=head,
            objective=SampleObjective(head, candidate.samples.burn_in, candidate.objective.budget),
        )
    lags = filter_through_lags(fill_gaps(candidate), np.zeros(len(POLES) * dataset.signals.shape[1]))[0]
    rows = candidate.samples.scored & ~np.isnan(candidate.dataset.y).any(axis=1)
    count = int(rows.sum())
    return fit_model_error(
        np.ones((count, 1)),
        lags[rows],
        candidate.residuals[rows],
        count,
        candidate.fit.model,
        result.transform,
        bool(candidate.structure.coupling.feedback.any()),
    )


def _find_free_directions(model: Realization, left: Array, right: Array) -> Array:
    """Return the combinations of directions (k, k') that leave a joint model's disturbance modes undriven."""
    n, constraints = model.order, []
    if model.plant_order is None and model.B.any():
        for pole, mode in zip(*find_undriven_modes(model.A, model.B), strict=True):
            response = np.linalg.pinv(pole * np.eye(n) - model.A, rcond=1e-12) @ model.B
            change = (mode @ left[:n]) * (response.T @ right[1 : 1 + n] + right[1 + n : -model.m])
            constraints += [change.real, change.imag]
    return null_space(np.vstack(constraints), 1e-12) if constraints else np.eye(left.shape[1])


def _compute_jacobian(samples: SampleObjective, directions: Directions) -> tuple[Array, Array]:
    """Return the whitened Jacobian (T, m, k) at the steady gain, and the residuals (T, m); 0 where unscored."""
    model, (left, right) = directions.model, directions.flatten()
    n, segment = model.order, next(samples.run_filter(model))
    length = min(len(segment.residuals), int(MAX_JACOBIAN_VALUES / (directions.size * (n + model.m))))
    residuals, (whitened, F) = segment.residuals[:length], compute_whitened_predictor(model, diagonal_only=False)
    drive = np.hstack([segment.regressors[:length], residuals]) @ right
    direct = invert_triangular(model.root, lower=True) @ left[n:]
    changes = np.zeros((length, n, directions.size))
    changes[1:] = (left[:n] - model.noise[:n] @ direct) * drive[:-1, None]
    propagate_batch(np.ascontiguousarray(F), changes)
    jacobian = whitened @ changes + direct * (segment.regressors[:length] @ right[: -model.m])[:, None]
    is_scored = samples.scored[:length, None] & (residuals != 0)
    return jacobian * is_scored[:, :, None], residuals * is_scored


def _compute_excess_information(jacobian: Array, residuals: Array) -> Array:
    """Return what coloured residuals add to the covariance of the gradient: the sandwich's filling, less its bread."""
    counts = np.count_nonzero(residuals, axis=0).clip(1)
    spectra = uniform_filter1d(np.abs(fft.rfft(residuals, axis=0)) ** 2 / counts, SPECTRUM_WINDOW, axis=0)
    # Only an excess well beyond the periodogram's own scatter counts.
    excess = np.where(spectra > 1 + 3 / SPECTRUM_WINDOW**0.5, spectra - 1, 0.0)
    weighted = (fft.rfft(jacobian, axis=0) * np.sqrt(2 * excess / len(residuals))[:, :, None])[excess > 0]
    return np.asarray((weighted.conj().T @ weighted).real)


def _find_change(jacobian: Array, residuals: Array) -> int | None:
    """Return the row at which the parameters change, by a sup-LM test (Andrews 1993) with a robust covariance."""
    scores = np.einsum("tmk,tm->tk", jacobian, residuals)
    length, k = scores.shape
    if length < 4 * CHANGE_SEGMENTS + 2 * k:
        return None
    sums, total = np.cumsum(scores, axis=0), scores.T @ scores + 1e-9 * np.eye(k)
    statistics, before, start = {}, np.zeros((k, k)), 0
    for stop in np.arange(1, CHANGE_SEGMENTS) * length // CHANGE_SEGMENTS:
        before, start = before + scores[start:stop].T @ scores[start:stop], stop
        shares = np.linalg.solve(total, before).T
        deviation = sums[stop - 1] - shares @ sums[-1]
        statistics[int(stop)] = deviation @ np.linalg.solve(before - shares @ before + 1e-9 * np.eye(k), deviation)
    row = max(statistics, key=statistics.__getitem__)
    return row if statistics[row] > chdtri(k, CHANGE_LEVEL / CHANGE_SEGMENTS) else None


def _fit_alternative(candidate: Candidate) -> tuple[FitResult | None, float]:
    """Return the refined model if the fit was not refined, and else that of the next order; with its Akaike weight."""
    objective, fit, start = candidate.objective, candidate.fit, None
    if candidate.model_class != diagnostics.JOINT:
        return None, 0.0
    if fit.status is Status.NOT_RUN:
        start = fit.evaluation
    else:
        order, encoder = fit.model.order + 1, compute_encoder(compute_predictor_hankel(candidate.structure))
        build, orders = make_subspace_builder(candidate.structure, encoder, order)
        start = objective.try_evaluate(build, order) if order in orders else None
    if start is None:
        return None, 0.0
    with objective.budget.reserve(1 - ALTERNATIVE_WORK_SHARE):
        other = minimize_prediction_error(objective, start, fit.cost, max_iterations=10)
    if compute_spectral_radius(other.model.A) > max(compute_spectral_radius(fit.model.A), 1 - 5 / objective.count):
        return None, 0.0  # a further slow mode nearly cancels, and its gain says nothing about the plant
    return other, float(expit((fit.cost - other.cost) / 2 - (other.model.parameter_count - fit.model.parameter_count)))


def _append_quantization_errors(
    candidate: Candidate, left: Array, right: Array, root: Array
) -> tuple[Array, Array, Array]:
    """Add an error in each output's scale. Without dither, rounding repeats at each level and does not average out."""
    model, dataset = candidate.fit.model, candidate.dataset
    for channel in np.flatnonzero(dataset.change_counts[dataset.p :] < MAX_UNDITHERED_CHANGE_SHARE * len(dataset)):
        levels = np.unique(dataset.y[~np.isnan(dataset.y[:, channel]), channel])
        if len(levels) > 1:
            row = model.matrix[model.order + channel].copy()
            row[0] = row[-model.m :] = 0.0
            left, right = (
                np.column_stack([left, np.eye(len(left))[model.order + channel]]),
                np.column_stack([right, row]),
            )
            root = block_diag(root, np.diff(levels).min() / 6**0.5 / (2 * np.nanstd(dataset.y[:, channel])))
    return left, right, root
