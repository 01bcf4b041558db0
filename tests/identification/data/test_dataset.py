import numpy as np
import pytest

import latentgym as lg
from latentgym.identification.data.dataset import fill_ranges, find_true_ranges
from latentgym.identification.data.preprocessing import preprocess_data
from latentgym.statespace.delays import Taps


def make_dataset(lengths, missing_rows=()):
    u, y = np.random.default_rng(0).standard_normal((2, sum(lengths), 1))
    y[list(missing_rows)] = np.nan
    stops = np.cumsum(lengths)
    runs = [lg.Trajectory(u[start:stop], y[start:stop]) for start, stop in zip(stops - lengths, stops, strict=True)]
    return preprocess_data(runs).dataset


def test_ranges_and_masks_are_inverse():
    mask = np.random.default_rng(0).random(100) < 0.5
    np.testing.assert_array_equal(fill_ranges(100, *find_true_ranges(mask)), mask)


def test_windows_span_neither_a_gap_nor_two_runs():
    dataset = make_dataset([8, 7], missing_rows=[3])
    assert dataset.find_window_starts(3).tolist() == [0, 4, 5, 8, 9, 10, 11, 12]
    assert dataset.find_window_starts(3, maximum=3).tolist() == [0, 8, 12]
    assert dataset.count_windows(3) == 8
    with pytest.raises(ValueError, match="give 8 windows"):
        dataset.require_windows(3, 9)


def test_the_resolution_of_white_noise_is_a_millionth_of_its_deviation():
    np.testing.assert_allclose(make_dataset([500]).resolution, 1e-6, rtol=0.05)


def test_delayed_inputs_stay_within_their_run():
    dataset = make_dataset([6, 2, 5])
    delayed = dataset.delay_inputs(np.array([2]))
    np.testing.assert_array_equal(delayed.u, dataset.u[[0, 1, 2, 3, 8, 9, 10]])
    np.testing.assert_array_equal(delayed.y, dataset.y[[2, 3, 4, 5, 10, 11, 12]])
    assert delayed.run_starts.tolist() == [0, 4]


def test_taps_mask_the_outputs_until_the_longest_lag_has_passed():
    dataset = make_dataset([10])
    tapped = dataset.read_taps(Taps(np.array([0, 0]), np.array([0, 3])))
    np.testing.assert_array_equal(tapped.u[3:], np.hstack([dataset.u[3:], dataset.u[:-3]]))
    assert np.flatnonzero(np.isnan(tapped.y)).tolist() == [0, 1, 2]
