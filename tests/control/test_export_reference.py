"""The exported C filter against the reference filter."""

import shutil
import subprocess

import numpy as np
import pytest
from reference_filter import make_test_model, make_test_signals, run_reference_filter

import latentgym as lg

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

MAIN = r"""#include <stdio.h>
#include "plant.c"
int main(void) {
    plant_state state;
    double row[4];
    plant_reset(&state);
    while (scanf("%lf %lf %lf %lf", row, row + 1, row + 2, row + 3) == 4) {
        REAL u[] = {row[0], row[1]}, y[] = {row[2], row[3]}, prediction[2];
        for (int i = 0; i < plant_N; i++) printf("%.17g ", state.x[i]);
        plant_step(&state, u, y, prediction);
        printf("%.17g %.17g\n", prediction[0], prediction[1]);
    }
}
"""


def run_exported_filter(directory, model, u, y, precision="double"):
    """Return the states (T, n) and the predictions (T, 2) of the compiled filter."""
    lg.export_c(model, directory / "plant.c", precision=precision)
    (directory / "main.c").write_text(MAIN)
    subprocess.run(["cc", "-std=c99", f"-DREAL={precision}", "main.c", "-o", "main"], cwd=directory, check=True)
    rows = " ".join(map(repr, np.hstack([u, y]).ravel().tolist()))
    result = subprocess.run([directory / "main"], input=rows, capture_output=True, encoding="utf-8", check=True)
    values = np.array(result.stdout.split(), dtype=float).reshape(len(y), -1)
    return values[:, :-2], values[:, -2:]


@pytest.mark.parametrize(("precision", "tolerance"), [("double", 1e-10), ("float", 1e-4)])
def test_complete_data_match_the_reference(tmp_path, precision, tolerance):
    model = make_test_model("steady")
    u, y = make_test_signals(100)
    states, predictions = run_exported_filter(tmp_path, model, u, y, precision)
    expected = run_reference_filter(model, u, y)
    np.testing.assert_allclose(states, expected.states, atol=tolerance)
    np.testing.assert_allclose(predictions, expected.predictions, atol=tolerance)


def test_after_a_gap_the_steady_gain_departs_from_the_reference_and_converges_to_it(tmp_path):
    model = make_test_model("steady")
    u, y = make_test_signals(100)
    y[20] = np.nan
    states, _ = run_exported_filter(tmp_path, model, u, y)
    errors = np.abs(states - run_reference_filter(model, u, y).states).max(axis=1)
    assert errors[:22].max() < 1e-10
    assert errors[22] > 1e-3
    assert errors[-20:].max() < 1e-8
