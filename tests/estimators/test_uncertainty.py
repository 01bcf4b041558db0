import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import control
import numpy as np
import pytest
from scipy.signal import lfilter

import latentgym as lg


def simulate(seed, length=2000, pole=0.8, noise=0.3, dt=None):
    """The gain is 2."""
    rng = np.random.default_rng(seed)
    u = rng.normal(size=length)
    return lg.Trajectory(u, lfilter([0, 2 * (1 - pole)], [1, -pole], u) + rng.normal(0, noise, length), dt=dt)


@pytest.fixture(scope="module")
def fitted():
    return lg.LearnedKalman().fit(simulate(0, dt=0.5))


@pytest.mark.parametrize("kind", [lg.LearnedKalman, lg.HoKalman])
def test_the_deviations_match_the_spread_over_records(kind):
    gains = np.array([kind().fit(simulate(seed, pole=0.5)).compute_dc_gain()[:2] for seed in range(60)])[..., 0, 0]
    assert np.mean(np.abs(gains[:, 0] - 2) < 1.96 * gains[:, 1]) > 0.87
    assert np.median(gains[:, 1]) == pytest.approx(gains[:, 0].std(), rel=0.35)


def test_the_deviation_of_an_arx_pole_has_its_closed_form():
    y = lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=20_000))
    assert lg.LearnedKalman().fit(lg.Trajectory(y=y)).compute_poles().std[0] == pytest.approx(
        (0.19 / 20_000) ** 0.5, rel=0.15
    )


def test_sampled_models_agree_with_the_deviations(fitted):
    models, omega = fitted.sample_models(600), [0.1, 2.0]
    steps = np.array([model.impulse_response(30).cumsum(axis=0) for model in models])
    np.testing.assert_allclose(steps.std(axis=0), fitted.compute_step_response(30).std, rtol=0.15, atol=1e-12)
    responses, expected = (
        np.array([model.frequency_response(omega) for model in models]),
        fitted.compute_frequency_response(omega),
    )
    np.testing.assert_allclose(np.abs(responses).std(axis=0), expected.magnitude_std, rtol=0.15)
    np.testing.assert_allclose(np.angle(responses).std(axis=0), expected.phase_std, rtol=0.15)
    assert fitted.compute_dc_gain().std == pytest.approx(fitted.compute_step_response().std[-1], rel=1e-4)


def test_an_integrator_reports_its_slope():
    rng = np.random.default_rng(0)
    u = rng.normal(size=3000)
    y = lfilter([0, 0.05], np.poly([1, 0.5]), u + rng.normal(0, 0.1, 3000)) + rng.normal(0, 0.05, 3000)
    gain = lg.LearnedKalman().fit(lg.Trajectory(u, y, dt=2)).compute_dc_gain()
    assert gain.is_slope.item()
    assert gain.mean.item() == pytest.approx(0.05, abs=4 * gain.std.item())
    assert gain.std.item() < 0.002


@pytest.mark.parametrize("seed", range(4))
def test_one_pulse_on_a_level_gives_its_slope(seed):
    u = np.repeat([0.0, 1.0, 0.0], 100)
    y = lfilter([0, 0.02], [1, -1], u) + np.random.default_rng(seed).normal(0, 0.03, 300)
    gain = lg.LearnedKalman().fit(lg.Trajectory(u, y)).compute_dc_gain()
    assert (gain.is_slope.item(), gain.mean.item()) == (True, pytest.approx(0.02, rel=0.05))


def test_the_summary_leads_with_the_plant(fitted):
    lines = fitted.summary().splitlines()
    found = re.fullmatch(r"  u1 to y1: gain (\S+) ± \S+; time constant (\S+) s", lines[2])
    assert tuple(map(float, found.groups())) == pytest.approx((2, -0.5 / np.log(0.8)), rel=0.07)
    assert lines[3].startswith("Trust: all residual and validation tests passed")


def test_a_plant_that_changes_midway_is_reported():
    first, second = simulate(1), simulate(2)
    data = lg.Trajectory(np.vstack([first.u, second.u]), np.vstack([first.y, 1.3 * second.y]))
    assert "changes near sample 2,000" in lg.LearnedKalman().fit(data).summary()


def test_it_is_saved_and_copied_without_the_data(tmp_path):
    estimator = lg.LearnedKalman().fit(simulate(3, 50_000))
    assert len(pickle.dumps(estimator)) < 100_000
    estimator.save(tmp_path / "a.npz")
    for other in (lg.load(tmp_path / "a.npz"), copy.deepcopy(estimator)):
        assert other.compute_dc_gain().std == estimator.compute_dc_gain().std
    assert estimator.compute_dc_gain().std < estimator.fit(simulate(3, 500)).compute_dc_gain().std / 5


def test_a_version_1_file_has_none():
    path = next((Path(__file__).parents[1] / "fixtures" / "v1").glob("learned*.npz"))
    estimator = lg.load(path)
    assert "no uncertainty" in estimator.summary()
    with pytest.warns(UserWarning, match="no uncertainty"):
        assert np.isnan(estimator.compute_dc_gain().std).all()
    with pytest.raises(ValueError, match="no uncertainty"):
        estimator.sample_models()


def test_the_forecast_band_includes_the_error_of_the_gain():
    data = simulate(0, 400)
    estimator, u = lg.LearnedKalman().fit(data), np.full(60, 100.0)
    assert estimator.model_.forecast(data, u).std[-1] < 0.5
    assert estimator.forecast(data, u).std[-1] == pytest.approx(100 * estimator.compute_dc_gain().std[0], rel=0.5)


def test_continuous_time_round_trip():
    plant = control.ss(control.tf([3], [2, 3, 1]))
    model = lg.Kalman(lg.LinearSystem.from_control(plant, dt=0.1, W=0.1, V=0.1)).model_
    np.testing.assert_allclose(model.A, control.c2d(plant, 0.1).A, atol=1e-12)
    assert model.to_continuous()(0.7j) == pytest.approx(plant(0.7j))


@pytest.mark.parametrize("rate", [2.0, 1e5])
def test_discretised_noise_has_its_closed_form(rate):
    system = lg.LinearSystem.from_control(control.ss(-rate, 1, 1, 0), dt=0.3, W=5.0, V=1.0)
    assert system.W.item() == pytest.approx(5 * -np.expm1(-0.6 * rate) / (2 * rate))


def test_conversions_refuse_what_they_cannot_do():
    with pytest.raises(ValueError, match="needs the sample time"):
        lg.LinearSystem.from_control(control.tf(1, [1, 1]))
    with pytest.raises(ValueError, match="not positive"):
        lg.InnovationModel(-0.5, 1, 1, 0, 0).to_continuous()
    assert lg.InnovationModel(0.5, None, 1, None, 0.1).to_control().poles() == [0.5]


def test_concurrent_first_calls_agree():
    estimator = lg.LearnedKalman().fit(simulate(4))
    with ThreadPoolExecutor(8) as pool:
        deviations = list(pool.map(lambda _: estimator.compute_dc_gain().std.item(), range(8)))
    assert deviations == [lg.LearnedKalman().fit(simulate(4)).compute_dc_gain().std.item()] * 8
