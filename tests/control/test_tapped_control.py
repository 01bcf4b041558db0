"""Controllers on models with a dead time per input-output pair, against the same plant as a dense model."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import Bounds
from tapped_plants import (
    PATHS,
    Y_OFFSET,
    make_data,
    make_dense_model,
    make_dense_uncertainty,
    make_estimator,
    make_tapped_model,
    make_uncertainty,
)

import latentgym as lg
from latentgym.control.plants import sample_plants
from latentgym.control.robustness import check_design
from latentgym.statespace.load_filter import LoadFilter
from latentgym.statespace.uncertainty import ModelError

SETPOINT = Y_OFFSET + [1.0, -0.5]
MAIN = """#include <stdio.h>
#include "plant.c"
int main(void) {
    plant_state state; plant_reset(&state);
    double y[2], u[2], setpoint[] = {%r, %r};
    while (scanf("%%lf %%lf", y, y + 1) == 2) {
        plant_act(&state, y, setpoint, u);
        printf("%%.17g %%.17g\\n", u[0], u[1]);
    }
}
"""


@pytest.fixture(params=PATHS)
def name(request):
    return request.param


def make_averaging_filter(model, loaded_inputs, adaptation):
    gain = np.vstack([model.core.K, adaptation * np.eye(len(model.C))])
    return LoadFilter(adaptation, gain, model.innovation_cov)


def run_loop(controller, model, steps=500, load=0.0):
    """Return the outputs (steps, m) of the noise-free plant of `model`, which must have D = 0."""
    state = np.zeros(model.order)
    outputs = []
    for _ in range(steps):
        outputs.append(model.C @ state + model.y_offset)
        state = model.A @ state + model.B @ (controller.act(outputs[-1]) - model.u_offset + load)
    return np.array(outputs)


@pytest.mark.parametrize(
    "settings",
    [{}, {"setpoint": SETPOINT}, {"setpoint": SETPOINT, "output_weight": [1, 0], "disturbance_inputs": "steam"}],
)
@pytest.mark.parametrize("kind", [lg.LQG, lg.MPC])
def test_actions_and_margins_equal_those_of_the_dense_model(monkeypatch, name, kind, settings):
    # A load enters a dense model before its dead time, and a tapped one after it. Both get the same filter here.
    monkeypatch.setattr("latentgym.control.robustness.design_load_filter", make_averaging_filter)
    settings = settings | {"adaptation": 0.03}
    model = make_tapped_model(name)
    data = make_data(name, 80, gap_share=0.05)
    limits = {"action_limit": 2.5} if kind is lg.LQG else {"rate_weight": 0.5}
    tapped, dense = (kind(each, **settings, **limits) for each in (model, make_dense_model(model)))
    for u, y in zip(data.u, data.y, strict=True):
        disturbance = u[1:] if "disturbance_inputs" in settings else None
        np.testing.assert_allclose(tapped.act(y, disturbance), dense.act(y, disturbance), atol=1e-6)
    np.testing.assert_allclose(tapped.margins, dense.margins, rtol=1e-3)


@pytest.mark.parametrize("kind", [lg.LQG, lg.MPC])
def test_the_set_point_is_held_under_a_load(kind):
    model = make_tapped_model("pairs")
    outputs = run_loop(kind(model, setpoint=SETPOINT), model, 2500, load=0.2)
    np.testing.assert_allclose(outputs[-1], SETPOINT, atol=1e-3)


def test_output_limits_are_checked_past_the_longest_lag():
    model = replace(make_tapped_model("pairs"), initial_mean=0.0)
    limit = Bounds(-np.inf, [Y_OFFSET[0] + 0.5, np.inf])
    outputs = run_loop(lg.MPC(model, horizon=10, setpoint=SETPOINT, output_limit=limit), model, 60)
    assert Y_OFFSET[0] + 0.4 < outputs[:, 0].max() < Y_OFFSET[0] + 0.51


@pytest.mark.parametrize("name", ["fractional", "missing path", "feedthrough"])
@pytest.mark.parametrize("settings", [{}, {"output_weight": [1, 0], "disturbance_inputs": "steam"}])
def test_the_share_of_stable_loops_equals_that_of_the_dense_model(name, settings):
    model = make_tapped_model(name)
    uncertainty = make_uncertainty(model, 0.03)
    cases = (model, uncertainty), (make_dense_model(model), make_dense_uncertainty(model, uncertainty))
    checks = []
    for each, errors in cases:
        design = lg.LQG(each, input_weight=0.01, setpoint=SETPOINT, adaptation=0.03, **settings).design
        checks.append(check_design(design, sample_plants(design.problem, each, errors)))
    tapped, dense = checks
    assert 0 < tapped.stability_probability < 1
    assert tapped.stability_probability == dense.stability_probability
    assert tapped.growth == pytest.approx(dense.growth, rel=0.02)


@pytest.mark.parametrize(("coefficient", "expected"), [(0.0, 1.0), (-0.5, 0.0)])
def test_the_model_error_has_a_regressor_per_tap(coefficient, expected):
    model = make_tapped_model("fractional")
    mean = np.zeros((4 + 2, 2))
    mean[1, 0] = coefficient  # from the second tap of the first input; -0.5 reverses the sign of its gain
    error = ModelError(np.array([0.9]), mean, np.zeros((6, 1)), np.eye(2))
    uncertainty = replace(make_uncertainty(model, 1e-4), model_error=error)
    design = lg.LQG(model, setpoint=SETPOINT).design
    assert check_design(design, sample_plants(design.problem, model, uncertainty)).stability_probability == expected


def test_a_checked_controller_is_saved_with_its_taps(name, tmp_path):
    model = make_tapped_model(name)
    controller = lg.MPC(make_estimator(model, make_uncertainty(model, 1e-4)), from_zero=True)
    assert controller.stability_probability == 1
    controller.save(tmp_path / "mpc.npz")
    loaded = lg.load(tmp_path / "mpc.npz")
    np.testing.assert_equal(loaded.model.taps, model.taps)
    for y in make_data(name, 40).y:
        np.testing.assert_allclose(loaded.act(y), controller.act(y))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_exported_c_matches_python(name, tmp_path):
    controller = lg.LQG(replace(make_tapped_model(name), initial_excess_cov=None), setpoint=SETPOINT)
    y = Y_OFFSET + 0.1 * np.random.default_rng(0).standard_normal((80, 2))
    lg.export_c(controller, tmp_path / "plant.c")
    (tmp_path / "main.c").write_text(MAIN % tuple(SETPOINT.tolist()))
    subprocess.run(["cc", "-std=c99", "main.c", "-o", "main"], cwd=tmp_path, check=True)
    rows = "".join(f"{first!r} {second!r}\n" for first, second in y.tolist())
    result = subprocess.run([tmp_path / "main"], input=rows, capture_output=True, encoding="utf-8", check=True)
    actions = np.array(result.stdout.split(), dtype=float).reshape(-1, 2)
    np.testing.assert_allclose(actions, [controller.act(row) for row in y], atol=1e-9)
