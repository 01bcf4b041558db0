from dataclasses import replace

import numpy as np
import pytest
from plants import make_random_env, simulate_first_order

import latentgym as lg

AFTER = (np.arange(2000) >= 1000)[:, None]


@pytest.mark.parametrize("noise", ["gaussian", "student-t"])
def test_the_true_model_raises_no_alarm_despite_gaps_and_spikes(noise):
    env, rng = make_random_env(noise=noise), np.random.default_rng(0)
    run = lg.collect(env, 100_000)
    run.y[rng.random(run.y.shape) < 0.1] = np.nan
    run.y[500::5000, 1] = 1e4
    report = lg.Kalman(env.unwrapped.system).detect_changes(run)
    assert report.alarms == [] and not report.is_alarmed.any()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda u, y, noise: (u, y + 0.06 * AFTER), "offset of y1"),
        (lambda u, y, noise: (u, y + 0.15 * noise * AFTER), "variance of y1"),
        (lambda u, y, noise: (u * (1 + 0.05 * AFTER), y), ("gain of u1", "scale of y1")),
    ],
)
def test_a_small_fault_is_found_and_named(change, cause):
    estimator, data = (
        lg.LearnedKalman().fit(lg.Trajectory(*simulate_first_order(5000, 0.1))),
        lg.Trajectory(*simulate_first_order(2000, 0.1, seed=1)),
    )
    faulty = lg.Trajectory(*change(data.u, data.y, np.random.default_rng(2).standard_normal((2000, 1))))
    (alarm,), is_alarmed = estimator.detect_changes(faulty)
    assert alarm.cause in cause and 1000 < alarm.sample < 1400 and abs(alarm.onset - 1000) < 100
    np.testing.assert_array_equal(is_alarmed, np.arange(2000) >= alarm.sample)


def test_the_tracker_agrees_with_the_batch_and_its_filter_is_untouched(learned, fresh):
    """The fault lasts 300 samples, and the alarm ends after it."""
    data = replace(
        fresh, u=fresh.u.copy(), y=fresh.y + np.array([0, 4, 0]) * (AFTER & (np.arange(2000) < 1300)[:, None])
    )
    data.y[5::7, 0] = data.u[100::300] = np.nan
    tracker, report = learned.monitor(), learned.detect_changes(data)
    states, levels = zip(
        *((tracker.step(u, y), tracker.is_alarmed) for u, y in zip(data.u, data.y, strict=True)), strict=True
    )
    assert tracker.alarms == report.alarms and len(report.alarms) == 1 and not levels[-1]
    np.testing.assert_array_equal(levels, report.is_alarmed)
    np.testing.assert_allclose(states[:-1], learned.estimate(data)[1:], rtol=1e-8, atol=1e-8)
    tracker.restart()
    assert len(tracker.alarms) == 1
    tracker.reset()
    assert tracker.alarms == []
