"""Chooses each path's structure: a global scan of the dead time, then changes by one pole or zero at a time."""

from collections.abc import Mapping

import numpy as np
lazy from scipy import fft

from latentgym.identification.box_jenkins import filters
from latentgym.identification.box_jenkins.paths import Path, PathRules, list_neighbors, make_first_order_path
from latentgym.identification.box_jenkins.problem import PlantProblem, Solution
from latentgym.identification.box_jenkins.refinement import refine_plant

MAX_MOVES = 2  # of one path in one round
TRIAL_ITERATIONS = 3
MIN_IMPROVEMENT = 1.0  # of the score, for a move to count
SCAN_TIME_CONSTANTS = 7
MIN_SCAN_TIME_CONSTANT = 1.2  # samples
MAX_SCAN_TIME_CONSTANT_SHARE = 0.1  # of the record
MIN_EARLIER_PEAK = 0.7  # of the best; a periodic input has equal peaks a period apart, of which the first is causal


def search_paths(
    problem: PlantProblem, solution: Solution, rules: Mapping[int, PathRules], max_pole_count: int, scans_all: bool
) -> Solution:
    """Return the best plant that changes of one path at a time lead to.

    Args:
        problem: the record under the current noise model.
        solution: the refined plant so far.
        rules: for each input that may have a path.
        max_pole_count: of all paths together.
        scans_all: whether to scan the dead time of the existing paths too.
    """
    for channel, path_rules in rules.items():
        isolated = problem.isolate_path(solution, channel)
        current = solution.plant.get(channel)
        max_path_poles = max_pole_count - sum(
            path.pole_count for other, path in solution.plant.items() if other != channel
        )
        best = first = isolated.solve({channel: current} if current else {})
        starts = _scan_delays(isolated, channel, path_rules) if scans_all or not current else []
        for _ in range(MAX_MOVES):
            starts += list_neighbors(best.plant[channel]) if best.plant else []
            allowed = [path for path in map(path_rules.adapt, starts) if path and path.pole_count <= max_path_poles]
            trial = _find_best_trial(isolated, channel, allowed, best)
            if trial is best:
                break
            best, starts = trial, []
        if best is not first:
            others = {other: path for other, path in solution.plant.items() if other != channel}
            changed = refine_plant(problem, problem.solve({**others, **best.plant}))
            solution = min(solution, changed, key=lambda each: each.score)
    return solution


def _find_best_trial(problem: PlantProblem, channel: int, starts: list[Path], current: Solution) -> Solution:
    """Return the best refined one of `starts`, or no path at all; or `current`, if neither improves on it."""
    best, target_score = current, current.score - MIN_IMPROVEMENT
    plants = [{channel: path} for path in dict.fromkeys(starts)] + [{}] * len(current.plant)
    for start in sorted(map(problem.solve, plants), key=lambda each: each.score):
        trial = refine_plant(problem, start, TRIAL_ITERATIONS, target_score)
        if trial.score < target_score:
            best, target_score = trial, trial.score
    return current if best is current else refine_plant(problem, best)


def _scan_delays(problem: PlantProblem, channel: int, rules: PathRules) -> list[Path]:
    """Return first-order starts: at the best delay, at the first that is nearly as good, at none, and with feedthrough.

    For each time constant, one correlation gives the fall in squared error at every whole delay.
    """
    record = problem.record
    length = len(record.y)
    longest = max(MAX_SCAN_TIME_CONSTANT_SHARE * length, 2 * MIN_SCAN_TIME_CONSTANT)
    time_constants = np.geomspace(MIN_SCAN_TIME_CONSTANT, longest, SCAN_TIME_CONSTANTS)
    signal = problem.inputs[channel]
    responses = np.array(
        [filters.filter_signal(signal, record.bounds, np.array([1 / each]))[0] for each in time_constants]
    )
    responses -= responses.mean(axis=1, keepdims=True)
    energies = np.sum(problem.take_rows(responses) ** 2, axis=1, keepdims=True) + 1e-200

    residuals = problem.solve({}).residuals
    if not problem.is_prewhitened:  # whitening backwards in time is the transpose of whitening the responses
        residuals = problem.noise.whiten(residuals[None, ::-1], problem.count - problem.bounds[::-1])[0, ::-1]
    target = np.zeros(length)
    target[problem.rows] = residuals
    lag_count = (record.max_delay if np.isnan(rules.dead_time) else min(round(rules.dead_time), length - 1)) + 1
    size = fft.next_fast_len(length + lag_count, real=True)
    correlations = fft.irfft(fft.rfft(responses, size).conj() * fft.rfft(target, size), size)[:, :lag_count]
    decreases = correlations**2 / energies

    best_decreases = decreases.max(axis=0)
    earliest = int(np.argmax(best_decreases >= MIN_EARLIER_PEAK * best_decreases.max()))
    while earliest + 1 < lag_count and best_decreases[earliest + 1] > best_decreases[earliest]:
        earliest += 1
    delays = {0, earliest, int(best_decreases.argmax())} if np.isnan(rules.dead_time) else {lag_count - 1}
    starts = [
        make_first_order_path(time_constants[decreases[:, delay].argmax()], 0, float(delay)) for delay in sorted(delays)
    ]
    return [*starts, *(make_first_order_path(each, zero_count=1) for each in time_constants[1:4:2]), Path(())]
