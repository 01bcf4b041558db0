"""Running filters, monitors, plots and files of models with a dead time per input-output pair."""

from dataclasses import replace

import numpy as np
import pytest
from tapped_plants import PATHS, make_data, make_dense_model, make_estimator, make_tapped_model, make_uncertainty

import latentgym as lg
from latentgym.estimators.batch_tracker import make_batch_tracker
from latentgym.reporting.plots import plot_poles
from latentgym.reporting.response_plots import plot_frequency_response, plot_step_response
from latentgym.statespace.change_detection import ChangeDetector
from latentgym.statespace.uncertainty import Alternative


@pytest.fixture(params=PATHS)
def name(request):
    return request.param


@pytest.mark.parametrize("method", ["online", "monitor"])
@pytest.mark.parametrize("input_std", [0.0, 1.0])
def test_a_tracker_matches_estimate(name, method, input_std):
    model = replace(make_tapped_model(name), input_std=input_std, input_correlation=0.7)
    data = make_data(name, gap_share=0.05)
    tracker = getattr(make_estimator(model), method)()
    states = [tracker.step(u, y) for u, y in zip(data.u, data.y, strict=True)]
    np.testing.assert_allclose(states[:-1], model.estimate(data)[1:], atol=1e-6)


def test_a_batch_tracker_matches_estimate(name):
    model = make_tapped_model(name, poles=[0.5, 0.6]).with_input_delays(0)
    data = make_data(name, 60)
    expected = model.estimate(data)
    batch = make_batch_tracker(make_estimator(model), 3, expected[0])
    for u, y in zip(data.u[:-1], data.y[:-1], strict=True):
        batch.observe(np.tile(y, (3, 1)), np.ones(3, dtype=bool))
        batch.advance(np.tile(u, (3, 1)))
    np.testing.assert_allclose(batch.states, np.tile(expected[-1], (3, 1)), atol=1e-9)


def test_change_detection_tests_the_gain_of_each_input(name):
    model = make_tapped_model(name)
    data = make_data(name, 1500, gap_share=0.0)
    data.u[800:, 1] = 0.5 * (data.u[800:, 1] + model.u_offset[1])  # as if the gain had doubled
    detectors = []
    for each in (model, make_dense_model(model)):
        detector = ChangeDetector(each, np.inf)
        detector.inspect(*each.prepare_inputs(data.u), data.y)
        detectors.append(detector)
    tapped, dense = detectors
    assert tapped.alarms == dense.alarms
    tapped_state, dense_state = (detector.get_running_state()["cusum"] for detector in detectors)
    for field in ("signal_mean_squares", "residual_mean_squares", "previous_residuals"):
        np.testing.assert_allclose(tapped_state[field], dense_state[field])
    estimator = make_estimator(model)
    monitor = estimator.monitor()
    for u, y in zip(data.u, data.y, strict=True):
        monitor.step(u, y)
    assert monitor.alarms == estimator.detect_changes(data).alarms
    assert any(800 < alarm.sample < 950 for alarm in monitor.alarms)


def test_response_plots_have_a_column_per_input_and_cover_the_longest_lag(name):
    model = make_tapped_model(name, poles=[0.1, 0.1])
    estimator = make_estimator(model, make_uncertainty(model))
    axes = plot_step_response(estimator).axes
    assert [ax.get_title() for ax in axes[:2]] == ["reflux to y1", "steam to y1"]
    assert axes[0].lines[0].get_xdata()[-1] > model.taps.lags.max() + 10
    assert len(plot_frequency_response(estimator, make_data(name)).axes) == 8
    assert len(plot_poles({"model": model}).axes[0].lines[1].get_xdata()) == model.core.order


def test_a_saved_estimator_keeps_its_taps(name, tmp_path):
    model = make_tapped_model(name)
    make_estimator(model, replace(make_uncertainty(model), alternatives=(Alternative(model, 0.1),))).save(
        tmp_path / "model.npz"
    )
    loaded = lg.load(tmp_path / "model.npz")
    for each in (loaded.model_, loaded.uncertainty_.alternatives[0].model):
        np.testing.assert_equal(vars(replace(each)), vars(replace(model)))
