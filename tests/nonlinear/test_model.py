from dataclasses import replace

import numpy as np
import pytest
from nonlinear_plants import get_square_estimator, simulate_square

import latentgym as lg
from latentgym.nonlinear.equilibria import linearize_model
from latentgym.nonlinear.model import NonlinearModel

LINEAR = lg.InnovationModel(
    [[0.8, 0.1], [0, 0.5]], [[1, 0], [0.5, 2]], [1, -1], [0, 0.3], [0.4, 0.1], 0.01, [3, -2], 20, input_std=[2, 5]
).with_input_delays([4, 0])


@pytest.mark.parametrize("horizon", [1, 7])
def test_a_linear_model_is_a_special_case(horizon):
    rng = np.random.default_rng(0)
    data = lg.Trajectory(rng.standard_normal((200, 2)), 20 + rng.standard_normal(200))
    model = NonlinearModel.from_linear(LINEAR)
    np.testing.assert_allclose(model.predict(data, horizon)[100:], LINEAR.predict(data, horizon)[100:], atol=1e-8)
    local = linearize_model(model, np.array([1.0, 1.0]), np.array([np.nan]))
    np.testing.assert_allclose(local.impulse_response(20), LINEAR.impulse_response(20), atol=1e-10)


def test_forecast_bands_cover_fresh_data():
    data = simulate_square(5)
    covered = []
    for origin in range(50, 750, 20):
        mean, std = get_square_estimator().forecast(data[:origin], data.u[origin : origin + 20])
        covered.append(np.abs(data.y[origin : origin + 20] - mean) < 1.96 * std)
    assert 0.9 < np.mean(covered) < 1 and std.max() < 0.05


def test_arrays_of_the_wrong_shape_are_refused():
    model = get_square_estimator().model_
    with pytest.raises(ValueError, match="shapes"):
        replace(model, network=model.network._replace(W2=model.network.W2[:, :-1]))
