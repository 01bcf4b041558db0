import copy
import pickle
from dataclasses import replace

import control
import numpy as np
import pytest
from tapped_plants import (
    PATHS,
    U_OFFSET,
    make_data,
    make_dense_model,
    make_dense_uncertainty,
    make_estimator,
    make_tapped_model,
    make_uncertainty,
    simulate_paths,
)

import latentgym as lg
from latentgym.statespace.delays import Taps
from latentgym.statespace.equilibrium import shift_to_equilibrium
from latentgym.statespace.model import attach_registers
from latentgym.statespace.smoothing import smooth_outputs
from latentgym.statespace.uncertainty import Alternative, ModelUncertainty

OMEGA = np.array([0.0, 0.03, 0.4, 2.0])
EVALUATIONS = {
    "estimate": lambda model, data: model.estimate(data),
    "predict": lambda model, data: model.predict(data),
    "predict 7 ahead": lambda model, data: model.predict(data, 7),
    "predict 50 ahead": lambda model, data: model.predict(data, 50),
    "predict a run shorter than the lags": lambda model, data: model.predict(data[:3]),
    "predict many runs": lambda model, data: make_estimator(model).predict([make_data("pairs", 50)] * 20),
    "forecast": lambda model, data: model.forecast(data[:-50], data.u[-50:]),
    "forecast a held input": lambda model, data: model.forecast(data, steps=50),
    "simulate": lambda model, data: model.simulate(data.u, data.y[:20]),
    "impulse response": lambda model, data: model.impulse_response(60),
    "short impulse response": lambda model, data: model.impulse_response(2),
    "frequency response": lambda model, data: model.frequency_response(OMEGA),
    "poles": lambda model, data: model.poles,
    "smoothing": lambda model, data: smooth_outputs(model, data),
    "likelihood": lambda model, data: model.compute_log_likelihood(data),
}


@pytest.fixture(params=PATHS)
def name(request):
    return request.param


def test_taps_describe_their_inputs():
    taps = Taps(np.array([0, 0, 1, 2, 2]), np.array([0, 2, 0, 1, 3]))
    assert taps.input_count == 3
    assert taps.delays.tolist() == [0, 0, 1]
    assert taps.register_lengths.tolist() == [2, 0, 3]
    assert taps.source_indices.tolist() == [5, 1, 6, 2, 4]
    assert taps.with_delays(np.array([1, 4, 0])).lags.tolist() == [1, 3, 4, 0, 2]
    assert taps.sum_by_input(np.arange(5.0)).tolist() == [1, 2, 7]
    u = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    assert taps.read_signals(u, np.array([-1, -2, -3])).tolist() == [[1, -1, 2, -3, -3], [4, -1, 5, 3, -3]]


def test_each_input_has_one_register_as_long_as_its_largest_lag():
    model = make_tapped_model("pairs")
    assert model.order == 2 + 35 + 30
    assert model.input_delays.tolist() == [15, 1]
    assert model.input_names == ("reflux", "steam")
    assert model.core.input_names == ("reflux[t-15]", "reflux[t-35]", "steam[t-1]", "steam[t-30]")


def test_the_plant_equals_its_transfer_functions(name):
    model = replace(make_tapped_model(name), initial_mean=0.0)
    u = make_data(name).u
    expected = simulate_paths(name, u)
    np.testing.assert_allclose(model.simulate(u), expected, atol=1e-12)
    exported = control.forced_response(model.to_control(), U=(u - U_OFFSET).T).outputs.T
    np.testing.assert_allclose(exported + model.y_offset, expected, atol=1e-12)


def test_a_missing_path_is_exactly_zero():
    model = make_tapped_model("missing path")
    assert not model.impulse_response(50)[:, 0, 1].any()
    assert not model.frequency_response(OMEGA)[:, 0, 1].any()


@pytest.mark.parametrize("evaluation", EVALUATIONS)
def test_the_fast_paths_equal_the_dense_model(name, evaluation):
    model = make_tapped_model(name)
    data = make_data(name, gap_share=0.05)
    evaluate = EVALUATIONS[evaluation]
    np.testing.assert_allclose(evaluate(model, data), evaluate(make_dense_model(model), data), atol=1e-6)


def test_the_exported_filter_predicts_as_the_model_does(name):
    model = replace(make_tapped_model(name), initial_mean=0.0, initial_excess_cov=None)
    data = make_data(name)
    deviations = np.hstack([data.u - model.u_offset, data.y - model.y_offset])
    response = control.forced_response(model.filter_to_control(), U=deviations.T).outputs.T
    expected = np.hstack([model.predict(data) - model.y_offset, model.estimate(data)])
    np.testing.assert_allclose(response, expected, atol=1e-10)


def test_the_continuous_plant_has_no_dead_time(name):
    model = make_tapped_model(name)
    continuous = model.to_continuous()
    assert continuous.nstates == 2
    np.testing.assert_allclose(continuous.dcgain(), model.frequency_response([0.0])[0].real, atol=1e-12)


def test_each_tap_reads_the_same_imputed_input(name):
    model = replace(make_tapped_model(name), input_std=[1.0, 2.0], input_correlation=[0.5, 0.9])
    u = make_data(name, gap_share=0.2).u
    imputed, errors = make_dense_model(model).prepare_inputs(u)
    signals, signal_errors = model.prepare_inputs(u)
    for tap, (channel, lag) in enumerate(zip(*model.taps, strict=True)):
        np.testing.assert_array_equal(signals[lag:, tap], imputed[: len(u) - lag, channel])
        np.testing.assert_array_equal(signal_errors[lag:, tap], errors[: len(u) - lag, channel])
        assert not signals[:lag, tap].any()
        assert (signal_errors[:lag, tap] > model.input_std[channel]).all()


@pytest.mark.parametrize(
    "clone",
    [
        replace,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: replace(model, input_delays=0),
        lambda model: model.with_core(model.core),
        lambda model: model.with_input_delays(model.input_delays),
    ],
)
def test_copies_keep_every_field(name, clone):
    model = make_tapped_model(name)
    cloned = clone(model)
    np.testing.assert_equal(vars(replace(cloned)), vars(replace(model)))
    assert not any(array.flags.writeable for array in (*cloned.taps, cloned.input_delays))


def test_with_input_delays_moves_the_taps_of_an_input_together():
    model = make_tapped_model("pairs")
    moved = model.with_input_delays([0, 4])
    assert moved.taps.lags.tolist() == [0, 20, 4, 33]
    np.testing.assert_array_equal(moved.core.B, model.core.B)
    assert model.with_input_delays(0).taps.lags.tolist() == [0, 20, 0, 29]


def test_one_tap_per_input_is_a_plain_delay():
    core = lg.InnovationModel(0.5, [[1.0, 2.0]], 1, [[0.0, 3.0]], 0.1, input_names=["a", "b"])
    model = attach_registers(core, Taps.from_delays([3, 0]), ["a", "b"])
    assert model.input_taps is None
    assert model.core.input_names == ("a", "b")
    np.testing.assert_equal(vars(replace(model)), vars(replace(core.with_input_delays([3, 0]))))
    np.testing.assert_equal(tuple(core.taps), ([0, 1], [0, 0]))


def test_a_model_without_inputs_has_no_taps():
    model = lg.InnovationModel(0.5, None, 1, None, 0.1)
    assert model.taps.input_count == 0
    assert model.with_core(model).impulse_response(3).shape == (3, 1, 0)
    assert model.frequency_response(OMEGA).shape == (4, 1, 0)


@pytest.mark.parametrize(
    ("taps", "change", "cause"),
    [
        (([0, 0, 1], [2, 1, 0]), {}, "sort the taps"),
        (([0, 0, 1], [1, 1, 0]), {}, "merge duplicates"),
        (([0, 0, 0], [0, 1, 2]), {}, "each index of the 2 input"),
        (([0, 0.5, 1], [0, 1, 2]), {}, "each index of the 2 input"),
        (([0, 0, 1], [0, 1.5, 0]), {}, "whole numbers"),
        (([0, 0, 1], [-1, 1, 0]), {}, "whole numbers"),
        (([0, 0, 1], [0, 1001, 0]), {}, "from 0 to 1,000"),
        (([0, 0, 1], [0, 1]), {}, "taps.lags must have 3"),
        (([0, 1], [0, 1]), {}, "one for each of 2 taps"),
        (3, {}, "must be Taps"),
        (([0, 0, 1], [0, 1, 0]), {"D": [0, 1, 0]}, "only lag 0"),
        (([0, 0, 1], [0, 1, 0]), {"u_offset": [1, 2, 2]}, "core.u_offset"),
        (([0, 0, 1], [0, 1, 0]), {"input_std": [1, 2, 2]}, "core.input_std"),
    ],
)
def test_attach_registers_rejects_invalid_arguments(taps, change, cause):
    core = replace(lg.InnovationModel(0.5, np.ones((1, 3)), 1, None, 0.1), **change)
    with pytest.raises(ValueError, match=cause):
        attach_registers(core, taps, ["a", "b"])


def test_inconsistent_dead_time_is_rejected():
    model = make_tapped_model("pairs")
    with pytest.raises(ValueError, match="dead time of its own"):
        model.with_core(model)
    with pytest.raises(ValueError, match="smallest lags"):
        replace(model, input_delays=[1, 1])
    with pytest.raises(ValueError, match="attach_registers"):
        replace(model, input_taps=Taps(model.taps.channels, np.array([15, 35, 2, 30])), input_delays=0)
    with pytest.raises(ValueError, match="only lag 0"):
        make_tapped_model("feedthrough").with_input_delays(1)


def test_the_equilibrium_equals_that_of_the_dense_model(name):
    model = make_tapped_model(name)
    model = model.with_core(replace(model.core, drift=[0.1, -0.2]))
    shifted = shift_to_equilibrium(model, np.eye(4))
    expected = shift_to_equilibrium(make_dense_model(model), np.eye(4))
    np.testing.assert_allclose(shifted.u_offset, expected.u_offset)
    np.testing.assert_allclose(shifted.y_offset, expected.y_offset)
    np.testing.assert_equal(shifted.taps, model.taps)


@pytest.mark.parametrize("poles", [[0.8, 0.9], [0.8, 1.0]])
def test_response_bands_equal_those_of_the_dense_model(name, poles):
    model = make_tapped_model(name, poles)
    alternative = model.with_core(replace(model.core, B=1.1 * model.core.B))
    uncertainty = replace(make_uncertainty(model, 1e-5), alternatives=(Alternative(alternative, 1e-6),))
    tapped = make_estimator(model, uncertainty)
    dense = make_estimator(make_dense_model(model), make_dense_uncertainty(model, uncertainty))
    np.testing.assert_allclose(tapped.compute_step_response(80), dense.compute_step_response(80), atol=1e-12)
    response = np.array(tapped.compute_frequency_response(OMEGA[1:]))
    expected = np.array(dense.compute_frequency_response(OMEGA[1:]))
    has_path = expected[0] != 0  # a zero response has no phase along which to resolve its error
    np.testing.assert_allclose(response[:, has_path], expected[:, has_path], rtol=1e-6)
    gain = tapped.compute_dc_gain()
    step = dense.compute_step_response(400)
    expected = np.where(gain.is_slope, step.mean[-1] - step.mean[-2], step.mean[-1])
    assert gain.is_slope.tolist() == [[False, False], [poles[1] == 1] * 2]
    np.testing.assert_allclose(gain.mean, expected, rtol=1e-3, atol=1e-9)
    if poles[1] < 1:
        np.testing.assert_allclose(gain.std, step.std[-1], rtol=1e-6)


def test_an_uncertain_fraction_of_the_dead_time_leaves_the_gain_exact():
    model = make_tapped_model("fractional")
    right = np.zeros((1 + 2 + 4 + 2, 1))
    right[3:5, 0] = 1.0, -1.0  # moves weight between the taps at lags 3 and 4
    estimator = make_estimator(model, ModelUncertainty(np.eye(4, 1), right, np.array([[0.05]])))
    np.testing.assert_allclose(estimator.compute_dc_gain().std, 0, atol=1e-10)
    np.testing.assert_allclose(estimator.compute_step_response(6).std[3:, 0, 0], [0, 0.05, 0.04])


def test_sampled_models_keep_the_taps_and_match_the_bands(name):
    model = make_tapped_model(name)
    estimator = make_estimator(model, make_uncertainty(model, 1e-4))
    samples = estimator.sample_models(300)
    np.testing.assert_equal(samples[0].taps, model.taps)
    steps = [sample.impulse_response(60).cumsum(axis=0) for sample in samples]
    np.testing.assert_allclose(np.std(steps, axis=0), estimator.compute_step_response(60).std, rtol=0.2, atol=1e-12)


def test_forecast_bands_include_the_error_of_every_tap(name):
    model = make_tapped_model(name)
    uncertainty = make_uncertainty(model)
    data = make_data(name, 80)
    # Too few past rows to rescale the bands, which would depend on the model's order.
    past, future_u = data[:8], data.u[8:]
    dense = make_estimator(make_dense_model(model), make_dense_uncertainty(model, uncertainty))
    forecast = make_estimator(model, uncertainty).forecast(past, future_u)
    np.testing.assert_allclose(forecast, dense.forecast(past, future_u), rtol=1e-6)


def test_the_torch_filter_matches_estimate(name):
    torch = pytest.importorskip("torch")
    model = replace(make_tapped_model(name), input_std=1.0)
    data = lg.Trajectory(make_data(name).u, make_data(name, gap_share=0.05).y)
    states = model.to_torch()(torch.tensor(data.u[None]), torch.tensor(data.y[None]))
    np.testing.assert_allclose(states[0], model.estimate(data), atol=1e-8)
