import numpy as np
import pytest
from plants import make_random_env

import latentgym as lg
from latentgym.identification.data.moments import compute_lagged_moments, correlate_signals
from latentgym.identification.data.preprocessing import preprocess_data


@pytest.fixture(scope="module")
def dataset():
    return preprocess_data([lg.collect(make_random_env(), 500)]).dataset


@pytest.mark.parametrize("noise", [1.0, 0.0], ids=["direct", "prewhitened"])
def test_moments_equal_the_gram_matrix_of_all_complete_windows(noise):
    run = lg.collect(make_random_env(process_noise=noise, sensor_noise=noise), 700)
    run.y[[100, 104, 600], 1] = np.nan
    dataset = preprocess_data([run[:300], run[300:303], run[303:]]).dataset
    rows = [
        np.r_[1, dataset.signals[t - 5 : t][::-1].ravel(), dataset.signals[t]]
        for start, stop in zip(dataset.run_starts, dataset.run_stops, strict=True)
        for t in range(start + 5, stop)
    ]
    rows = np.array(rows)[~np.isnan(rows).any(axis=1)]
    moments = compute_lagged_moments(dataset, 5)
    assert moments.count == len(rows)
    np.testing.assert_allclose(moments.factor.T @ moments.factor, rows.T @ rows, atol=1e-6)


@pytest.mark.parametrize(("first_width", "second_width", "lag_count"), [(1, 1, 1), (4, 2, 7), (6, 5, 12)])
def test_correlations_equal_the_sums_of_products(first_width, second_width, lag_count):
    rng = np.random.default_rng(0)
    first = rng.standard_normal((53, first_width))
    second = rng.standard_normal((53, second_width))
    expected = np.hstack([first[: 53 - lag].T @ second[lag:] for lag in range(lag_count)])
    np.testing.assert_allclose(correlate_signals(first, second, lag_count), expected, atol=1e-12)


def test_truncation_keeps_the_windows_and_drops_the_oldest_lags(dataset):
    signals = dataset.signals
    rows = np.hstack([np.ones((495, 1)), signals[4:-1], signals[3:-2], signals[5:]])
    factor = compute_lagged_moments(dataset, 5).truncate(2).factor
    np.testing.assert_allclose(factor.T @ factor, rows.T @ rows, atol=1e-9)


def test_residual_factors_match_least_squares(dataset):
    signals = dataset.signals
    regressors = np.hstack([np.ones((495, 1)), signals[4:-1], signals[3:-2]])
    residuals = signals[5:] - regressors @ np.linalg.lstsq(regressors, signals[5:])[0]
    root = compute_lagged_moments(dataset, 5).residual_factors[2]
    np.testing.assert_allclose(root @ root.T, residuals.T @ residuals, atol=1e-8)


def test_a_window_past_the_limit_is_refused(dataset):
    with pytest.raises(ValueError, match="past the limit"):
        compute_lagged_moments(dataset, 10**6)
