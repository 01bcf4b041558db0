"""What a fit chose, and the evidence."""

from dataclasses import dataclass

import numpy as np

from latentgym.core.validation import Array, Indices
from latentgym.identification.residuals import ResidualTests

HORIZONS = (1, 5, 25, 100)  # samples ahead, at which the candidates are scored


@dataclass(frozen=True, eq=False)
class CandidateSummary:
    """One row of `LearnedKalman.candidates_`.

    Attributes:
        method: its name.
        order: the number of states, without those of dead time; 0 if the method failed.
        is_stable: whether no pole is outside the unit circle.
        parameter_count: under a prior, the effective number.
        log_likelihood: of the record, on the rows that all candidates can predict.
        errors: the held-out RMS error at each of `HORIZONS`, relative to each output's standard deviation, as a
            geometric mean over the outputs. NaN if no rows were held out.
        reason: why it won or lost.
    """

    method: str
    order: int
    is_stable: bool
    parameter_count: float
    log_likelihood: float
    errors: Array
    reason: str

    @classmethod
    def from_failure(cls, method: str, cause: str) -> CandidateSummary:
        """Return the row of a method that gave no model."""
        return cls(method, 0, False, np.nan, np.nan, np.full(len(HORIZONS), np.nan), f"no model: {cause}")


@dataclass(frozen=True, eq=False)
class FitDiagnostics:
    """The choices behind a `LearnedKalman`.

    Attributes:
        sample_count: the rows of all runs.
        run_count: the number of runs.
        history: the lags of the winning method's regression.
        max_lag: the most lags that it tried.
        orders: those that it scored.
        order_scores: their penalised -2 log-likelihood, above the best.
        singular_values: of the hidden units, where noise alone reaches about 1.
        feedthrough: whether an input acts within the sample.
        intercept: whether the operating point was fitted.
        feedback: whether an input reacts to the outputs.
        status: why the optimiser stopped.
        method: the winner's name. A file from an earlier release has that release's name for it.
        outlier_count: the samples that were set to missing.
        residuals: the tests of the one-step errors.
        candidates: the winner, and then those that it was compared with.
        dead_time: (m, p) in samples, where it was given or fitted; else NaN. None if it is unknown throughout.
        dead_time_std: (m, p) its standard deviation.
        warnings: these lead the summary.
    """

    sample_count: int
    run_count: int
    history: int
    max_lag: int
    orders: Indices
    order_scores: Array
    singular_values: Array
    feedthrough: bool
    intercept: bool
    feedback: bool
    status: str
    method: str
    outlier_count: int
    residuals: ResidualTests
    candidates: tuple[CandidateSummary, ...]
    dead_time: Array | None
    dead_time_std: Array | None
    warnings: tuple[str, ...]
