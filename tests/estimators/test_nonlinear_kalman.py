import shutil
import subprocess
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from nonlinear_plants import NOISE, POLE, fit_quickly, get_square_estimator, simulate_square
from plants import compute_gain, simulate_first_order

import latentgym as lg
from latentgym.nonlinear import search

C_MAIN = """#include <stdio.h>
#include "plant.c"
int main(void) {
    plant_state state;
    double u[1], y[1], prediction[1];
    plant_reset(&state);
    while (scanf("%lf %lf", u, y) == 2) {
        plant_step(&state, u, y, prediction);
        printf("%.17g\\n", prediction[0]);
    }
}
"""


def make_run_with_gaps(delay):
    run = simulate_square(1, 200, delay)
    run.y[[30, 31, 90]] = np.nan
    run.u[[50, 51]] = np.nan
    return run


@pytest.mark.parametrize("delay", [0, 12])
def test_the_free_run_is_near_the_noise(delay):
    test = simulate_square(1, delay=delay)
    errors = (get_square_estimator(delay).simulate(test.u, test.y[:30]) - test.y)[30:]
    assert errors.std() < 2 * NOISE


def test_it_takes_gaps_and_many_runs():
    runs = [simulate_square(seed, 120) for seed in range(10)]
    for run in runs:
        run.y[::7] = np.nan
    test = simulate_square(20)
    assert (fit_quickly(runs).predict(test) - test.y)[20:].std() < 2 * NOISE


def test_a_linear_plant_gets_the_linear_model():
    data = lg.Trajectory(*simulate_first_order(600, noise=0.1))
    estimator = fit_quickly(data)
    linear = lg.LearnedKalman().fit(data)
    np.testing.assert_array_equal(estimator.predict(data), linear.predict(data))
    np.testing.assert_array_equal(estimator.forecast(data, steps=5), linear.forecast(data, steps=5))
    assert not estimator.is_nonlinear and "the linear model" in estimator.summary()


def test_a_linear_fit_points_to_it():
    assert "NonlinearKalman" in lg.LearnedKalman().fit(simulate_square(0)).summary()


@pytest.mark.parametrize("u", [0.5, 1.0, 1.6])
def test_the_local_model_has_the_true_slope_and_pole(u):
    local = get_square_estimator().linearize(u=u)
    assert compute_gain(local).item() == pytest.approx(2 * u, rel=0.05)
    assert local.y_offset.item() == pytest.approx(u**2, abs=0.02)
    assert np.abs(local.poles - POLE).min() < 0.03 and local.dt == 0.5


def test_the_steady_state_curve_is_the_square():
    inputs, outputs = get_square_estimator().compute_steady_state_curve("valve")
    np.testing.assert_allclose(outputs[:, 0], inputs**2, atol=0.05)


def test_a_free_run_stays_bounded_far_beyond_the_training_range():
    outputs = get_square_estimator().simulate(np.full(5000, 50.0))
    assert np.abs(outputs).max() < 1e3


@pytest.mark.parametrize("delay", [0, 12])
def test_the_tracker_and_a_saved_copy_equal_the_batch_filter(delay, tmp_path):
    estimator = get_square_estimator(delay)
    run = make_run_with_gaps(delay)
    tracker = estimator.online()
    states = [tracker.step(u, y) for u, y in zip(run.u, run.y, strict=True)]
    np.testing.assert_allclose(states[:-1], estimator.estimate(run)[1:], atol=1e-10)
    estimator.save(tmp_path / "model.npz")
    loaded = lg.load(tmp_path / "model.npz")
    np.testing.assert_array_equal(loaded.predict(run), estimator.predict(run))
    assert loaded.summary() == estimator.summary()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("delay", [0, 12])
def test_exported_c_equals_python(delay, tmp_path):
    run = make_run_with_gaps(delay)
    lg.export_c(get_square_estimator(delay), tmp_path / "plant.c")
    (tmp_path / "main.c").write_text(C_MAIN)
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *flags, "main.c", "-o", "main", "-lm"], cwd=tmp_path, check=True)
    rows = "".join(f"{u:.17g} {y:.17g}\n" for u, y in zip(run.u[:, 0], run.y[:, 0], strict=True))
    printed = subprocess.run([tmp_path / "main"], input=rows, capture_output=True, encoding="utf-8", check=True).stdout
    expected = replace(get_square_estimator(delay).model_, fallback=None).predict(run)
    np.testing.assert_allclose(np.array(printed.split(), float), expected[:, 0], atol=1e-9)


def test_it_keeps_the_plugin_contract_when_a_network_wins():
    with mock.patch.object(search, "MAX_CANDIDATES", 2), mock.patch.object(search, "_is_better", return_value=True):
        assert lg.check_estimator(lg.NonlinearKalman(order=4, hidden=2)) is None


def test_the_report_has_the_steady_state_curve(tmp_path):
    with mock.patch.object(search, "MAX_CANDIDATES", 4):
        comparison = lg.compare(simulate_square(0), {"nonlinear": lg.NonlinearKalman(2, 6), "linear": "learned-kalman"})
    comparison.report(tmp_path / "report.html")
    assert "outputs at rest" in (tmp_path / "report.html").read_text()
    assert comparison.table["simulation_fit"]["nonlinear"] > 97 > comparison.table["simulation_fit"]["linear"]


def test_the_linear_model_predicts_where_the_network_fails():
    """The plant becomes the linear model, which the network has never seen."""
    estimator = get_square_estimator()
    u = simulate_square(2).u
    noise = NOISE * np.random.default_rng(0).standard_normal(u.shape)
    run = lg.Trajectory(u, estimator.model_.fallback.simulate(u) + noise)
    np.testing.assert_array_equal(estimator.predict(run)[200:], estimator.model_.fallback.predict(run)[200:])
    tracker = estimator.online()
    innovations = []
    for u_row, y_row in zip(run.u, run.y, strict=True):
        innovations.append(tracker.observe(y_row))
        tracker.advance(u_row)
    np.testing.assert_allclose(innovations, run.y - estimator.predict(run), atol=1e-10)


def test_lqg_asks_for_a_linear_model():
    with pytest.raises(ValueError, match="linearize"):
        lg.LQG(get_square_estimator())
