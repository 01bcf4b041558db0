import numpy as np
import pandas as pd

from latentgym.statespace.delays import Taps
from latentgym.statespace.missing_inputs import InputBuffer, find_last_observed, impute_tap_signals


def make_inputs():
    rng = np.random.default_rng(0)
    return np.where(rng.random((60, 2)) < 0.4, np.nan, rng.standard_normal((60, 2)))


def test_the_last_observed_value_is_a_forward_fill_within_each_run():
    u = make_inputs()
    restarts = np.arange(60) % 5 == 0
    values, ages = find_last_observed(u, restarts)
    expected = pd.DataFrame(u).groupby(restarts.cumsum()).ffill()
    np.testing.assert_array_equal(values, expected.fillna(0.0))
    np.testing.assert_array_equal(np.isinf(ages), expected.isna())


def test_the_buffer_equals_the_batch_imputation():
    u = make_inputs()
    parameters = (np.array([1.0, 2.0]), np.array([0.7, 1.0]), Taps(np.array([0, 0, 1]), np.array([0, 3, 2])))
    buffer = InputBuffer(*parameters)
    pushed = np.stack([buffer.push(row) for row in u], axis=1)
    np.testing.assert_allclose(pushed, impute_tap_signals(u, *parameters))
