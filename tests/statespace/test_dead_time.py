import numpy as np
import pytest
from tapped_plants import make_dense_model, make_tapped_model

import latentgym as lg
from latentgym.statespace.dead_time import measure_dead_time
from latentgym.statespace.uncertainty import ModelUncertainty, make_exact_uncertainty

ROUNDING_STD = np.sqrt(1 / 12)


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pairs", [[35, 1], [15, 30]]),
        ("fractional", [[3.25, 0], [6, 0]]),
        ("missing path", [[2, np.nan], [9, 5]]),
        ("feedthrough", [[0, 0], [7, 2]]),
    ],
)
def test_an_exact_model_gives_the_first_lag_of_each_path(name, expected, is_dense):
    model = make_dense_model(make_tapped_model(name)) if is_dense else make_tapped_model(name)
    dead_time = measure_dead_time(model, make_exact_uncertainty(model))
    np.testing.assert_allclose(dead_time.mean, expected)
    np.testing.assert_allclose(dead_time.std, np.where(np.isnan(expected), np.nan, ROUNDING_STD))


@pytest.mark.parametrize(
    ("weights", "mean", "std"),
    [
        ([0.5, 0, 0], 0, ROUNDING_STD),
        ([0.1, 0, 1], 2, np.sqrt(1 / 12 + (0.4 / 1.1) ** 2 / 2)),
        ([0.2, 0, 1], 2, np.sqrt(1 / 12 + 2**2 + (0.4 / 1.2) ** 2 / 2)),
        ([0.2, 0, 0.1], np.nan, np.nan),
    ],
)
def test_only_a_significant_response_ends_the_dead_time(weights, mean, std):
    """The impulse response is `weights`. Its first entry, and so the step response, has a deviation of 0.1."""
    model = lg.InnovationModel(np.eye(3, k=1), np.c_[weights], np.eye(1, 3), None, np.zeros((3, 1)))
    uncertainty = ModelUncertainty(np.eye(4)[:, [0]], np.eye(6)[:, [4]], np.array([[0.1]]))
    np.testing.assert_allclose(np.ravel(measure_dead_time(model, uncertainty)), [mean, std])


def test_the_growth_of_an_unstable_response_does_not_hide_its_onset():
    model = lg.InnovationModel([[3.0]], [[1.0]], [[1.0]], None, [[3.0]]).with_input_delays([4])
    assert measure_dead_time(model, make_exact_uncertainty(model)).mean.item() == 4
