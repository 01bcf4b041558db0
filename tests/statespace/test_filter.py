import numpy as np
import pytest
import scipy.linalg
from plants import make_random_env, make_statsmodels_filter

import latentgym as lg
from latentgym.core.linalg import compute_spectral_radius
from latentgym.core.riccati import solve_riccati
from latentgym.envs.registry import CONTROLGYM_PLANTS, as_env
from latentgym.statespace.regulator import close_loop
from latentgym.statespace.square_root_filter import GainPlanner, make_excess_covariance


def make_correlated_system(seed):
    rng = np.random.default_rng(seed)
    A, mix = rng.standard_normal((4, 4)), rng.standard_normal((7, 7))
    noise = mix @ mix.T
    B, C = rng.standard_normal((4, 2)), rng.standard_normal((3, 4))
    return lg.LinearSystem(A / compute_spectral_radius(A), B, C, noise[:4, :4], noise[4:, 4:], noise[:4, 4:])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("missing", [0.0, 0.02, 0.4])
@pytest.mark.parametrize("initial_cov", [None, 25.0, 1e-3, [1e-3, 0.0, 40.0, 1.0]])
def test_agrees_with_statsmodels(seed, missing, initial_cov):
    system = make_correlated_system(seed)
    data = lg.collect(lg.LinearEnv(system), 300, seed)
    data.y[np.random.default_rng(seed).random(data.y.shape) < missing] = np.nan
    steady = scipy.linalg.solve_discrete_are(system.A.T, system.C.T, system.W, system.V, s=system.S)
    mean = np.arange(4.0) * (initial_cov is not None)
    result = make_statsmodels_filter(
        system, data, steady if initial_cov is None else initial_cov * np.eye(4), mean
    ).filter()
    predicted, corrected = result.predicted_state[:4, :-1].T, result.filtered_state[:4].T
    estimator = lg.Kalman(system, initial_mean=mean, initial_cov=initial_cov)
    np.testing.assert_allclose(estimator.estimate(data), predicted, atol=1e-5)
    tracker = estimator.online()
    for t in range(len(data) - 1):
        tracker.observe(data.y[t])
        np.testing.assert_allclose(tracker.corrected, corrected[t], atol=1e-5)
        np.testing.assert_allclose(tracker.advance(data.u[t]), predicted[t + 1], atol=1e-5)


def test_two_gains():
    true = lg.Kalman(lg.LinearSystem(A=0, B=1, C=1, W=1, V=1))
    assert (true.correction_gain_.item(), true.model_.K.item()) == pytest.approx((0.5, 0.0))


def test_correlated_noise():
    true = lg.Kalman(lg.LinearSystem(A=0.5, B=1, C=1, W=1, V=1, S=0.25))
    assert (true.error_cov_.item(), true.model_.K.item()) == pytest.approx((0.9682, 0.3730), abs=1e-4)


def test_one_sensor_missing():
    tracker = lg.Kalman(lg.LinearSystem(A=0, B=None, C=[[1], [1]], W=1, V=1)).online()
    assert tracker.observe([2, np.nan]).tolist() == [2, 0]
    assert tracker.corrected.item() == pytest.approx(1.0)


def test_sensor_units_do_not_change_the_filter(system):
    units = np.diag([1e6, 1.0, 1e-6])
    scaled = lg.LinearSystem(system.A, system.B, units @ system.C, system.W, units @ system.V @ units)
    np.testing.assert_allclose(lg.Kalman(scaled).model_.K @ units, lg.Kalman(system).model_.K, rtol=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_riccati_agrees_with_scipy(seed):
    system = make_correlated_system(seed)
    arguments = 1.3 * system.A.T, system.C.T, system.W, system.V
    expected = scipy.linalg.solve_discrete_are(*arguments, s=system.S)
    np.testing.assert_allclose(solve_riccati(*arguments, system.S).cost, expected, rtol=1e-8)


@pytest.mark.parametrize("plant", CONTROLGYM_PLANTS)
def test_true_filter_and_controller_are_stable_on_every_plant(plant):
    system = as_env(plant).unwrapped.system
    model = lg.Kalman(system).model_
    assert compute_spectral_radius(model.A - model.K @ model.C) < 1
    if plant == "rea":
        with pytest.raises(ValueError, match="impossible to stabilise"):
            lg.LQG(lg.Kalman(system))
    else:
        assert compute_spectral_radius(close_loop(system, lg.LQG(lg.Kalman(system)).law).F) < 1


def test_unrolled_filter_gives_the_state_and_the_next_outputs(system, fresh):
    z = np.concatenate([fresh.y[99:59:-1].ravel(), fresh.u[99:59:-1].ravel()])
    state = lg.Kalman(system).estimate(fresh)[100]
    np.testing.assert_allclose(system.ctrb(40) @ z, state, atol=1e-6)
    np.testing.assert_allclose((system.obsv_ctrb(40, 2) @ z)[3:], system.C @ system.A @ state, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"A": np.ones((2, 3))}, "A must have shape"),
        ({"C": np.ones((1, 3))}, "C must have shape"),
        ({"W": [[1, 2], [2, 1]]}, "positive semidefinite"),
        ({"W": [[1, 0], [1, 1]]}, "symmetric"),
        ({"S": [[5], [5]]}, "joint noise"),
        ({"B": [np.nan, 1]}, "finite"),
        ({"V": "one"}, "real numbers"),
    ],
)
def test_bad_systems_are_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        lg.LinearSystem(**{"A": np.eye(2), "B": [1, 0], "C": [1, 1], "W": 1, "V": 1} | change)


def test_the_paper_system_has_its_published_poles():
    model = lg.Kalman(make_random_env().unwrapped.system).model_
    np.testing.assert_allclose(np.abs(model.poles), [1, 1, 0.4934, 0.3744], atol=1e-4)
    assert compute_spectral_radius(model.A - model.K @ model.C) == pytest.approx(0.5725, abs=1e-4)


def test_runs_planned_together_get_the_gains_that_each_would_get_alone(system):
    model, lengths = system.steady_filter.model, [6, 4, 9, 9, 5, 7]
    seen, restarts = np.ones((sum(lengths), 3), dtype=bool), np.zeros(sum(lengths), dtype=bool)
    starts = np.cumsum(lengths) - lengths
    seen[starts[3] + 2, 1], restarts[starts] = False, True

    planner = GainPlanner(
        np.vstack([model.A, model.C]),
        np.vstack([model.K, np.eye(3)]) @ model.noise_root,
        make_excess_covariance(100 * np.eye(4)),
    )

    def gains(rows):
        plan = planner.plan_gains(
            planner.start.copy(), np.where(seen, 0.0, np.nan)[rows], np.zeros((0, 0)), restarts[rows]
        )
        return plan.matrices[plan.indices]

    alone = [gains(slice(start, start + length)) for start, length in zip(starts, lengths, strict=True)]
    np.testing.assert_array_equal(gains(slice(None)), np.concatenate(alone))
