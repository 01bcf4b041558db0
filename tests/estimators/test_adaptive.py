import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
from plants import (
    compute_efficient_excess,
    compute_excess,
    compute_gain,
    make_binary_input,
    make_random_env,
    simulate_first_order,
    simulate_lag,
)

import latentgym as lg


@pytest.fixture(scope="module")
def adaptive(train):
    return lg.AdaptiveKalman().fit(train[:500])


def run_tracker(tracker, data):
    return np.array([tracker.step(u, y) for u, y in zip(data.u, data.y, strict=True)])


def halve_gain(data, start):
    """The same outputs from twice the input."""
    return replace(data, u=data.u * np.where(np.arange(len(data)) < start, 1, 2)[:, None])


def test_it_keeps_the_plugin_contract():
    lg.check_estimator(lg.make_estimator("adaptive-kalman"))


def test_it_reaches_the_accuracy_of_a_fit_on_all_samples(adaptive, system, train, fresh):
    tracker = adaptive.online()
    run_tracker(tracker, train[500:])
    assert (
        compute_excess(tracker.model, system, fresh)
        < 2.5 * compute_efficient_excess(system, 5000)
        < compute_excess(adaptive.model_, system, fresh)
    )
    assert 4000 < tracker.sample_count <= 5000 and tracker.alarms == []


def test_a_weak_state_is_added_later_in_a_state_of_the_same_size():
    rng = np.random.default_rng(0)
    u, noise = rng.standard_normal((2, 20_000))
    data = lg.Trajectory(
        u,
        simulate_lag(u, 1)
        - 0.25 * simulate_lag(u * (-1.0) ** np.arange(len(u)), 3) * (-1.0) ** np.arange(len(u))
        + noise,
    )
    estimator = lg.AdaptiveKalman().fit(data[:300])
    tracker = estimator.online()
    states = run_tracker(tracker, data[300:])
    assert (estimator.model_.order, tracker.minimal_model.order, states.shape[1]) == (1, 2, 4)
    assert not states[:100, 1:].any() and states[-1, 1] and not states[:, 2:].any()


def test_a_map_from_early_states_holds_for_later_ones(system):
    data = lg.collect(make_random_env(), 12_000, seed=2)
    true = lg.Kalman(system).estimate(data)[500:]
    states = lg.AdaptiveKalman().fit(data[:500]).estimate(halve_gain(data, 6000)[500:])
    weights = np.linalg.lstsq(states[50:1500], true[50:1500])[0]
    errors = (states @ weights - true) @ system.C.T
    assert np.sqrt(np.mean(errors[-2000:] ** 2)) < 0.02 * np.std(data.y) + 0.1


def test_the_state_is_that_of_the_current_model(adaptive, train):
    tracker, shifted = adaptive.online(), replace(train, y=train.y + 3 * (np.arange(len(train)) > 1500)[:, None])
    run_tracker(tracker, shifted[500:-1])
    model, state = tracker.model, tracker.state
    assert tracker.observe(shifted.y[-1]) == pytest.approx(shifted.y[-1] - model.C @ state - model.y_offset)
    np.testing.assert_allclose(model.impulse_response(20), tracker.minimal_model.impulse_response(20), atol=1e-9)
    np.testing.assert_allclose(model.predict(shifted)[-50:], tracker.minimal_model.predict(shifted)[-50:], atol=1e-7)


def test_it_reports_a_change_and_follows_it(adaptive, system):
    data = lg.collect(make_random_env(), 5000, seed=3)
    changed, tracker = halve_gain(data, 3000), adaptive.online()
    run_tracker(tracker, changed)
    (alarm,) = tracker.alarms
    assert 3000 < alarm.sample < 3100 and abs(alarm.onset - 3000) < 60
    assert adaptive.detect_changes(changed).alarms == [alarm]
    errors = [
        np.mean((data.y - each)[4000:] ** 2) for each in (adaptive.predict(changed), lg.Kalman(system).predict(data))
    ]
    assert errors[0] < 1.05 * errors[1]
    np.testing.assert_allclose(
        tracker.model.impulse_response(4), system.steady_filter.model.impulse_response(4) / 2, atol=0.1
    )


def test_a_load_step_costs_no_samples():
    u, y = simulate_first_order(4000, noise=0.1)
    data = lg.Trajectory(u, y + 2 * (np.arange(4000) >= 3000))
    tracker = lg.AdaptiveKalman().fit(data[:500]).online()
    run_tracker(tracker, data[500:])
    model = tracker.minimal_model
    assert len(tracker.alarms) == 1 and tracker.sample_count > 3000
    assert model.y_offset - compute_gain(model) @ model.u_offset == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize("noise", [0.0, 0.1, 0.5])
def test_without_excitation_it_keeps_the_gain(noise):
    tracker = lg.AdaptiveKalman().fit(lg.Trajectory(*simulate_first_order(500, noise=0.1))).online()
    run_tracker(tracker, lg.Trajectory(*simulate_first_order(noise=noise, seed=1, u=np.zeros(20_000))))
    assert compute_gain(tracker.model).item() == pytest.approx(2, rel=0.03)
    assert len(tracker.alarms) == (noise > 0.1)


@pytest.mark.parametrize("fault", ["gaps", "spikes", "outage", "missing inputs"])
def test_bad_samples_do_not_bias_the_model(fault):
    rng, (u, y) = np.random.default_rng(1), simulate_first_order(8000, noise=0.1, delay=12)
    tracker = lg.AdaptiveKalman().fit(lg.Trajectory(u[:400], y[:400])).online()
    if fault == "outage":
        y[2000:2100] = -9999
    elif fault == "spikes":
        y += 50.0 * (rng.random(len(y)) < 0.005)
    else:
        (y if fault == "gaps" else u)[rng.random(len(y)) < (0.2 if fault == "gaps" else 0.002)] = np.nan
    assert np.isfinite(run_tracker(tracker, lg.Trajectory(u[400:], y[400:]))).all()
    assert compute_gain(tracker.model).item() == pytest.approx(2, abs=0.02)
    assert tracker.model.input_delays == [12] and tracker.sample_count > 4000


def test_an_input_that_was_constant_is_learned_once_it_moves():
    rng = np.random.default_rng(0)
    u = np.column_stack([rng.standard_normal(3000), 5 + make_binary_input(rng, 3000, 4) * (np.arange(3000) > 1000)])
    data = lg.Trajectory(u, simulate_lag(u @ [1, -3] + 15, 2) + 0.05 * rng.standard_normal(3000))
    tracker = lg.AdaptiveKalman().fit(data[:400]).online()
    run_tracker(tracker, data[400:])
    assert compute_gain(tracker.model)[0] == pytest.approx([1, -3], rel=0.02)


def test_feedthrough_noise_free_data_and_data_without_inputs():
    data = lg.Trajectory(*simulate_first_order(3000, noise=0.0, direct=0.7))
    estimator = lg.AdaptiveKalman(feedthrough=True, intercept=False).fit(data[:300])
    assert np.abs(estimator.predict(data[300:]) - data.y[300:])[30:].max() < 1e-4
    assert estimator.detect_changes(data[300:]).alarms == []
    series = lg.Trajectory(y=simulate_first_order(6000, noise=0.0)[1])
    tracker = lg.AdaptiveKalman(order=1).fit(series[:200]).online()
    assert run_tracker(tracker, series[200:]).shape[1] == 1 and tracker.model.poles == pytest.approx([0.5], abs=0.04)


@pytest.mark.parametrize("stop", [130, 1129, 1290])
def test_a_saved_or_pickled_tracker_resumes_exactly(adaptive, fresh, stop, tmp_path):
    """The stops fall within an update, after an alarm, and while relearning."""
    data, tracker = halve_gain(fresh, 1100), adaptive.online()
    run_tracker(tracker, data[:stop])
    tracker.observe(data.y[stop])
    tracker.save(tmp_path / "tracker.npz")
    trackers = [tracker, lg.load(tmp_path / "tracker.npz"), pickle.loads(pickle.dumps(tracker)), copy.copy(tracker)]
    results = [(each.advance(data.u[stop]), run_tracker(each, data[stop + 1 :]), each.alarms) for each in trackers]
    for result in results[1:]:
        np.testing.assert_equal(result, results[0])


def test_reading_the_alarms_changes_nothing(adaptive, fresh):
    data, tracker = halve_gain(fresh, 1100), adaptive.online()
    states = [(tracker.step(u, y), tracker.is_alarmed)[0] for u, y in zip(data.u, data.y, strict=True)]
    np.testing.assert_allclose(states, run_tracker(adaptive.online(), data), rtol=1e-7, atol=1e-7)


def test_its_size_is_bounded(adaptive):
    tracker, data = adaptive.online(), lg.collect(make_random_env(spectral_radius=1.0), 30_000, seed=5)
    run_tracker(tracker, data[:3000])
    size = len(pickle.dumps(tracker))
    run_tracker(tracker, data[3000:])
    assert len(pickle.dumps(tracker)) < 1.2 * size


def test_reset_forgets_and_restart_does_not(adaptive, fresh):
    tracker = adaptive.online()
    first = run_tracker(tracker, fresh)
    tracker.restart()
    assert tracker.sample_count > 2000
    tracker.reset()
    np.testing.assert_array_equal(run_tracker(tracker, fresh), first)


def test_a_wrapper_learns_across_episodes(adaptive):
    env = lg.EstimatedState(make_random_env(max_episode_steps=100), adaptive)
    lg.collect_episodes(env, 30)
    assert env._tracker.sample_count > 2000 and env._tracker.alarms == []


def test_the_current_estimator_has_a_calibrated_uncertainty(tmp_path):
    errors = []
    for seed in range(40):
        data = lg.Trajectory(*simulate_first_order(2500, noise=0.3, seed=seed))
        tracker = lg.AdaptiveKalman().fit(data[:300]).online()
        run_tracker(tracker, data[300:])
        estimator = tracker.to_estimator()
        errors.append(((result := estimator.compute_dc_gain()).mean.item() - 2) / result.std.item())
    assert 0.5 < np.std(errors) < 1.6
    estimator.save(tmp_path / "model.npz")
    assert (
        lg.load(tmp_path / "model.npz").summary() == estimator.summary() and "equivalent of 2," in estimator.summary()
    )
    assert estimator.forecast(data[:600], u=np.ones(40)).mean[-1] == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"order": 2, "max_order": 3}, "leave out max_order"),
        ({"max_order": 2}, "first fit has 4"),
        ({"max_order": 0.5}, "whole"),
    ],
)
def test_bad_sizes_raise_value_error(settings, message, train):
    with pytest.raises(ValueError, match=message):
        lg.AdaptiveKalman(**settings).fit(train[:1000])


def test_max_order_is_the_size_of_the_state(train):
    assert lg.AdaptiveKalman(max_order=5).fit(train[:500]).estimate(train[:10]).shape == (10, 5)
