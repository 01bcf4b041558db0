from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from plants import make_binary_input, simulate_closed_loop, simulate_first_order, simulate_lag
from scipy.signal import lfilter

import latentgym as lg
from latentgym.estimators.verdict import compute_verdict
from latentgym.statespace.checks import ModelChecks
from latentgym.statespace.uncertainty import ModelUncertainty


def judge(pole=0.5, b_std=0.001, options=(), **checks):
    """The verdict on y[t+1] = pole y[t] + u[t], whose coefficient of u has the deviation `b_std`."""
    model = lg.InnovationModel(pole, 1, 1, 0, 0, 0.01, input_std=1)
    uncertainty = ModelUncertainty(np.eye(2, 1), np.eye(4, 1, -2), np.array([[b_std]]), checks=ModelChecks(**checks))
    return compute_verdict(model, uncertainty, options)


@pytest.mark.parametrize(
    ("arguments", "level", "kinds"),
    [
        ({}, "trusted", []),
        ({"persistence_ratios": (0.99,), "held_out_ratios": (1.5,), "input_p_value": 0.2}, "trusted", []),
        ({"persistence_ratios": (1.001,)}, "limited", ["prediction"]),
        ({"persistence_ratios": (1.1,)}, "untrusted", ["prediction"]),
        ({"held_out_ratios": (3.0,)}, "limited", ["generalization"]),
        ({"pole": 1.1}, "limited", ["unstable"]),
        ({"pole": 1.0}, "trusted", []),
        ({"input_p_value": 1e-6}, "limited", ["residuals"]),
        ({"whiteness_p_value": 1e-6}, "limited", ["residuals"]),
        ({"nonlinearity_p_value": 0, "nonlinear_share": 0.1, "input_p_value": 0}, "limited", ["nonlinear"]),
        ({"nonlinearity_p_value": 0, "nonlinear_share": 0.01}, "trusted", []),
        ({"change_sample": 500}, "limited", ["change"]),
        ({"b_std": 0.2}, "limited", ["excitation"]),
        ({"confounded_inputs": (0,)}, "limited", ["ambiguous"]),
        ({"ambiguous_inputs": (0,)}, "limited", ["ambiguous"]),
    ],
)
def test_each_piece_of_evidence_gives_its_finding(arguments, level, kinds):
    verdict = judge(**arguments)
    assert (verdict.level, [finding.kind for finding in verdict.findings]) == (level, kinds)
    assert verdict.is_trusted == ("tests passed" in str(verdict)) == (level == "trusted")
    assert str(verdict).count("Trust:") == 1


def test_a_gain_is_not_determined_once_its_sign_is_open():
    assert [judge(b_std=std).is_gain_determined.item() for std in (0.4, 0.6)] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"step_sizes": (np.nan,)}, "Record for longer"),
        ({"step_sizes": (2.0,)}, "until the outputs settle"),
        ({"step_sizes": (2.0,), "pole": 1.0}, "pulses"),
        ({"feedback_inputs": (0,)}, "test signal"),
    ],
)
def test_the_advice_suits_the_input_and_the_plant(arguments, expected):
    assert expected in judge(b_std=0.2, **arguments).findings[0].advice


def test_a_wrong_argument_is_suspected_before_the_plant():
    rng = np.random.default_rng(0)
    u = make_binary_input(rng, 2000, 10)
    data = lg.Trajectory(u, simulate_lag(u, 10, delay=6) + 0.02 * rng.standard_normal(2000))
    assert lg.LearnedKalman().fit(data).compute_verdict().is_trusted
    assert "given delays" in str(lg.LearnedKalman(delays=[[12]]).fit(data).compute_verdict())


def test_an_unstable_plant_has_one_verdict_that_says_so():
    summary = lg.LearnedKalman().fit(simulate_closed_loop()).summary()
    assert "UNSTABLE" in summary
    assert [line for line in summary.splitlines() if line.startswith("Trust")] == ["Trust: LIMITED."]


@pytest.mark.parametrize(("delays", "expected"), [(None, ["ambiguous"]), ([[70]], [])])
def test_a_square_wave_leaves_the_dead_time_open(delays, expected):
    u = np.arange(3000) // 50 % 2
    y = simulate_lag(u, 8, delay=70) + 0.02 * np.random.default_rng(0).standard_normal(3000)
    estimator = lg.LearnedKalman(delays=delays).fit(lg.Trajectory(u[200:], y[200:]))
    assert [finding.kind for finding in estimator.compute_verdict().findings] == expected
    with pytest.warns(UserWarning, match="another dead time") if expected else nullcontext():
        lg.LQG(estimator)


@pytest.mark.parametrize("decimals", [2, 4])
def test_a_rounded_loop_without_excitation_determines_no_gain(decimals):
    noise = lfilter([0.1], [1, -0.95], np.random.default_rng(0).standard_normal(3000))
    plant, law = [0, 0.2], 0.8 * np.array([1.1, -1])  # over 1 - 0.9/z, and over 1 - 1/z
    characteristic = np.convolve([1, -0.9], [1, -1]) + np.convolve(plant, law)
    y = lfilter(np.convolve([1, -0.9], [1, -1]), characteristic, noise)
    estimator = lg.LearnedKalman().fit(lg.Trajectory(lfilter(-law, [1, -1], y).round(decimals), y.round(decimals)))
    assert not estimator.compute_verdict().is_gain_determined.item()
    with pytest.warns(UserWarning, match="old controller|models that the data allow"):
        lg.LQG(estimator)


@pytest.mark.parametrize("walk_size", [0.0, 0.02])
def test_a_single_step_is_trusted_only_without_drift(walk_size):
    rng = np.random.default_rng(1)
    u = 1.0 * (np.arange(400) >= 100)
    y = 2 * simulate_lag(u, 30) + np.cumsum(walk_size * rng.standard_normal(400)) + 0.03 * rng.standard_normal(400)
    verdict = lg.LearnedKalman().fit(lg.Trajectory(u, y)).compute_verdict()
    assert verdict.is_trusted == (walk_size == 0)


def test_a_late_change_in_a_long_record_is_located():
    u, y = simulate_first_order(100_000, noise=0.1)
    y[70_000:] *= 0.7
    assert "changes near sample 70,000" in str(lg.LearnedKalman().fit(lg.Trajectory(u, y)).compute_verdict())


@pytest.mark.parametrize("kind", [lg.LearnedKalman, lg.HoKalman, lg.TwoLayerAR, lg.AdaptiveKalman])
def test_each_estimator_shows_and_saves_its_verdict(kind, tmp_path):
    u, y = simulate_first_order(noise=0.1)
    data = lg.Trajectory(u, y)
    estimator = kind().fit(replace(data, y=y + 0.2 * y**2))
    estimator.save(tmp_path / "model.npz")
    verdict = estimator.compute_verdict()
    assert "nonlinear" in [finding.kind for finding in verdict.findings]
    assert str(verdict) in estimator.summary()
    assert lg.load(tmp_path / "model.npz").compute_verdict().findings == verdict.findings
