import numpy as np
import pytest

import latentgym as lg
from latentgym.statespace.holdout import START_ROWS, HoldoutSplit, compute_fit_percent


def test_the_fit_is_100_for_the_outputs_and_0_for_their_mean():
    y = np.array([[1.0, 1.0], [np.nan, 2.0], [3.0, 3.0]])
    estimate = np.array([[1.0, 2.0], [9.0, 2.0], [3.0, 2.0]])
    assert compute_fit_percent(y, estimate) == pytest.approx([100, 0])


def test_the_tail_omits_the_start_rows_of_a_held_out_run():
    runs = [lg.Trajectory(y=np.arange(100.0)), lg.Trajectory(y=np.arange(100.0, 200.0))]
    split = HoldoutSplit(runs, 0.75)
    assert [len(run) for run in split.head] == [50]
    np.testing.assert_array_equal(split.tail.y.ravel(), np.r_[50:100, 100 + START_ROWS : 200])
