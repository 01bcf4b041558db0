import numpy as np
import pytest
from scipy.signal import lfilter

from latentgym.statespace.outlier_gate import WARM_UP_SAMPLES, OutlierGate


def test_recent_variances_are_an_exponential_average():
    innovations = np.random.default_rng(0).standard_normal((50, 2))
    gate = OutlierGate(np.ones(2), 6.0)
    assert gate.find_first_outlier(innovations, np.zeros((50, 2), dtype=bool)) == 50
    assert gate.recent_variances == pytest.approx(lfilter([0.05], [1, -0.95], innovations**2, axis=0)[-1])


def test_a_persistent_error_is_discarded_only_twice():
    gate = OutlierGate(np.ones(2), 6.0)
    for _ in range(WARM_UP_SAMPLES):
        gate.find_outliers(np.ones(2))
    masks = [gate.find_outliers(np.array([1.0, 100.0])) for _ in range(3)]
    np.testing.assert_equal(masks, [np.array([False, True]), np.array([False, True]), None])


@pytest.mark.parametrize(("spike_row", "expected_index"), [(WARM_UP_SAMPLES - 1, 20), (WARM_UP_SAMPLES, 10)])
def test_nothing_is_discarded_during_the_warm_up(spike_row, expected_index):
    innovations = np.ones((20, 1))
    innovations[spike_row] = 100.0
    gate = OutlierGate(np.ones(1), 6.0)
    assert gate.find_first_outlier(innovations, np.zeros((20, 1), dtype=bool)) == expected_index
