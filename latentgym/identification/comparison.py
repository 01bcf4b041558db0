"""Step 3 of the rule: scores fits on held-out rows, and chooses the winner."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from latentgym.core.validation import Array, Mask
from latentgym.identification.assessment import Assessment
from latentgym.identification.data.dataset import fill_ranges
from latentgym.identification.diagnostics import HORIZONS
from latentgym.identification.fit import Fit, WeightedFit
from latentgym.identification.options import ARX, BOX_JENKINS
from latentgym.identification.pairs import compute_gains

MAX_RELATIVE_ERROR = 3.0  # in standard deviations of the output; a diverging forecast counts as this
BLOCK_COUNT = 10  # of the held-out rows, for the paired test
PAIRED_TEST_LEVEL = 0.01
SHORT_HORIZON_COUNT = 2
MAX_ONE_STEP_RATIO = 1.25  # to the best at short horizons; the product is a filter, whatever its long forecasts
MIN_VALUES_PER_PARAMETER = 15  # for a model without a prior to win at all
DECISIVE_BIC = 10.0  # Kass and Raftery (1995)
COMPETITOR_WEIGHT = 0.25  # the probability that a candidate which lost by chance is the right one
AMPLE_VALUES_PER_PARAMETER = 50  # for it to win without the lowest error


@dataclass(frozen=True, eq=False)
class Candidate:
    """A fit to the training rows, with its errors on the held-out rows.

    Attributes:
        assessment: the fit and its residual tests.
        squared_errors: (horizons, blocks, m) their sums.
        counts: (horizons, blocks, m) the number of errors in each sum.
        values_per_parameter: the measured outputs of the whole record, over the fit's parameter count.
        bic: Schwarz's criterion on the training rows, up to a constant.
    """

    assessment: Assessment
    squared_errors: Array
    counts: Array
    values_per_parameter: float
    bic: float

    @property
    def fit(self) -> Fit:
        """The model."""
        return self.assessment.fit

    def compute_log_errors(self, blocks: Mask | slice = slice(None)) -> Array:
        """Return the log RMS error in `blocks`, averaged over the outputs: (horizons,), NaN where there is none."""
        counts = self.counts[:, blocks].sum(axis=1)
        with np.errstate(all="ignore"):
            mean_squares = self.squared_errors[:, blocks].sum(axis=1) / counts
            log_errors = np.log(np.fmin(mean_squares, MAX_RELATIVE_ERROR**2)) / 2
            return np.asarray(np.sum(log_errors * (counts > 0), axis=1) / np.sum(counts > 0, axis=1))

    def compute_score(self, horizons: Mask, blocks: Mask | slice = slice(None)) -> float:
        """Return the mean of `compute_log_errors(blocks)` over the `horizons`; lower is better."""
        return float(np.nan_to_num(self.compute_log_errors(blocks)[horizons]).sum() / max(horizons.sum(), 1))


def score_predictions(assessment: Assessment, is_common: Mask, value_count: int) -> Candidate:
    """Return the candidate with the errors of its held-out predictions.

    Args:
        assessment: of a fit to the training rows.
        is_common: (N,) the rows that every candidate can predict. A prediction starts from one, in the same run.
        value_count: the measured outputs of the whole record.
    """
    dataset, first = assessment.dataset, assessment.training_count
    blocks = np.arange(len(dataset) - first) * BLOCK_COUNT // (len(dataset) - first)
    is_in_block = np.eye(BLOCK_COUNT)[:, blocks]
    common_rows = np.append(np.flatnonzero(is_common), len(dataset))
    first_origins = common_rows[np.searchsorted(common_rows, dataset.run_starts)]
    squared_errors = np.zeros((len(HORIZONS), BLOCK_COUNT, dataset.m))
    counts = np.zeros(squared_errors.shape)
    for index, horizon in enumerate(HORIZONS):
        starts = np.minimum(first_origins + horizon - 1, dataset.run_stops)
        has_origin = fill_ranges(len(dataset), starts, dataset.run_stops) & is_common
        is_known = has_origin[first:, None] & ~np.isnan(dataset.y[first:])
        with np.errstate(all="ignore"):
            squares = np.fmin(assessment.compute_errors(horizon) ** 2, 1e100)
        # On noise-free data, rounding errors must not decide.
        squares += dataset.resolution[dataset.p :] ** 2
        squared_errors[index] = is_in_block @ np.where(is_known, squares, 0.0)
        counts[index] = is_in_block @ is_known
    parameter_count = max(assessment.fit.parameter_count, 1)
    log_likelihood = assessment.compute_log_likelihood(
        is_common & (np.arange(len(dataset)) < first), np.ones(dataset.m)
    )
    bic = parameter_count * np.log(first) - 2 * log_likelihood
    return Candidate(assessment, squared_errors, counts, value_count / parameter_count, bic)


def choose_winner(candidates: list[Candidate], has_feedback: bool) -> tuple[Candidate, dict[Candidate, str]]:
    """Return the winner, and for each candidate why it won or lost.

    The lowest error wins, unless a preferred candidate is not significantly worse. A parametric model that passes
    its residual tests is preferred, because under drift another can predict as well with the wrong gain. After those,
    `arx` is preferred, because its prior makes it the safest where no parametric model fits.
    """
    horizons = _select_horizons(candidates, has_feedback)
    is_preferred = _mark_preferred(candidates)
    reasons = _find_exclusions(candidates)
    eligible = sorted(
        (each for each in candidates if each not in reasons), key=lambda each: each.compute_score(horizons)
    )
    best = eligible[0]
    preferred = [each for each in eligible if is_preferred[each] and not _is_worse(each, best, horizons)]
    parametric = [each for each in preferred if each.fit.method != ARX]
    winner = _choose_parametric(parametric, has_feedback) if parametric else next(iter(preferred), best)

    for candidate in eligible:
        excess = np.expm1(candidate.compute_score(horizons) - winner.compute_score(horizons))
        if candidate is not winner:
            reasons[candidate] = f"lost: {excess:.1%} higher error" if excess > 0 else "lost: not significantly better"
    kind = "regularised" if winner.fit.method == ARX else "parametric"
    reasons[winner] = "won: lowest error" if winner is best else f"won: {kind}, and not significantly worse"
    return winner, reasons


def list_competitors(candidates: list[Candidate], winner: Candidate, has_feedback: bool) -> tuple[WeightedFit, ...]:
    """Return the other candidates that the data cannot tell from `winner`.

    Either their BIC is level with its own, or they are not significantly worse on the held-out rows. But under drift
    a wrong gain predicts as well as the right one, so a decisive BIC rules them out if the winner's plant is sound.
    """
    horizons = _select_horizons(candidates, has_feedback)
    winner_bic = winner.bic - _measure_level_shifts(winner)
    is_plant_valid = _drives_each_output(winner) and (
        winner.fit.method == BOX_JENKINS or winner.assessment.passes_input_test
    )
    max_excess = DECISIVE_BIC if is_plant_valid else np.inf

    def is_competitor(candidate: Candidate) -> bool:
        excess = candidate.bic - winner_bic
        return abs(excess) < DECISIVE_BIC or (excess < max_excess and not _is_worse(candidate, winner, horizons))

    competitors = [each for each in candidates if each is not winner and is_competitor(each)]
    # A competitor's own errors are costly, and are needed only where the winner has none for an output.
    return tuple(
        WeightedFit(each.fit, COMPETITOR_WEIGHT, has_own_errors=not _drives_each_output(winner)) for each in competitors
    )


def _measure_level_shifts(candidate: Candidate) -> float:
    """Return by how much -2 log-likelihood falls if the level shifts are known, and not left to the noise model."""
    stationary = candidate.fit.remove_level_shifts()
    if stationary is None:
        return 0.0
    return (
        2 * candidate.assessment.training_count * float(np.log(compare_deviations(candidate.fit, stationary[0])).sum())
    )


def _drives_each_output(candidate: Candidate) -> bool:
    """Return whether no output is left to the noise model alone. The errors of a plant without a path say nothing."""
    return bool(compute_gains(candidate.fit).any(axis=1).all())


def compare_deviations(fit: Fit, reference: Fit) -> Array:
    """Return the ratios (m,) of the fits' one-step deviations."""
    return np.asarray(np.linalg.norm(fit.model.root, axis=1) / np.linalg.norm(reference.model.root, axis=1))


def _select_horizons(candidates: list[Candidate], has_feedback: bool) -> Mask:
    """Return which of `HORIZONS` are evidence.

    A controller's later actions reveal the noise. So under feedback a wrong plant can forecast better than the right
    one, and only the first horizon counts against a model that passes its tests.
    """
    horizons = ~np.isnan(candidates[0].compute_log_errors())
    if not has_feedback or any(each.assessment.is_exact for each in candidates):
        return horizons
    is_preferred = _mark_preferred(candidates)
    if any(each.assessment.passes_tests or is_preferred[each] for each in candidates if each.fit.method != ARX):
        horizons[1:] = False
    return horizons


def _mark_preferred(candidates: list[Candidate]) -> dict[Candidate, bool]:
    lowest_bic = min(each.bic for each in candidates)
    return {each: _is_preferred(each, each.bic == lowest_bic) for each in candidates}


def _find_exclusions(candidates: list[Candidate]) -> dict[Candidate, str]:
    """Return the candidates that cannot win, with the reasons. At least one remains."""
    reasons = {}
    if any(each.fit.method == ARX for each in candidates):
        for each in candidates:
            if each.fit.method != ARX and each.values_per_parameter < MIN_VALUES_PER_PARAMETER:
                reasons[each] = f"lost: only {each.values_per_parameter:.0f} measured values per parameter"
    log_errors = {each: np.nan_to_num(each.compute_log_errors()) for each in candidates if each not in reasons}
    # A model that diverges within a few samples is no standard for the others, however good its first prediction.
    standard = min(log_errors.values(), key=lambda errors: errors[:SHORT_HORIZON_COUNT].sum())
    for each, errors in log_errors.items():
        ratio = np.exp(errors[0] - standard[0])
        if ratio > MAX_ONE_STEP_RATIO:
            reasons[each] = f"lost: {ratio:.3g} times another's one-step error"
    return reasons


def _choose_parametric(candidates: list[Candidate], has_feedback: bool) -> Candidate:
    """Return the one with the best BIC.

    In open loop, `box-jenkins` has the right plant even under a wrong noise model. Its likelihood then understates it.
    """
    for each in candidates:
        if each.fit.method == BOX_JENKINS and not each.assessment.passes_tests and not has_feedback:
            return each
    return min(candidates, key=lambda each: each.bic)


def _is_preferred(candidate: Candidate, has_lowest_bic: bool) -> bool:
    """Return whether a candidate may win without the lowest error."""
    assessment = candidate.assessment
    if candidate.fit.method == ARX:
        return True
    is_long_record = candidate.values_per_parameter >= AMPLE_VALUES_PER_PARAMETER
    if candidate.fit.method == BOX_JENKINS:
        return is_long_record and assessment.passes_input_test
    # A smooth output has few independent samples, so a long record with all the other evidence suffices too.
    if is_long_record and has_lowest_bic and assessment.passes_tests and candidate.fit.is_stable:
        return True
    independent_values = candidate.values_per_parameter * assessment.independent_share
    # Where outputs share a noise source, a combination of them is nearly exact, and its tiny errors fail any test.
    return independent_values >= MIN_VALUES_PER_PARAMETER and (has_lowest_bic or assessment.passes_tests)


def _is_worse(candidate: Candidate, best: Candidate, horizons: Mask) -> bool:
    """Return whether `candidate` is significantly worse: a paired t-test, with the jackknife over the blocks."""
    if candidate is best:
        return False
    subsets = [np.arange(BLOCK_COUNT) != block for block in range(BLOCK_COUNT)]
    differences = [candidate.compute_score(horizons, each) - best.compute_score(horizons, each) for each in subsets]
    standard_error = np.sqrt((BLOCK_COUNT - 1) * np.var(differences))
    difference = candidate.compute_score(horizons) - best.compute_score(horizons)
    return bool(difference > stdtrit(BLOCK_COUNT - 1, 1 - PAIRED_TEST_LEVEL) * standard_error)
