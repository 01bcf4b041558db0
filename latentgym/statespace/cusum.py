"""A bank of CUSUM tests (Page, Biometrika 41, 1954) on a model's whitened innovations.

While the model holds, these residuals have unit variance, and no signal that is known beforehand predicts them.
With m outputs and p inputs, there are 4 m + p tests, in this order:

```text
variance          m    of each residual
offset            m    its correlation with a constant
autocorrelation   m    its correlation with its previous value
scale             m    its correlation with the predicted output
gain              p    the residuals' correlation with the predicted effect of each input
```

Each test sums a log-likelihood ratio, `sum[t] = max(sum[t-1] + ratio[t], 0)`. A correlation test has two sides, for
a positive and a negative correlation. A variance test uses only the first side, for an increase.
"""

from typing import NamedTuple

import numpy as np

from latentgym.core.resumable import Resumable
from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Indices, Mask
from latentgym.statespace.outlier_gate import WARM_UP_SAMPLES

OUTPUT_TESTS = ("variance", "offset", "autocorrelation", "scale")
MAX_DEVIATION = 3.5  # each signal is clipped, so that a few samples cannot raise an alarm
MIN_SCALE = 0.05  # of the innovations, relative to the model's; below it, only rounding error is left
SMOOTHING = 0.02  # of the running mean squares that normalise each test
MEAN_SQUARE_REGULARIZATION = 1e-6
HYSTERESIS_RATIO = 3  # an alarm ends once every sum is this many times below the threshold
MAX_ALARMS = 1000


class CusumDesign(NamedTuple):
    """The parameters of the tests, for a model with n core states and k input taps.

    Attributes:
        predictor: The map (n + m, n + k) from (x, u) to the next state and the whitened predicted outputs.
        tap_limits: Input j has the taps from `tap_limits[j]` up to `tap_limits[j + 1]`, (p + 1,).
        correlation: The correlation under the alternative hypothesis.
        variance_ratio: The residuals' variance under the alternative hypothesis.
    """

    predictor: Array
    tap_limits: Indices
    correlation: float
    variance_ratio: float


class CusumBank(Resumable):
    """The running state of the tests.

    Attributes:
        alarms: The (sample, onset, test index) of the last `MAX_ALARMS` alarms.
        is_alarmed: Whether an alarm is active at the latest sample.
        has_alarmed: Whether an alarm has begun since `clear`.
    """

    saved_fields = {
        "input_responses": "_responses",
        "residual_mean_squares": "_residual_squares",
        "previous_residuals": "_previous_errors",
        "signal_mean_squares": "_signal_squares",
        "cumulative_sums": "_sums",
        "onset_samples": "_onsets",
        "sample_count": "_sample_count",
        "run_sample_count": "_run_sample_count",
        "is_alarmed": "is_alarmed",
        "has_alarmed": "has_alarmed",
        "alarms": "alarms",
    }

    def __init__(self, order: int, input_count: int, output_count: int) -> None:
        test_count = len(OUTPUT_TESTS) * output_count + input_count
        self._responses = np.zeros((input_count, order))
        self._residual_squares = np.ones(output_count)
        self._previous_errors = np.ones(output_count)
        self._signal_squares = np.ones(test_count - 2 * output_count)  # variance and offset tests have no such signal
        self._sums = np.zeros((2, test_count))
        self._onsets = np.zeros((2, test_count), dtype=np.int64)
        self._sample_count = 0
        self._run_sample_count = 0
        self.is_alarmed = False
        self.has_alarmed = False
        self.alarms: list[tuple[int, int, int]] = []

    def restart(self) -> None:
        """Begin a new run, and keep the cumulative sums."""
        self._responses[:] = 0.0
        self._run_sample_count = 0

    def clear(self) -> None:
        """Reset the cumulative sums, and end any alarm."""
        self._sums[:] = 0.0
        self.is_alarmed = False
        self.has_alarmed = False

    def run_tests(
        self, design: CusumDesign, regressors: Array, residuals: Array, threshold: float, is_alarmed: Mask
    ) -> None:
        """Advance the tests by T > 0 samples.

        Args:
            design: The parameters of the tests.
            regressors: The filter's rows (1, x, u), (T, 1 + n + k).
            residuals: The whitened innovations (T, m), with NaN for a missing output.
            threshold: The cumulative sum above which an alarm begins.
            is_alarmed: Receives the per-sample alarm flags (T,).
        """
        alarms = np.empty((len(residuals), 3), dtype=np.int64)
        alarm_count = _run_tests(
            *design,
            regressors,
            residuals,
            threshold,
            self._sample_count,
            self._run_sample_count,
            self.is_alarmed,
            self._responses,
            self._residual_squares,
            self._previous_errors,
            self._signal_squares,
            self._sums,
            self._onsets,
            is_alarmed,
            alarms,
        )
        self._sample_count += len(residuals)
        self._run_sample_count += len(residuals)
        self.is_alarmed = bool(is_alarmed[-1])
        if alarm_count:
            self.has_alarmed = True
            new_alarms = map(tuple, alarms[:alarm_count].tolist())
            self.alarms = [*self.alarms, *new_alarms][-MAX_ALARMS:]


@compile_kernel
def _run_tests(
    predictor: Array,
    tap_limits: Indices,
    correlation: float,
    variance_ratio: float,
    regressors: Array,
    residuals: Array,
    threshold: float,
    sample_count: int,
    run_sample_count: int,
    was_alarmed: bool,
    responses: Array,
    residual_squares: Array,
    previous_errors: Array,
    signal_squares: Array,
    sums: Array,
    onsets: Indices,
    is_alarmed: Mask,
    alarms: Indices,
) -> int:
    """Run every step in one compiled call, and return the number of alarms. The last eight arrays are modified."""
    row_count, m = residuals.shape
    # Correlation test c correlates signals[:, c] with errors[:, c]. Both are zero where an output is missing.
    signals = np.zeros((row_count, sums.shape[1] - m))
    errors = np.zeros(signals.shape)
    _fill_output_errors(residuals, residual_squares, errors)
    _fill_output_signals(predictor, regressors, residuals, errors, previous_errors, signals)
    _fill_gain_tests(predictor, tap_limits, regressors, residuals, responses, signals, errors)

    tested = slice(max(WARM_UP_SAMPLES - run_sample_count, 0), row_count)
    log_ratios = np.zeros((row_count, 2, sums.shape[1]))
    _normalize_signals(signals[tested], signal_squares)
    _fill_variance_ratios(residuals[tested], variance_ratio, log_ratios[tested])
    _fill_correlation_ratios(signals[tested], errors[tested], correlation, log_ratios[tested])
    return _accumulate_ratios(log_ratios, threshold, sample_count, was_alarmed, sums, onsets, is_alarmed, alarms)


@compile_kernel
def _clip_deviation(value: float) -> float:
    """Return `value` limited to `MAX_DEVIATION` in magnitude."""
    return min(max(value, -MAX_DEVIATION), MAX_DEVIATION)


@compile_kernel
def _fill_output_errors(residuals: Array, mean_squares: Array, errors: Array) -> None:
    """Write each residual, divided by its running RMS and clipped, to the errors of its three correlation tests."""
    row_count, m = residuals.shape
    for t in range(row_count):
        for i in range(m):
            if np.isnan(residuals[t, i]):
                continue
            scale = max(np.sqrt(mean_squares[i]), MIN_SCALE)
            error = _clip_deviation(residuals[t, i] / scale)
            mean_squares[i] += SMOOTHING * ((error * scale) ** 2 - mean_squares[i])
            errors[t, i] = errors[t, m + i] = errors[t, 2 * m + i] = error


@compile_kernel
def _fill_output_signals(
    predictor: Array, regressors: Array, residuals: Array, errors: Array, previous_errors: Array, signals: Array
) -> None:
    """Write each observed output's three signals: a constant, its previous error and its whitened prediction."""
    row_count, m = residuals.shape
    n = len(predictor) - m
    for t in range(row_count):
        for i in range(m):
            if np.isnan(residuals[t, i]):
                continue
            prediction = 0.0
            for k in range(predictor.shape[1]):
                prediction += predictor[n + i, k] * regressors[t, 1 + k]
            signals[t, i] = 1.0
            signals[t, m + i] = previous_errors[i]
            signals[t, 2 * m + i] = prediction
            previous_errors[i] = errors[t, i]


@compile_kernel
def _fill_gain_tests(
    predictor: Array,
    tap_limits: Indices,
    regressors: Array,
    residuals: Array,
    responses: Array,
    signals: Array,
    errors: Array,
) -> None:
    """Write the signal and the error of each input's gain test, and advance `responses` (p, n).

    Row j of `responses` is the predictor's state due to input j alone. The signal is the norm of that input's effect
    on the observed outputs, and the error is the projection of their errors on that effect.
    """
    p, n = responses.shape
    row_count, m = residuals.shape
    effect = np.empty(n + m)  # on the next state, then on the outputs
    for t in range(row_count):
        for j in range(p):
            for i in range(n + m):
                total = 0.0
                for tap in range(tap_limits[j], tap_limits[j + 1]):
                    total += predictor[i, n + tap] * regressors[t, 1 + n + tap]
                for k in range(n):
                    total += predictor[i, k] * responses[j, k]
                effect[i] = total
            for k in range(n):
                responses[j, k] = effect[k]

            inner_product = 0.0
            squared_norm = 0.0
            for i in range(m):
                if not np.isnan(residuals[t, i]):
                    inner_product += effect[n + i] * errors[t, i]
                    squared_norm += effect[n + i] * effect[n + i]
            if squared_norm > 0:
                norm = np.sqrt(squared_norm)
                signals[t, 3 * m + j] = norm
                errors[t, 3 * m + j] = inner_product / norm


@compile_kernel
def _normalize_signals(signals: Array, mean_squares: Array) -> None:
    """Divide each signal after the constants by its running RMS, and clip it. A zero leaves that RMS unchanged."""
    first_column = signals.shape[1] - len(mean_squares)
    for t in range(len(signals)):
        for index in range(len(mean_squares)):
            signal = signals[t, first_column + index]
            if signal != 0:
                mean_squares[index] += SMOOTHING * (signal * signal - mean_squares[index])
                scale = np.sqrt(mean_squares[index] + MEAN_SQUARE_REGULARIZATION)
                signals[t, first_column + index] = _clip_deviation(signal / scale)


@compile_kernel
def _fill_variance_ratios(residuals: Array, variance_ratio: float, log_ratios: Array) -> None:
    """Write the log-likelihood ratio of N(0, `variance_ratio`) to N(0, 1) at each clipped residual."""
    slope = 1 - 1 / variance_ratio
    intercept = np.log(variance_ratio)
    for t in range(len(residuals)):
        for i in range(residuals.shape[1]):
            if not np.isnan(residuals[t, i]):
                square = _clip_deviation(residuals[t, i]) ** 2
                log_ratios[t, 0, i] = (slope * square - intercept) / 2


@compile_kernel
def _fill_correlation_ratios(signals: Array, errors: Array, correlation: float, log_ratios: Array) -> None:
    """Write the log-likelihood ratios of N(mean, 1) and N(-mean, 1) to N(0, 1), with mean = correlation * signal."""
    first_test = log_ratios.shape[2] - signals.shape[1]
    for t in range(len(signals)):
        for index in range(signals.shape[1]):
            mean = correlation * signals[t, index]
            log_ratios[t, 0, first_test + index] = mean * (errors[t, index] - mean / 2)
            log_ratios[t, 1, first_test + index] = -mean * (errors[t, index] + mean / 2)


@compile_kernel
def _accumulate_ratios(
    log_ratios: Array,
    threshold: float,
    first_sample: int,
    was_alarmed: bool,
    sums: Array,
    onsets: Indices,
    is_alarmed: Mask,
    alarms: Indices,
) -> int:
    """Add `log_ratios` (T, 2, tests) to `sums`, and return the number of rows (sample, onset, test) put in `alarms`.

    `onsets` (2, tests) holds the sample at which each sum last left zero.
    """
    alarm_count = 0
    for t in range(len(log_ratios)):
        peak = 0.0
        peak_test = 0
        peak_side = 0
        for test in range(sums.shape[1]):
            for side in range(2):
                if sums[side, test] <= 0:
                    onsets[side, test] = first_sample + t
                total = max(sums[side, test] + log_ratios[t, side, test], 0.0)
                sums[side, test] = min(total, threshold)  # so that an alarm ends soon after its cause
                if total > peak:
                    peak = total
                    peak_test = test
                    peak_side = side
        limit = threshold / HYSTERESIS_RATIO if was_alarmed else threshold
        is_alarmed[t] = peak > limit
        if is_alarmed[t] and not was_alarmed:
            alarms[alarm_count, 0] = first_sample + t
            alarms[alarm_count, 1] = onsets[peak_side, peak_test]
            alarms[alarm_count, 2] = peak_test
            alarm_count += 1
        was_alarmed = is_alarmed[t]
    return alarm_count
