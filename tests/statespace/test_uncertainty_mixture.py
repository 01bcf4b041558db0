from dataclasses import replace

import control
import numpy as np
import pytest
from tapped_plants import make_estimator

import latentgym as lg
from latentgym.statespace.uncertainty import Alternative, ModelUncertainty


def make_model(gain, delay=0):
    return lg.InnovationModel(0.5, gain / 2, 1, 0, 0.3).with_input_delays(delay)


def make_gain_errors(std, *alternatives):
    return ModelUncertainty(np.eye(2, 1), np.eye(4, 1, -2), np.array([[std / 2]]), alternatives)


def test_the_deviations_and_the_draws_are_those_of_the_mixture():
    errors = make_gain_errors(0.1, Alternative(make_model(1.5, delay=3), 0.25, make_gain_errors(0.4)))
    estimator = make_estimator(make_model(1.0), errors)
    expected = np.sqrt(0.75 * 0.1**2 + 0.25 * (0.4**2 + 0.5**2))
    assert estimator.compute_dc_gain().std.item() == pytest.approx(expected)
    assert estimator.compute_step_response(60).std[-1].item() == pytest.approx(expected)
    models = estimator.sample_models(2000)
    assert sum(model.order == 4 for model in models) == 500
    gains = np.array([model.frequency_response([0.0]).real.item() for model in models])
    assert np.sqrt(np.mean((gains - 1) ** 2)) == pytest.approx(expected, rel=0.05)


def test_the_draws_have_the_reported_spread_if_an_alternative_has_no_errors():
    estimator = make_estimator(make_model(1.0), make_gain_errors(0.1, Alternative(make_model(1.05), 0.5)))
    gains = np.array([model.frequency_response([0.0]).real.item() for model in estimator.sample_models(2000)])
    assert np.sqrt(np.mean((gains - 1) ** 2)) == pytest.approx(estimator.compute_dc_gain().std.item(), rel=0.05)


@pytest.mark.filterwarnings("ignore:.*models that the data allow")
@pytest.mark.parametrize(("own_delay", "other_delay"), [(0, 12), (2, 12), (12, 0)])
def test_a_controller_is_checked_on_the_sampled_models_whatever_their_dead_time(own_delay, other_delay):
    errors = make_gain_errors(0.2, Alternative(make_model(30.0, other_delay), 0.03, make_gain_errors(30.0)))
    errors = replace(errors, root=np.array([[0.3]]))
    estimator = make_estimator(make_model(1.0, own_delay), errors)
    controller = lg.LQG(estimator, setpoint=1.0)
    loops = [
        control.feedback(model.to_control(), controller.to_control(), sign=1) for model in estimator.sample_models()
    ]
    expected = np.mean([np.abs(loop.poles()).max() < 1 for loop in loops])
    assert controller.stability_probability == pytest.approx(expected)
    assert expected < 1
