"""Tests of what is left in the one-step errors."""

from dataclasses import dataclass
from functools import partial
from math import ceil

import numpy as np
from scipy.linalg import lapack
from scipy.special import chdtrc
lazy from scipy import fft

from latentgym.core.limits import MAX_DELAY
from latentgym.core.linalg import replace_zero_scales
from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Indices, Mask

MAX_TEST_ROWS = 50_000
MAX_JOINT_LAGS = 20  # tested together; each later lag is tested alone, with Bonferroni's correction
MAX_JOINT_REGRESSORS = 200
MAX_CORRELATIONS = 1_000_000
MAX_ERROR_SCORE = 5.0  # standard deviations
MIN_DENSE_SHARE = 0.6  # of the rows, with an error in each output
MIN_OVERLAP = 0.01  # the least share of the rows that counts as paired at a lag
MAX_PERSISTENCE = 0.999999
FAILURE_LEVEL = 0.01


@dataclass(frozen=True, eq=False)
class ResidualTests:
    """A right model leaves errors that neither their own past nor past inputs can predict.

    Attributes:
        sample_count: the fewest errors of any output.
        autocorrelation: (lags, m) of each error, at lags 1, 2, ...
        input_correlation: (lags, m, p) of each error with each earlier input.
        whiteness_p_value: of the hypothesis that earlier errors predict nothing.
        input_p_value: likewise for earlier inputs.
    """

    sample_count: int
    autocorrelation: Array
    input_correlation: Array
    whiteness_p_value: float
    input_p_value: float

    def describe(self) -> list[str]:
        """Return one sentence for each test."""
        verdicts = [("white" if self.whiteness_p_value > FAILURE_LEVEL else "NOT white", self.whiteness_p_value)]
        if self.input_correlation.size:
            verdict = "uncorrelated" if self.input_p_value > FAILURE_LEVEL else "CORRELATED"
            verdicts.append((f"{verdict} with past inputs", self.input_p_value))
        lags = len(self.autocorrelation)
        return [f"The residuals are {verdict} (p = {p:.2g}, lags 1 to {lags})." for verdict, p in verdicts]


def run_residual_tests(u: Array, errors: Array, order: int) -> ResidualTests:
    """Return score tests that cover every lag up to a quarter of the record, or `MAX_DELAY`.

    Args:
        u: (T, p) the inputs, with NaN where missing.
        errors: (T, m) the one-step errors, likewise.
        order: the model's number of states, each of which has absorbed some correlation.
    """
    p, m = u.shape[1], errors.shape[1]
    row_count = min(len(errors), MAX_TEST_ROWS)
    signals = np.empty((m + p, row_count))
    signals[:m] = errors[:row_count].T
    signals[m:] = u[:row_count].T
    is_observed = ~np.isnan(signals)
    counts = np.array([max(np.count_nonzero(channel), 1) for channel in is_observed])
    _normalize_channels(signals, is_observed, counts)
    _clip_errors(signals[:m], is_observed[:m], counts[:m])

    # The channels have unit norm, so a correlation of white signals has the variance 1 / row_count.
    lags = max(min(row_count // 4, MAX_DELAY, MAX_CORRELATIONS // (m + p) ** 2), 1)
    spectra = _transform_blocks(signals, lags)
    correlations = _correlate_spectra(spectra[:m], spectra, lags)
    if not is_observed[:m, MAX_JOINT_LAGS:].all():
        # Lag 0 stays as it is: it whitens the statistic, and is not tested.
        correlations[:, :, 1:] /= _compute_gap_scales(is_observed, counts, m, lags)
    among_errors = correlations[:, :m]
    with_inputs = correlations[:, m:]
    error_count = int(counts[:m].min())
    # On a common grid of gaps, as with slow sensors, the products gather on few lags.
    if error_count < MIN_DENSE_SHARE * row_count:
        whiteness_p_value = _test_each_lag(among_errors, row_count)
        input_p_value = _test_each_lag(with_inputs, row_count) if p else 1.0
    else:
        width = max(p, m)
        joint_lags = max(min(MAX_JOINT_LAGS, int(counts.min()) // (4 * width), MAX_JOINT_REGRESSORS // width, lags), 1)
        test = partial(_test_predictability, among_errors[:, :, 0], row_count, joint_lags, order)
        whiteness_p_value = test(among_errors, among_errors)
        input_p_value = test(with_inputs, _correlate_spectra(spectra[m:], spectra[m:], joint_lags)) if p else 1.0
    autocorrelation = among_errors.diagonal()[1:].copy()
    input_correlation = with_inputs[:, :, 1:].transpose(2, 0, 1).copy()
    return ResidualTests(error_count, autocorrelation, input_correlation, whiteness_p_value, input_p_value)


def _normalize_channels(signals: Array, is_observed: Mask, counts: Indices) -> None:
    """Give each row of `signals` (k, T) zero mean and unit norm, in place, with 0 where it is not observed."""
    is_missing = ~is_observed
    np.copyto(signals, 0.0, where=is_missing)
    signals -= (signals.sum(axis=1) / counts)[:, None]
    np.copyto(signals, 0.0, where=is_missing)
    signals *= 1 / replace_zero_scales(np.sqrt(np.vecdot(signals, signals)))[:, None]


def _clip_errors(errors: Array, is_observed: Mask, counts: Indices) -> None:
    """Limit the normalised `errors` (m, T) in place. A few large ones would make chance correlations significant."""
    limits = MAX_ERROR_SCORE / np.sqrt(counts)
    if (np.maximum(errors.max(axis=1), -errors.min(axis=1)) <= limits).all():
        return
    for _ in range(2):  # normalising again enlarges what was clipped
        errors.clip(-limits[:, None], limits[:, None], out=errors)
        _normalize_channels(errors, is_observed, counts)


def _compute_gap_scales(is_observed: Mask, counts: Indices, m: int, lags: int) -> Array:
    """Return (m, m + p, lags) the deviation of each correlation from lag 1 on, relative to that without gaps."""
    spectra = _transform_blocks(is_observed / np.sqrt(counts)[:, None], lags)
    overlaps = _correlate_spectra(spectra[:m], spectra, lags)[:, :, 1:].clip(MIN_OVERLAP)
    observed_shares = np.sqrt(np.outer(counts[:m], counts)) / is_observed.shape[1]
    return np.asarray(np.sqrt(overlaps / observed_shares[:, :, None]))


def _transform_blocks(signals: Array, lags: int) -> Array:
    """Return the spectra of blocks of over `lags` samples, each padded to twice its length.

    The result is (k, 2, blocks, frequencies): real and imaginary parts are apart, so that loops over them vectorise.
    """
    channel_count, row_count = signals.shape
    length = 1 << int(lags).bit_length()
    whole_count, remainder = divmod(row_count, length)
    block_count = ceil(row_count / length)
    blocks = np.zeros((channel_count, block_count, 2 * length), dtype=np.float32)  # seven digits are ample for a test
    blocks[:, :whole_count, :length] = signals[:, : row_count - remainder].reshape(channel_count, whole_count, length)
    blocks[:, -1, :remainder] = signals[:, row_count - remainder :]
    spectra = fft.rfft(blocks)
    return np.stack((spectra.real, spectra.imag), axis=1)


def _correlate_spectra(later: Array, earlier: Array, lags: int) -> Array:
    """Return (a, b, lags + 1) the sums over t of later[i, t] earlier[j, t - lag], from `_transform_blocks`."""
    frequency_count = later.shape[-1]
    cross_spectra = np.empty((len(later), len(earlier), frequency_count), dtype=np.complex64)
    _sum_cross_spectra(later, earlier, cross_spectra.view(np.float32))
    return np.asarray(fft.irfft(cross_spectra)[:, :, : lags + 1], dtype=float)


@compile_kernel
def _sum_cross_spectra(later: Array, earlier: Array, cross_spectra: Array) -> None:
    """Sum each block of `later`, joined with the next, times the conjugate of that block of `earlier`.

    `cross_spectra` (a, b, 2 frequencies) receives real and imaginary parts in turn.
    """
    block_count, frequency_count = later.shape[2:]
    joined = np.empty((2, block_count, frequency_count), dtype=np.float32)
    total = np.empty((2, frequency_count), dtype=np.float32)
    for i in range(len(later)):
        for part in range(2):
            for block in range(block_count):
                for k in range(frequency_count):
                    joined[part, block, k] = later[i, part, block, k]
                # A delay by half the padded length changes the sign of every other frequency.
                for k in range(frequency_count if block + 1 < block_count else 0):
                    following = later[i, part, block + 1, k]
                    joined[part, block, k] += -following if k & 1 else following
        for j in range(len(earlier)):
            for k in range(frequency_count):
                total[0, k] = total[1, k] = 0.0
            for block in range(block_count):
                for k in range(frequency_count):
                    real, imaginary = earlier[j, 0, block, k], earlier[j, 1, block, k]
                    joined_real, joined_imaginary = joined[0, block, k], joined[1, block, k]
                    total[0, k] += joined_real * real + joined_imaginary * imaginary
                    total[1, k] += joined_imaginary * real - joined_real * imaginary
            for k in range(frequency_count):
                cross_spectra[i, j, 2 * k] = total[0, k]
                cross_spectra[i, j, 2 * k + 1] = total[1, k]


def _test_peak(peak: float, test_count: int, row_count: int) -> float:
    """Return Bonferroni's bound on the p-value of `peak`, the largest of `test_count` correlations."""
    return float(test_count * chdtrc(1, row_count * peak**2))


def _test_each_lag(correlations: Array, row_count: int) -> float:
    """Return the p-value that `correlations` (m, k, lags + 1) are zero from lag 1 on, without a joint test."""
    lagged = correlations[:, :, 1:]
    return min(_test_peak(np.abs(lagged).max(), lagged.size, row_count), 1.0)


def _test_predictability(
    error_correlation: Array, row_count: int, joint_lags: int, order: int, cross: Array, own: Array
) -> float:
    """Return the p-value that the errors are uncorrelated with the earlier samples of k sources.

    Args:
        error_correlation: (m, m) at lag 0.
        row_count: the length of the signals.
        joint_lags: the leading lags, which are also tested together by a regression.
        order: the model's number of states.
        cross: (m, k, lags + 1) the correlations of the errors with the sources.
        own: (k, k, at least joint_lags + 1) those among the sources.
    """
    m, k = cross.shape[:2]
    lagged = cross[:, :, 1:]
    leading = lagged[:, :, :joint_lags].reshape(m, -1)
    _, coefficients, failed = lapack.dposv(_make_lagged_gram(own, joint_lags), leading.T)
    explained = lapack.dposv(error_correlation + 1e-9 * np.eye(m), leading @ coefficients)[1]
    freedom = max(leading.size - order * k, leading.size / 4)
    joint_p_value = 1.0 if failed else float(chdtrc(freedom, row_count * explained.trace()))

    # A slow input's correlations are smooth, so a narrow peak shows only in their differences.
    persistence = own[:, :, 1].diagonal()[:, None].clip(-MAX_PERSISTENCE, MAX_PERSISTENCE)
    differences = (lagged[:, :, :-1] - persistence * lagged[:, :, 1:]) / np.sqrt(1 - persistence**2)
    peak = max(np.abs(lagged).max(), np.abs(differences).max(initial=0.0))
    peak_p_value = _test_peak(peak, 2 * lagged.size, row_count)
    return min(2 * min(joint_p_value, peak_p_value), 1.0)


def _make_lagged_gram(correlations: Array, lags: int) -> Array:
    """Return the Gram matrix (k lags, k lags) of `lags` successive samples of k channels, with a small ridge."""
    negative_lags = correlations.transpose(1, 0, 2)[:, :, lags - 1 : 0 : -1]
    two_sided = np.concatenate((negative_lags, correlations[:, :, :lags]), axis=2)
    steps = np.arange(lags)
    blocks = two_sided.take(steps - steps[:, None] + lags - 1, axis=2)
    gram = blocks.transpose(0, 2, 1, 3).reshape(len(correlations) * lags, -1)
    gram.flat[:: len(gram) + 1] += 1e-4
    return gram
