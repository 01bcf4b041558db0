import control
import numpy as np
import pandas as pd
import pytest
from plants import make_binary_input, simulate_lag

import latentgym as lg
from latentgym.estimators.plant_summary import describe_plant, format_interval


def describe_exactly(transfer_function, dt):
    return describe_plant(lg.Kalman(lg.LinearSystem.from_control(transfer_function, dt=dt, W=1e-4, V=1.0)))


@pytest.mark.parametrize(
    ("mean", "std", "expected"),
    [
        (12.80613, 0.01, "12.806 ± 0.02"),
        (2417.0, 100.0, "2420 ± 200"),
        (0.0, 0.001, "0 ± 0.002"),
        (1.23456, 0, "1.235"),
    ],
)
def test_an_interval_has_the_digits_that_matter(mean, std, expected):
    assert format_interval(mean, std) == expected


def test_a_small_resonance_comes_first():
    servo = control.tf(200, [1, 30, 200]) * control.tf(316**2, [1, 2 * 0.03 * 316, 316**2])
    expected = "frequency 316 rad/s, damping 0.03", "time constant 0.1 s", "time constant 0.05 s"
    assert describe_exactly(servo, 0.001).pairs[0].dynamics == expected


def test_an_inverse_response_is_named_with_its_zero():
    """The step response of (1 - 12 s) / ((20 s + 1) (4 s + 1)) has its minimum of -0.272 at 5 ln 2.5."""
    dynamics = describe_exactly(control.tf([-12, 1], [80, 24, 1]), 0.02).pairs[0].dynamics
    assert dynamics[-1] == "inverse response of 27%, from a zero at +0.0833 rad/s"
    assert len(describe_exactly(control.tf([12, 1], [80, 24, 1]), 0.02).pairs[0].dynamics) == 2


@pytest.mark.parametrize(
    ("times", "unit", "step"),
    [
        ({"time (min)": 0.5 * np.arange(2000)}, "min", 0.5),
        ({"time_ms": 2 * np.arange(2000)}, "ms", 2),
        ({"time": 90 * np.arange(2000)}, "s", 90),
        ({"time": pd.date_range("2026-01-01", periods=2000, freq="1h")}, "h", 1),
    ],
)
def test_each_pair_has_its_own_dynamics_in_the_unit_of_the_log(times, unit, step):
    rng = np.random.default_rng(0)
    u1, u2 = (make_binary_input(rng, 2000, 15) for _ in range(2))
    y1 = 2 * simulate_lag(u1, 10, delay=4) + simulate_lag(u2, 20) + 0.01 * rng.standard_normal(2000)
    y2 = simulate_lag(u1, 5) + simulate_lag(u2, 8) + 0.01 * rng.standard_normal(2000)
    plant = describe_plant(
        lg.LearnedKalman().fit(lg.read(pd.DataFrame(times | {"u1": u1, "u2": u2, "y1": y1, "y2": y2})))
    )
    (modes,) = zip(*(pair.dynamics for pair in plant.pairs), strict=True)
    assert [float(mode.split()[2]) / step for mode in modes] == pytest.approx([10, 20, 5, 8], rel=0.02)
    assert {mode.split()[3] for mode in modes} == {unit}
    assert float(plant.pairs[0].dead_time.split()[2]) == pytest.approx(4 * step, rel=0.01)
    assert [pair.dead_time for pair in plant.pairs[1:]] == [""] * 3
    assert plant.pairs[0].gain.endswith("for steps of 2")
    assert float(plant.relative_gains[1][1].split()[0]) == pytest.approx(2, abs=0.02)


def test_a_gain_that_the_data_leave_open_has_no_number():
    rng = np.random.default_rng(0)
    u = np.column_stack([rng.standard_normal(1000), np.ones(1000)])
    summary = (
        lg.LearnedKalman().fit(lg.Trajectory(u, simulate_lag(u[:, 0], 3) + 0.1 * rng.standard_normal(1000))).summary()
    )
    assert "  u2 to y1: gain not determined\n" in summary
