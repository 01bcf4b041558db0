"""The rule that chooses among the methods.

1. Fit `state-space`. If it has many samples per parameter and its residuals pass their tests, stop.
2. Otherwise fit each method to the first three quarters of the rows, and score its predictions of the rest at several
   horizons. A significantly unstable model is one more candidate beside its stable version.
3. Take the lowest error, unless a preferred candidate is not significantly worse; see `comparison`.
4. Fit the winner to all rows.

A dead time also leads to step 2, and so does a slow lag under a slow input or, in open loop, with a slow filter. Those
mark a process log, on which the joint model can give two responses one pole, and pass its tests with the wrong gain.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from latentgym.core.validation import Array
from latentgym.identification.assessment import MAX_ROWS, Assessment
from latentgym.identification.box_jenkins.method import MAX_COMPARED_PAIRS
from latentgym.identification.comparison import (
    MAX_ONE_STEP_RATIO,
    MIN_VALUES_PER_PARAMETER,
    choose_winner,
    compare_deviations,
    list_competitors,
    score_predictions,
)
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.history import select_history
from latentgym.identification.data.imputation import needs_imputation
from latentgym.identification.diagnostics import HORIZONS, CandidateSummary
from latentgym.identification.fit import Fit, Method, WeightedFit
from latentgym.identification.likelihood.levenberg_marquardt import Status
from latentgym.identification.likelihood.moment_objective import count_required_lags
from latentgym.identification.likelihood.optimizer import MAX_PARAMETERS
from latentgym.identification.likelihood.realization import MAX_EXACT_DEVIATION, Realization
from latentgym.identification.options import BOX_JENKINS, Constraints
from latentgym.identification.pairs import fit_with_signs

TRAINING_SHARE = 0.75
MAX_SPLIT_SHIFT = 1 / 12  # of the rows, by which the split may move to the start of a run
MIN_HELD_OUT_ROWS = 10
MIN_INPUT_MOVE = 0.5  # standard deviations
MAX_FAST_MEMORY = 40  # lags; a filter that needs more is slow
MIN_SLOW_POLE = 0.8
MIN_WHITE_INPUT_SHARE = 0.5  # of independent samples; an input with fewer is slow

ONLY_CANDIDATE = "won: the only candidate"
FIT_ERRORS = (ValueError, np.linalg.LinAlgError)


class Selection(NamedTuple):
    """The winner.

    Attributes:
        assessment: of the winner's fit to all rows.
        reason: why it won.
        candidates: a summary of each candidate, the winner first; none if there was no comparison.
        held_out: the assessment of the winner's fit to the training rows, if there was one.
        list_competitors: returns the other candidates that the data allow.
    """

    assessment: Assessment
    reason: str
    candidates: tuple[CandidateSummary, ...] = ()
    held_out: Assessment | None = None
    list_competitors: Callable[[], tuple[WeightedFit, ...]] = tuple


def select_fit(dataset: Dataset, constraints: Constraints, methods: Mapping[str, Method], scales: Array) -> Selection:
    """Return the best fit of `dataset` under the rule.

    Args:
        dataset: the record.
        constraints: what every method obeys.
        methods: by name. Step 1 takes the first.
        scales: (m,) of the outputs, for the candidates' log-likelihood in the user's units.

    Raises:
        ValueError: the first method's error, if no method can fit the record.
    """
    first_name, *other_names = methods
    may_be_process_log = BOX_JENKINS in other_names and 0 < int(constraints.has_path.sum()) <= MAX_COMPARED_PAIRS
    # Where the data already show that step 1 cannot end the rule, its fit may not be needed at all.
    if may_be_process_log and _shows_long_memory(dataset, constraints):
        selection = _compare_methods(dataset, constraints, methods, scales)
        if selection:
            return selection
    try:
        first = assess_on_all_rows(fit_with_signs(methods[first_name], dataset, constraints), dataset)
    except FIT_ERRORS:
        selection = _compare_methods(dataset, constraints, methods, scales) if other_names else None
        if selection:
            return selection
        raise
    if not other_names and (first.fit.is_stable or first.passes_tests):
        return Selection(_complete_search(first, dataset, constraints, methods), ONLY_CANDIDATE)
    may_hide_gain = may_be_process_log and _may_hide_gain(first, constraints)
    if first.passes_tests and _is_well_determined(first, dataset) and not may_hide_gain:
        return Selection(
            _complete_search(first, dataset, constraints, methods),
            "won: it passes its tests, with many samples per parameter",
        )
    selection = _compare_methods(dataset, constraints, methods, scales, first)
    return selection or Selection(first, "won: no method could be scored on held-out rows")


def select_only_fit(fit: Fit, dataset: Dataset) -> Selection:
    """Return the selection of a fit to all rows that has no competitor."""
    return Selection(assess_on_all_rows(fit, dataset), ONLY_CANDIDATE)


def assess_on_all_rows(fit: Fit, dataset: Dataset) -> Assessment:
    """Return the assessment of a fit to all of `dataset`, on its first `MAX_ROWS` rows."""
    head = dataset.take_rows(0, MAX_ROWS)
    return Assessment(fit, head, len(head))


def _fit_again(fit: Fit, dataset: Dataset, constraints: Constraints, methods: Mapping[str, Method]) -> Assessment:
    """Return the final fit of the winning method to all rows; if that fails, the winner as it is."""
    try:
        fit = fit_with_signs(methods[fit.method], dataset, constraints, fit)
    except FIT_ERRORS as error:
        fit = replace(fit, notes=(*fit.notes, f"This is the candidate itself, as its final fit failed: {error}"))
    return assess_on_all_rows(fit, dataset)


def _complete_search(
    first: Assessment, dataset: Dataset, constraints: Constraints, methods: Mapping[str, Method]
) -> Assessment:
    """Return the winning fit of step 1, made again if the work limit of a mere candidate has cut it short."""
    is_cut_short = (
        first.fit.status is Status.WORK_LIMIT and first.fit.refit and first.fit.model.parameter_count <= MAX_PARAMETERS
    )
    return _fit_again(first.fit, dataset, constraints, methods) if is_cut_short else first


def _count_values(dataset: Dataset) -> int:
    return int(np.count_nonzero(~np.isnan(dataset.y))) if dataset.has_gaps else dataset.y.size


def _shows_long_memory(dataset: Dataset, constraints: Constraints) -> bool:
    """Return whether there is a dead time, or the one-step regression needs the lags of a slow filter."""
    if constraints.detected_delays.any() or (constraints.delays > 0).any():
        return True
    if constraints.has_feedback or constraints.history or needs_imputation(dataset):
        return False
    return select_history(dataset)[1] > MAX_FAST_MEMORY


def _is_well_determined(assessment: Assessment, dataset: Dataset) -> bool:
    """Return whether a fit to all rows has many samples per parameter, or is exact."""
    if assessment.is_exact:
        return _has_exact_forecasts(assessment)
    independent_count = _count_values(dataset) * assessment.independent_share
    return independent_count >= MIN_VALUES_PER_PARAMETER * assessment.fit.parameter_count


def _may_hide_gain(assessment: Assessment, constraints: Constraints) -> bool:
    """Return whether a joint model has a slow lag that may serve two paths, or both a path and a drift."""
    fit = assessment.fit
    if assessment.is_exact or not fit.is_stable or not _has_slow_lag(fit.model):  # `box-jenkins` has no unstable plants
        return False
    if assessment.independent_share < MIN_WHITE_INPUT_SHARE:
        return True
    memory = count_required_lags(fit.model, len(assessment.dataset), MAX_FAST_MEMORY)
    return memory > MAX_FAST_MEMORY and not constraints.has_feedback


def _has_exact_forecasts(assessment: Assessment) -> bool:
    """Return whether long forecasts are exact too. Without noise, a wrong plant can be exact one step ahead."""
    horizon = min(HORIZONS[-1], len(assessment.dataset) // 4)
    errors = replace(assessment, training_count=0).compute_errors(horizon)
    has_origin = assessment.objective.scored & np.roll(assessment.objective.scored, horizon)
    run_indices = np.cumsum(assessment.dataset.restarts)
    has_origin &= (run_indices == np.roll(run_indices, horizon)) & (np.arange(len(errors)) >= horizon)
    return not (np.abs(errors[has_origin]) > MAX_EXACT_DEVIATION).any()


def _has_slow_lag(model: Realization) -> bool:
    """Return whether a slow mode is well damped, as a drift is. A resonance cannot stand in for one."""
    poles = np.linalg.eigvals(model.A)
    return bool(np.any((poles.real > MIN_SLOW_POLE) & (np.abs(poles.imag) <= np.abs(1 - poles.real))))


def _compare_methods(
    dataset: Dataset,
    constraints: Constraints,
    methods: Mapping[str, Method],
    scales: Array,
    first: Assessment | None = None,
) -> Selection | None:
    """Run steps 2 to 4. `first` is the result of step 1, if there is one. Return None if no method gives a model."""
    training_count, stop = _split_rows(dataset)
    if stop - training_count < MIN_HELD_OUT_ROWS:
        return None
    training = dataset.take_rows(0, training_count)
    first_row = max(training_count - int(TRAINING_SHARE * MAX_ROWS), 0)
    assessed = dataset.take_rows(first_row, min(first_row + MAX_ROWS, stop))
    assessments, failures = [], []
    for name, method in methods.items():
        try:
            fit = fit_with_signs(method, training, constraints)
        except FIT_ERRORS as error:
            failures.append(CandidateSummary.from_failure(name, str(error)))
            continue
        versions = [fit, fit.stable_version] if fit.stable_version else [fit]
        assessments += [Assessment(version, assessed, training_count - first_row) for version in versions]
    if not assessments:
        return None

    is_common = np.all([assessment.objective.scored for assessment in assessments], axis=0)
    candidates = [score_predictions(assessment, is_common, _count_values(dataset)) for assessment in assessments]
    winner, reasons = choose_winner(candidates, constraints.has_feedback)
    candidates.sort(key=lambda candidate: candidate is not winner)
    summaries = [
        each.assessment.summarize(is_common, scales, np.exp(each.compute_log_errors()), reasons[each])
        for each in candidates
    ]

    if first and first.fit.method == winner.fit.method:
        final = _complete_search(first, dataset, constraints, methods)
    else:
        final = _fit_again(winner.fit, dataset, constraints, methods)
    # Feedback is often there because the plant is unstable. Stability is then imposed only if that won the comparison.
    is_stabilized = any(each.fit.stable_version is winner.fit for each in candidates)
    keeps_stability = is_stabilized if constraints.has_feedback else winner.fit.is_stable
    stable_version = final.fit.stable_version if keeps_stability else None
    if stable_version and np.log(compare_deviations(stable_version, final.fit)).mean() <= np.log(MAX_ONE_STEP_RATIO):
        final = replace(final, fit=stable_version)
    competitors = partial(list_competitors, candidates, winner, constraints.has_feedback)
    return Selection(final, reasons[winner], (*summaries, *failures), winner.assessment, competitors)


def _split_rows(dataset: Dataset) -> tuple[int, int]:
    """Return the first held-out row, which is the start of a run if one is near, and the row after the last.

    No candidate can know an input that first moves in the held-out rows, so the comparison ends before that.
    """
    has_moved = np.abs(dataset.u - dataset.u[0]) > MIN_INPUT_MOVE
    stop = len(dataset)
    for first_move in np.sort(has_moved.argmax(axis=0))[:0:-1]:  # the earliest input must stay in
        if first_move >= TRAINING_SHARE * stop:
            stop = int(first_move)
    target = int(TRAINING_SHARE * stop)
    nearest = int(dataset.run_starts[np.abs(dataset.run_starts - target).argmin()])
    return nearest if abs(nearest - target) < MAX_SPLIT_SHIFT * stop else target, stop
