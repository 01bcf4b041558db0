import numpy as np
import pytest
from plants import simulate_first_order

import latentgym as lg
from latentgym.identification.data.outliers import find_measurement_errors, find_quantization_steps
from latentgym.identification.data.preprocessing import preprocess_data


def make_dataset(u, y):
    return preprocess_data([lg.Trajectory(u, y)]).dataset


def find_outlier_rows(u, y):
    return np.flatnonzero(find_measurement_errors(make_dataset(u, y))[0]).tolist()


def test_gaussian_noise_has_no_outliers_and_no_transient():
    outliers, transient_length = find_measurement_errors(make_dataset(*simulate_first_order(noise=0.1)))
    assert (outliers.sum(), transient_length) == (0, 0)


@pytest.mark.parametrize("rows", [[700], [300, 900, 1500], [500, 501, 502], [0], [1999]])
def test_exactly_the_corrupted_rows_are_found(rows):
    u, y = simulate_first_order(noise=0.05)
    y[rows] += 30
    assert find_outlier_rows(u, y) == rows


def test_a_large_spike_does_not_hide_a_small_one():
    u, y = simulate_first_order(noise=0.05)
    y[[400, 1200]] += [1000, 3]
    assert find_outlier_rows(u, y) == [400, 1200]


@pytest.mark.parametrize("seed", range(6))
def test_a_spike_within_the_range_of_a_fast_output_is_found(seed):
    u, y = simulate_first_order(noise=0.05, seed=seed)
    y[1200] += 1.5
    assert find_outlier_rows(u, y) == [1200]


def test_a_lasting_level_shift_is_data():
    u, y = simulate_first_order(noise=0.05)
    assert find_outlier_rows(u, y + 5 * (np.arange(len(y)) >= 1000)) == []


def test_delayed_responses_to_pulses_are_data():
    u = np.zeros(2000)
    u[[100, 370, 720, 1010, 1400, 1750]] = 1
    assert find_outlier_rows(u, np.roll(u, 25) + 0.01 * np.random.default_rng(0).standard_normal(2000)) == []


def test_quantization_steps_are_measured_and_are_data():
    u, y = simulate_first_order(u=np.repeat([0.0, 1.0, 3.0, 2.0], 500), noise=0.05)
    quantized = 0.25 * np.round(y / 0.25)
    assert find_quantization_steps(make_dataset(u, quantized)) == pytest.approx([0.25 / quantized.std()], rel=1e-3)
    assert not find_quantization_steps(make_dataset(u, y)).any()
    assert find_outlier_rows(u, quantized) == []


def test_a_start_that_holds_the_only_input_step_is_no_transient():
    u, y = simulate_first_order(u=1.0 * (np.arange(2000) >= 10), noise=0.05)
    y[:60] += np.random.default_rng(1).standard_normal(60)
    assert find_measurement_errors(make_dataset(u, y))[1] == 0


def test_a_violent_start_is_a_transient():
    u, y = simulate_first_order(noise=0.05)
    y[:60] += np.random.default_rng(1).standard_normal(60)
    assert 60 <= find_measurement_errors(make_dataset(u, y))[1] <= 140
