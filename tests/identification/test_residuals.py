import numpy as np
import pytest
from scipy.signal import lfilter
from statsmodels.tsa.stattools import acf, ccf

from latentgym.identification.residuals import run_residual_tests

ROW_COUNT = 3000
GAPS = {
    "none": lambda rng: np.zeros((ROW_COUNT, 3), dtype=bool),
    "random": lambda rng: rng.random((ROW_COUNT, 3)) < 0.3,
    "outage": lambda rng: np.tile(np.arange(ROW_COUNT)[:, None] // 1000 == 1, 3),
    "run starts": lambda rng: np.tile(np.arange(ROW_COUNT)[:, None] % 30 < 8, 3),
}


def compute_p_values(gaps, seed, pole=0.0):
    rng = np.random.default_rng(seed)
    errors = lfilter([1], [1, -pole], rng.standard_normal((ROW_COUNT, 3)), axis=0)
    tests = run_residual_tests(rng.standard_normal((ROW_COUNT, 2)), np.where(GAPS[gaps](rng), np.nan, errors), 0)
    return tests.whiteness_p_value, tests.input_p_value


@pytest.mark.parametrize("gaps", GAPS)
def test_white_errors_fail_no_more_often_than_the_level(gaps):
    p_values = np.array([compute_p_values(gaps, seed) for seed in range(100)])
    assert ((p_values < 0.05).mean(axis=0) < 0.12).all()


@pytest.mark.parametrize("gaps", GAPS)
def test_correlated_errors_fail(gaps):
    assert compute_p_values(gaps, 0, pole=0.2)[0] < 1e-4


def test_correlations_match_statsmodels():
    rng = np.random.default_rng(0)
    u = rng.standard_normal((ROW_COUNT, 2))
    errors = lfilter([1], [1, -0.5], rng.uniform(-1, 1, (ROW_COUNT, 3)), axis=0)
    tests = run_residual_tests(u, errors, 0)
    lags = len(tests.autocorrelation)
    np.testing.assert_allclose(tests.autocorrelation[:, 2], acf(errors[:, 2], nlags=lags)[1:], atol=1e-6)
    expected = ccf(errors[:, 1], u[:, 0], adjusted=False)[1 : 1 + lags]
    np.testing.assert_allclose(tests.input_correlation[:, 1, 0], expected, atol=1e-6)


def test_a_correlation_at_a_long_lag_fails():
    u, errors = np.random.default_rng(0).standard_normal((2, 4000, 1))
    errors[700:] += 0.15 * u[:-700]
    tests = run_residual_tests(u, errors, 0)
    assert tests.input_p_value < 1e-4
    assert tests.whiteness_p_value > 0.01


def test_a_record_without_inputs_passes_the_input_test():
    errors = np.random.default_rng(0).standard_normal((200, 2))
    tests = run_residual_tests(np.zeros((200, 0)), errors, 0)
    assert tests.input_p_value == 1
    assert len(tests.describe()) == 1
