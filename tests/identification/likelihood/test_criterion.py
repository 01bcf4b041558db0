import pytest
from scipy.stats import chi2

from latentgym.identification.likelihood.criterion import SIGNIFICANCE_LEVEL, compute_aicc_penalty, is_significant


def test_significance_begins_at_the_chi_squared_quantile():
    quantile = chi2.isf(SIGNIFICANCE_LEVEL, 3)
    assert is_significant(quantile + 0.01, 3)
    assert not is_significant(quantile - 0.01, 3)
    assert not is_significant(quantile, 0)


def test_the_penalty_tends_to_akaikes_and_forbids_a_saturated_model():
    assert compute_aicc_penalty(10, 10**9, 2) == pytest.approx(20)
    assert compute_aicc_penalty(10, 52, 1) == pytest.approx(26)
    assert compute_aicc_penalty(10, 12, 1) > 1e12
