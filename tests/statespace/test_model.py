import copy
import pickle
from dataclasses import replace

import control
import numpy as np
import pytest
from plants import simulate_first_order

import latentgym as lg

AR = lg.InnovationModel(A=0.9, B=1.0, C=1.0, D=None, K=0.9, u_offset=5.0, y_offset=273.0, dt=0.5)


def test_prediction_and_simulation_errors_differ():
    system = lg.LinearSystem(A=0.9, B=1, C=1, W=1, V=0)
    data, model = lg.collect(lg.LinearEnv(system), 100_000), lg.Kalman(system).model_
    assert np.mean((data.y - model.predict(data)) ** 2) == pytest.approx(1, rel=0.02)
    assert np.mean((data.y - model.simulate(data.u)) ** 2) == pytest.approx(5.26, rel=0.05)


def test_forecast_matches_the_closed_form():
    past = lg.Trajectory(u=[5.0, 5.0], y=[273.0, 283.0])
    mean, std = AR.forecast(past, u=[6.0, 5.0, 5.0])
    np.testing.assert_allclose(mean[:, 0], 273 + np.array([9, 9.1, 8.19]))
    np.testing.assert_allclose(std[:, 0] ** 2, np.cumsum(0.81 ** np.arange(3)))


def test_forecast_after_a_gap_is_a_longer_forecast():
    longer = AR.forecast(lg.Trajectory(u=[5.0], y=[283.0]), steps=5)
    after_gap = AR.forecast(lg.Trajectory(u=[5.0] * 3, y=[283.0, np.nan, np.nan]), steps=3)
    np.testing.assert_allclose(after_gap, np.array(longer)[:, 2:])


def test_simulation_can_start_from_the_first_samples():
    u, y = simulate_first_order(steps=30, noise=0, start=7.0)
    model = lg.InnovationModel(0.5, 1, 1, None, 0)
    np.testing.assert_allclose(model.simulate(u, y[:3])[:, 0], y, atol=1e-12)
    assert model.simulate(u)[0, 0] == 0


def test_responses_agree_with_python_control(learned):
    model, omega = learned.model_, np.array([0.1, 1.0, 3.0])
    exported = model.to_control()
    np.testing.assert_allclose(model.frequency_response(omega), np.moveaxis(exported(np.exp(1j * omega)), -1, 0))
    pulses = control.impulse_response(exported, np.arange(6)).outputs
    np.testing.assert_allclose(model.impulse_response(6), np.moveaxis(pulses, -1, 0), atol=1e-12)


def test_the_exported_filter_predicts_as_we_do_in_steady_state(learned, fresh):
    response = control.forced_response(learned.model_.filter_to_control(), U=np.hstack([fresh.u, fresh.y]).T)
    np.testing.assert_allclose(
        response.outputs.T[100:], np.hstack([learned.predict(fresh), learned.estimate(fresh)])[100:], atol=1e-8
    )


def test_export_keeps_sample_time_and_names():
    plant = lg.InnovationModel(0.5, 1, 1, None, 0, dt=0.5, input_names=["valve.1"], output_names=["T"]).to_control()
    assert (plant.dt, plant.input_labels, plant.output_labels) == (0.5, ["valve_1"], ["T"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dt": -1}, "dt must be a positive"),
        ({"input_names": "valve"}, "2 distinct"),
        ({"output_names": ["a", "b"]}, "1 distinct"),
        ({"input_delays": [0, 1]}, "with_input_delays"),
        ({"input_delays": [0.5, 0]}, "whole numbers"),
        ({"input_correlation": 2}, "input_correlation"),
        ({"initial_mean": [1, 2, 3]}, "initial_mean"),
    ],
)
def test_invalid_models_are_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        lg.InnovationModel(np.eye(2), np.eye(2), [1, 1], None, [0, 0], **change)


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_models_are_immutable_and_share_no_array_with_the_caller(clone):
    offset = np.array([5.0])
    model = clone(lg.InnovationModel(0.5, 1, 1, None, 0, u_offset=offset).with_input_delays([2]))
    offset[0] = 0.0
    assert model.u_offset.item() == 5
    assert not any(value.flags.writeable for value in vars(model).values() if isinstance(value, np.ndarray))
    with pytest.raises(AttributeError):
        model.dt = 1.0


def test_the_delay_fast_paths_equal_the_whole_matrices(learned, fresh):
    delayed = replace(learned.model_, initial_excess_cov=None, input_std=0.0).with_input_delays([3, 1])
    dense = lg.InnovationModel(delayed.A, delayed.B, delayed.C, delayed.D, delayed.K, delayed.innovation_cov)
    data = replace(fresh[:200], y=np.where(np.arange(200)[:, None] % 17 == 5, np.nan, fresh.y[:200]))
    for evaluate in (
        lambda model: model.estimate(data),
        lambda model: model.predict(data),
        lambda model: model.simulate(data.u),
        lambda model: model.forecast(data[:-6], data.u[-6:]),
        lambda model: model.impulse_response(9),
        lambda model: model.frequency_response([0.3, 2.0]),
        lambda model: np.sort(np.abs(model.poles)),
    ):
        np.testing.assert_allclose(evaluate(delayed), evaluate(dense), atol=1e-7)
