from dataclasses import replace

import numpy as np
import pytest
from plants import compute_gain, make_binary_input, simulate_first_order, simulate_lag
from scipy.signal import cont2discrete, lfilter

import latentgym as lg
from latentgym.identification import FitOptions, arx, box_jenkins, prepare_data, state_space
from latentgym.identification.selection import select_fit

METHODS = {"state-space": state_space.fit, "box-jenkins": box_jenkins.fit, "arx": arx.fit}


def compute_step_error(estimator, expected):
    """The RMS error of the step response, relative to that of `expected`."""
    response = estimator.model_.impulse_response(len(expected)).cumsum(axis=0)[:, 0, 0]
    return np.linalg.norm(response - expected) / np.linalg.norm(expected)


def simulate_loop(plant, controller, reference, noise):
    """u and y under u = controller (reference - y), where both are (numerator, denominator) in 1 / q."""
    (b, a), (numerator, denominator) = plant, controller
    characteristic = np.polynomial.polynomial.polyadd(np.convolve(a, denominator), np.convolve(b, numerator))
    u = lfilter(np.convolve(a, numerator), characteristic, reference - noise)
    return lg.Trajectory(u, lfilter(b, a, u) + noise)


def record_fits(dataset, constraints):
    """Run the rule. Return its selection, and each call as (method, row count, matrix)."""
    calls = []

    def make_recorder(name):
        def fit_and_record(dataset, constraints):
            fit = METHODS[name](dataset, constraints)
            calls.append((name, len(dataset), fit.model.matrix))
            return replace(fit, refit=None)

        return fit_and_record

    return select_fit(dataset, constraints, {name: make_recorder(name) for name in METHODS}, np.ones(1)), calls


@pytest.fixture(scope="module")
def delayed():
    return prepare_data([lg.Trajectory(*simulate_first_order(800, noise=0.1, delay=6))], FitOptions(polish=True))


def test_a_well_specified_random_system_has_one_candidate(learned):
    assert learned.candidates_["method"].tolist() == ["state-space"]
    assert learned.candidates_.filter(like="error_").isna().all(axis=None)


def test_the_held_out_rows_do_not_affect_a_candidate(delayed):
    signals = delayed.dataset.signals.copy()
    signals[600:] += 0.3 * np.random.default_rng(1).standard_normal((200, 2))
    selection, calls = record_fits(delayed.dataset, delayed.constraints)
    changed_selection, changed_calls = record_fits(replace(delayed.dataset, signals=signals), delayed.constraints)
    assert [call[:2] for call in calls] == [*((name, 600) for name in METHODS), (selection.assessment.fit.method, 800)]
    np.testing.assert_equal(changed_calls[:3], calls[:3])
    assert repr(changed_selection.candidates) != repr(selection.candidates)


def test_the_split_moves_to_the_start_of_a_nearby_run(delayed):
    _, calls = record_fits(replace(delayed.dataset, run_starts=np.array([0, 300, 570])), delayed.constraints)
    assert [row_count for _, row_count, _ in calls] == [570, 570, 570, 800]


def test_a_failing_method_is_listed_and_only_the_failure_of_all_is_an_error(delayed):
    def refuse_record(dataset, constraints):
        raise ValueError("refused record")

    arguments = delayed.dataset, delayed.constraints
    selection = select_fit(*arguments, {"state-space": refuse_record, "arx": arx.fit}, np.ones(1))
    assert [candidate.method for candidate in selection.candidates] == ["arx", "state-space"]
    assert "refused record" in selection.candidates[1].reason
    with pytest.raises(ValueError, match="refused record"):
        select_fit(*arguments, dict.fromkeys(METHODS, refuse_record), np.ones(1))


@pytest.mark.parametrize("delays", [[[1, 3], [7, 3]], [[35, 1], [15, 30]]])
def test_each_pair_gets_its_own_dead_time(delays):
    gains, time_constants = np.array([[12.8, -18.9], [6.6, -19.4]]), np.array([[16.7, 21.0], [10.9, 14.4]])
    rng = np.random.default_rng(0)
    u = np.column_stack([make_binary_input(rng, 1440, hold) for hold in (15, 22)])
    y = 0.1 * rng.standard_normal((1440, 2))
    for pair, delay in np.ndenumerate(delays):
        y[:, pair[0]] += gains[pair] * simulate_lag(u[:, pair[1]], time_constants[pair], delay)
    estimator = lg.LearnedKalman().fit(lg.Trajectory(u, y, dt=60))
    np.testing.assert_allclose(estimator.compute_dead_time().mean, delays, atol=0.15)
    np.testing.assert_allclose(compute_gain(estimator.model_), gains, rtol=0.02)
    assert set(estimator.candidates_["method"]) == set(METHODS)
    assert estimator.candidates_["method"][0] == "box-jenkins"


def test_the_order_that_the_default_chose_gives_the_same_accuracy():
    rng = np.random.default_rng(0)
    u = make_binary_input(rng, 1500, 30)
    data = lg.Trajectory(u, simulate_lag(u, 10) + np.linspace(0, 3, 1500) + 0.05 * rng.standard_normal(1500))
    default = lg.LearnedKalman().fit(data)
    given = lg.LearnedKalman(order=default.model_.core.order).fit(data)
    expected = simulate_lag(np.ones(100), 10)
    assert compute_step_error(default, expected) < 0.02
    assert compute_step_error(given, expected) < 0.02


def test_three_masses_and_springs_have_order_six_on_the_fast_path():
    stiffness = np.array([[2, -1, 0], [-1, 2, -1], [0, -1, 1]])
    A = np.block([[np.zeros((3, 3)), np.eye(3)], [-stiffness, -0.1 * np.eye(3)]])
    A, B, C, *_ = cont2discrete((A, np.eye(6)[:, [3]], np.eye(6)[[0, 2]], np.zeros((2, 1))), 0.2)
    rng = np.random.default_rng(0)
    u, state, y = rng.standard_normal((2000, 1)), np.zeros(6), np.sqrt(0.05) * rng.standard_normal((2000, 2))
    for row in range(2000):
        y[row] += C @ state
        state = A @ state + B @ u[row] + np.sqrt(0.005) * rng.standard_normal(6)
    estimator = lg.LearnedKalman().fit(lg.Trajectory(u, y))
    assert estimator.model_.order == 6
    assert estimator.candidates_["method"].tolist() == ["state-space"]


def test_one_set_point_step_gives_the_right_response_or_a_band_that_holds_it():
    poles = np.exp(-1 / np.array([20, 5]))
    plant = [0] * 6 + [np.prod(1 - poles)], np.poly(poles)
    drive, white = np.random.default_rng(0).standard_normal((2, 1500))
    noise = lfilter([0.003], [1, -0.99], drive) + 0.01 * white
    data = simulate_loop(plant, ([1.05, -1.0], [1, -1]), 1.0 * (np.arange(1500) >= 500), noise)
    estimator = lg.LearnedKalman().fit(data)
    expected = lfilter(*plant, np.ones(150))
    band = 3 * np.linalg.norm(estimator.compute_step_response(150).std) / np.linalg.norm(expected)
    assert compute_step_error(estimator, expected) < max(0.1, band)


def test_a_pid_loop_on_a_multisine_reference_is_identified():
    poles = np.array([0.9, 0.6])
    plant = [0, np.prod(1 - poles)], np.poly(poles)
    rng = np.random.default_rng(0)
    phases = 2 * np.pi * (np.outer(np.arange(2000), [1, 3, 7, 13, 23, 41]) / 400 + rng.random(6))
    data = simulate_loop(
        plant, ([3.2, -4.0, 1.0], [1, -1]), np.sin(phases).sum(axis=1), 0.02 * rng.standard_normal(2000)
    )
    assert compute_step_error(lg.LearnedKalman().fit(data), lfilter(*plant, np.ones(80))) < 0.03


def simulate_two_by_two(u, rng):
    """A process with the gains [[2, -1], [0, 1.5]], and a dead time for each pair."""
    first = 2 * simulate_lag(u[:, 0], 12, 2) - simulate_lag(u[:, 1], 20, 8)
    second = 1.5 * simulate_lag(u[:, 1], 8, 12)
    y = np.column_stack([first, second]) + 0.05 * rng.standard_normal((len(u), 2))
    return lg.Trajectory(u + np.array([50, 30]), y + np.array([80, 20]))


def assert_two_by_two_gains(data):
    gains = lg.LearnedKalman().fit(data).compute_dc_gain().mean
    np.testing.assert_allclose(gains, [[2, -1], [0, 1.5]], atol=0.1)


@pytest.mark.parametrize("step_row", [10, 40])
def test_a_step_test_for_each_input_gives_every_gain(step_row):
    rng = np.random.default_rng(0)
    step = np.arange(400) >= step_row
    assert_two_by_two_gains([simulate_two_by_two(np.outer(step, direction), rng) for direction in np.eye(2)])


def test_an_input_that_moves_only_in_the_last_quarter_has_its_gains():
    rng = np.random.default_rng(0)
    u = np.column_stack([make_binary_input(rng, 1200, hold) for hold in (15, 22)])
    u[:920, 1] = 0
    assert_two_by_two_gains(simulate_two_by_two(u, rng))


def test_a_sensor_that_starts_late_in_a_long_log_has_its_gains():
    rng = np.random.default_rng(0)
    data = simulate_two_by_two(np.column_stack([make_binary_input(rng, 14_000, hold) for hold in (15, 22)]), rng)
    data.y[:9000, 1] = np.nan
    assert_two_by_two_gains(data)


def test_a_soft_sensor_is_no_worse_than_a_regression_on_lagged_signals():
    rng = np.random.default_rng(0)
    u = make_binary_input(rng, 14_400, 30)
    state = simulate_lag(u + lfilter([0.1], [1, -0.98], rng.standard_normal(len(u))), 8)
    quality = simulate_lag(state, 10)
    y = np.column_stack([state, quality]) + 0.05 * rng.standard_normal((len(u), 2))
    y[np.arange(len(u)) % 48 > 0, 1] = np.nan
    data = lg.Trajectory(u, y)
    errors = lg.LearnedKalman().fit(data[:9600]).predict(data)[:, 1] - quality
    lagged = [np.roll(signal, lag) for signal in (u, y[:, 0]) for lag in (1, 2, 4, 8, 12, 16, 24, 32)]
    regressors, rows = np.column_stack([np.ones(len(u)), *lagged]), np.arange(48, 9600, 48)
    baseline_errors = regressors @ np.linalg.lstsq(regressors[rows], y[rows, 1])[0] - quality
    # With 200 lab values, the baseline's own mean squared error varies by over 10% between records.
    assert np.mean(errors[9600:] ** 2) < 1.25 * np.mean(baseline_errors[9600:] ** 2)


@pytest.mark.parametrize("seed", range(3))
def test_slow_noise_free_paths_get_their_exact_gains(seed):
    """Three states predict these six exactly one step ahead, with gains that are several percent off."""
    u = np.repeat(np.random.default_rng(seed).choice([-1.0, 1.0], (50, 3)), 45, axis=0)
    denominators = [np.poly(poles) for poles in ([0.967, 0.95], [0.98, 0.96], [0.979, 0.948])]
    y = sum(lfilter([0, a.sum()], a, signal) for a, signal in zip(denominators, u.T, strict=True))
    np.testing.assert_allclose(lg.LearnedKalman().fit(lg.Trajectory(u, y)).compute_dc_gain().mean, 1, rtol=1e-3)


def test_a_transient_that_outlasts_the_record_is_not_an_operating_point():
    """The distillation column starts away from zero, and its slowest modes take 100,000 samples to decay."""
    models = [lg.LearnedKalman().fit(lg.collect("bdt1", 4000, seed)).model_ for seed in range(8)]
    assert sum(model.u_offset.any() for model in models) <= 3  # the test for a stationary record takes 7 for offsets
