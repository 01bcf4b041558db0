"""The exported controller beside the Python one, on the same measurements."""

import shutil
import subprocess

import numpy as np
import pytest

import latentgym as lg

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

MODEL = lg.InnovationModel(0.9, [[0.1, 0.05]], 1, None, 0.1, 1e-4, u_offset=[5, 6], y_offset=20)
MAIN = """#include <stdio.h>
#include "plant.c"
int main(void) {
    plant_state state;
    double y[] = {21}, u[] = {7, 4}, setpoint[1];
    %s;
    while (scanf("%%lf %%lf", y, setpoint) == 2) {
        plant_act(&state, y, setpoint, u);
        printf("%%.17g %%.17g\\n", u[0], u[1]);
    }
}
"""


def compile_controller(directory, controller, start="plant_reset(&state)", flags=()):
    lg.export_c(controller, directory / "plant.c")
    (directory / "main.c").write_text(MAIN % start)
    command = ["cc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", *flags, "main.c", "-o", "main"]
    return subprocess.run(command, cwd=directory, capture_output=True, encoding="utf-8", check=False)


def run_program(directory, measurements, setpoints):
    rows = "".join(f"{y:.17g} {setpoint:.17g}\n" for y, setpoint in zip(measurements, setpoints, strict=True))
    result = subprocess.run([directory / "main"], input=rows, capture_output=True, encoding="utf-8", check=True)
    return np.array(result.stdout.split(), dtype=float).reshape(-1, 2)


@pytest.mark.parametrize("is_taken_over", [False, True])
def test_switch_on_and_a_ramp_match_python(tmp_path, is_taken_over):
    controller = lg.LQG(MODEL, setpoint=21)
    start = "plant_take_over(&state, y, u)" if is_taken_over else "plant_reset(&state)"
    assert not compile_controller(tmp_path, controller, start).stderr
    if is_taken_over:
        controller.reset(y=21, u=[7, 4])
    setpoints = 21 + 0.01 * np.arange(-20, 40).clip(0, 25)
    measurements = setpoints + np.random.default_rng(0).normal(0, 0.01, 60)
    expected = []
    for y, controller.setpoint in zip(measurements, setpoints, strict=True):
        expected.append(controller.act([y]))
    np.testing.assert_allclose(run_program(tmp_path, measurements, setpoints), expected, atol=1e-9)


def test_a_take_over_without_a_measurement_keeps_the_action(tmp_path):
    compile_controller(tmp_path, lg.LQG(MODEL, setpoint=21), 'sscanf("nan", "%lf", y); plant_take_over(&state, y, u)')
    np.testing.assert_allclose(run_program(tmp_path, [21.0] * 5, [21.0] * 5), [[7, 4]] * 5, atol=1e-6)


@pytest.mark.parametrize("bad_value", [np.nan, np.inf, -9999.0])
def test_a_bad_sample_is_skipped(tmp_path, bad_value):
    compile_controller(tmp_path, lg.LQG(MODEL, setpoint=21))
    measurements = np.full(60, 21.0)
    measurements[30] = bad_value
    actions = run_program(tmp_path, measurements, np.full(60, 21.0))
    np.testing.assert_allclose(actions, actions[[0] * 60], atol=1e-6)


def test_fast_math_is_refused(tmp_path):
    result = compile_controller(tmp_path, lg.LQG(MODEL), flags=["-ffast-math"])
    assert result.returncode
    assert "skip bad samples" in result.stderr
