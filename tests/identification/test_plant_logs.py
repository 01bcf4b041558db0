"""Kinds of log from real plants, each with its right answer under default settings."""

import logging

import gymnasium as gym
import numpy as np
import pytest
from plants import compute_gain, make_binary_input, simulate_lag
from scipy.signal import lfilter

import latentgym as lg
from latentgym.identification import state_space
from latentgym.identification.likelihood import work_limit
from latentgym.identification.residuals import run_residual_tests
from latentgym.statespace.holdout import compute_fit_percent


@pytest.fixture(params=range(2))
def rng(request):
    return np.random.default_rng(request.param)


def fit(u, y, **settings):
    return lg.LearnedKalman(**settings).fit(lg.Trajectory(u, y))


def get_step_response(model, steps):
    return np.cumsum(model.impulse_response(steps), axis=0)


def test_each_input_has_its_own_dead_time(learner, rng):
    u = np.column_stack([make_binary_input(rng, 5000, 10) for _ in range(3)])
    y = simulate_lag(u[:, 0], 10, 100) - 2 * simulate_lag(u[:, 1], 10, 7) + simulate_lag(u[:, 2], 10)
    data = lg.Trajectory(u + 3, y + 50 + 0.03 * rng.standard_normal(5000), dt=0.5)
    estimator = learner().fit(data)
    model = estimator.model_
    assert model.input_delays.tolist() == [100, 7, 0]
    assert model.order == model.core.order + 107
    np.testing.assert_allclose(compute_gain(model), [[1, -2, 1]], atol=0.03)
    assert "u1 100 samples (50 s)" in estimator.summary()
    np.testing.assert_allclose(estimator.estimate(data[:300]), lg.Estimator.estimate(estimator, data[:300]), atol=1e-6)
    assert np.std((estimator.predict(data) - data.y)[300:]) < 0.04


def test_dead_time_does_not_count_against_the_order_limit(rng):
    u = make_binary_input(rng, 4000, 20)
    model = fit(u, simulate_lag(u, 10, 900) + 0.03 * rng.standard_normal(4000), order=1).model_
    assert (model.input_delays.item(), model.order) == (900, 901)


def test_residual_tests_see_late_lags(rng):
    u, errors = rng.standard_normal((2, 4000, 1))
    assert run_residual_tests(u, errors, 0).input_p_value > 0.001
    assert run_residual_tests(u, errors + 0.15 * np.roll(u, 700, axis=0), 0).input_p_value < 1e-6
    assert run_residual_tests(u, errors + 0.15 * np.roll(errors, 400, axis=0), 0).whiteness_p_value < 1e-6


@pytest.mark.parametrize("kind", ["ramp", "random walk", "sinusoid"])
def test_a_disturbance_does_not_change_the_gain(kind, rng):
    u, times = make_binary_input(rng, 3000, 10), np.arange(3000)
    disturbance = {
        "ramp": 0.2 * times / 3000,
        "random walk": np.cumsum(0.01 * rng.standard_normal(3000)),
        "sinusoid": 0.3 * np.sin(times / 30),
    }[kind]
    model = fit(u, simulate_lag(u, 10) + disturbance + 20 + 0.03 * rng.standard_normal(3000)).model_
    assert compute_gain(model).item() == pytest.approx(1, abs=0.04)
    assert np.abs(model.poles).max() <= 1


def test_load_steps_are_data(rng):
    u = make_binary_input(rng, 6000, 10)
    steps = np.cumsum((rng.random(6000) < 0.003) * rng.standard_normal(6000))
    data = lg.Trajectory(u, simulate_lag(u, 10) + steps + 0.05 * rng.standard_normal(6000))
    estimator = lg.LearnedKalman().fit(data[:4000])
    assert compute_gain(estimator.model_).item() == pytest.approx(1, abs=0.03)
    assert estimator.diagnostics_.outlier_count == 0
    forecasts = {t: estimator.forecast(data[t - 200 : t], data.u[t : t + 30]) for t in range(4000, 5970, 20)}
    assert np.mean([np.abs(data.y[t : t + 30] - mean) < 1.96 * std for t, (mean, std) in forecasts.items()]) > 0.9


def test_quantiser_steps_are_not_outliers(rng):
    u = np.repeat([0.0, 1.0, 0.0, 1.0], 750)
    estimator = fit(u, np.round(simulate_lag(u, 100) + 0.005 * rng.standard_normal(3000), 1))
    assert compute_gain(estimator.model_).item() == pytest.approx(1, abs=0.05)
    assert estimator.diagnostics_.outlier_count == 0


def test_input_pulses_are_not_outliers(rng):
    u = ((np.arange(2000) + 100) % 200 < 3) + 0.001 * rng.standard_normal(2000)
    estimator = fit(u, simulate_lag(u, 60) + 0.005 * rng.standard_normal(2000))
    assert compute_gain(estimator.model_).item() == pytest.approx(1, abs=0.1)
    assert estimator.diagnostics_.outlier_count == 0


def test_step_edges_show_feedthrough(learner, rng):
    u = np.arange(2000) // 100 % 2
    model = learner().fit(lg.Trajectory(u, simulate_lag(u, 10) + 0.5 * u + 0.02 * rng.standard_normal(2000))).model_
    assert model.D.item() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("channel", ["u", "y"])
def test_an_outage_is_a_gap(channel, rng):
    u = make_binary_input(rng, 2000, 10)
    data = lg.Trajectory(u, simulate_lag(u, 10) + 0.03 * rng.standard_normal(2000))
    getattr(data, channel)[700:800] = -9999
    estimator = lg.LearnedKalman().fit(data)
    assert compute_gain(estimator.model_).item() == pytest.approx(1, abs=0.02)
    assert estimator.diagnostics_.outlier_count == 100


@pytest.mark.parametrize("logging_rule", ["on change", "every fifth row"])
def test_a_sparsely_logged_input_is_held(learner, logging_rule, rng):
    u = make_binary_input(rng, 3000, 50)
    y = 2 * simulate_lag(u, 60) + 0.02 * rng.standard_normal(3000)
    logged = np.diff(u, prepend=0) != 0 if logging_rule == "on change" else np.arange(3000) % 5 == 0
    sparse = lg.Trajectory(np.where(logged, u, np.nan), y)
    estimator = learner().fit(sparse)
    assert compute_gain(estimator.model_).item() == pytest.approx(2, abs=0.1)
    np.testing.assert_allclose(estimator.predict(sparse), estimator.predict(lg.Trajectory(u, y)), atol=1e-9)


def test_a_dropped_sample_of_a_white_input_stays_uncertain(rng):
    u = rng.standard_normal(3000)
    y = lfilter([0, 1], [1, -0.9], u) + 0.01 * rng.standard_normal(3000)
    estimator, dropped = fit(u, y), np.arange(3000) % 50 == 25
    data = lg.Trajectory(np.where(dropped, np.nan, u), y)
    errors = (estimator.predict(data) - data.y)[:, 0]
    assert np.std(errors[np.roll(dropped, 2)]) < 0.03  # one measurement reveals the lost input
    np.testing.assert_allclose(estimator.estimate(data[:200]), lg.Estimator.estimate(estimator, data[:200]), atol=1e-6)


def test_slow_sensors_give_no_alias_poles(rng):
    u = make_binary_input(rng, 3000, 10)
    y = np.column_stack([simulate_lag(u, 10), simulate_lag(u, 30)]) + 0.02 * rng.standard_normal((3000, 2))
    y[np.arange(3000) % 5 > 0] = np.nan
    assert fit(u, y).model_.poles == pytest.approx(np.exp([-1 / 30, -1 / 10]), abs=0.005)


@pytest.mark.parametrize("difference", ["noise", "rounding"])
def test_collinear_inputs_stay_bounded_and_are_named(learner, difference, rng):
    mass = rng.standard_normal(2000)
    u = (
        np.c_[mass, 2 * mass + 1e-6 * rng.standard_normal(2000)]
        if difference == "noise"
        else np.c_[mass, 2 * mass].round(3)
    )
    data = lg.Trajectory(u, simulate_lag(mass, 5) + 0.03 * rng.standard_normal(2000), input_names=["kg", "lb"])
    estimator = learner().fit(data)
    assert np.abs(compute_gain(estimator.model_)).max() < 1.1
    assert (compute_gain(estimator.model_) @ [1, 2]).item() == pytest.approx(1, abs=0.05)
    assert "'lb' is nearly collinear with 'kg'" in estimator.summary()


def simulate_loop(rng, control, direct=(0.0, 0.0), noise=0.1, steps=3000, pole=0.8):
    """x[t+1] = pole x + (1 - pole) (u1 + u2). `control(y up to t, u1 before t)` adds to a white u1; u2 is white."""
    u, y, x = rng.standard_normal((steps, 2)), noise * rng.standard_normal(steps), 0.0
    for t in range(steps):
        y[t] += x + direct[1] * u[t, 1]
        u[t, 0] += control(y[max(t - 1, 0) : t + 1], u[t - 1, 0]) if t else 0.0
        x = pole * x + (1 - pole) * u[t].sum()
    return lg.Trajectory(u, y, input_names=["valve", "load"])


def test_feedthrough_is_decided_for_each_input(learner, rng):
    data = simulate_loop(rng, lambda y, u: -0.5 * y[0], direct=(0.0, 1.0))
    D = learner().fit(data).model_.D[0]
    assert (D[0], D[1]) == (0, pytest.approx(1, abs=0.02))


@pytest.mark.parametrize("choice", [["load"], "load", [1]])
def test_feedthrough_takes_inputs_by_name_or_index(choice):
    data = simulate_loop(np.random.default_rng(0), lambda y, u: 0.0)
    assert (lg.LearnedKalman(feedthrough=choice).fit(data).model_.D[0] != 0).tolist() == [False, True]
    with pytest.raises(ValueError, match="'pump'"):
        lg.LearnedKalman(feedthrough=["pump"]).fit(data)


def test_weak_same_sample_feedback_is_not_feedthrough(learner, rng):
    assert not learner().fit(simulate_loop(rng, lambda y, u: -0.4 * y[-1], noise=0.5)).model_.D.any()


def test_undecided_feedthrough_shows_both_scores_first(rng):
    """A first-order ARX plant under a PI law has a reading with feedthrough in exactly as many parameters."""
    u, y = rng.standard_normal((2, 3000))
    for t in range(1, 3000):
        y[t] += 0.7 * y[t - 1] + 0.5 * u[t - 1]
        u[t] += u[t - 1] - 0.8 * y[t] + 0.5 * y[t - 1]
    estimator = fit(u, y)
    lines = estimator.summary().splitlines()
    assert not estimator.model_.D.any()
    assert "cannot determine" in lines[1]
    assert ("D = 0: prediction fit" in lines[2], "feedthrough: prediction fit" in lines[3]) == (True, True)


def test_collected_rollouts_have_no_feedthrough():
    run = lg.collect("random", 2000)
    with_direct_term = lg.Trajectory(run.u, run.y + run.u[:, :1], strictly_proper=run[:100].strictly_proper)
    assert not lg.LearnedKalman().fit(with_direct_term).model_.D.any()


def test_noise_free_feedthrough_is_not_refused(learner, rng):
    u = make_binary_input(rng, 2000, 10)
    model = learner().fit(lg.Trajectory(u, lfilter([0.002, -0.002], [1, -0.5], u))).model_
    assert (model.D.item(), *model.poles) == pytest.approx((0.002, 0.5), rel=1e-4)


def test_mild_nonlinearity_under_a_band_limited_input_is_predicted_well(rng):
    u = np.cos(np.arange(24 * 128)[:, None] * np.arange(1, 10) * 2 * np.pi / 128 + rng.uniform(0, 7, 9)).sum(axis=1)
    a = np.poly(0.99 * np.exp([0.12j, -0.12j])).real
    y = lfilter([0, a.sum()], a, u) + 0.5 * u
    u, y = u / u.std(), y / np.abs(y).max()
    data = lg.Trajectory(u + 0.01 * y**2, y + 0.1 * y * np.abs(y))
    model = lg.LearnedKalman().fit(data[:2048]).model_
    assert compute_fit_percent(data.y[2048:], model.predict(data, horizon=25)[2048:]).item() > 90


def test_a_fitted_start_is_not_worse_than_none(rng):
    poles = 0.99 * np.exp(1j * rng.uniform(0.02, 0.5, 3))
    u = rng.standard_normal(4000)
    y = sum(lfilter([0, 1 - abs(pole)], [1, -pole], u).real for pole in poles)
    data = lg.Trajectory(u, y + 0.05 * y.std() * rng.standard_normal(4000))
    estimator = lg.LearnedKalman().fit(data)
    for start in (0, 2000):
        run = data[start : start + 300]
        without, fitted = (compute_fit_percent(run.y, estimator.simulate(run.u, y)).item() for y in (None, run.y[:20]))
        assert fitted > without - 0.5


def test_filters_start_from_an_uncertain_state():
    system = lg.LinearSystem(A=0.99, B=0.1, C=1, W=1e-4, V=0.1)
    runs = lg.collect_episodes(lg.LinearEnv(system, initial_cov=25), 600, max_steps=50)
    for estimator in (lg.Kalman(system, initial_cov=25), lg.LearnedKalman().fit(runs[:200])):
        errors = [(estimator.predict(run) - run.y)[1:] for run in runs[200:]]
        assert np.mean(np.square(errors)) == pytest.approx(0.108, abs=0.004)


class PositionOnly(gym.ObservationWrapper):
    def __init__(self, env, count):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (count,), np.float64)

    def observation(self, observation):
        return observation[: self.observation_space.shape[0]].astype(float)


def test_a_noise_free_nonlinear_simulator_is_predicted_well():
    runs = lg.collect_episodes(PositionOnly(gym.make("MountainCarContinuous-v0"), 1), 10)
    estimator = lg.LearnedKalman().fit(runs)
    assert np.std((estimator.predict(runs[0]) - runs[0].y)[20:]) < 1e-4


def test_a_long_fit_reports_progress_and_stops_at_its_work_limit(monkeypatch, caplog, train):
    monkeypatch.setattr(work_limit, "PROGRESS_INTERVAL", 0.0)
    with caplog.at_level(logging.WARNING, "latentgym"):
        lg.LearnedKalman().fit(train)
    assert "of the work limit is used" in caplog.text
    monkeypatch.setattr(state_space.method, "MAX_WORK", 1.0)
    assert "work limit" in lg.LearnedKalman().fit(train).summary()


def test_an_input_without_effect_gets_no_dead_time():
    pytest.importorskip("controlgym")
    for name, estimator in (("umv", lg.LearnedKalman()), ("ac6", lg.HoKalman())):
        for seed in range(2):
            data = lg.collect(gym.make(f"latentgym/{name}-v0", noise_cov=0.05), 10_000, seed)
            assert estimator.fit(data).model_.input_delays.max() <= 2


def test_a_square_wave_under_interference_keeps_its_sign():
    rng, times = np.random.default_rng(3), np.arange(4000)
    u = times // 25 % 2
    y = lfilter([0.5, -0.2], [1, -0.8], u) + 0.3 * np.sin(times / 40) + rng.normal(0, 0.02, len(u))
    response = lg.LearnedKalman().fit(lg.Trajectory(u, y)).model_.impulse_response(40)
    assert (response[0, 0, 0], response.sum()) == pytest.approx((0.5, 1.5), abs=0.1)


def test_a_large_start_up_transient_does_not_spoil_the_fit():
    rng, times = np.random.default_rng(0), np.arange(6000)
    u = rng.normal(size=len(times))
    transient = sum(50 * 0.95**times * np.sin(rate * times) for rate in rng.uniform(0.2, 3, 15))
    y = lfilter([0, 1], [1, -0.5], u) + transient + rng.normal(0, 0.05, len(u))
    assert lg.LearnedKalman().fit(lg.Trajectory(u, y)).model_.poles == pytest.approx([0.5], abs=0.01)


def test_many_episodes_do_not_buy_spare_states():
    system = lg.LinearSystem([[0.95, 0.2], [0, 0.8]], [0, 0.3], [1, 0], 0.0025, 0.0025)
    runs = lg.collect_episodes(gym.make("latentgym/Linear-v0", system=system, max_episode_steps=200), 50, scale=0.7)
    assert lg.LearnedKalman().fit(runs).model_.poles == pytest.approx([0.95, 0.8], abs=0.02)
