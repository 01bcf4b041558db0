import copy

import gymnasium as gym
import numpy as np
import pytest
from nonlinear_plants import NOISE, POLE, get_square_estimator
from scipy.optimize import Bounds

import latentgym as lg
from latentgym.nonlinear.model import NonlinearModel


def run_square(controller, steps=200, load=0.0, start=1.0, delay=0):
    """Return the true outputs and the actions, from rest at the input `start`."""
    rng = np.random.default_rng(0)
    actions = [start] * (1 + delay)
    outputs = [start**2 + load]
    for _ in range(steps):
        actions.append(np.asarray(controller.act([outputs[-1] + NOISE * rng.standard_normal()])).item())
        outputs.append(POLE * outputs[-1] + (1 - POLE) * (actions[-1 - delay] ** 2 + load))
    return np.array(outputs), np.array(actions[delay:])


@pytest.mark.parametrize(("setpoint", "delay"), [(0.6, 0), (3.5, 0), (2.0, 12)])
def test_a_set_point_is_held_without_offset_under_a_load(setpoint, delay):
    y, _ = run_square(lg.MPC(get_square_estimator(delay), setpoint=setpoint), 300, load=0.3, delay=delay)
    assert np.abs(y[-80:] - setpoint).max() < 3 * NOISE


def test_switch_on_is_bumpless():
    controller = lg.MPC(get_square_estimator(), setpoint=1.3)
    controller.reset(y=1.3, u=1.0)
    assert np.abs(run_square(controller, 50, load=0.3)[0] - 1.3).max() < 1.5 * NOISE
    controller = lg.MPC(get_square_estimator(), setpoint=2.25)
    assert np.abs(run_square(controller, 50, start=1.5)[0] - 2.25).max() < 3 * NOISE


def test_limits_hold_and_can_be_assigned():
    controller = lg.MPC(get_square_estimator(), setpoint=3.5, rate_limit=0.05, output_limit=Bounds(-np.inf, 2.5))
    controller.reset(y=1.0, u=1.0)
    y, u = run_square(controller)
    assert np.abs(np.diff(u)).max() <= 0.05 + 1e-12
    assert y[-50:].mean() > 2.5 - 3 * NOISE and y.max() < 2.5 + 3 * NOISE
    controller.action_limit = Bounds(0, 1.2)
    assert controller.act([2.5]) == 1.2
    with pytest.raises(AttributeError, match="cannot be assigned"):
        controller.set_point = 1.0
    with pytest.raises(ValueError, match="horizon"):
        controller.horizon = 0
    assert controller.horizon == 25


def test_discrete_actions_reach_a_set_point_between_their_levels(tmp_path):
    controller = lg.MPC(get_square_estimator(), setpoint=2.0, action_limit=gym.spaces.Discrete(3))
    controller.save(tmp_path / "mpc.npz")
    y, u = run_square(lg.load(tmp_path / "mpc.npz"))
    assert set(u) <= {0, 1, 2} and y[-100:].mean() == pytest.approx(2, abs=0.15)


def test_a_saved_or_copied_controller_acts_the_same(tmp_path):
    controller = lg.MPC(get_square_estimator(), 10, setpoint=2.0, rate_limit=0.1, output_limit=3)
    controller.save(tmp_path / "mpc.npz")
    actions = [
        run_square(each, 20)[1] for each in (lg.load(tmp_path / "mpc.npz"), copy.deepcopy(controller), controller)
    ]
    np.testing.assert_array_equal(actions[:2], [actions[2]] * 2)


def test_on_a_linear_model_it_matches_the_linear_mpc():
    model = lg.InnovationModel(0.9, 0.5, 1, None, 0.5, 1e-4, input_std=1.0)
    controllers = [lg.MPC(each, 25, 1.0, 0.3, action_limit=1.0) for each in (model, NonlinearModel.from_linear(model))]
    for controller in controllers:
        controller.reset(y=0.0, u=0.0)
    for y in (0.1, 0.5, 4.0, 2.0, -0.3):
        expected, actual = (controller.act([y]) for controller in controllers)
        assert actual == pytest.approx(expected, abs=0.01)


def test_an_outlier_is_skipped():
    controller = lg.MPC(get_square_estimator(), setpoint=1.0)
    run_square(controller, 60)
    assert controller.act([-5.0]) == pytest.approx(1, abs=0.03)


def test_the_default_input_weight_follows_an_assigned_output_weight():
    controller = lg.MPC(get_square_estimator(), setpoint=1.0)
    expected = 1e-6 * controller.input_weight
    controller.output_weight = 1e-6
    assert controller.input_weight == pytest.approx(expected)


def test_switch_on_is_bumpless_under_a_measured_disturbance():
    model = NonlinearModel.from_linear(lg.InnovationModel(0.9, [[0.1, 0.2]], 1, None, 0.3, 1e-4, input_std=2.0))
    controller = lg.MPC(model, setpoint=7.0, disturbance_inputs=[1])
    controller.reset(y=7.0, u=1.0)
    assert controller.act([7.0], disturbance=[3.0]) == pytest.approx(1, abs=1e-6)
