from dataclasses import replace
from types import SimpleNamespace

import control
import gymnasium as gym
import numpy as np
import pytest
from plants import LastOutput, make_random_env, simulate_first_order
from scipy.linalg import solve_discrete_are, solve_discrete_lyapunov

import latentgym as lg
from latentgym.control.design import make_control_law
from latentgym.statespace.regulator import close_loop


def compute_stationary_cost(system, controller, Q, R, S):
    """The exact mean of x'Qx + u'Ru + 2x'Su, from a Lyapunov equation."""
    n, law = len(system.A), controller.law
    loop, size = close_loop(system, law), len(law.update)
    noise = np.hstack([np.eye(n + size, n), loop.from_sensor])
    joint = solve_discrete_lyapunov(loop.F, noise @ system.noise_cov @ noise.T)
    direct = law.action[:, size:-1]
    read = np.vstack([np.eye(n, n + size), np.hstack([direct @ system.C, law.action[:, :size]])])
    return np.trace(np.block([[Q, S], [S.T, R]]) @ read @ joint @ read.T) + np.trace(R @ direct @ system.V @ direct.T)


def hold(controller, steps=600, pole=0.5, push=0.0, limit=np.inf):
    """P around an operating point of (5, 273), with a constant load."""
    x, outputs = 0.0, []
    for _ in range(steps):
        outputs.append(x + 273)
        x = pole * x + np.clip(controller.act(outputs[-1]).item(), -limit, limit) - 5 + push
    return np.array(outputs)


@pytest.fixture(scope="module")
def offset_fit():
    u, y = simulate_first_order()
    return lg.LearnedKalman().fit(lg.Trajectory(u + 5, y + 273))


def test_the_true_controller_reaches_the_textbook_cost(system):
    Q, R, S = system.C.T @ system.C, 2 * np.eye(2), np.zeros((4, 2))
    X, P = (
        solve_discrete_are(system.A, system.B, Q, R),
        solve_discrete_are(system.A.T, system.C.T, system.W, system.V),
    )
    corrected = P - P @ system.C.T @ np.linalg.solve(system.C @ P @ system.C.T + system.V, system.C @ P)
    textbook = np.trace(X @ system.W) + np.trace((system.A.T @ X @ system.A + Q - X) @ corrected)
    assert compute_stationary_cost(system, lg.LQG(lg.Kalman(system), input_weight=2), Q, R, S) == pytest.approx(
        textbook
    )


def test_no_nearby_gain_beats_the_state_cost_controller_under_correlated_noise():
    system = lg.LinearSystem(A=0.9, B=1, C=1, W=1, V=1, S=0.6)
    cost = np.array([[1.0]]), np.array([[0.5]]), np.array([[0.4]])
    controller = lg.LQG(lg.Kalman(system), cost=cost)
    best = compute_stationary_cost(system, controller, *cost)
    design = controller.design
    for nudge in (-0.01, 0.01):
        change = nudge * design.problem.select(design.problem.layout.innovation)
        nudged = SimpleNamespace(law=make_control_law(design._replace(action=design.action + change)))
        assert compute_stationary_cost(system, nudged, *cost) > best


@pytest.mark.parametrize(
    ("env", "margin"), [("random", 1.01), ("umv", 1.01), ("ac6", 1.03), ("dis1", 1.1), ("psm", 1.03)]
)
def test_the_learned_controller_is_near_the_true_one(env, margin):
    row = lg.compare_control(env, "learned-kalman", seeds=[7]).table.iloc[0]
    assert row["stable"]
    assert 0.99 < row["cost_ratio"] < margin


@pytest.mark.parametrize("setpoint", [None, [1.0, -1.0, 0.0]])
def test_stepping_the_controller_equals_its_matrices(learner, train, setpoint):
    controller = lg.LQG(learner().fit(train), output_weight=[1, 1, 0], setpoint=setpoint)
    bulk, stepped = (
        lg.collect(env, 300, policy=controller) for env in (make_random_env(), gym.Wrapper(make_random_env()))
    )
    np.testing.assert_allclose(bulk.u, stepped.u, atol=1e-8)
    assert np.abs(bulk.y).max() < 10


def test_python_control_closes_the_same_loop(learned, system):
    steady = replace(learned.model_, initial_excess_cov=None)  # the exported law has no start-up gains
    controller, env = lg.LQG(steady), make_random_env(process_noise=0.0, sensor_noise=0.0)
    y, info = env.reset(options={"state": [1, -2, 3, 0]})
    start, outputs = info["state"], []
    for _ in range(30):
        outputs.append(y)
        y = env.step(controller.act(y))[0]
    loop = control.feedback(lg.Kalman(system).model_.to_control(), controller.to_control(), sign=1)
    response = control.initial_response(loop, np.arange(30), np.r_[start, np.zeros(4)])
    np.testing.assert_allclose(response.outputs.T, outputs, atol=1e-9)


def test_a_set_point_is_held_despite_load_and_model_error(offset_fit):
    assert hold(lg.LQG(offset_fit, setpoint=280), 1500, pole=0.6, push=1.0)[-1] == pytest.approx(280, abs=1e-6)
    assert hold(lg.LQG(offset_fit))[-1] == pytest.approx(offset_fit.model_.y_offset.item(), abs=0.01)


def test_from_zero_rests_at_the_cheapest_equilibrium():
    """At rest y - 273 = 2 (u - 5), and on that line y² + 3u² is least at u = -526 / 7."""
    model = lg.InnovationModel(0.5, 1.0, 1.0, None, 0.3, u_offset=5.0, y_offset=273.0)
    assert hold(lg.LQG(model, input_weight=3.0, from_zero=True))[-1] == pytest.approx(263 - 2 * 526 / 7)


def test_saturation_does_not_wind_up(offset_fit):
    outputs = []
    for saturated_steps in (100, 3000):
        controller = lg.LQG(offset_fit, setpoint=400, action_limit=8.0)
        assert hold(controller, saturated_steps)[-1] == pytest.approx(279)
        controller.setpoint = 275
        outputs.append(hold(controller, 300))
    np.testing.assert_allclose(*outputs, atol=0.01)
    assert outputs[1][-1] == pytest.approx(275, abs=1e-3)


def test_an_unreachable_set_point_warns(learned):
    with pytest.warns(UserWarning, match="cannot hold"):
        lg.LQG(learned, setpoint=np.cross(*learned.model_.frequency_response([0.0])[0].real.T))


def test_with_feedthrough_the_action_needs_no_measurement():
    controller, x = lg.LQG(lg.InnovationModel(1.1, 1, 1, 0.7, 0.8), setpoint=2.0), 3.0
    for _ in range(800):
        u = controller.planned().item()
        y = x + 0.7 * u
        assert controller.act(y).item() == pytest.approx(u)
        x = 1.1 * x + u
    assert y == pytest.approx(2.0, abs=1e-6)


def test_a_lost_sensor_does_not_stop_the_loop(learned):
    env, controller, size = make_random_env(), lg.LQG(learned), []
    y, _ = env.reset(seed=0)
    for _ in range(500):
        y = env.step(controller.act(y * [1, np.nan, 1]))[0]
        size.append(y @ y)
    assert np.mean(size) < 1.5 * np.mean(
        np.sum(lg.collect(env, 500, excitation=None, policy=controller).y ** 2, axis=1)
    )


def test_what_cannot_be_controlled_is_refused(learned, train):
    with pytest.raises(ValueError, match="model_"):
        lg.LQG(LastOutput().fit(train))
    with pytest.raises(ValueError, match="output_weight"):
        lg.LQG(learned, cost=make_random_env().unwrapped.cost)
    with pytest.raises(ValueError, match="input"):
        lg.collect("umv", 10, policy=lg.LQG(learned))


def test_the_gain_does_not_depend_on_the_state_basis(learned):
    model, scale = learned.model_, np.array([1.0, 1e6, 1.0, 1e6])
    stretched = lg.InnovationModel(
        scale[:, None] * model.A / scale, scale[:, None] * model.B, model.C / scale, None, scale[:, None] * model.K
    )
    np.testing.assert_allclose(lg.LQG(stretched).gain * scale, lg.LQG(model).gain, rtol=1e-6)


def test_a_marginal_mode_that_costs_nothing_is_still_stabilised():
    model = lg.InnovationModel(np.diag([1.0, 0.5]), np.eye(2), np.eye(2), None, 0.5 * np.eye(2))
    assert 1 - lg.LQG(model, output_weight=[0, 1]).gain[0, 0] < 1 - 1e-7


def test_a_weak_slow_state_is_found_at_unit_excitation():
    """Without its sixth state, the model of ac6 predicts well but its controller is unstable."""
    runs = lg.compare_control("ac6", "learned-kalman", seeds=[1, 3, 13], scale=1.0).runs
    assert runs["cost_ratio"].max() < 1.03
