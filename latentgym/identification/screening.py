"""The joint model of a record, once collinear inputs, outliers and dead time are accounted for."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latentgym.core.validation import Indices, Mask
from latentgym.data.channels import select_channels
from latentgym.data.trajectory import Trajectory
from latentgym.identification.budget import WorkBudget
from latentgym.identification.candidates import (
    Candidate,
    ModelSelector,
    Problem,
    fit_joint_model,
    make_comparison,
    score_candidate,
)
from latentgym.identification.data.dataset import ChannelTransform, Dataset
from latentgym.identification.data.imputation import impute_gaps
from latentgym.identification.data.outliers import collect_residuals, detect_outliers, measure_start_transient
from latentgym.identification.data.preprocessing import PreprocessedData, preprocess_data
from latentgym.identification.delays import get_max_delay, scan_delays
from latentgym.identification.likelihood.sample_objective import (
    SampleObjective,
)
from latentgym.identification.options import FitOptions
from latentgym.identification.residuals import FAILURE_LEVEL

MAX_OUTLIER_ROUNDS = 4  # each finds the outliers that larger ones were hiding
MAX_CHEAP_SCAN_PAIRS = 6  # inputs x outputs
MIN_SMOOTH_DELAY_GAIN = 0.5  # per sample


class Screening(NamedTuple):
    """The joint model, once collinear inputs, outliers and dead time are accounted for."""

    problem: Problem
    data: PreprocessedData
    outliers: Mask
    dataset: Dataset  # without the outliers, and undelayed
    candidate: Candidate
    suspects: Mask  # inputs that may have dead time
    scanned_delays: Indices


def get_log_variance(screening: Screening) -> float:
    """Of the innovations, in the user's units and averaged over the outputs."""
    root, transform = screening.candidate.fit.model.root, screening.data.transform
    return float(2 * np.log(np.abs(root.diagonal()) * transform.scale[transform.kept[-len(root) :]]).mean())


def _prepare_problem(
    runs: list[Trajectory], transform: ChannelTransform, options: FitOptions, select: ModelSelector, budget: WorkBudget
) -> Problem:
    choice, kept = options.feedthrough, transform.kept[transform.kept < len(transform.input_names)]
    feedthrough = None
    if isinstance(choice, bool | np.bool_):
        feedthrough = np.full(len(kept), choice)
    elif choice is not None:
        feedthrough = select_channels(choice, transform.input_names, "feedthrough")[kept]
    return Problem(options, feedthrough, all(run.strictly_proper for run in runs), budget, select)


def screen_data(
    runs: list[Trajectory], options: FitOptions, select: ModelSelector, budget: WorkBudget, remove_extreme_inputs: bool
) -> Screening:
    collinear: tuple[str, ...] = ()
    while True:
        data = preprocess_data(runs, options.remove_spikes, remove_extreme_inputs, collinear)
        problem = _prepare_problem(runs, data.transform, options, select, budget)
        candidate = fit_joint_model(problem, data.dataset)
        if collinear or not (collinear := candidate.structure.collinear_inputs):
            break
    if options.remove_spikes and (count := measure_start_transient(candidate.samples, candidate.residuals)):
        note = f"The first {count} samples of each run are a start-up transient, and were left out."
        transform = replace(data.transform, notes=(*data.transform.notes, note))
        data = data._replace(dataset=data.dataset.delay_inputs(candidate.delays, count), transform=transform)
        candidate = fit_joint_model(problem, data.dataset)
    dataset, outliers = data.dataset, np.zeros(len(data.dataset), dtype=bool)
    for _ in range(MAX_OUTLIER_ROUNDS if options.remove_spikes else 0):
        if not (found := find_outliers(data.dataset, candidate) & ~outliers).any():
            break
        outliers = outliers | found
        dataset = data.dataset.mask_outputs(outliers)
        candidate = fit_joint_model(problem, dataset)
    suspects = _find_delay_suspects(problem, candidate)
    candidate, scanned_delays = select_delays(problem, dataset, candidate, suspects)
    return Screening(problem, data, outliers, dataset, candidate, suspects, scanned_delays)


def find_outliers(dataset: Dataset, candidate: Candidate) -> Mask:
    """Return the outliers (N,) among all rows of the undelayed, unmasked `dataset`."""
    if candidate.dataset is dataset:
        return detect_outliers(candidate.samples, candidate.fit.model, candidate.residuals)
    objective = SampleObjective(
        dataset.delay_inputs(candidate.delays), candidate.samples.burn_in, candidate.objective.budget
    )
    outliers = detect_outliers(objective, candidate.fit.model, collect_residuals(objective, candidate.fit.model))
    return dataset.expand_rows(outliers, candidate.delays)


def _find_delay_suspects(problem: Problem, candidate: Candidate) -> Mask:
    """Return the inputs (p,) for which cheap tests do not rule out dead time."""
    structure, coupling = candidate.structure, candidate.structure.coupling
    late, silent = structure.leading_zeros > 0, structure.leading_zeros == structure.history
    # An input that its own past or the outputs predict can seem to act at once, whatever its delay.
    suspects = (late & ~silent) | coupling.narrow_band
    if silent.any() and candidate.dataset.p * candidate.dataset.m <= MAX_CHEAP_SCAN_PAIRS:
        suspects |= silent
    if (silent.any() or structure.is_history_extended) and candidate.residual_tests.input_p_value < FAILURE_LEVEL:
        suspects |= silent if silent.any() else True
    return np.asarray(suspects & ~(coupling.feedthrough & (~coupling.narrow_band | (problem.feedthrough is not None))))


def select_delays(
    problem: Problem, dataset: Dataset, candidate: Candidate, suspects: Mask
) -> tuple[Candidate, Indices]:
    """Return the joint model with the best delays for the `suspects`, and the delays that the scan found."""
    structure = candidate.structure
    if not suspects.any():
        return candidate, candidate.delays
    scanned = scan_delays(impute_gaps(dataset), structure.coupling.feedthrough & ~suspects, suspects)
    leading = np.where(structure.leading_zeros < structure.history, structure.leading_zeros, scanned)
    proposals = {each.tobytes(): each for each in (scanned, leading.clip(max=get_max_delay(dataset))) if each.any()}
    candidates, is_silent = [candidate], _find_silent_inputs(candidate)
    for delays in proposals.values():
        try:
            delayed = fit_joint_model(problem, dataset, delays)
            # An input that has no effect at any delay fits equally well at each, so chance would choose one.
            if (is_idle := (delays > 0) & is_silent & _find_silent_inputs(delayed)).any():
                if not (delays := delays * ~is_idle).any():
                    continue
                delayed = fit_joint_model(problem, dataset, delays)
            candidates.append(delayed)
        except ValueError:  # too few rows remain, or the delayed input is a function of the outputs
            continue
    if len(candidates) == 1:
        return candidate, scanned * (bool(proposals) and candidate.residual_tests.input_p_value < FAILURE_LEVEL)
    comparison = make_comparison(candidate, dataset, max(int(each.delays.max()) for each in candidates))
    scores = [score_candidate(comparison, each) for each in candidates]
    best = candidates[int(np.argmin(scores))]
    # Within a narrow band a delay is only a phase, which small gains on an inexact model do not establish.
    is_smooth = structure.coupling.narrow_band & (dataset.change_counts[: dataset.p] > len(dataset) / 2)
    if is_smooth.all() and scores[0] - min(scores) < MIN_SMOOTH_DELAY_GAIN * len(dataset) and best.is_misspecified:
        return candidate, candidate.delays
    if best.residual_tests.input_p_value > FAILURE_LEVEL:
        scanned = scanned * ~(is_silent & (best.delays == 0))
    return best, scanned


def _find_silent_inputs(candidate: Candidate) -> Mask:
    """Return the inputs (p,) that are rich enough for the regression to show their effect, and show none."""
    structure = candidate.structure
    return np.asarray((structure.leading_zeros == structure.history) & ~structure.coupling.narrow_band)
