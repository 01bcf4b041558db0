import numpy as np
import pytest
from plants import simulate_closed_loop, simulate_first_order

import latentgym as lg
from latentgym.identification import FitOptions, prepare_data


def prepare_signals(u, y, **options):
    return prepare_data([lg.Trajectory(u, y)], FitOptions(**options))


def test_the_dataset_is_standardized_and_the_transform_restores_it():
    u, y = simulate_first_order(noise=0.1)
    signals = np.column_stack([100 * u + 5, 1e-3 * y - 7])
    data = prepare_signals(*signals.T)
    np.testing.assert_allclose(data.dataset.signals, (signals - signals.mean(0)) / signals.std(0), atol=1e-9)
    np.testing.assert_allclose(data.transform.restore_units(data.dataset.signals[3]), signals[3])


@pytest.mark.parametrize(("remove_spikes", "expected"), [(True, [150, 1300]), (False, [])])
def test_spikes_become_missing_in_the_right_run_and_only_by_request(remove_spikes, expected):
    u, y = simulate_first_order(noise=0.1)
    y[[150, 1300]] += [20, -30]
    run = lg.Trajectory(u, y)
    data = prepare_data([run[:1000], run[1000:]], FitOptions(remove_spikes=remove_spikes))
    assert np.flatnonzero(np.isnan(data.dataset.y)).tolist() == expected
    assert data.outlier_count == len(expected)
    np.testing.assert_array_equal(run.y[:, 0], y)


def test_pair_options_follow_the_channels_that_are_kept():
    u, y = simulate_first_order(noise=0.1, delay=4)
    inputs, outputs = np.column_stack([np.ones(len(u)), u]), np.column_stack([np.ones(len(u)), y])
    data = prepare_signals(inputs, outputs, delays=[[1, 2], [3, 4]], gain_signs=[[0, -1], [None, 1]])
    assert (data.constraints.delays.tolist(), data.constraints.gain_signs.tolist()) == ([[4]], [[1]])
    assert data.notes


def test_the_delayed_dataset_aligns_the_input_with_its_effect():
    data = prepare_signals(*simulate_first_order(noise=0.1, delay=9))
    assert data.constraints.detected_delays.tolist() == [9]
    np.testing.assert_array_equal(data.delayed_dataset.u, data.dataset.u[:-9])
    np.testing.assert_array_equal(data.delayed_dataset.y, data.dataset.y[9:])


@pytest.mark.parametrize(
    ("offset", "intercept", "is_fixed"), [(0, None, True), (1, None, False), (1, False, True), (0, True, False)]
)
def test_the_origin_is_fixed_without_an_offset_or_by_request(offset, intercept, is_fixed):
    u, y = simulate_first_order(noise=0.1)
    assert (prepare_signals(u, y + offset, intercept=intercept).constraints.origin is not None) == is_fixed


def test_feedback_and_feedthrough_are_detected():
    closed_loop = prepare_data([simulate_closed_loop()], FitOptions(feedthrough=False)).constraints
    direct = prepare_signals(*simulate_first_order(noise=0.1, direct=0.5)).constraints
    assert closed_loop.has_feedback
    assert (direct.has_feedback, direct.feedthrough.tolist()) == (False, [True])


def test_feedback_without_excitation_is_refused():
    with pytest.raises(ValueError, match="excit"):
        prepare_data([simulate_closed_loop(reference=0.0)], FitOptions())
