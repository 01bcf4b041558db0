import copy
import shutil
import subprocess
from dataclasses import replace

import control
import numpy as np
import pytest
from plants import make_binary_input, simulate_lag
from scipy.optimize import Bounds, minimize
from scipy.signal import lfilter

import latentgym as lg
from latentgym.statespace.uncertainty import ModelUncertainty

POLES = np.exp([-1 / 20, -1 / 30])


@pytest.fixture(scope="module")
def heater():
    """y = 50 + 2 lag(20) valve - 3 lag(30) ambient, logged with a drifting sensor."""
    rng = np.random.default_rng(0)
    u = np.column_stack([make_binary_input(rng, 4000, 25) for _ in range(2)])
    y = 50 + 2 * simulate_lag(u[:, 0], 20) - 3 * simulate_lag(u[:, 1], 30) + np.linspace(0, 0.5, 4000)
    return lg.LearnedKalman().fit(lg.Trajectory(u, y + rng.normal(0, 0.02, 4000), input_names=["valve", "ambient"]))


def run_heater(controller, steps=1500, ambient=0.3, load=0.0, gain=2.0, errors=None, is_reported=False):
    x, rows = np.zeros(2), []
    controller.reset()
    for t in range(steps):
        y = 50 + x.sum() + load + (errors or {}).get(t, 0)
        u = controller.act([y], disturbance=None if is_reported else [ambient])
        if is_reported:
            controller.applied([u[0], ambient])
        x = POLES * x + (1 - POLES) * [gain * u[0], -3 * ambient]
        rows.append((y, u[0]))
    return np.array(rows).T


@pytest.mark.parametrize("kind", [lg.LQG, lg.MPC])
@pytest.mark.parametrize("change", [{}, {"is_reported": True}, {"load": 0.7}, {"gain": 2.6}, {"gain": 1.4}])
def test_a_set_point_is_held_without_offset(heater, kind, change):
    controller = kind(heater, setpoint=51, disturbance_inputs=["ambient"])
    assert run_heater(controller, **change)[0][-1] == pytest.approx(51, abs=0.005)
    assert controller.stability_probability == 1 == controller.input_scale


def test_feedforward_rejects_a_measured_disturbance_sooner(heater):
    controller = lg.LQG(heater, setpoint=50, input_weight=0.1, disturbance_inputs=1)
    measured = np.abs(run_heater(controller, 100, ambient=1)[0] - 50).max()
    assert measured < 0.15  # without control the output falls by 2.9


def test_an_outlier_is_ignored_and_a_lasting_change_is_followed(heater):
    controller = lg.LQG(heater, setpoint=51, disturbance_inputs=1)
    clean, spiked = (run_heater(controller, 600, errors=errors)[1] for errors in ({}, {500: 800}))
    np.testing.assert_allclose(spiked, clean, atol=0.01)
    assert run_heater(controller, 2000, errors=dict.fromkeys(range(500, 2000), 5))[0][-1] == pytest.approx(51, abs=0.05)


MODEL = lg.InnovationModel(
    [[0.9, 0.2], [-0.2, 1.0]], [[0], [0.3]], [[1, 0]], None, [[0.5], [0.1]], u_offset=2, y_offset=5
)


def run_model(controller, model=MODEL, steps=60, act=None):
    x, rows = np.zeros(model.order), []
    for t in range(steps):
        y = model.C @ x + model.y_offset
        u = controller.act(y) if act is None else act(t, y)
        x = model.A @ x + model.B @ (u - model.u_offset)
        rows.append((*y, *u))
    return np.array(rows).T


def test_without_active_limits_mpc_is_the_lqg(learned):
    lqg, mpc = lg.LQG(learned), lg.MPC(learned, action_limit=1e3, output_limit=1e3)
    for y in np.random.default_rng(0).normal(size=(50, 3)):
        np.testing.assert_allclose(mpc.act(y), lqg.act(y), atol=1e-9)


@pytest.mark.parametrize("has_preview", [False, True])
def test_mpc_matches_an_independent_optimiser(has_preview):
    steps, gain = 70, MODEL.frequency_response([0]).real.item()
    setpoints = np.where(np.arange(steps) < 8 * has_preview, 0.0, 1.0)
    forced = lfilter(MODEL.impulse_response(steps).ravel(), 1, np.eye(steps), axis=0)

    def compute_cost(u):
        return np.sum(
            (forced @ u - setpoints) ** 2 + 0.1 * (u - setpoints / gain) ** 2 + 0.5 * np.diff(u, prepend=0) ** 2
        )

    rows = np.vstack([-forced[2:], np.eye(steps, k=-1) - np.eye(steps), np.eye(steps) - np.eye(steps, k=-1)])
    limits = np.r_[np.full(steps - 2, 1.01), np.full(2 * steps, 0.3)]
    constraint = {"type": "ineq", "fun": lambda u: rows @ u + limits, "jac": lambda u: rows}
    expected = minimize(compute_cost, np.zeros(steps), bounds=Bounds(0, 0.9), constraints=constraint, tol=1e-12).x
    controller = lg.MPC(
        MODEL,
        40,
        1,
        0.1,
        rate_weight=0.5,
        setpoint=6,
        action_limit=Bounds(2, 2.9),
        rate_limit=0.3,
        output_limit=Bounds(-np.inf, 6.01),
    )
    act = (lambda t, y: controller.act(y, preview=5 + setpoints[t:])) if has_preview else None
    np.testing.assert_allclose(run_model(controller, act=act)[1][:25] - 2, expected[:25], atol=2e-3)


def test_mpc_keeps_its_hard_limits_when_the_soft_ones_cannot_hold():
    controller = lg.MPC(MODEL, action_limit=Bounds(3, 4), rate_limit=0.1, output_limit=Bounds(100, 101))
    u = np.ravel([controller.act([y]) for y in np.random.default_rng(0).normal(5, 30, 200)])
    assert 3 <= u.min() <= u.max() <= 4
    assert np.abs(np.diff(u)).max() <= 0.1 + 1e-12
    assert copy.deepcopy(controller).act([5.0]) == pytest.approx(controller.act([5.0]), abs=1e-5)


def test_mpc_holds_an_output_limit_past_a_long_dead_time():
    model = MODEL.with_input_delays(100)
    y = run_model(lg.MPC(model, input_weight=0.01, setpoint=6, output_limit=Bounds(0, 6.001)), model, 200)[0]
    assert y.max() < 6.002
    assert y[-1] == pytest.approx(6, abs=1e-3)
    assert run_model(lg.LQG(model, input_weight=0.01, setpoint=6), model, 200)[0].max() > 6.02


def test_the_gain_margin_is_safe_and_tight():
    controller = lg.LQG(lg.InnovationModel(1.1, 1, 1, 0, 1.1))  # u = -G y, with the exact state
    G, margin = controller.gain.item(), controller.margins.gain
    assert 1 < margin <= 1.001 * min(2.1 / G, G / 0.1)
    assert margin == pytest.approx(2.1 / G, rel=0.05)


class UncertainGain(lg.StateSpaceEstimator):
    """A first-order plant whose input gain is 1 with the deviation `std`."""

    def __init__(self, pole, std):
        self.model_ = lg.InnovationModel(pole, 1, 1, 0, pole)
        self.uncertainty_ = ModelUncertainty(np.eye(2, 1), np.eye(4, 1, -2), np.array([[std]]))

    def fit(self, data):
        return self


def test_a_design_that_the_data_do_not_support_is_detuned():
    estimator, settings = UncertainGain(0.9, 0.45), {"input_weight": 0.01, "setpoint": 1, "adaptation": 1}

    def compute_stable_share(controller):
        loops = (
            control.feedback(model.to_control(), controller.to_control(), sign=1) for model in estimator.sample_models()
        )
        return np.mean([np.abs(loop.poles()).max() < 1 for loop in loops])

    controller = lg.LQG(estimator, **settings)
    assert compute_stable_share(lg.LQG(estimator.model_, **settings)) < 0.95 <= compute_stable_share(controller)
    assert controller.stability_probability == pytest.approx(compute_stable_share(controller))


def test_an_unsafe_loop_names_the_missing_excitation():
    with pytest.warns(UserWarning, match="stable on only.*'u1' near"):
        assert lg.LQG(UncertainGain(1.1, 2.0)).stability_probability < 0.8


@pytest.mark.parametrize("kind", [lg.LQG, lg.MPC])
def test_a_saved_controller_acts_the_same(tmp_path, heater, kind):
    limits = {"rate_limit": 0.05, "rate_weight": 1} if kind is lg.MPC else {}
    controller = kind(heater, setpoint=51, action_limit=Bounds(-np.inf, 1), disturbance_inputs=1, **limits)
    controller.save(tmp_path / "a.npz")
    np.testing.assert_allclose(run_heater(lg.load(tmp_path / "a.npz"), 80), run_heater(controller, 80), atol=1e-9)


def test_estimators_and_controllers_combine():
    class Idle:
        def reset(self): ...

        def act(self, y):
            return np.zeros(2)

    controllers = {"lqg": "lqg", "mpc": "mpc", "idle": lambda estimator: Idle()}
    table = lg.compare_control("random", ["kalman"], 500, 1, run_steps=500, controllers=controllers, jobs=1).table
    assert table.loc["kalman + mpc", "cost_ratio"] == pytest.approx(1)
    assert table.loc["kalman + idle", "zero_action_ratio"] == pytest.approx(1)
    assert isinstance(Idle(), lg.Controller)


MAIN = """#include <stdio.h>
#include "my-plant.c"
int main(void) {
    my_plant_state state; my_plant_reset(&state); double first, second;
    while (scanf("%%lf %%lf", &first, &second) == 2) {
        %s y[] = {first}, u[] = {0.1, second}, setpoint[] = {51}, out[1];
        %s;
    }
    fputs(my_plant_output_names[0], stderr);
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("precision", "tolerance"), [("double", 1e-9), ("float", 2e-3)])
@pytest.mark.parametrize("has_controller", [False, True])
def test_exported_c_matches_python(tmp_path, heater, precision, tolerance, has_controller):
    name, rng = '*/ "°C" %s\n??/', np.random.default_rng(0)
    model = replace(heater.model_, initial_excess_cov=None, input_std=0, output_names=[name]).with_input_delays([2, 0])
    data = lg.Trajectory(np.column_stack([np.full(60, 0.1), rng.normal(size=60)]), 50 + 0.1 * rng.normal(size=60))
    data.y[-2] = np.nan
    source, call = model, 'my_plant_step(&state, u, y, out); printf("%.17g\\n", out[0]); (void)setpoint'
    expected = model.predict(data)[:, 0]
    if has_controller:
        source = lg.LQG(model, setpoint=51, action_limit=1.5, disturbance_inputs=1)
        call = 'my_plant_act(&state, y, setpoint, u); printf("%.17g\\n", u[0]); (void)out'
        expected = np.ravel([source.act(y, u[1:]) for u, y in zip(data.u, data.y, strict=True)])
    lg.export_c(source, tmp_path / "my-plant.c", precision)
    (tmp_path / "main.c").write_text(MAIN % (precision, call))
    subprocess.run(
        ["cc", "-std=c99", "-pedantic", "-Wall", "-Werror", "main.c", "-o", "main"], cwd=tmp_path, check=True
    )
    rows = "".join(f"{y!r} {d!r}\n" for y, d in zip(data.y[:, 0].tolist(), data.u[:, 1].tolist(), strict=True))
    result = subprocess.run([tmp_path / "main"], input=rows, capture_output=True, encoding="utf-8", check=True)
    actual = np.array(result.stdout.split(), dtype=float)
    np.testing.assert_allclose(actual[:-1], expected[:-1], atol=tolerance)
    assert actual[-1] == pytest.approx(expected[-1], abs=0.05)  # after a gap, C keeps the steady gain
    assert result.stderr == name


def test_inputs_that_only_moved_together_get_a_warning():
    rng = np.random.default_rng(0)
    u = rng.normal(size=500)
    data = lg.Trajectory(np.column_stack([u, 2 * u]), simulate_lag(u, 3) + rng.normal(0, 0.05, 500))
    with pytest.warns(UserWarning, match="'u2'.*only moved together"):
        lg.LQG(lg.LearnedKalman().fit(data))
