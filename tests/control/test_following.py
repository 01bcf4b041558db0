import warnings
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from plants import compute_gain, make_binary_input, make_random_env, simulate_lag

import latentgym as lg
from latentgym.statespace.regulator import close_loop


def run_lag(controller, gains, noise=0.01, loads=0.0):
    """y - 20 is lag(10) of gain times u - 5. Returns u and y."""
    rng, pole, state, rows = np.random.default_rng(1), np.exp(-0.1), 0.0, []
    for factor, load in np.broadcast(gains, loads):
        y = 20 + state + noise * rng.standard_normal()
        rows.append((controller.act([y]).item(), y))
        state = pole * state + (1 - pole) * factor * (rows[-1][0] - 5 + load)
    return np.transpose(rows)


@pytest.fixture(scope="module")
def lag_estimator():
    rng = np.random.default_rng(0)
    u = make_binary_input(rng, 400, 5)
    return lg.AdaptiveKalman().fit(lg.Trajectory(u + 5, 20 + 2 * simulate_lag(u, 10) + 0.01 * rng.standard_normal(400)))


def compute_cost(run):
    return np.sum(run.y[-2000:] ** 2) + np.sum(run.u[-2000:] ** 2)


@pytest.mark.parametrize("kind", [lg.LQG, lg.MPC])
def test_the_cost_approaches_that_of_the_true_lqg(kind, system, train):
    controller = kind(lg.AdaptiveKalman().fit(train[:300]))
    first = controller.model
    runs = [
        lg.collect(make_random_env(), 6000, 1, None, policy=each) for each in (controller, lg.LQG(lg.Kalman(system)))
    ]
    assert 1 < compute_cost(runs[0]) / compute_cost(runs[1]) < 1.05
    assert controller.model is not first and controller.stability_probability >= 0.95
    controller.reset()
    assert controller.model is first
    np.testing.assert_array_equal(lg.collect(make_random_env(), 500, 1, None, policy=controller).u, runs[0].u[:500])


def test_it_recovers_where_the_frozen_loop_diverges(train):
    """The gain changes its sign."""
    estimator, plant = lg.AdaptiveKalman().fit(train[:1000]), make_random_env().unwrapped
    plant.system = replace(plant.system, B=-plant.system.B)
    with pytest.raises(lg.DivergedError):
        lg.collect(plant, 4000, 1, None, policy=lg.LQG(estimator.model_))
    controller = lg.LQG(estimator, action_limit=20)
    runs = [lg.collect(plant, 6000, 1, None, policy=each) for each in (controller, lg.LQG(lg.Kalman(plant.system)))]
    assert compute_cost(runs[0]) < 1.1 * compute_cost(runs[1]) and controller.tracker.alarms[0].sample < 40


@pytest.mark.parametrize("kind", [lg.LQG, lg.MPC])
def test_a_new_design_causes_no_bump(kind, lag_estimator):
    """The gain halves. The new model's own action then differs by 0.2, and no step of the action comes near that."""
    controller = kind(lag_estimator, setpoint=22.0, input_weight=0.1, adaptation=0.03)
    u, y = run_lag(controller, [2.0] * 500 + [1.0] * 2500)
    assert (
        compute_gain(controller.model).item() == pytest.approx(1, abs=0.05)
        and 500 < controller.tracker.alarms[0].sample < 530
    )
    assert np.abs(np.diff(u[560:])).max() < 0.12 and np.abs(np.diff(u[1200:])).max() < 0.05
    assert np.abs(y[900:] - 22).max() < 0.1 and u[-500:].mean() == pytest.approx(7, abs=0.01)


def test_a_gain_change_is_learned_at_a_constant_set_point(lag_estimator):
    controller = lg.LQG(lag_estimator, setpoint=21.0)
    run_lag(controller, [2.0] * 300 + [6.0] * 3000)
    assert compute_gain(controller.model).item() == pytest.approx(6, rel=0.1)


def test_a_fall_of_the_gain_is_not_taken_for_a_load(lag_estimator):
    controller = lg.LQG(lag_estimator, setpoint=21.0)
    run_lag(controller, [2.0] * 300 + [1.0] * 3000)
    assert compute_gain(controller.model).item() == pytest.approx(1, rel=0.1)


def test_the_interval_holds_a_gain_that_drifts(lag_estimator):
    controller = lg.LQG(lag_estimator, setpoint=21.0)
    run_lag(controller, np.linspace(2.0, 1.55, 4000))
    gain = controller.tracker.to_estimator().compute_dc_gain()
    assert abs(gain.mean.item() - 1.55) < 1.96 * gain.std.item() < gain.mean.item()


def test_load_steps_leave_the_gain_as_it_is(lag_estimator):
    controller = lg.LQG(lag_estimator, setpoint=21.0)
    run_lag(controller, [2.0] * 2000, loads=np.repeat([0.0, 0.3, -0.2, 0.4, 0.1], 400))
    assert compute_gain(controller.model).item() == pytest.approx(2, rel=0.02)


def test_the_excitation_can_be_scaled_and_seeded_and_keeps_the_limits(lag_estimator):
    def run(**settings):
        return run_lag(lg.MPC(lag_estimator, **settings), [2.0] * 50, noise=0.0)[0]

    quiet = run(excitation=0)
    assert np.std(run(excitation=3) - quiet) == pytest.approx(3 * np.std(run() - quiet), rel=1e-6) and np.std(
        run() - quiet
    )
    assert not np.array_equal(run(seed=1), run())
    assert np.abs(np.diff(run(excitation=1e3, rate_limit=0.01))).max() <= 0.01 + 1e-12
    with pytest.raises(ValueError, match="apply to an AdaptiveKalman"):
        lg.LQG(lag_estimator.model_, excitation=1.0)


def test_a_saved_controller_goes_on_learning(lag_estimator, tmp_path):
    controller = lg.LQG(lag_estimator, setpoint=21.0)
    run_lag(controller, [2.0] * 1000)
    controller.save(tmp_path / "lqg.npz")
    loaded = lg.load(tmp_path / "lqg.npz")
    np.testing.assert_array_equal(loaded.model.A, controller.model.A)
    assert loaded.tracker.sample_count == controller.tracker.sample_count > 1000
    assert run_lag(loaded, [2.0] * 1000)[1][-100:].mean() == pytest.approx(21, abs=0.01)
    assert loaded.tracker.sample_count > 1.3 * controller.tracker.sample_count


def test_a_fit_that_lacks_hidden_integrators_is_not_called_safe():
    """Under feedback and weak excitation, ac6 fits with 4 of its 10 states. The adaptive loop learns the rest."""
    plant = gym.make("latentgym/ac6-v0").unwrapped
    estimator = lg.AdaptiveKalman().fit(lg.collect(plant, 2000, seed=1, feedback=True))
    loop = close_loop(plant.system, lg.LQG(estimator.model_).law).F
    assert np.abs(np.linalg.eigvals(loop)).max() > 1.1
    with pytest.warns(UserWarning, match="stable on only"):
        controller = lg.LQG(estimator)
    with warnings.catch_warnings(action="error"):
        runs = [lg.collect(plant, 5000, 7, None, policy=each) for each in (controller, lg.LQG(lg.Kalman(plant.system)))]
    assert compute_cost(runs[0]) < 1.5 * compute_cost(runs[1])
