"""Kinds of real data, each with its right answer, for every learned estimator."""

import tracemalloc

import numpy as np
import pytest
from plants import compute_gain, simulate_closed_loop, simulate_first_order
from scipy.signal import lfilter

import latentgym as lg


def assert_first_order(model, tolerance=0.005):
    assert model.order == 1
    assert model.poles[0] == pytest.approx(0.5, abs=tolerance)
    assert compute_gain(model)[0, 0] == pytest.approx(2, abs=4 * tolerance)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("noise", "tolerance"), [(0.01, 0.005), (0.0, 1e-6)])
def test_plain_and_noise_free(learner, noise, tolerance, seed):
    model = learner().fit(lg.Trajectory(*simulate_first_order(noise=noise, seed=seed))).model_
    assert_first_order(model, tolerance)
    assert not model.D.any()


def test_offsets(learner):
    u, y = simulate_first_order()
    data = lg.Trajectory(u + 5, y + 273)
    estimator = learner().fit(data)
    assert_first_order(estimator.model_)
    assert np.abs(estimator.predict(data) - data.y)[30:].max() < 0.06
    assert estimator.model_.simulate(np.full(50, 5.0))[-1, 0] == pytest.approx(273, abs=0.01)


def test_units(learner):
    u, y = simulate_first_order()
    model = learner().fit(lg.Trajectory(u * 1e6, y * 1e-6)).model_
    assert model.poles == pytest.approx([0.5], abs=0.005)
    assert compute_gain(model).item() == pytest.approx(2e-12, rel=0.01, abs=0)


@pytest.mark.parametrize("noise", [0.01, 0.0])
def test_feedthrough(learner, noise):
    data = lg.Trajectory(*simulate_first_order(direct=0.7, noise=noise))
    estimator = learner().fit(data)
    assert estimator.model_.D.item() == pytest.approx(0.7, abs=0.002)
    assert np.std((estimator.predict(data) - data.y)[30:]) < 0.012
    np.testing.assert_allclose(estimator.estimate(data), lg.Estimator.estimate(estimator, data), atol=1e-6)


@pytest.mark.parametrize("delay", [2, 30])
def test_delay(learner, delay):
    response = learner().fit(lg.Trajectory(*simulate_first_order(delay=delay))).model_.impulse_response(delay + 4)
    np.testing.assert_allclose(response.ravel(), [0] * (delay + 1) + [1, 0.5, 0.25], atol=0.01)


def test_many_short_runs_in_any_order(learner):
    rng = np.random.default_rng(0)
    runs = [
        lg.Trajectory(*simulate_first_order(rng.integers(15, 41), seed=seed, start=rng.normal(0, 5)))
        for seed in range(100)
    ]
    forward, backward = (learner().fit(order).model_ for order in (runs, runs[::-1]))
    assert_first_order(forward)
    assert forward.poles == pytest.approx(backward.poles, abs=1e-5)


def test_gaps_when_fitting(learner):
    u, y = simulate_first_order()
    y[5], y[900:910], u[1500] = np.nan, np.nan, np.nan
    assert_first_order(learner().fit(lg.Trajectory(u, y)).model_)


def test_gaps_when_running(learner, train, fresh):
    estimator, incomplete = learner().fit(train), lg.Trajectory(fresh.u.copy(), fresh.y.copy())
    incomplete.y[100], incomplete.y[200:260, 1], incomplete.u[300] = np.nan, np.nan, np.nan
    states = estimator.estimate(incomplete)
    np.testing.assert_allclose(states, lg.Estimator.estimate(estimator, incomplete), atol=1e-6)
    np.testing.assert_allclose(states[400:], estimator.estimate(fresh)[400:], atol=1e-6)
    errors = np.abs(estimator.predict(incomplete) - fresh.y)
    assert errors[100:290].max() < 1.5 * np.abs(estimator.predict(fresh) - fresh.y)[50:].max()


def test_closed_loop(learner):
    estimator = learner().fit(simulate_closed_loop(steps=5000))
    assert estimator.model_.poles == pytest.approx([1.2], abs=0.05)
    assert estimator.model_.impulse_response(2).ravel() == pytest.approx([0, 1], abs=0.05)
    assert not estimator.model_.D.any()
    assert "D is kept at 0" in estimator.summary()
    with pytest.raises(ValueError, match="cannot be identified"):
        learner().fit(simulate_closed_loop(reference=0.0))


@pytest.mark.parametrize("noise", [0.01, 0.0])
@pytest.mark.parametrize("u", [np.sin(0.3 * np.arange(2000)), np.repeat([0.0, 1.0], 1000)], ids=["sine", "step"])
def test_poor_excitation(learner, u, noise):
    estimator = learner().fit(lg.Trajectory(*simulate_first_order(u=u, noise=noise)))
    again = lg.Trajectory(*simulate_first_order(u=u, noise=noise, seed=1))
    assert np.std((estimator.predict(again) - again.y)[100:]) < 0.02
    assert np.std((estimator.model_.simulate(u) - again.y)[200:]) < 0.05
    assert "cannot determine" in estimator.summary()


def test_dead_channels(learner):
    u, y = simulate_first_order()
    plain = learner().fit(lg.Trajectory(u, y)).predict(lg.Trajectory(u, y))
    data = lg.Trajectory(np.c_[u, 0 * u], np.c_[y, y, 0 * y + 3], input_names=["on", "off"])
    estimator = learner().fit(data)
    np.testing.assert_allclose(estimator.predict(data), np.c_[plain, plain, 0 * y + 3], atol=1e-8)
    assert all(name in estimator.summary() for name in ("'off'", "'y2'", "'y3'"))


def test_a_repeated_output_may_have_its_own_gaps(learner):
    u, y = simulate_first_order()
    data = lg.Trajectory(u, np.c_[y, np.where(y > 2.5, np.nan, 1.8 * y + 32)])
    predicted = learner().fit(data).predict(data)
    np.testing.assert_allclose(predicted[:, 1], 1.8 * predicted[:, 0] + 32, atol=1e-9)


def test_no_inputs(learner):
    y = lfilter([1], [1, -0.9], np.random.default_rng(0).standard_normal(5000))
    estimator = learner().fit(lg.Trajectory(y=y))
    assert estimator.model_.poles == pytest.approx([0.9], abs=0.02)
    assert estimator.online().step(None, 1.0).shape == (1,)


def test_the_start_is_not_taken_for_dynamics(learner):
    assert_first_order(learner().fit(lg.Trajectory(*simulate_first_order(start=1000.0))).model_)


def test_too_little_data_says_how_much_is_needed(learner):
    with pytest.raises(ValueError, match=r"at least (\d+) ") as error:
        learner().fit(lg.Trajectory(*simulate_first_order(steps=5)))
    needed = int(str(error.value).split("at least ")[1].split()[0])
    assert np.isfinite(learner().fit(lg.Trajectory(*simulate_first_order(steps=needed))).model_.A).all()


def test_a_long_record_needs_little_more_memory_than_itself(learner):
    data = lg.Trajectory(*simulate_first_order(steps=400_000))
    learner().fit(data[:500])  # compile first
    tracemalloc.start()
    model = learner().fit(data).model_
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_first_order(model)
    assert peak < 5 * (data.u.nbytes + data.y.nbytes)


def test_named_channels_are_matched_by_name(learner, train):
    estimator = learner().fit(train)
    shuffled = lg.Trajectory(train.u, train.y[:, ::-1], output_names=train.output_names[::-1])
    np.testing.assert_array_equal(estimator.predict(shuffled), estimator.predict(train))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lg.Trajectory(np.arange(99), np.ones(99)), "constant"),
        (lg.Trajectory(y=np.c_[np.arange(99), np.full(99, np.nan)]), "'y2' has no samples"),
        (np.zeros((99, 2)), "Trajectory"),
        ([lg.Trajectory(*simulate_first_order(), dt=1), lg.Trajectory(*simulate_first_order(), dt=2)], "sample times"),
    ],
)
def test_unusable_data_name_their_cause(learner, data, cause):
    with pytest.raises(ValueError, match=cause):
        learner().fit(data)


def test_sizes_past_the_limits_are_refused(learner, train):
    with pytest.raises(ValueError, match="limit"):
        learner(history=10**6).fit(train)
    with pytest.raises(ValueError, match="not fitted"):
        learner().predict(train)
