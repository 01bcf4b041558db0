"""The steps of the `arx` method, in order."""

from dataclasses import replace
from functools import partial

import numpy as np

from latentgym.core.validation import Array
from latentgym.identification.arx.reduction import reduce_arx_model
from latentgym.identification.arx.regression import fit_weights
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.fit import Fit, OrderEvidence, convert_version
from latentgym.identification.likelihood.harmonics import remove_harmonics
from latentgym.identification.likelihood.information import invert_information
from latentgym.identification.likelihood.levenberg_marquardt import Status
from latentgym.identification.likelihood.optimizer import FitResult
from latentgym.identification.likelihood.sample_objective import make_sample_objective
from latentgym.identification.likelihood.stability import Version, settle_stability
from latentgym.identification.likelihood.work_limit import WorkLimit
from latentgym.identification.options import ARX, Constraints
from latentgym.statespace.delays import Taps

DEFAULT_LAGS = 30
MAX_REGRESSORS = 180  # with many channels the default has fewer lags
MIN_LAGS = 2
MIN_ROWS_PER_REGRESSOR = 3  # with fewer, the marginal likelihood overfits too
DELAY_MARGIN = 10  # samples
MAX_RUN_SHARE = 1 / 3  # of a typical run
STABILIZING_WORK = 1e8  # multiplications


def fit(dataset: Dataset, constraints: Constraints, starts: list[Array] | None = None) -> Fit:
    """Return the reduced ARX model of `dataset`.

    Args:
        dataset: the record.
        constraints: whose dead times and paths must be the same for all outputs.
        starts: each output's hyperparameters, from a fit to fewer rows.

    Raises:
        ValueError: if the record is too short, or `constraints.history` is too short for `constraints.order`.
    """
    # The prior can find a short dead time itself, and a gradual onset begins before it is detected.
    shortened = replace(constraints, detected_delays=(constraints.detected_delays - DELAY_MARGIN).clip(0))
    delays = shortened.shared_delays
    delayed = dataset.delay_inputs(delays)
    feedthrough = constraints.feedthrough & (delays == 0)
    origin = constraints.origin if constraints.intercept is False else None  # the prior shrinks a needless offset
    lags = _count_lags(delayed, constraints)
    arx = fit_weights(delayed, lags, feedthrough, origin, starts)
    model, singular_values = reduce_arx_model(arx, feedthrough, origin, constraints.order)
    objective = make_sample_objective(delayed, model.order)
    result = FitResult(objective.evaluate(model), Status.CONVERGED)
    if constraints.polish and not constraints.order:
        result = remove_harmonics(objective, result)

    def make_fit(version: Version) -> Fit:
        return Fit(
            method=ARX,
            model=version.fit.model,
            sample=version.fit.evaluation.sample,
            taps=Taps.from_delays(delays),
            parameter_count=arx.parameter_count,
            status=Status.CONVERGED if constraints.polish else Status.NOT_RUN,
            evidence=OrderEvidence(lags, lags, singular_values=singular_values),
            estimate_errors=partial(invert_information, objective, version.fit.evaluation),
            refit=partial(fit, starts=arx.hyperparameters),
            notes=version.notes,
        )

    # Refining the stable version by the likelihood alone would undo the prior.
    version = settle_stability(
        objective, result, has_feedback=constraints.has_feedback, polish=False, work_limit=WorkLimit(STABILIZING_WORK)
    )
    return convert_version(version, make_fit)


def _count_lags(dataset: Dataset, constraints: Constraints) -> int:
    """Return the number of past samples. Each can hold one state per output."""
    min_lags = constraints.count_min_history()
    if constraints.history:
        return constraints.history
    typical_length = np.median(dataset.run_stops - dataset.run_starts)
    regressor_count = min(MAX_REGRESSORS, len(dataset) // MIN_ROWS_PER_REGRESSOR)
    affordable = max(regressor_count // dataset.signals.shape[1], MIN_LAGS)
    return max(min(DEFAULT_LAGS, affordable, int(MAX_RUN_SHARE * typical_length)), min_lags)
