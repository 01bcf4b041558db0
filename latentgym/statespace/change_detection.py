"""Detects that a plant has departed from a model: a filter that skips outliers feeds the tests in `cusum.py`."""

from typing import NamedTuple

import numpy as np

from latentgym.core.recursion import iterate_chunks
from latentgym.core.resumable import Resumable
from latentgym.core.validation import Array, Indices, Mask
from latentgym.data.trajectory import Trajectory
from latentgym.statespace.cusum import OUTPUT_TESTS, CusumBank, CusumDesign
from latentgym.statespace.filtering import run_planned_filter
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.outlier_gate import OutlierGate
from latentgym.statespace.square_root_filter import ExcessCovariance, Gains

THRESHOLD = 25.0  # a log-likelihood ratio; it leaves a margin for heavy tails and for the model's own error
MIN_CORRELATION = 0.4  # that a test is designed for; it also detects half of that, slowly
MIN_VARIANCE_RATIO = 2.0
ERROR_DEVIATIONS = 6.0  # standard errors of a learned model that do not count as a change
GATE_DEVIATIONS = 6.0
BLOCK_WIDTH = 256  # gives blocks of 256 rows, each of which is filtered again after an outlier


class Alarm(NamedTuple):
    """A detected change of the plant.

    Attributes:
        sample: The index of the sample at which a test crossed its threshold.
        onset: The index of the sample at which the change is estimated to have begun.
        cause: The name of that test, such as "offset of y1" or "gain of u2".
    """

    sample: int
    onset: int
    cause: str


class ChangeReport(NamedTuple):
    """The result of change detection on one run.

    Attributes:
        alarms: The last 1,000 alarms, oldest first.
        is_alarmed: Whether an alarm is active at each sample, (T,).
    """

    alarms: list[Alarm]
    is_alarmed: Mask


class Inspection(NamedTuple):
    """The per-sample results of `ChangeDetector.inspect`.

    Attributes:
        is_alarmed: The alarm flags (T,).
        imputed_outputs: The outputs (T, m), with each gap or outlier replaced by its expected value.
        is_gross: The innovations (T, m) beyond the limit of the `OutlierGate`, whether discarded or not.
    """

    is_alarmed: Mask
    imputed_outputs: Array
    is_gross: Mask


class ChangeDetector(Resumable):
    """Tests a stream of samples against a model. It runs a filter of its own, which skips outliers.

    Args:
        model: The model under the null hypothesis.
        sample_count: The size of the model's training data, which bounds its error; infinite for an exact model.
    """

    saved_fields = {
        "filter_state": "_state",
        "excess_covariance": "_excess",
        "outlier_gate": "_gate",
        "cusum": "_tests",
    }

    def __init__(self, model: InnovationModel, sample_count: float) -> None:
        output_count, input_count = model.D.shape
        self._gate = OutlierGate(model.innovation_cov.diagonal(), GATE_DEVIATIONS)
        self._tests = CusumBank(model.core.order, input_count, output_count)
        self.set_model(model, sample_count)
        self.restart()

    def set_model(self, model: InnovationModel, sample_count: float) -> None:
        """Continue with another model in the same state basis."""
        self._model = model
        self._design = _design_tests(model, sample_count)
        self._gate.variances[:] = model.innovation_cov.diagonal()

    def set_filter_state(self, state: Array, excess: ExcessCovariance) -> None:
        """Replace the filter's predicted core state (n,) and its excess covariance by copies of these."""
        self._state = np.array(state)
        self._excess = excess.copy()

    def restart(self) -> None:
        """Begin a new run, and keep the cumulative sums and the alarms."""
        self.set_filter_state(self._model.initial_mean, self._model.correction_planner.start)
        self._tests.restart()
        self._gate.reset()

    def clear(self) -> None:
        """Reset the cumulative sums, and end any alarm."""
        self._tests.clear()

    @property
    def is_alarmed(self) -> bool:
        """Whether an alarm is active at the latest sample."""
        return self._tests.is_alarmed

    @property
    def has_alarmed(self) -> bool:
        """Whether an alarm has begun since `clear`."""
        return self._tests.has_alarmed

    @property
    def alarms(self) -> list[Alarm]:
        """The last 1,000 alarms, oldest first."""
        causes = [f"{test} of {name}" for test in OUTPUT_TESTS for name in self._model.output_names]
        causes += [f"gain of {name}" for name in self._model.input_names]
        return [Alarm(sample, onset, causes[test]) for sample, onset, test in self._tests.alarms]

    def inspect(self, u: Array, input_std: Array, y: Array, *, may_alarm: bool = True) -> Inspection:
        """Test the next T samples.

        Args:
            u: The input deviations at the taps (T, k), from `InnovationModel.prepare_inputs`.
            input_std: Their errors (T, k) or (0, k), from the same.
            y: The outputs (T, m), with NaN where missing.
            may_alarm: If False, the running statistics advance, but no alarm begins and the sums are reset.
        """
        threshold = THRESHOLD if may_alarm else np.inf
        is_alarmed = np.zeros(len(y), dtype=bool)
        outputs = np.array(y)
        is_gross = np.zeros(y.shape, dtype=bool)
        for rows in iterate_chunks(len(y), BLOCK_WIDTH):
            regressors, residuals = self._run_filter(u[rows], input_std[rows], outputs[rows], is_gross[rows])
            self._tests.run_tests(self._design, regressors, residuals, threshold, is_alarmed[rows])
        if not may_alarm:
            self.clear()
        return Inspection(is_alarmed, outputs, is_gross)

    def _run_filter(self, u: Array, input_std: Array, y: Array, is_gross: Mask) -> tuple[Array, Array]:
        """Return the rows (1, x, u) and the whitened innovations (T, m), which are NaN at gaps and outliers.

        Those entries of `y` are imputed in place, and `is_gross` (T, m) is filled.
        """
        model = self._model
        system = model.filter_matrices.system
        restarts = np.zeros(len(y), dtype=bool)
        first_unchecked = 0
        while True:  # an outlier becomes a gap, which changes every later innovation
            state = self._state.copy()
            excess = self._excess.copy()
            gains = model.correction_planner.plan_gains(excess, y, input_std, restarts)
            regressors, innovations, residuals = run_planned_filter(system, gains, state, u, y)
            offset = self._gate.find_first_outlier(innovations[first_unchecked:], is_gross[first_unchecked:])
            outlier_row = first_unchecked + offset
            if outlier_row == len(y):
                break
            y[outlier_row, self._gate.gated_mask] = np.nan
            first_unchecked = outlier_row + 1
        self._state = state
        self._excess = excess

        is_missing = np.isnan(y)
        if is_missing.any():
            rows = np.flatnonzero(is_missing.any(axis=1))
            y[is_missing] = _compute_expected_outputs(model, gains, regressors, innovations, rows)[is_missing[rows]]
            # The filter puts the residuals of the observed outputs first in each row.
            residuals[~is_missing] = residuals[~np.sort(is_missing, axis=1)]
            residuals[is_missing] = np.nan
        return regressors, residuals


def detect_changes(model: InnovationModel, sample_count: float, data: Trajectory) -> ChangeReport:
    """Return the alarms on `data` of a `model` that was fitted to `sample_count` samples."""
    detector = ChangeDetector(model, sample_count)
    u, y = model.select_signals(data)
    inspection = detector.inspect(*model.prepare_inputs(u), y)
    return ChangeReport(detector.alarms, inspection.is_alarmed)


def _design_tests(model: InnovationModel, sample_count: float) -> CusumDesign:
    """Return tests whose alternative hypotheses lie beyond the error of a fit to `sample_count` samples."""
    core = model.core
    m, tap_count = core.D.shape
    whitening = np.array(model.correction_planner.steady_gains[core.order : core.order + m])
    transition, from_inputs, _, _ = model.filter_matrices.steady
    predictor = np.block([[transition, from_inputs], [whitening @ core.C, whitening @ core.D]])

    model_error = ERROR_DEVIATIONS / sample_count**0.5
    parameter_count = np.count_nonzero(core.C.any(axis=0)) * (2 * m + tap_count)
    overfit = 3 * parameter_count / (m * sample_count)
    return CusumDesign(
        predictor,
        tap_limits=np.append(model.taps.first_indices, tap_count),
        correlation=float(max(MIN_CORRELATION, 2 * model_error)),
        variance_ratio=float(MIN_VARIANCE_RATIO * (1 + model_error + overfit)),
    )


def _compute_expected_outputs(
    model: InnovationModel, gains: Gains, regressors: Array, innovations: Array, rows: Indices
) -> Array:
    """Return the expected outputs (len(rows), m), given the earlier samples and the observed outputs of each row."""
    m, n = model.core.C.shape
    predictions = regressors[rows] @ model.filter_matrices.system[n:].T
    corrections = np.matvec(gains.matrices[gains.indices[rows], n + m :], innovations[rows])
    state_errors = corrections[:, :n]
    steady_innovations = corrections[:, n:]
    return np.asarray(predictions + state_errors @ model.core.C.T + steady_innovations)
