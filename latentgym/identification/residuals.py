"""Tests of what is left in the one-step errors."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack
from scipy.special import chdtrc
lazy from scipy import fft

from latentgym.core.limits import MAX_DELAY
from latentgym.core.linalg import replace_zero_scales
from latentgym.core.validation import Array

MAX_TEST_ROWS = 50_000
MAX_JOINT_LAGS = 20  # tested together; each later lag is tested alone, with Bonferroni's correction
MAX_JOINT_REGRESSORS = 200
MAX_CORRELATIONS = 1_000_000
MAX_ERROR_SCORE = 5.0  # standard deviations
MIN_DENSE_SHARE = 0.6  # of the rows, with an error in each output
FAILURE_LEVEL = 0.01


@dataclass(frozen=True, eq=False)
class ResidualTests:
    """A right model leaves errors that neither their own past nor past inputs can predict."""

    sample_count: int
    autocorrelation: Array  # (lags, m): of each error, at lags 1, 2, ...
    input_correlation: Array  # (lags, m, p): of each error with each earlier input
    whiteness_p_value: float
    input_p_value: float

    def describe(self) -> list[str]:
        verdicts = [("white" if self.whiteness_p_value > FAILURE_LEVEL else "NOT white", self.whiteness_p_value)]
        if self.input_correlation.size:
            verdict = "uncorrelated" if self.input_p_value > FAILURE_LEVEL else "CORRELATED"
            verdicts.append((f"{verdict} with past inputs", self.input_p_value))
        lags = len(self.autocorrelation)
        return [f"The residuals are {verdict} (p = {p:.2g}, lags 1 to {lags})." for verdict, p in verdicts]


def run_residual_tests(u: Array, errors: Array, order: int) -> ResidualTests:
    """Score tests on inputs (T, p) and errors (T, m), NaN where missing, of a model with `order` states.

    They cover every lag up to a quarter of the record, or 1,000.
    """
    p, m = u.shape[1], errors.shape[1]
    signals = np.empty((m + p, min(len(errors), MAX_TEST_ROWS)))
    signals[:m], signals[m:] = errors[:MAX_TEST_ROWS].T, u[:MAX_TEST_ROWS].T
    missing = np.isnan(signals)
    observed, counts = ~missing, np.array([max(len(row) - np.count_nonzero(row), 1) for row in missing])
    signals[missing] = 0.0
    signals -= (signals.sum(axis=1) / counts)[:, None]
    signals[missing] = 0.0
    signals *= 1 / replace_zero_scales(np.sqrt(np.vecdot(signals, signals)))[:, None]
    # A few large errors, such as load steps, would make chance correlations look significant.
    limits = MAX_ERROR_SCORE / np.sqrt(counts[:m, None])
    for _ in range(2 if (np.abs(signals[:m]).max(axis=1, keepdims=True) > limits).any() else 0):
        signals[:m] = signals[:m].clip(-limits, limits)
        signals[:m] -= observed[:m] * signals[:m].sum(axis=1, keepdims=True) / counts[:m, None]
        signals[:m] /= replace_zero_scales(np.linalg.norm(signals[:m], axis=1, keepdims=True))
    lags = max(min(signals.shape[1] // 4, MAX_DELAY, MAX_CORRELATIONS // (m + p) ** 2), 1)
    # Entry [i, j, k] pairs channel i with channel j, k samples earlier. Scaled so, its variance is 1 / pairs.
    correlations, pairs = _compute_correlations(signals, lags), signals.shape[1]
    joint_lags = max(
        min(MAX_JOINT_LAGS, int(counts.min()) // (4 * max(p, m)), MAX_JOINT_REGRESSORS // max(p, m), lags), 1
    )
    # On a common grid of gaps, as with slow sensors, the products gather on few lags.
    is_sparse = counts[:m].min() < MIN_DENSE_SHARE * pairs
    if not observed[:m, MAX_JOINT_LAGS:].all():
        overlap = _compute_correlations(observed / np.sqrt(counts)[:, None], lags)[:m, :, 1:].clip(0.01)
        # Lag 0 stays as it is: it whitens the statistic, and is not tested.
        correlations[:m, :, 1:] /= np.sqrt(overlap * pairs / np.sqrt(np.outer(counts[:m], counts))[:, :, None])
    p_values = [
        _test_predictability(correlations, pairs, m, sources, 0 if is_sparse else joint_lags, order)
        for sources in (slice(0, m), slice(m, m + p))
    ]
    own = correlations[range(m), range(m), 1:].T.copy()
    return ResidualTests(int(counts[:m].min()), own, correlations[:m, m:, 1:].transpose(2, 0, 1).copy(), *p_values)


def _compute_correlations(signals: Array, lags: int) -> Array:
    """Return (k, k, lags + 1): the sums over t of signals[i, t] signals[j, t - lag], by overlapping FFT blocks."""
    block = 1 << int(lags).bit_length()
    block_count = -(-signals.shape[1] // block)
    padded = np.zeros((len(signals), block_count * block), dtype=np.float32)  # seven digits are ample for a test
    padded[:, : signals.shape[1]] = signals
    spectra = fft.rfft(padded.reshape(len(signals), block_count, block), 2 * block)
    later = spectra.copy()  # of each block joined with the next
    later[:, :-1, ::2] += spectra[:, 1:, ::2]
    later[:, :-1, 1::2] -= spectra[:, 1:, 1::2]
    products, earlier = np.zeros((len(signals), *spectra[:, 0].shape), dtype=spectra.dtype), spectra.conj()
    for index in range(block_count):
        products += later[:, None, index] * earlier[:, index]
    return np.asarray(fft.irfft(products)[:, :, : lags + 1], dtype=float)


def _test_predictability(correlations: Array, pairs: int, m: int, sources: slice, joint_lags: int, order: int) -> float:
    """Return the p-value that the first `m` channels are uncorrelated with the earlier samples of `sources`."""
    cross, own = correlations[:m, sources, 1:], correlations[sources, sources, :joint_lags]
    if not (k := len(own)):
        return 1.0
    if not joint_lags:  # on a sparse grid the lags are not exchangeable, so each is tested alone
        return float(min(cross.size * chdtrc(1, pairs * np.abs(cross).max() ** 2), 1.0))
    sequence = np.concatenate((own.transpose(1, 0, 2)[:, :, :0:-1], own), axis=2)
    steps = np.arange(joint_lags)
    gram = sequence[:, :, steps - steps[:, None] + joint_lags - 1].transpose(0, 2, 1, 3).reshape(k * joint_lags, -1)
    gram.flat[:: len(gram) + 1] += 1e-4
    leading = cross[:, :, :joint_lags].reshape(m, -1)
    _, solved, failed = lapack.dposv(gram, leading.T)
    explained = lapack.dposv(correlations[:m, :m, 0] + 1e-9 * np.eye(m), leading @ solved)[1]
    freedom = max(joint_lags * m * k - order * k, joint_lags * m * k / 4)
    joint = 1.0 if failed else chdtrc(freedom, pairs * explained.trace())
    # A slow input's correlations are smooth, so a narrow peak shows only in their differences.
    persistence = correlations[sources, sources, 1].diagonal()[:, None].clip(-0.999999, 0.999999)
    differences = (cross[:, :, :-1] - persistence * cross[:, :, 1:]) / np.sqrt(1 - persistence**2)
    peak = max(np.abs(cross).max(), np.abs(differences).max(initial=0.0))
    return float(min(2 * min(joint, 2 * cross.size * chdtrc(1, pairs * peak**2)), 1.0))
