import numpy as np
import pandas as pd
import pytest

import latentgym as lg
from latentgym.evaluation.holdout import predict_by_persistence


@pytest.mark.parametrize("horizon", [1, 3, 10])
def test_persistence_equals_a_shifted_forward_fill(horizon):
    y = np.array([np.nan, 1.0, np.nan, np.nan, 4.0, 5.0])
    predictions = predict_by_persistence(lg.Trajectory(np.zeros(6), y), horizon)
    np.testing.assert_array_equal(predictions[:, 0], pd.Series(y).ffill().shift(horizon))
