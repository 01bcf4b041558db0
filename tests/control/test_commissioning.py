"""Limits, switch-on, loads and assignments, on plants that are simulated apart from the controller's model."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from plants import make_binary_input, simulate_lag
from scipy.optimize import Bounds
from scipy.signal import dlsim

import latentgym as lg

KINDS = [lg.LQG, lg.MPC]
POLE = np.exp(-1 / 20)


@pytest.fixture(scope="module")
def tank():
    """y - 50 is 2 lag(20) of u - 10."""
    rng = np.random.default_rng(0)
    u = make_binary_input(rng, 3000, 20)
    return lg.LearnedKalman().fit(lg.Trajectory(10 + u, 50 + 2 * simulate_lag(u, 20) + rng.normal(0, 0.02, 3000)))


def run_tank(controller, steps, level=50.0, load=0.0, before_step=None):
    """Return the noise-free levels and the actions."""
    rows = []
    for step in range(steps):
        if before_step:
            before_step(step)
        action = controller.act([level]).item()
        rows.append((level, action))
        level = 50 + POLE * (level - 50) + (1 - POLE) * 2 * (action + load - 10)
    return np.transpose(rows)


def run_system(controller, system, steps, load=0.0, rng=None):
    """Return the true outputs (steps, m), under the system's noise if `rng` is given."""
    state, outputs = np.zeros(len(system.A)), []
    for _ in range(steps):
        outputs.append(system.C @ state)
        process, sensor = (rng.normal(0, np.sqrt(each.diagonal())) if rng else 0.0 for each in (system.W, system.V))
        state = system.A @ state + system.B @ (controller.act(outputs[-1] + sensor) + load) + process
    return np.array(outputs)


@pytest.mark.parametrize("seed", range(6))
def test_an_output_limit_does_not_act_through_an_undetermined_coefficient(seed):
    """C B is zero, so its estimate has either sign."""
    system = lg.LinearSystem([[0.9, 0.2], [-0.1, 0.8]], [[0], [1]], [[1, 0]], 0.02 * np.eye(2), 0.1)
    rng = np.random.default_rng(seed)
    u = rng.standard_normal((3000, 1))
    noisy_input = np.hstack([u, rng.normal(0, 0.02**0.5, (3000, 2))])
    y = dlsim((system.A, np.hstack([system.B, np.eye(2)]), system.C, np.zeros((1, 3)), 1), noisy_input)[1]
    estimator = lg.LearnedKalman().fit(lg.Trajectory(u, y + rng.normal(0, 0.1**0.5, y.shape)))
    controller = lg.MPC(estimator, setpoint=10, output_limit=6, action_limit=3)
    assert run_system(controller, system, 600, rng=rng)[200:].mean() == pytest.approx(6, abs=0.2)


def test_a_limit_is_held_on_a_plant_with_an_inverse_response():
    system = lg.LinearSystem(np.diag([0.95, 0.5]), [[0.1], [0.5]], [[1, -1]], 1e-4 * np.eye(2), 1e-4)
    outputs = run_system(lg.MPC(lg.Kalman(system), setpoint=10, output_limit=Bounds(-np.inf, 6)), system, 600, 0.5)
    np.testing.assert_allclose(outputs[-200:], 6, atol=1e-3)


@pytest.mark.parametrize("unit", [1e-6, 1e7])
def test_limits_hold_in_any_unit(tank, unit):
    model = replace(tank.model_, initial_excess_cov=None)
    scaled = replace(
        model,
        C=model.C * unit,
        K=model.K / unit,
        y_offset=model.y_offset * unit,
        innovation_cov=model.innovation_cov * unit**2,
    )
    settings = {"rate_limit": 0.2, "action_limit": Bounds(8, 11)}
    expected = lg.MPC(model, setpoint=52, output_limit=51, **settings)
    actual = lg.MPC(scaled, output_weight=unit**-2, setpoint=52 * unit, output_limit=51 * unit, **settings)
    levels, actions = run_tank(expected, 200)
    assert levels[-1] == pytest.approx(51, abs=1e-3)
    np.testing.assert_allclose([actual.act([level * unit]).item() for level in levels], actions, atol=1e-4)


def test_limits_alone_settle_under_a_load(tank):
    controller = lg.MPC(tank, output_weight=0.01, output_limit=Bounds(49.5, 50.5))
    levels, _ = run_tank(controller, 800, load=1.0)
    np.testing.assert_allclose(levels[-300:], 50.5, atol=1e-3)


def test_a_limit_on_an_output_that_ignores_the_action_warns_and_does_not_act():
    rng = np.random.default_rng(0)
    u = make_binary_input(rng, 2000, 10)
    y = np.column_stack([simulate_lag(u, 10), np.zeros(2000)]) + rng.normal(0, 0.02, (2000, 2))
    estimator = lg.LearnedKalman(method="state-space").fit(lg.Trajectory(u, y))
    with pytest.warns(UserWarning, match="cannot be enforced on .'y2'"):
        controller = lg.MPC(estimator, output_limit=[np.inf, 0.1])
    assert np.abs([controller.act([0.0, 0.2]) for _ in range(200)]).max() < 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_action_holds_a_plant_that_rests_at_its_set_point(tank, kind):
    levels, actions = run_tank(kind(tank, setpoint=51.9), 200, level=51.9)
    assert actions[0] == pytest.approx(10.95, abs=0.005)
    assert np.abs(levels - 51.9).max() < 0.005


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_plant_is_taken_over_without_a_move(tank, kind):
    controller = kind(tank, setpoint=53)
    controller.reset(y=53, u=11.0)
    np.testing.assert_allclose(run_tank(controller, 100, level=53, load=0.5)[1], 11, atol=1e-6)


def test_the_rate_limit_counts_from_the_action_that_is_taken_over(tank):
    controller = lg.MPC(tank, setpoint=50, rate_limit=0.05)
    controller.reset(y=54, u=12)
    assert controller.act([54.0]).item() == pytest.approx(11.95)


def test_a_servo_at_its_set_point_stays_there():
    servo = lg.InnovationModel([[1, 0.1], [0, 0.9]], [[0], [0.1]], [[1, 0]], None, [[0.5], [0.3]], 1e-6)
    controller = lg.LQG(servo, setpoint=0.3)
    assert np.abs([controller.act([0.3]) for _ in range(50)]).max() < 1e-6


def test_spare_inputs_stay_where_they_are_taken_over():
    controller = lg.LQG(lg.InnovationModel(0.9, [[0.1, 0.2]], 1, None, 0.3), setpoint=1)
    controller.reset(y=1, u=[3, -2])
    np.testing.assert_allclose([controller.act([1.0]) for _ in range(20)], [[3, -2]] * 20, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_load_step_is_rejected_sooner_at_a_higher_adaptation(tank, kind):
    errors = [
        np.abs(run_tank(kind(tank, setpoint=50, adaptation=rate), 1500, load=0.5)[0] - 50).sum()
        for rate in (0.01, 0.1, None)
    ]
    assert errors[0] > 3 * errors[1]
    assert errors[2] < 0.5 * 20 / 2  # a PI loop with a gain of 2 and an integral time of 20


@pytest.mark.parametrize("kind", KINDS)
def test_a_ramp_is_followed_without_a_lag(tank, kind):
    controller = kind(tank, setpoint=50)
    levels, _ = run_tank(controller, 300, before_step=lambda step: setattr(controller, "setpoint", 50 + 0.01 * step))
    assert levels[-1] == pytest.approx(52.99, abs=0.002)


@pytest.mark.parametrize(
    ("name", "value", "expected_level"),
    [
        ("action_limit", Bounds(0, 10.5), 51),
        ("output_limit", 51.5, 51.5),
        ("setpoint", 49, 49),
    ],
)
def test_an_assignment_takes_effect(tank, name, value, expected_level):
    controller = lg.MPC(tank, setpoint=52)
    level = run_tank(controller, 300)[0, -1]
    setattr(controller, name, value)
    assert run_tank(controller, 400, level)[0, -1] == pytest.approx(expected_level, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "value"),
    [("input_weight", 0.1), ("output_weight", 5), ("rate_weight", 2), ("horizon", 5), ("adaptation", 0.02)],
)
def test_retuning_at_rest_causes_no_bump_and_equals_a_new_controller(tank, name, value):
    controller = lg.MPC(tank, setpoint=52)
    levels, actions = run_tank(controller, 600, load=0.4)
    setattr(controller, name, value)
    np.testing.assert_allclose(run_tank(controller, 50, levels[-1], 0.4)[1], actions[-1], atol=1e-5)
    controller.reset()
    np.testing.assert_allclose(run_tank(controller, 50), run_tank(lg.MPC(tank, setpoint=52, **{name: value}), 50))


def test_a_first_set_point_at_the_present_output_keeps_the_action(tank):
    controller = lg.LQG(tank)
    levels, actions = run_tank(controller, 600, load=0.5)
    controller.setpoint = levels[-1]
    np.testing.assert_allclose(run_tank(controller, 50, levels[-1], 0.5)[1], actions[-1], atol=1e-4)


def test_limits_alone_hold_an_integrator_whose_own_filter_ignores_the_load():
    system = lg.LinearSystem(1.0, 0.05, 1.0, 1e-10, 4e-4)
    outputs = run_system(lg.MPC(lg.Kalman(system), output_limit=Bounds(-np.inf, 1)), system, 1000, load=0.5)
    assert outputs.min() >= 0
    np.testing.assert_allclose(outputs[-300:], 1, atol=0.01)


def test_a_ramp_stops_at_an_output_limit():
    system = lg.LinearSystem(np.diag([0.95, 0.5]), [[0.1], [0.5]], [[1, -1]], 1e-4 * np.eye(2), 1e-4)
    controller = lg.MPC(lg.Kalman(system), setpoint=0, output_limit=1)
    state = np.zeros(2)
    for step in range(400):
        controller.setpoint = 0.05 * step
        state = system.A @ state + system.B @ controller.act(system.C @ state)
    assert (system.C @ state).item() == pytest.approx(1, abs=1e-3)


def test_a_previewed_ramp_has_no_lag_and_is_planned_under_feedthrough():
    controller = lg.MPC(lg.InnovationModel(0.9, 0.1, 1, 0.2, 0.1))
    setpoints, state = 0.05 * np.arange(300), 0.0
    for step in range(200):
        action = controller.planned(preview=setpoints[step:]).item()
        output = state + 0.2 * action
        assert controller.act([output], preview=setpoints[step:]).item() == pytest.approx(action)
        state = 0.9 * state + 0.1 * action
    assert output == pytest.approx(setpoints[199], abs=1e-3)
    assert controller.setpoint == setpoints[-1]


def test_a_set_point_can_be_added_and_removed(tank):
    controller = lg.LQG(tank)
    level = run_tank(controller, 200)[0, -1]
    controller.setpoint = 52
    level = run_tank(controller, 300, level)[0, -1]
    assert level == pytest.approx(52, abs=1e-4)
    controller.setpoint = None
    assert run_tank(controller, 300, level)[0, -1] == pytest.approx(tank.model_.y_offset.item(), abs=0.01)


@pytest.mark.parametrize("name", ["rate_limit", "set_point", "model", "stability_probability"])
def test_an_assignment_without_effect_raises(tank, name):
    with pytest.raises(AttributeError, match=name):
        setattr(lg.LQG(tank), name, 1.0)


def test_a_refused_assignment_changes_nothing(tank):
    controller = lg.MPC(tank, setpoint=52, action_limit=20, output_limit=51.5)
    run_tank(controller, 100)
    twin = pickle.loads(pickle.dumps(controller))
    for name, value in (("rate_limit", Bounds(1, 2)), ("input_weight", -1), ("horizon", 0), ("adaptation", 2)):
        with pytest.raises(ValueError, match=name):
            setattr(controller, name, value)
    with pytest.raises(ValueError, match="read-only"):
        controller.action_limit.ub[0] = 3
    np.testing.assert_allclose(run_tank(controller, 20, 51.5), run_tank(twin, 20, 51.5))
