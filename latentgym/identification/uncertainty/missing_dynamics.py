"""The alternative in which each pair has further dynamics, which the model's structure rules out.

A parametric model extrapolates: from a sine test it gives a steady-state gain, with a small error. So the residuals
are regressed on lags of each input, under a wide prior (stochastic embedding; Goodwin, Gevers and Ninness, IEEE
Transactions on Automatic Control 37, 1992). Where the input has power, the data confine those terms. Elsewhere the
prior remains, and a path that the model lacks gets an interval too.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit

from latentgym.core.linalg import compute_cholesky, compute_observability, invert_triangular
from latentgym.core.recursion import propagate_ranges
from latentgym.core.validation import Array, Indices
from latentgym.identification.assessment import Assessment
from latentgym.identification.pipeline import Identification
from latentgym.statespace.uncertainty import Alternative, ModelUncertainty

MAX_PAIRS = 36
MAX_RUNS = 4  # in later ones, the lags start at rest
TIME_CONSTANT_RATIO = 3.0  # from one lag to the next
MAX_TIME_SCALE_RATIO = 3.0  # of the slowest lag, to the slower of the pair's response and the input
MAX_RUN_SHARE = 0.25  # of the longest run, for that lag
MAX_RESPONSE_STEPS = 1000
GAIN_DEVIATION = 1.0  # of the prior of each lag, between signals of unit variance
LEVEL_DEVIATION = 100.0
MIN_WEIGHT = 0.05
MAX_WEIGHT = 0.5


class _Terms(NamedTuple):
    """Term i adds gain (1 - pole) / (z - pole) times the signal at `taps[i]` to `outputs[i]`. Each array is (k,)."""

    outputs: Indices
    taps: Indices
    levels: Indices  # the index of the pole in `_make_poles`


class _Nuisance(NamedTuple):
    """Adds an unknown multiple of pole ** k, with the prior `deviation`, to `output` in the k-th of its `rows`."""

    output: int
    rows: slice
    pole: float
    deviation: float


def estimate_missing_dynamics(
    result: Identification, assessment: Assessment, uncertainty: ModelUncertainty
) -> Alternative | None:
    """Return `result.model` with the further terms; None with no pair or over `MAX_PAIRS`.

    Args:
        result: the identification.
        assessment: of a fit with the same plant, whose residuals are regressed.
        uncertainty: the errors of the model's own parameters.
    """
    pairs = np.argwhere(result.data.constraints.has_path)
    if not 0 < len(pairs) <= MAX_PAIRS or assessment.is_exact:
        return None
    terms = _choose_terms(assessment, pairs)
    nuisance = _list_nuisance(assessment, terms, result.fit.resting_outputs)
    jacobian = _compute_jacobian(assessment, terms, nuisance)
    residuals = assessment.scored_residuals[: len(jacobian)]

    term_count = len(terms.taps)
    deviations = np.append(np.full(term_count, GAIN_DEVIATION), [each.deviation for each in nuisance])
    regressors = jacobian.reshape(residuals.size, -1)
    gram = regressors.T @ regressors
    root = invert_triangular(compute_cholesky(gram + np.diag(deviations**-2 + 1e-13 * gram.diagonal())))
    scores = root.T @ (regressors.T @ residuals.ravel())
    mean = root @ scores
    parameter_count = len(root) - np.sum((root / deviations[:, None]) ** 2)

    # Akaike's weight. Its floor stands for what no test can see, and is shared with the rows that were not used.
    min_weight = MIN_WEIGHT * len(residuals) / len(result.data.dataset)
    weight = float(np.clip(expit(scores @ scores / 2 - parameter_count), min_weight, MAX_WEIGHT))
    return _attach_terms(result, uncertainty, terms, mean[:term_count], root[:term_count], weight)


def _make_poles(count: int) -> Array:
    """Return 0, and then the poles with the time constants 1, `TIME_CONSTANT_RATIO`, its square and so on."""
    return np.append(0.0, np.exp(-(TIME_CONSTANT_RATIO ** -np.arange(count - 1))))


def _choose_terms(assessment: Assessment, pairs: Indices) -> _Terms:
    """Return lags behind the dead time of each of the `pairs` (count, 2), up to a few times its time scale."""
    dataset, model, taps = assessment.dataset, assessment.fit.model, assessment.fit.taps
    longest_run = int((dataset.run_stops - dataset.run_starts).max())
    step_count = min(longest_run, MAX_RESPONSE_STEPS)
    radius = np.abs(np.linalg.eigvals(model.A)).max(initial=1.0)
    magnitudes = np.abs(compute_observability(model.A / radius, model.C, step_count) @ model.B)
    totals = magnitudes.sum(axis=0)
    response_times = np.tensordot(np.arange(1, step_count + 1), magnitudes, axes=1) / totals.clip(1e-300)
    # For an AR(1) signal of unit variance, this is its time constant.
    input_times = 2 / np.nanmean(
        np.diff(assessment.segment.regressors[:, 1 + model.order :], axis=0) ** 2, axis=0
    ).clip(1e-9)

    terms = []
    for output, channel in pairs:
        own_taps = np.flatnonzero(taps.channels == channel)
        tap = own_taps[np.argmax(totals[output, own_taps] > 0)]
        time_scale = max(response_times[output, tap], input_times[tap])
        slowest = max(min(MAX_TIME_SCALE_RATIO * time_scale, MAX_RUN_SHARE * longest_run), 1.0)
        level_count = 2 + int(np.log(slowest) / np.log(TIME_CONSTANT_RATIO))
        terms += [(output, tap, level) for level in range(level_count)]
    return _Terms(*np.array(terms, dtype=np.int64).T)


def _list_nuisance(assessment: Assessment, terms: _Terms, resting_outputs: tuple[int, ...]) -> list[_Nuisance]:
    """Return each output's level under the first input, and the unknown state of its lags in each run.

    An output that starts at rest has no such state, and its first sample shows its level.
    """
    dataset, model = assessment.dataset, assessment.fit.model
    runs = list(map(slice, dataset.run_starts, dataset.run_stops, strict=True))[:MAX_RUNS]
    nuisance = []
    for output in np.unique(terms.outputs).tolist():
        if output in resting_outputs:
            nuisance.append(_Nuisance(output, slice(0, len(dataset)), 1.0, float(np.linalg.norm(model.root[output]))))
            continue
        nuisance.append(_Nuisance(output, slice(0, len(dataset)), 1.0, LEVEL_DEVIATION))
        poles = _make_poles(int(terms.levels[terms.outputs == output].max()) + 1)[1:]
        nuisance += [_Nuisance(output, run, pole, GAIN_DEVIATION) for run in runs for pole in poles]
    return nuisance


def _compute_jacobian(assessment: Assessment, terms: _Terms, nuisance: list[_Nuisance]) -> Array:
    """Return the change (T, m, k + nuisance) of the whitened predictions with each term's gain and each nuisance."""
    dataset, model = assessment.dataset, assessment.fit.model
    outputs = np.append(terms.outputs, [each.output for each in nuisance])
    row_count = assessment.count_affordable_rows(len(outputs))
    signals = np.zeros((row_count, len(outputs)))
    for signal, each in zip(signals.T[len(terms.taps) :], nuisance, strict=True):
        signal[each.rows] = np.exp((np.log(each.pole) * np.arange(len(signal[each.rows]))).clip(-100))
    poles = _make_poles(int(terms.levels.max()) + 1)
    for tap in np.unique(terms.taps):
        signal = assessment.segment.regressors[:, 1 + model.order + tap]
        signal = signal - signal[0]
        lags = np.outer(signal, 1 - poles)
        rest_states = np.outer(signal[dataset.run_starts], np.ones(len(poles)))
        propagate_ranges(np.diag(poles), lags, dataset.run_starts, dataset.run_stops, rest_states)
        own_terms = np.flatnonzero(terms.taps == tap)
        signals[:, own_terms] = lags[:row_count, terms.levels[own_terms]]
    left = np.eye(model.order + model.m)[:, model.order + outputs]
    return assessment.compute_sensitivities(left, signals)


def _attach_terms(
    result: Identification, uncertainty: ModelUncertainty, terms: _Terms, gains: Array, root: Array, weight: float
) -> Alternative:
    """Return the alternative whose terms have these `gains` (k,), with errors `root` (k, rank).

    Each output gets one state per pole. The gains are then entries of B, in which the response is linear.
    """
    core, context = result.model.core, result.context
    n, m, tap_count = core.order, len(core.C), len(core.input_names)
    states, term_states = np.unique(np.column_stack([terms.outputs, terms.levels]), axis=0, return_inverse=True)
    poles = _make_poles(int(terms.levels.max()) + 1)[states[:, 1]]
    to_states = np.eye(len(poles))[:, term_states] * (1 - poles[:, None])
    from_taps = context.from_user[terms.taps, :tap_count]

    def pad_states(values: Array, first_state: int = 0) -> Array:
        return np.insert(values, [first_state + n] * len(poles), 0.0, axis=0)

    extended = replace(
        core,
        A=block_diag(core.A, np.diag(poles)),
        B=np.vstack([core.B, (to_states * gains) @ from_taps]),
        C=np.hstack([core.C, context.to_outputs[:, states[:, 0]]]),
        K=pad_states(core.K),
        drift=pad_states(core.drift),
        initial_mean=pad_states(core.initial_mean),
        initial_excess_cov=np.pad(np.asarray(core.initial_excess_cov), (0, len(poles))),
    )
    errors = ModelUncertainty(
        left=np.hstack([pad_states(uncertainty.left), np.pad(to_states, ((n, m), (0, 0)))]),
        right=np.hstack([pad_states(uncertainty.right, 1), np.pad(from_taps.T, ((1 + extended.order, m), (0, 0)))]),
        root=block_diag(uncertainty.root, np.linalg.qr(root.T, mode="r").T),
    )
    return Alternative(result.model.with_core(extended), weight, errors)
