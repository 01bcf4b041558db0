import numpy as np

from latentgym.online.windows import WindowBuffer
from latentgym.statespace.change_detection import Inspection


def test_an_outlier_stays_imputed_and_a_persistent_deviation_is_restored():
    y = np.arange(1.0, 21.0)[:, None]
    is_gross = np.isin(np.arange(20), [5, 10, 11, 12])[:, None]
    buffer = WindowBuffer(2, 1, 1)
    buffer.append(-y, y, Inspection(np.zeros(20, dtype=bool), np.where(is_gross, 0.0, y), is_gross))
    samples, is_usable = buffer.take_windows(is_run_over=False)
    np.testing.assert_array_equal(samples[:, 1], np.where(np.arange(18) == 5, 0.0, y[:18, 0]))
    np.testing.assert_array_equal(is_usable, np.arange(2, 18) != 5)
    assert buffer.pending_count == 2


def test_a_repeated_extreme_value_is_masked_across_blocks():
    buffer = WindowBuffer(2, 1, 1)
    blocks = np.array([[1.0, 1.0, -9999.0], [-9999.0, -9999.0, 2.0]])[..., None]
    masked = [buffer.mask_sentinels(block, np.zeros(1), np.ones(1)) for block in blocks]
    np.testing.assert_array_equal(np.ravel(masked), [1, 1, -9999, np.nan, np.nan, 2])
