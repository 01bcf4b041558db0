import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from plants import make_random_env

import latentgym as lg


class Doubled(gym.ObservationWrapper):
    def observation(self, observation):
        return 2 * observation


@pytest.mark.parametrize("feedback", [False, True])
@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        ("ac6", {}),
        *(("RandomLDS", {"noise": noise}) for noise in ("gaussian", "uniform", "rademacher", "student-t")),
    ],
)
def test_bulk_equals_stepping(env_id, settings, feedback):
    env = gym.make(f"latentgym/{env_id}-v0", **settings)
    steps = 3500 if env_id == "ac6" else 1200  # past a chunk, and past the time limit
    bulk, stepped = (lg.collect(each, steps, seed=3, feedback=feedback) for each in (env, gym.Wrapper(env)))
    for name in "uyx":
        np.testing.assert_allclose(getattr(bulk, name), getattr(stepped, name), rtol=1e-8, atol=1e-8)


def test_a_wrapper_is_not_bypassed():
    np.testing.assert_allclose(lg.collect(Doubled(make_random_env()), 50).y, 2 * lg.collect(make_random_env(), 50).y)


def test_seeds_reproduce_and_streams_are_independent(system):
    first, again, other = (lg.collect(make_random_env(), 5000, seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.y, again.y)
    assert not np.allclose(first.u, other.u)
    quiet = lg.collect(make_random_env(), 5000, 1, excitation="prbs")
    noise = first.y - first.x @ system.C.T
    np.testing.assert_allclose(quiet.y - quiet.x @ system.C.T, noise, atol=1e-9)
    assert np.abs(np.corrcoef(first.u.T, noise.T)[:2, 2:]).max() < 0.05


@pytest.mark.parametrize("name", ["gaussian", "prbs", "multisine", "chirp"])
def test_rich_signals_have_unit_power_and_distinct_channels(name):
    u = lg.collect(make_random_env(), 8000, excitation=name).u
    np.testing.assert_allclose(u.T @ u / len(u), np.eye(2) / 2, atol=0.03)


def test_ramps_follow_the_paper_and_arrays_are_applied():
    t = np.arange(80)
    ramp = 2 * (t + 1) / 80
    np.testing.assert_allclose(lg.collect("random", 80, excitation="ramp").u[:, 1], ramp)
    np.testing.assert_allclose(lg.collect("random", 80, excitation="ramp-sine").u[:, 0], ramp * np.sin(np.pi * t / 20))
    mine = np.c_[t, -t]
    np.testing.assert_array_equal(lg.collect("random", excitation=mine).u, mine)


@pytest.mark.parametrize("feedback", [False, True])
def test_the_recorded_action_is_the_applied_one(feedback):
    env = make_random_env(action_limit=0.3, process_noise=0.0)
    run, system = lg.collect(env, 200, feedback=feedback), env.unwrapped.system
    assert np.abs(run.u).max() == 0.3
    np.testing.assert_allclose(run.x[1:], run.x[:-1] @ system.A.T + run.u[:-1] @ system.B.T, atol=1e-12)


def test_collect_raises_when_episode_ends_early():
    env = gym.make("Pendulum-v1")
    with pytest.raises(ValueError, match="collect_episodes"):
        lg.collect(env, 201)
    runs = lg.collect_episodes(env, 3)
    assert [len(run) for run in runs] == [200] * 3
    assert len({run.y[0, 0] for run in runs}) == 3


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper])
def test_divergence_names_the_remedy(wrap):
    env = wrap(make_random_env(spectral_radius=1.3))
    with pytest.raises(ValueError, match="feedback=True"):
        lg.collect(env, 5000)
    assert np.abs(lg.collect(env, 2000, feedback=True).y).max() < 100


def test_open_loop_ac6_and_quiet_plants_are_not_taken_for_divergence():
    assert np.abs(lg.collect("ac6", 10_000).y).max() > 1e5
    assert np.abs(lg.collect("bdt2", 10_000).y).max() < 1e3
    assert (
        lg.compare_control("bdt1", "kalman", seeds=1).table["stable"].all()
    )  # from rest, its noise takes time to show


def test_a_callable_policy_gets_each_observation():
    run = lg.collect("random", 50, policy=lambda y: -0.1 * y[:2])
    np.testing.assert_allclose(run.u + 0.1 * run.y[:, :2], lg.collect("random", 50).u)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: lg.collect("CartPole-v1", 5, excitation="chirp"), "drawn uniformly"),
        (lambda: lg.collect("random", 5, feedback="never"), "True or False"),
        (lambda: lg.collect("Pendulum-v1", 5, feedback=True), "latentgym's fixed systems"),
        (lambda: lg.collect("random", 0), "steps"),
        (lambda: lg.collect("random", 10**12), "limit"),
        (lambda: lg.collect("random", 5, excitation="prsb"), "prbs"),
        (lambda: lg.collect("random", 5, excitation=np.zeros((3, 2))), "3 rows"),
        (lambda: lg.collect("umw"), "Did you mean 'umv'"),
        (lambda: lg.Trajectory(y=np.zeros((3, 2000))), "time is axis 0"),
        (lambda: lg.Trajectory(u=np.zeros(50), y=np.zeros((3, 50))), "time is axis 0"),
        (lambda: lg.Trajectory(y=[1, np.inf]), "infinite"),
        (lambda: lg.Trajectory(y=[1j, 2]), "real numbers"),
    ],
)
def test_bad_arguments_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.DataFrame, lambda y: pd.Series(y, dtype="Int64")])
def test_shapes_and_types(form):
    y = lg.Trajectory(y=form([1, 2, 3])).y
    assert (y.dtype, y.tolist()) == (np.float64, [[1], [2], [3]])
