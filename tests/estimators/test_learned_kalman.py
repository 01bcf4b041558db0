import gymnasium as gym
import numpy as np
import pytest
from plants import compute_efficient_excess, compute_excess, compute_gain, make_random_env, simulate_first_order
from scipy.signal import lfilter

import latentgym as lg


@pytest.mark.parametrize(
    ("env", "feedback", "bound"),
    [
        (lambda seed: make_random_env(spectral_radius=0.9, system_seed=seed), False, 1.3),
        (lambda seed: make_random_env(system_seed=seed), False, 1.3),
        (lambda seed: make_random_env(spectral_radius=1.1, system_seed=seed), True, 1.3),
        (lambda seed: gym.make("latentgym/umv-v0"), False, 1.3),
        (lambda seed: gym.make("latentgym/ac6-v0"), False, 2.5),
    ],
    ids=["stable", "marginal", "unstable", "umv", "ac6"],
)
def test_reaches_the_statistical_limit(env, feedback, bound):
    ratios = []
    for seed in range(20, 25):
        plant = env(seed)
        train, test = (lg.collect(plant, 8000, each, feedback=feedback) for each in (seed, seed + 100))
        system = plant.unwrapped.system
        ratios.append(
            compute_excess(lg.LearnedKalman().fit(train), system, test) / compute_efficient_excess(system, 8000)
        )
    assert np.median(ratios) < bound
    assert max(ratios) < 10


@pytest.mark.parametrize("seed", range(4))
def test_units_channel_order_and_run_order_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    *runs, test = lg.collect_episodes(make_random_env(spectral_radius=0.95, system_seed=seed), 4, seed)
    inputs, outputs = rng.permutation(2), rng.permutation(3)
    u_units, y_units = 10.0 ** rng.uniform(-6, 6, 2), 10.0 ** rng.uniform(-6, 6, 3)

    def disguise(run):
        return lg.Trajectory((run.u * u_units)[:, inputs], (run.y * y_units)[:, outputs])

    plain = lg.LearnedKalman().fit(runs).predict(test)
    other = lg.LearnedKalman().fit([disguise(run) for run in runs[::-1]]).predict(disguise(test))
    np.testing.assert_allclose(other / y_units[outputs], plain[:, outputs], atol=1e-4)


@pytest.mark.parametrize("size", [3.0, 1e3, 1e38])
@pytest.mark.parametrize("rows", [[300, 777, 1500], [0, 1, 1999]])
def test_gross_output_spikes_do_not_ruin_the_fit(size, rows):
    u, y = simulate_first_order()
    y[rows] += size
    estimator = lg.LearnedKalman().fit(lg.Trajectory(u, y))
    assert estimator.model_.poles == pytest.approx([0.5], abs=0.002)
    assert np.sqrt(estimator.model_.innovation_cov.item()) == pytest.approx(0.01, rel=0.1)
    assert "spikes" in estimator.summary()


@pytest.mark.parametrize("size", [8.0, 1e4])
def test_input_glitches_do_not_ruin_the_fit(size):
    u, y = simulate_first_order()
    u[[300, 1200]] += size
    assert compute_gain(lg.LearnedKalman().fit(lg.Trajectory(u, y)).model_).item() == pytest.approx(2, abs=0.01)


def test_a_real_pulse_is_not_a_glitch():
    u = 1e-3 * np.random.default_rng(1).standard_normal(2000)
    u[[500, 1200]] = 1.0
    assert compute_gain(
        lg.LearnedKalman().fit(lg.Trajectory(*simulate_first_order(u=u))).model_
    ).item() == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("pattern", ["scattered", "slow sensor", "lost sensor", "dropped rows", "long pause"])
def test_heavy_gaps_cost_little(pattern, train, fresh, system):
    u, y, rng = train.u.copy(), train.y.copy(), np.random.default_rng(0)
    if pattern == "scattered":
        y[rng.random(y.shape) < 0.2] = np.nan
    elif pattern == "slow sensor":
        y[np.arange(len(y)) % 3 > 0, 0] = np.nan
    elif pattern == "lost sensor":
        y[1000:, 2] = np.nan
    else:
        rows = rng.random(len(y)) < 0.1 if pattern == "dropped rows" else slice(1000, 3000)
        u[rows], y[rows] = np.nan, np.nan
    assert compute_excess(lg.LearnedKalman().fit(lg.Trajectory(u, y)), system, fresh) < 5 * compute_efficient_excess(
        system, len(y)
    )


@pytest.mark.parametrize("seed", range(8))
def test_an_integrator_does_not_come_out_unstable(seed):
    env = lg.LinearEnv(lg.LinearSystem(A=1, B=0.1, C=1, W=0.01, V=0.1))
    run = lg.collect(env, 1000, seed)
    model = lg.LearnedKalman().fit(lg.Trajectory(run.u + 3, run.y + 50)).model_
    assert 0.98 < abs(model.poles[0]) <= 1


@pytest.mark.parametrize(("pole", "feedback"), [(1.002, False), (1.02, True)])
def test_an_unstable_plant_stays_unstable(pole, feedback):
    env = lg.LinearEnv(lg.LinearSystem(A=pole, B=0.1, C=1, W=0.01, V=0.1))
    estimator = lg.LearnedKalman().fit(lg.collect(env, 8000, feedback=feedback))
    assert abs(estimator.model_.poles[0]) == pytest.approx(pole, abs=(pole - 1) / 2)
    assert "unstable" in estimator.summary()


def test_choices_can_be_fixed_and_a_poor_one_shows_in_the_residuals(train, learned):
    fixed = lg.LearnedKalman(order=2, history=6, feedthrough=True, intercept=True).fit(train)
    assert (fixed.model_.order, fixed.diagnostics_.history, fixed.model_.D.all()) == (2, 6, True)
    assert fixed.summary().count("fixed by argument") == 4
    assert "NOT white" in fixed.summary()
    assert "are white" in learned.summary()
    assert "are uncorrelated" in learned.summary()


def test_forecast_deviations_are_calibrated(learned, fresh):
    errors = []
    for t in range(100, 1900, 6):
        mean, std = learned.forecast(fresh[t - 100 : t], fresh.u[t : t + 5])
        errors.append((fresh.y[t : t + 5] - mean) / std)
    np.testing.assert_allclose(np.std(errors, axis=0), 1, atol=0.15)


def test_a_trend_with_no_inputs_is_followed():
    y = 100 + lfilter([1], [1, -1], 0.5 + np.random.default_rng(0).standard_normal(2000))
    data = lg.Trajectory(y=y)
    estimator = lg.LearnedKalman().fit(data)
    assert np.mean((estimator.predict(data) - data.y)[20:] ** 2) == pytest.approx(1, abs=0.1)
    assert estimator.forecast(data, steps=100).mean[-1, 0] == pytest.approx(y[-1] + 50, abs=15)


def make_short_record(seed, steps=100):
    """Six loosely coupled outputs and four inputs, then fresh data."""
    rng = np.random.default_rng(seed)
    B = rng.standard_normal((6, 4)) * (rng.random((6, 4)) < 0.5)
    system = lg.LinearSystem(np.diag(rng.uniform(0.5, 0.95, 6)), B, np.eye(6), 0.05, 0.02)
    env = gym.make("latentgym/Linear-v0", system=system)
    return system, lg.collect(env, steps, seed), lg.collect(env, 1500, seed + 100)


def test_the_automatic_fit_beats_the_true_order_on_short_wide_records():
    ratios = []
    for seed in range(5):
        system, train, test = make_short_record(seed)
        automatic = lg.LearnedKalman().fit(train)
        assert np.abs(automatic.model_.poles).max() <= 1
        ratios.append(
            compute_excess(automatic, system, test)
            / compute_excess(lg.LearnedKalman(6, method="state-space").fit(train), system, test)
        )
    assert np.median(ratios) < 0.7


def test_a_regularised_fit_ignores_units_offsets_and_channel_order():
    _, train, test = make_short_record(0)

    def relabel(run, offset):
        return lg.Trajectory(1e3 * run.u[:, ::-1] + offset, 1e-4 * run.y[:, ::-1] + offset)

    first, second = (lg.LearnedKalman().fit(relabel(train, offset)) for offset in (7.0, -300.0))
    plain = lg.LearnedKalman(intercept=True).fit(train)
    assert plain.diagnostics_.method == "arx"
    for estimator, offset in ((first, 7.0), (second, -300.0)):
        restored = 1e4 * (estimator.predict(relabel(test, offset)) - offset)[:, ::-1]
        np.testing.assert_allclose(restored[50:], plain.predict(test)[50:], atol=1e-3)
