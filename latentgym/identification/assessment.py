"""One pass of a fit's filter over a record, and the tests and scores that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from math import log, pi

import numpy as np

from latentgym.core.recursion import propagate_ahead
from latentgym.core.validation import Array, Mask
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.diagnostics import CandidateSummary
from latentgym.identification.fit import Fit
from latentgym.identification.likelihood.realization import is_exact_model
from latentgym.identification.likelihood.sample_objective import FilterSegment, SampleObjective, make_sample_objective
from latentgym.identification.residuals import ResidualTests, run_residual_tests

MAX_ROWS = 40_000  # the filter takes so many in one segment
RESIDUAL_TEST_LEVEL = 1e-4
MIN_INDEPENDENT_SHARE = 0.05  # even under a slow input, each sample tells about the noise


@dataclass(frozen=True, eq=False)
class Assessment:
    """A fit on a record of at most `MAX_ROWS` rows. Each result is computed at first use.

    Attributes:
        fit: the model.
        dataset: the record, with the inputs as they were logged.
        training_count: the leading rows to which the model was fitted.
    """

    fit: Fit
    dataset: Dataset
    training_count: int

    @cached_property
    def objective(self) -> SampleObjective:
        """The likelihood on the signals at the fit's taps."""
        return make_sample_objective(self.dataset.read_taps(self.fit.taps), self.fit.model.order)

    @cached_property
    def segment(self) -> FilterSegment:
        """The filter's pass."""
        return next(self.objective.run_filter(self.fit.model))

    @cached_property
    def is_scored(self) -> Mask:
        """(N, m): the measured outputs, except those that only serve to determine a run's initial state."""
        return self.objective.scored[:, None] & ~np.isnan(self.dataset.y)

    @cached_property
    def residual_tests(self) -> ResidualTests:
        """The tests on the training rows."""
        # The residuals of the measured outputs come first in each row.
        is_known = ~np.sort(~self.is_scored, axis=1) if self.dataset.has_gaps else self.is_scored
        errors = np.where(is_known, self.segment.residuals, np.nan)
        rows = slice(0, self.training_count)
        return run_residual_tests(self.dataset.u[rows], errors[rows], self.fit.model.order)

    @cached_property
    def is_exact(self) -> bool:
        """Whether only rounding is left to explain, so that the residual tests mean nothing."""
        resolution = self.dataset.resolution
        return is_exact_model(
            self.fit.model, np.append(resolution[self.fit.taps.channels], resolution[self.dataset.p :])
        )

    @property
    def passes_input_test(self) -> bool:
        """Whether past inputs do not significantly predict the residuals."""
        return self.is_exact or self.residual_tests.input_p_value > RESIDUAL_TEST_LEVEL

    @property
    def passes_tests(self) -> bool:
        """Whether the residuals are white too."""
        return self.is_exact or (self.passes_input_test and self.residual_tests.whiteness_p_value > RESIDUAL_TEST_LEVEL)

    @property
    def independent_share(self) -> float:
        """The share of the samples that bring new information about the slowest input's effect."""
        correlation = self.dataset.input_correlation.max(initial=0.0)
        return max(float((1 - correlation) / (1 + correlation)), MIN_INDEPENDENT_SHARE)

    def summarize(self, rows: Mask, scales: Array, errors: Array, reason: str) -> CandidateSummary:
        """Return the fit's row among the candidates.

        Args:
            rows: (N,) those whose log-likelihood counts.
            scales: (m,) of the outputs, in the user's units.
            errors: (horizons,) on the held-out rows.
            reason: why the fit won or lost.
        """
        fit, log_likelihood = self.fit, self.compute_log_likelihood(rows, scales)
        return CandidateSummary(
            fit.method, fit.model.order, fit.is_stable, fit.parameter_count, log_likelihood, errors, reason
        )

    def compute_log_likelihood(self, rows: Mask, scales: Array) -> float:
        """Return the log-likelihood of `rows` (N,), in the units in which the outputs have the `scales` (m,)."""
        gains = self.segment.gains
        value_counts = np.count_nonzero(self.is_scored[rows], axis=0)
        cost = gains.log_dets[gains.indices[rows]].sum() + np.sum(self.segment.residuals[rows] ** 2)
        return float(-(cost + value_counts.sum() * log(2 * pi)) / 2 - value_counts @ np.log(scales))

    def compute_errors(self, horizon: int) -> Array:
        """Return the errors (N - training_count, m) of the predictions `horizon` samples ahead; NaN where unknown."""
        model, first = self.fit.model, max(self.training_count - horizon, 0)
        n, regressors = model.order, self.segment.regressors[first:].copy()
        if horizon > 1:
            states = regressors[:, 1 : 1 + n].copy()
            regressors[:, 1 : 1 + n] = 0.0
            drive = regressors @ model.matrix[:n, : -model.m].T
            regressors[:, 1 : 1 + n] = propagate_ahead(model.A, states, drive, horizon - 1)
        errors = self.dataset.y[first:] - regressors @ model.matrix[n:, : -model.m].T
        return np.asarray(errors[self.training_count - first :])
