import numpy as np
import pytest
from scipy.stats import norm

from latentgym.statespace.cusum import CusumBank, CusumDesign

ORDER = 3
OUTPUT_COUNT = 2
TAP_INPUTS = np.array([0, 0, 1])
THRESHOLD = 8.0


def compute_log_ratios(design, regressors, residuals):
    """Return the log-likelihood ratios (T, 2, tests), by the equations in plain NumPy."""
    m = OUTPUT_COUNT
    responses = np.zeros((2, ORDER))
    residual_squares = np.ones(m)
    previous_errors = np.ones(m)
    signal_squares = np.ones(2 * m + 2)
    log_ratios = np.zeros((len(residuals), 2, 4 * m + 2))
    for t, (row, residual) in enumerate(zip(regressors, residuals, strict=True)):
        is_observed = ~np.isnan(residual)
        scale = np.maximum(np.sqrt(residual_squares), 0.05)
        error = np.nan_to_num(np.clip(residual / scale, -3.5, 3.5))
        residual_squares[is_observed] += 0.02 * ((error * scale) ** 2 - residual_squares)[is_observed]
        output_signals = np.where(is_observed, [previous_errors, design.predictor[ORDER:] @ row[1:]], 0.0)
        previous_errors[is_observed] = error[is_observed]

        separate_taps = np.where(np.arange(2)[:, None] == TAP_INPUTS, row[1 + ORDER :], 0.0)
        responses, effects = np.hsplit(np.hstack([responses, separate_taps]) @ design.predictor.T, [ORDER])
        effects = np.where(is_observed, effects, 0.0)
        effect_norms = np.linalg.norm(effects, axis=1)
        gain_errors = effects @ error / np.maximum(effect_norms, 1e-300)
        if t < 10:
            continue

        signals = np.append(output_signals, effect_norms)
        signal_squares += np.where(signals != 0, 0.02 * (signals**2 - signal_squares), 0.0)
        signals = np.append(is_observed, np.clip(signals / np.sqrt(signal_squares + 1e-6), -3.5, 3.5))
        errors = np.append(np.tile(error, 3), gain_errors)
        means = design.correlation * np.outer([1, -1], signals)
        log_ratios[t, :, m:] = norm.logpdf(errors, loc=means) - norm.logpdf(errors)
        clipped = np.clip(residual, -3.5, 3.5)
        variance_ratios = norm.logpdf(clipped, scale=design.variance_ratio**0.5) - norm.logpdf(clipped)
        log_ratios[t, 0, :m] = np.nan_to_num(variance_ratios)
    return log_ratios


def run_page_test(log_ratios):
    """Return the final sums, the alarm flags and the alarms."""
    sums = np.zeros(log_ratios.shape[1:])
    onsets = np.zeros(sums.shape, dtype=int)
    flags = [False]
    alarms = []
    for t, ratios in enumerate(log_ratios):
        onsets[sums == 0] = t
        totals = np.maximum(sums + ratios, 0)
        sums = np.minimum(totals, THRESHOLD)
        flags.append(totals.max() > (THRESHOLD / 3 if flags[-1] else THRESHOLD))
        if flags[-1] and not flags[-2]:
            side, test = np.unravel_index(totals.argmax(), totals.shape)
            alarms.append((t, onsets[side, test], test))
    return sums, flags[1:], alarms


@pytest.mark.parametrize("block_size", [1, 7, 600])
@pytest.mark.parametrize("gap_share", [0.0, 0.3])
def test_the_kernel_equals_the_numpy_equations(block_size, gap_share):
    rng = np.random.default_rng(0)
    predictor = 0.3 * rng.standard_normal((ORDER + OUTPUT_COUNT, ORDER + len(TAP_INPUTS)))
    design = CusumDesign(predictor, np.array([0, 2, 3]), correlation=0.4, variance_ratio=2.0)
    regressors = rng.standard_normal((600, 1 + predictor.shape[1]))
    residuals = rng.standard_normal((600, OUTPUT_COUNT))
    residuals[100:150, 0] -= 1.5
    residuals[450:500, 1] *= 4
    residuals[rng.random(residuals.shape) < gap_share] = np.nan

    bank = CusumBank(ORDER, 2, OUTPUT_COUNT)
    flags = np.zeros(600, dtype=bool)
    for start in range(0, 600, block_size):
        rows = slice(start, start + block_size)
        bank.run_tests(design, regressors[rows], residuals[rows], THRESHOLD, flags[rows])

    expected_sums, expected_flags, expected_alarms = run_page_test(compute_log_ratios(design, regressors, residuals))
    assert len(expected_alarms) >= 2
    assert bank.alarms == expected_alarms
    np.testing.assert_array_equal(flags, expected_flags)
    np.testing.assert_allclose(bank.get_running_state()["cumulative_sums"], expected_sums, atol=1e-9)
