"""Stage 6, continued: other classes of model compete with the joint one, where the evidence calls for them."""

from dataclasses import replace

import numpy as np

from latentgym.core.linalg import compute_spectral_radius
from latentgym.core.validation import Indices, Mask
from latentgym.identification import diagnostics
from latentgym.identification.box_jenkins import fit_box_jenkins
from latentgym.identification.candidates import (
    MISSPECIFICATION_LEVEL,
    Candidate,
    Problem,
    decouple_candidate,
    fit_joint_model,
    make_comparison,
    refit_candidate,
    score_candidate,
    stabilize_candidate,
)
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.imputation import impute_gaps
from latentgym.identification.data.outliers import detect_jumps
from latentgym.identification.delays import get_max_delay
from latentgym.identification.likelihood.bounds import project_stable, stabilize_filter
from latentgym.identification.likelihood.moment_objective import MomentObjective, count_required_lags
from latentgym.identification.likelihood.optimizer import FitResult, minimize_prediction_error
from latentgym.identification.likelihood.realization import change_basis
from latentgym.identification.likelihood.sample_objective import (
    SampleObjective,
    estimate_evaluation_work,
)
from latentgym.identification.options import FitOptions
from latentgym.identification.output_error import HeldOutRows, add_noise_model, fit_held_out_noise, fit_output_error
from latentgym.identification.plant import compute_output_error, extract_plant
from latentgym.identification.regularization import fit_regularized_arx
from latentgym.identification.screening import select_delays
from latentgym.identification.state_space.order_search import MAX_COST_INCREASE, refine_exactly
from latentgym.statespace.modes import make_real_basis

MIN_SAMPLES_PER_PARAMETER = 15  # with fewer measured values, a prior can pay
MAX_SHORT_RECORD_VALUES = 1500  # with a slow predictor, a prior can pay up to this many measured values
DELAY_SEARCH_MARGIN = 0.15  # of the scanned delay, plus a few samples, that the local search may add
MAX_FAST_MEMORY = 40  # lags; a slower predictor suggests a plant whose noise enters at the outputs
MAX_DOUBTFUL_GROWTH = 5.0  # e-folds over the record; a stable model may still stand for a pole that grows less
MAX_CLEANED_VARIANCE = 0.7  # of the output error, once load steps are subtracted
MAX_ABSORBED_DELAY = 2  # the joint model can hold so short a delay in its states
MIN_EPISODE_COUNT = 10
MIN_FAST_GROWTH = 1.05
MAX_SPURIOUS_RESIDUE = 0.01
MIN_SEARCH_EVALUATIONS = 400  # a Box-Jenkins search that cannot afford these is not started


def select_model_class(
    problem: Problem, dataset: Dataset, candidate: Candidate, scanned: Indices, suspects: Mask
) -> Candidate:
    """Refine the joint model exactly, and let the other classes compete where the evidence calls for them."""
    options, budget = problem.options, problem.budget
    with budget.reserve(0.75):
        joint = refine_exactly(
            candidate.dataset, candidate.complete, candidate.structure, candidate.joint, bool(options.order)
        )
    if joint is not candidate.joint:
        candidate = replace(candidate, joint=joint, objective=joint.objective, fit=joint.fit)
    if not options.order and len(dataset.run_starts) >= MIN_EPISODE_COUNT:
        candidate = _drop_undriven_growth(candidate)
    if options.order or (candidate.is_exact and not scanned.any()):
        return candidate
    is_slow = not isinstance(candidate.objective, MomentObjective) or candidate.objective.lags > MAX_FAST_MEMORY
    is_slow = is_slow and count_required_lags(joint.fit.model, len(dataset), MAX_FAST_MEMORY) > MAX_FAST_MEMORY
    is_doubtful = is_slow or candidate.is_misspecified
    search_work = MIN_SEARCH_EVALUATIONS * estimate_evaluation_work(dataset, candidate.fit.model.order // 2)
    if (
        dataset.p
        and search_work < budget.remaining
        and (candidate.growth < MAX_DOUBTFUL_GROWTH or candidate.is_misspecified)
    ):
        with budget.reserve(0.8):
            found = _try_box_jenkins_without_jumps(problem, dataset, candidate, scanned, suspects)
        has_dead_time = candidate.delays.any() or scanned.max() > MAX_ABSORBED_DELAY
        if found is candidate and (is_doubtful or has_dead_time or candidate.objective.count < len(dataset) / 2):
            with budget.reserve(0.55):
                found = _try_box_jenkins(dataset, candidate, scanned, suspects)
        candidate = found
    value_count = candidate.objective.count * dataset.m
    is_short = value_count < MIN_SAMPLES_PER_PARAMETER * joint.fit.model.parameter_count
    is_short |= value_count < MAX_SHORT_RECORD_VALUES and is_doubtful
    if is_short and not options.history and candidate.dataset.count_windows(2) > 0.9 * candidate.objective.count:
        candidate = _try_regularized(problem, candidate)
    if dataset.p and not candidate.is_exact:
        candidate = _try_held_out_candidates(options, candidate)
    return candidate


def _drop_undriven_growth(candidate: Candidate) -> Candidate:
    """Remove fast unstable modes that the inputs hardly drive beside the plant's own.

    Where episodes diverge, a nonlinearity grows like a power of the unstable mode and passes for a further one, which
    no controller could stabilise.
    """
    model = candidate.fit.model
    if compute_spectral_radius(model.A) < MIN_FAST_GROWTH or not model.p:
        return candidate
    poles, modes = np.linalg.eig(model.A)
    inverse = np.linalg.pinv(modes)
    residues = np.linalg.norm(model.C @ modes, axis=0) * np.linalg.norm(inverse @ model.B, axis=1)
    is_fast = np.abs(poles) >= MIN_FAST_GROWTH
    is_spurious = is_fast & (residues < MAX_SPURIOUS_RESIDUE * residues[is_fast].max(initial=0))
    if not is_spurious.any():
        return candidate
    kept, objective = make_real_basis(modes.T[~is_spurious]), candidate.objective
    forward = kept.T @ (modes[:, ~is_spurious] @ inverse[~is_spurious]).real
    start = objective.try_evaluate(lambda: stabilize_filter(change_basis(model, forward, kept), objective.count))
    return candidate if start is None else replace(candidate, fit=minimize_prediction_error(objective, start))


def _try_box_jenkins(dataset: Dataset, candidate: Candidate, scanned: Indices, suspects: Mask) -> Candidate:
    longest = int(max(scanned.max(), candidate.delays.max()))
    max_delay = min(round(longest * (1 + DELAY_SEARCH_MARGIN)) + 4, max(get_max_delay(dataset), longest)) * bool(
        suspects.any()
    )
    comparison = make_comparison(candidate, dataset, max_delay)
    score, model = score_candidate(comparison, candidate), candidate.fit.model
    found = fit_box_jenkins(comparison, scanned if scanned.any() else candidate.delays, model, score, suspects)
    if found is None or comparison.compute_score(found.delays, found.fit.evaluation) >= score:
        return candidate
    candidate = replace(candidate, fit=found.fit, model_class=diagnostics.BOX_JENKINS)
    return _try_white_noise(refit_candidate(candidate, dataset, found.delays))


def _try_white_noise(candidate: Candidate) -> Candidate:
    """Drop a noise model that explains nothing, as one that a search has left behind at its work limit."""
    objective, model = candidate.objective, candidate.fit.model
    if not model.plant_order or model.plant_order == model.order:
        return candidate
    plant, model, evaluation = np.eye(model.plant_order, model.order), model.copy(), candidate.fit.evaluation
    if model.origin is None:  # the noise states may carry part of the offset
        means = evaluation.sample[:, 0] @ evaluation.states
        model.matrix[model.order :, 0] += model.C[:, model.noise_states] @ means[model.noise_states]
    start, score = (
        objective.try_evaluate(change_basis, model, plant, plant.T),
        objective.compute_score(candidate.fit.evaluation),
    )
    if start is None or objective.compute_score(start) > score + MAX_COST_INCREASE:
        return candidate
    objective.budget.replenish(0.05)
    fit = minimize_prediction_error(objective, start, score - objective.compute_penalty(start), stable=True)
    return replace(candidate, fit=fit) if objective.compute_score(fit.evaluation) < score else candidate


def _try_box_jenkins_without_jumps(
    problem: Problem, dataset: Dataset, candidate: Candidate, scanned: Indices, suspects: Mask
) -> Candidate:
    """Fit the plant on outputs from which the load steps are subtracted, and then the noise model on the record."""
    jumps = (
        detect_jumps(candidate.samples, candidate.fit.model, candidate.residuals)
        if problem.options.remove_spikes
        else None
    )
    if jumps is None:
        return candidate
    signals = dataset.signals.copy()
    signals[:, dataset.p :] -= np.cumsum(dataset.expand_rows(jumps, candidate.delays), axis=0)
    level = replace(dataset, signals=signals)
    start = fit_joint_model(problem, level, candidate.delays)
    if suspects.any():
        start, scanned = select_delays(problem, level, start, suspects)
    found = _try_box_jenkins(level, start, scanned, suspects)
    if found is start:  # heavy-tailed process noise also jumps, but the joint model explains it better
        return candidate
    objective = SampleObjective(dataset.delay_inputs(found.delays), found.samples.burn_in, problem.budget)
    # If the jumps were shocks that die away, subtracting steps has added a random walk to the output error.
    plant, steps = extract_plant(found.fit.model), objective.dataset.y - found.dataset.y
    errors = compute_output_error(plant, impute_gaps(found.dataset))
    is_lasting = np.nanvar(errors, axis=0).sum() < MAX_CLEANED_VARIANCE * np.nanvar(errors + steps, axis=0).sum()
    if not is_lasting or (fit := add_noise_model(objective, decouple_candidate(found).fit)) is None:
        return candidate
    return replace(
        found, dataset=objective.dataset, objective=objective, fit=fit, model_class=diagnostics.BETWEEN_JUMPS
    )


def _try_regularized(problem: Problem, candidate: Candidate) -> Candidate:
    objective, model = candidate.samples, candidate.fit.model
    # The verdict on stability stands: under feedback, shrinkage could hide an unstable pole at little cost.
    unstable = compute_spectral_radius(model.A) > 1 and candidate.structure.coupling.feedback.any()
    project = stabilize_filter if unstable else project_stable
    # The prior shrinks a needless D, so once one input has feedthrough, every exogenous one may.
    feedthrough = model.feedthrough
    if feedthrough.any() and problem.feedthrough is None:
        feedthrough = feedthrough | (~candidate.structure.coupling.feedback & (candidate.delays == 0))
    regularized = objective.try_evaluate(
        lambda: project(
            fit_regularized_arx(candidate.dataset, feedthrough, candidate.structure.origin), objective.count
        )
    )
    if regularized is None or (unstable and compute_spectral_radius(regularized.model.A) <= 1):
        return candidate
    if objective.compute_score(regularized) >= objective.compute_score(objective.try_evaluate(lambda: model)):
        return candidate
    return replace(candidate, objective=objective, fit=FitResult(regularized), model_class=diagnostics.REGULARIZED)


def _try_held_out_candidates(options: FitOptions, candidate: Candidate) -> Candidate:
    is_plant_wrong = candidate.residual_tests.input_p_value < MISSPECIFICATION_LEVEL
    is_narrow_band = candidate.structure.coupling.narrow_band.any()
    if not (is_plant_wrong or is_narrow_band):
        return candidate
    rows = HeldOutRows(candidate.samples)
    with candidate.objective.budget.reserve(0.85):
        stable = stabilize_candidate(options, candidate)
    growth = stable.growth
    # A narrow band leaves stability to the model's misfit, so there a good free run overrules the likelihood.
    overruled = (
        is_plant_wrong and candidate.structure.coupling.narrow_band.all() and len(candidate.dataset.run_starts) < 10
    )
    if (growth > MAX_DOUBTFUL_GROWTH and not overruled) or not rows.is_usable:
        return candidate
    fit = fit_output_error(rows, stable.fit, candidate.joint.fit.model) if is_plant_wrong else None
    if fit is None and is_narrow_band and not growth:
        fit = fit_held_out_noise(rows, stable.fit)
    if fit is None:
        return stable
    return replace(candidate, objective=rows.objective, fit=fit, model_class=diagnostics.OUTPUT_ERROR)
