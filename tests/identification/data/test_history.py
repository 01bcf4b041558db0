import numpy as np
import pytest
from scipy.signal import lfilter

import latentgym as lg
from latentgym.identification.data.history import count_affordable_lags, select_history
from latentgym.identification.data.preprocessing import preprocess_data


def make_dataset(lag, noise=1.0, steps=3000):
    """y[t] = 0.6 y[t - lag] + u[t - 1] + noise."""
    u, errors = np.random.default_rng(0).standard_normal((2, steps))
    y = lfilter([1], np.r_[1, np.zeros(lag - 1), -0.6], np.append(0, u[:-1]) + noise * errors)
    return preprocess_data([lg.Trajectory(u, y)]).dataset


@pytest.mark.parametrize("lag", [3, 16])
def test_the_history_is_near_the_true_lag(lag):
    moments, history = select_history(make_dataset(lag))
    assert lag <= history <= lag + 3
    assert history < 0.7 * moments.lags


def test_noise_free_data_get_the_shortest_exact_history():
    assert select_history(make_dataset(3, noise=0.0))[1] == 3


def test_each_regressor_keeps_three_windows():
    # 100 - lags >= 3 * 2 * lags
    assert count_affordable_lags(make_dataset(1, steps=100), maximum=50) == 14


def test_a_short_record_is_refused():
    with pytest.raises(ValueError, match="Too little data"):
        select_history(make_dataset(1, steps=8))
