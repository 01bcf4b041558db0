"""Detects that a plant has departed from a model, from the model's innovations.

While the model holds, the whitened innovations have unit variance, and nothing that is known beforehand predicts
them. A bank of CUSUM tests (Page, Biometrika 41, 1954) watches both: the variance of each output, and the
correlation with a constant, the last innovation, the prediction, and the predicted effect of each input.
"""

from typing import NamedTuple

import numpy as np

from latentgym.core.recursion import iterate_chunks
from latentgym.core.resumable import Resumable
from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Indices, Mask
from latentgym.data.trajectory import Trajectory
from latentgym.statespace.filtering import run_planned_filter
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.outlier_gate import WARM_UP_SAMPLES, OutlierGate
from latentgym.statespace.square_root_filter import ExcessCovariance

THRESHOLD = 25.0  # a log-likelihood ratio; it leaves a margin for heavy tails and for the model's own error
MIN_CORRELATION = 0.4  # that a test is designed for; it also finds half of that, slowly
MIN_VARIANCE_RATIO = 2.0
ERROR_DEVIATIONS = 6.0  # standard errors of a learned model that do not count as a change
MAX_DEVIATION = 3.5  # each signal is clipped, so that no few samples can raise an alarm
MIN_SCALE = 0.05  # of the innovations, relative to the model's; below it, only rounding is left
SMOOTHING = 0.02  # of the running mean squares that normalise each test
GATE_DEVIATIONS = 6.0
BLOCK_WIDTH = 256  # gives blocks of 256 rows, each of which is filtered again after an outlier
MAX_ALARMS = 1000
OUTPUT_TESTS = ("variance", "offset", "autocorrelation", "scale")


class Alarm(NamedTuple):
    """The test named `cause` crossed its threshold at `sample`, on evidence that began at `onset`."""

    sample: int
    onset: int
    cause: str


class ChangeReport(NamedTuple):
    alarms: list[Alarm]  # the last 1,000
    is_alarmed: Mask  # (T,)


class Inspection(NamedTuple):
    """Of T samples."""

    is_alarmed: Mask  # (T,)
    expected: Array  # (T, m): the outputs, with each gap or outlier replaced by its expected value
    is_gross: Mask  # (T, m): see `OutlierGate`


class ChangeDetector(Resumable):
    """Runs a filter of its own, which skips outliers. `sample_count` is the size of the model's training data."""

    running = ("_state", "_excess", "_gate", "_responses", "_moments", "_sums", "_onsets", "_counters", "_alarms")

    def __init__(self, model: InnovationModel, sample_count: float) -> None:
        m, p = model.D.shape
        test_count = len(OUTPUT_TESTS) * m + p
        self._gate = OutlierGate(model.innovation_cov.diagonal(), GATE_DEVIATIONS)
        self._moments = np.ones((2, test_count))  # the mean square of each regressor; each output's, and its last value
        self._sums, self._onsets = np.zeros((2, test_count)), np.zeros((2, test_count), dtype=np.int64)
        self._counters = np.zeros(4, dtype=np.int64)  # all samples, those of this run, `is_alarmed` and `has_alarmed`
        self._alarms: list[tuple[int, int, int]] = []
        self.set_model(model, sample_count)
        self.restart()

    def set_model(self, model: InnovationModel, sample_count: float) -> None:
        """Go on with another model in the same state basis."""
        self._model = model
        core = model.core
        m, tap_count = core.D.shape
        self._tap_limits = np.append(model.taps.first_indices, tap_count)
        self._gate.variances[:] = model.innovation_cov.diagonal()
        self._whitening = np.array(model.correction_planner.steady_gains[core.order : core.order + m])
        F, from_u, _, _ = model.filter_matrices.steady
        self._predictor = np.block([[F, from_u], [self._whitening @ core.C, self._whitening @ core.D]])
        error = ERROR_DEVIATIONS / sample_count**0.5
        overfit = 3 * np.count_nonzero(core.C.any(axis=0)) * (2 * m + tap_count) / (m * sample_count)
        self._design = np.array([max(MIN_CORRELATION, 2 * error), MIN_VARIANCE_RATIO * (1 + error + overfit)])

    def restart(self) -> None:
        """Begin a new run. The evidence so far stays."""
        model = self._model
        self.set_filter_state(model.initial_mean, model.correction_planner.start)
        self._responses, self._counters[1] = np.zeros((len(model.input_names), len(self._state))), 0
        self._gate.reset()

    def set_filter_state(self, state: Array, excess: ExcessCovariance) -> None:
        self._state, self._excess = np.array(state), excess.copy()

    def clear(self) -> None:
        """Discard the evidence, and end any alarm."""
        self._sums[:], self._counters[2:] = 0.0, 0

    @property
    def is_alarmed(self) -> bool:
        return bool(self._counters[2])

    @property
    def has_alarmed(self) -> bool:
        """Since `clear`."""
        return bool(self._counters[3])

    @property
    def alarms(self) -> list[Alarm]:
        model = self._model
        causes = [f"{test} of {name}" for test in OUTPUT_TESTS for name in model.output_names]
        causes += [f"gain of {name}" for name in model.input_names]
        return [Alarm(sample, onset, causes[test]) for sample, onset, test in self._alarms]

    def inspect(self, u: Array, input_std: Array, y: Array, may_alarm: bool = True) -> Inspection:
        """Take the next samples: `u` and `input_std` from `InnovationModel.prepare_inputs`, and `y` (T, m)."""
        result = Inspection(np.zeros(len(y), dtype=bool), np.array(y), np.zeros(y.shape, dtype=bool))
        for rows in iterate_chunks(len(y), BLOCK_WIDTH):
            expected, alarms = result.expected[rows], np.empty((rows.stop - rows.start, 3), dtype=np.int64)
            regressors, residuals = self._filter(u[rows], input_std[rows], expected, result.is_gross[rows])
            alarm_count = _run_tests(
                self._predictor, self._tap_limits, self._design, THRESHOLD if may_alarm else np.inf, regressors,
                residuals, self._responses, self._moments, self._sums, self._onsets, self._counters,
                result.is_alarmed[rows], alarms,
            )  # fmt: skip
            if alarm_count:
                self._alarms = [*self._alarms, *map(tuple, alarms[:alarm_count].tolist())][-MAX_ALARMS:]
        if not may_alarm:
            self.clear()
        return result

    def _filter(self, u: Array, input_std: Array, y: Array, is_gross: Mask) -> tuple[Array, Array]:
        """Return (1, x, u) and the whitened innovations, which are NaN where `y` is. Gaps in `y` are then filled."""
        model, start, (m, n) = self._model, 0, self._model.core.C.shape
        system, restarts = model.filter_matrices.system, np.zeros(len(y), dtype=bool)
        while True:
            state, excess = self._state.copy(), self._excess.copy()
            gains = model.correction_planner.plan_gains(excess, y, input_std, restarts)
            regressors, innovations, residuals = run_planned_filter(system, gains, state, u, y)
            start += self._gate.find_first_outlier(innovations[start:], is_gross[start:]) + 1
            if start > len(y):
                break
            y[start - 1, self._gate.gated_mask] = np.nan
        self._state, self._excess, missing = state, excess, np.isnan(y)
        if missing.any():
            rows = np.flatnonzero(missing.any(axis=1))
            corrections = np.matvec(gains.matrices[gains.indices[rows], n + m :], innovations[rows])
            expected = regressors[rows] @ system[n:].T + corrections[:, :n] @ model.core.C.T + corrections[:, n:]
            y[missing] = expected[missing[rows]]
            # The residuals of the measured outputs come first in each row.
            residuals[~missing], residuals[missing] = residuals[~np.sort(missing, axis=1)], np.nan
        return regressors, residuals


def detect_changes(model: InnovationModel, sample_count: float, data: Trajectory) -> ChangeReport:
    detector, (u, y) = ChangeDetector(model, sample_count), model.select_signals(data)
    is_alarmed = detector.inspect(*model.prepare_inputs(u), y).is_alarmed
    return ChangeReport(detector.alarms, is_alarmed)


@compile_kernel
def _run_tests(
    predictor: Array,
    tap_limits: Indices,
    design: Array,
    threshold: float,
    regressors: Array,
    residuals: Array,
    responses: Array,
    moments: Array,
    sums: Array,
    onsets: Indices,
    counters: Indices,
    is_alarmed: Mask,
    alarms: Indices,
) -> int:
    """Advance the tests, and return the number of new rows (sample, onset, test) in `alarms`.

    The taps of input j are those from `tap_limits[j]` up to `tap_limits[j + 1]`.
    """
    (p, n), m, test_count = responses.shape, residuals.shape[1], sums.shape[1]
    correlation, ratio, log_ratio, alarm_count = design[0], design[1], np.log(design[1]), 0
    errors, signals, following = np.empty(test_count), np.empty(test_count), np.empty(n)
    for t in range(len(residuals)):
        for i in range(m):
            error = residuals[t, i]
            errors[i] = signals[i] = signals[m + i] = signals[2 * m + i] = signals[3 * m + i] = 0.0
            if error == error:
                errors[i], signals[i], signals[m + i] = min(error * error, MAX_DEVIATION**2), 1.0, 1.0
                scale = max(np.sqrt(moments[1, i]), MIN_SCALE)
                error = min(max(error / scale, -MAX_DEVIATION), MAX_DEVIATION)
                moments[1, i] += SMOOTHING * ((error * scale) ** 2 - moments[1, i])
                signals[2 * m + i], moments[1, m + i] = moments[1, m + i], error
                for k in range(predictor.shape[1]):
                    signals[3 * m + i] += predictor[n + i, k] * regressors[t, 1 + k]
            errors[m + i] = errors[2 * m + i] = errors[3 * m + i] = error if error == error else 0.0
        for j in range(p):  # the predictor's response to this input alone
            product = square = 0.0
            for i in range(n + m):
                total = 0.0
                for tap in range(tap_limits[j], tap_limits[j + 1]):
                    total += predictor[i, n + tap] * regressors[t, 1 + n + tap]
                for k in range(n):
                    total += predictor[i, k] * responses[j, k]
                if i < n:
                    following[i] = total
                elif signals[i - n]:
                    product, square = product + total * errors[m + i - n], square + total * total
            for i in range(n):
                responses[j, i] = following[i]
            signals[4 * m + j] = np.sqrt(square)
            errors[4 * m + j] = product / signals[4 * m + j] if square > 0 else 0.0

        peak, peak_test, peak_side = 0.0, 0, 0
        for test in range(test_count):
            signal = signals[test] if counters[1] >= WARM_UP_SAMPLES else 0.0
            if test >= 2 * m and signal:
                moments[0, test] += SMOOTHING * (signal * signal - moments[0, test])
                signal = min(max(signal / np.sqrt(moments[0, test] + 1e-6), -MAX_DEVIATION), MAX_DEVIATION)
            for side in range(1 if test < m else 2):
                shift = (1 - 2 * side) * correlation * signal
                if test < m:
                    evidence = signal * (errors[test] * (1 - 1 / ratio) - log_ratio) / 2
                else:
                    evidence = shift * (errors[test] - shift / 2)
                if sums[side, test] <= 0:
                    onsets[side, test] = counters[0]
                total = max(sums[side, test] + evidence, 0.0)
                if total > peak:
                    peak, peak_test, peak_side = total, test, side
                sums[side, test] = min(total, threshold)  # so that an alarm ends soon after its cause
        if peak > threshold and not counters[2]:
            alarms[alarm_count, 0], alarms[alarm_count, 1] = counters[0], onsets[peak_side, peak_test]
            alarms[alarm_count, 2], alarm_count, counters[3] = peak_test, alarm_count + 1, 1
        counters[2] = is_alarmed[t] = peak > (threshold / 3 if counters[2] else threshold)
        counters[0], counters[1] = counters[0] + 1, counters[1] + 1
    return alarm_count
