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
from latentgym.identification.likelihood.sensitivities import propagate_sensitivities
from latentgym.identification.residuals import ResidualTests, run_residual_tests

MAX_ROWS = 40_000  # the filter takes so many in one segment
MAX_JACOBIAN_VALUES = 4e6
MAX_JACOBIAN_WORK = 4e8  # multiplications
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
    def has_residual(self) -> Mask:
        """(N, m): `is_scored` in the layout of the residuals, where those of the measured outputs come first."""
        return ~np.sort(~self.is_scored, axis=1) if self.dataset.has_gaps else self.is_scored

    @cached_property
    def scored_residuals(self) -> Array:
        """(N, m): the whitened one-step errors, with 0 where there is none."""
        return np.where(self.has_residual, self.segment.residuals, 0.0)

    @cached_property
    def residual_tests(self) -> ResidualTests:
        """The tests on the training rows."""
        errors = np.where(self.has_residual, self.segment.residuals, np.nan)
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

    def count_affordable_rows(self, direction_count: int) -> int:
        """Return the number of leading rows on which `compute_sensitivities` can afford so many directions."""
        model = self.fit.model
        limit = min(MAX_JACOBIAN_VALUES / model.m, MAX_JACOBIAN_WORK / (model.order + model.m) ** 2)
        return int(np.clip(limit / direction_count, 1, len(self.dataset)))

    def compute_sensitivities(self, left: Array, signals: Array) -> Array:
        """Return the change (T, m, k) of the whitened predictions along k directions, laid out as `scored_residuals`.

        Direction j adds `left[:, j] * signals[t, j]` to (x[t+1], y[t]), for `left` (n + m, k) and `signals` (T, k).
        """
        model, gains = self.fit.model, self.segment.gains
        row_count, direction_count = signals.shape
        jacobian = np.empty((row_count, model.m, direction_count))
        propagate_sensitivities(
            np.ascontiguousarray(model.matrix[:, 1 : 1 + model.order]),
            gains.matrices,
            gains.indices[:row_count],
            self.objective.restarts[:row_count],
            np.ascontiguousarray(left),
            np.ascontiguousarray(signals),
            np.empty((0, model.order, direction_count)),
            np.zeros((model.order, direction_count)),
            jacobian,
        )
        jacobian[~self.has_residual[:row_count]] = 0.0
        return jacobian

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
