"""The stages in order. Cheap tests run on every fit, and costly ones only when a test asks for them."""

from dataclasses import dataclass

import numpy as np

from latentgym.data.trajectory import Trajectory
from latentgym.identification.budget import WorkBudget
from latentgym.identification.candidates import (
    Candidate,
    ModelSelector,
    apply_constraints,
    refit_candidate,
    select_subspace_model,
)
from latentgym.identification.conversion import convert_to_model, make_context
from latentgym.identification.data.dataset import ChannelTransform
from latentgym.identification.diagnostics import FitDiagnostics
from latentgym.identification.model_classes import select_model_class
from latentgym.identification.options import FitOptions
from latentgym.identification.screening import find_outliers, get_log_variance, screen_data
from latentgym.statespace.model import InnovationModel

MAX_NEGLIGIBLE_COST = 10.0
MIN_GLITCH_EVIDENCE = 0.05  # the fall in log variance per output for which isolated input values count as errors


@dataclass(frozen=True, eq=False)
class Identification:
    model: InnovationModel
    notes: tuple[str, ...]
    candidate: Candidate
    transform: ChannelTransform
    outlier_count: int
    tested: Candidate  # whose residuals stand for the model's


def identify(
    runs: list[Trajectory], options: FitOptions, select: ModelSelector = select_subspace_model
) -> Identification:
    """Return the model of `runs`. Without `options.polish`, it is the unrefined one that `select` gives."""
    budget = WorkBudget(sum(run.u.size + run.y.size for run in runs))
    screening = screen_data(runs, options, select, budget, remove_extreme_inputs=False)
    if screening.data.has_extreme_inputs:
        # Isolated input values are real pulses if the outputs respond to them, and otherwise errors.
        cleaned = screen_data(runs, options, select, budget, remove_extreme_inputs=True)
        improvement = get_log_variance(screening) - get_log_variance(cleaned)
        fewer_outliers = improvement > -MIN_GLITCH_EVIDENCE and cleaned.outliers.sum() < screening.outliers.sum()
        screening = cleaned if improvement > MIN_GLITCH_EVIDENCE or fewer_outliers else screening
    problem, data, outliers, dataset, candidate, suspects, scanned_delays = screening
    if options.polish:
        candidate = select_model_class(problem, dataset, candidate, scanned_delays, suspects)
    # A better model may explain what passed for outliers, or show smaller ones.
    if options.remove_spikes and (candidate is not screening.candidate or candidate.delays.any()):
        found = find_outliers(data.dataset, candidate)
        if not np.array_equal(found, outliers):
            outliers, candidate = found, refit_candidate(candidate, data.dataset.mask_outputs(found), candidate.delays)
    return finalize_candidate(options, candidate, data.transform, data.sentinel_count + int(outliers.sum()))


def finalize_candidate(
    options: FitOptions, candidate: Candidate, transform: ChannelTransform, outlier_count: int = 0
) -> Identification:
    """Apply the constraints, and convert the model to the user's units."""
    final = apply_constraints(options, candidate)
    model = convert_to_model(final.fit.evaluation, make_context(final.dataset, transform, final.delays))
    notes = *transform.notes, *final.structure.coupling.notes, *final.notes
    for name in final.structure.correlated_inputs:
        earlier = list(final.dataset.names[: final.dataset.names.index(name)])
        notes += (f"Input {name!r} is nearly collinear with {earlier}: the data cannot determine each effect well.",)
    # Constraints that cost little leave the residuals as they were, which saves a pass over the samples.
    unchanged = abs(final.fit.cost - candidate.fit.cost) < MAX_NEGLIGIBLE_COST
    return Identification(model, notes, final, transform, outlier_count, candidate if unchanged else final)


def compute_diagnostics(runs: list[Trajectory], result: Identification, warnings: tuple[str, ...]) -> FitDiagnostics:
    candidate = result.candidate
    structure, model, orders = candidate.structure, candidate.fit.model, sorted(candidate.joint.order_scores)
    scores = np.array([candidate.joint.order_scores[order] for order in orders])
    return FitDiagnostics(
        sum(map(len, runs)), len(runs), structure.history, structure.moments.lags, np.array(orders),
        scores - scores.min(), candidate.joint.singular_values, bool(model.feedthrough.any()), model.origin is None,
        bool(structure.coupling.feedback.any()), str(candidate.fit.status), candidate.model_class,
        result.outlier_count, result.tested.residual_tests, warnings,
    )  # fmt: skip
