import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from plants import make_random_env

import latentgym as lg
from latentgym.core.runtime import import_optional
from latentgym.envs.registry import ENV_IDS


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
@pytest.mark.parametrize("env_id", [*ENV_IDS.values(), "latentgym/Linear-v0"])
def test_every_env_passes_the_checker(env_id, system):
    check_env(gym.make(env_id, **{"system": system} if "Linear" in env_id else {}).unwrapped)


@pytest.mark.parametrize("plant", ["umv", "ac6", "ac3", "he4", "toy"])
def test_steps_match_controlgym(plant):
    source_env = import_optional("controlgym", "controlgym").make(plant, noise_cov=0.05)
    env = gym.make(f"latentgym/{plant}-v0", noise_cov=0.05)
    y, info = env.reset(seed=0)
    source_env.state = info["state"]
    for action in np.random.default_rng(0).standard_normal((30, source_env.n_action)):
        lagging, reward, *_, source_info = source_env.step(action, np.sqrt(0.05) * env.unwrapped.disturbance)
        np.testing.assert_allclose(y, lagging, rtol=1e-9, atol=1e-12)
        y, actual_reward, *_, info = env.step(action)
        np.testing.assert_allclose(info["state"], source_info["state"], rtol=1e-9, atol=1e-12)
        assert actual_reward == pytest.approx(np.real(reward))


def test_a_built_controlgym_env_keeps_its_settings():
    source_env = import_optional("controlgym", "controlgym").make("he1", n_steps=7, action_limit=0.5, sample_time=0.2)
    env = lg.from_controlgym(source_env)
    np.testing.assert_array_equal(env.unwrapped.system.A, source_env.A)
    (run,) = lg.collect_episodes(env, 1)
    assert (len(run), run.dt, np.abs(run.u).max()) == (7, 0.2, 0.5)


def test_time_limit_truncates():
    env = make_random_env()
    env.reset(seed=0)
    ends = [env.step(np.zeros(2))[2:4] for _ in range(1000)]
    assert set(ends[:-1]) == {(False, False)}
    assert ends[-1] == (False, True)


def test_action_limit_is_enforced():
    results = []
    for action in ([100.0, -0.25], [0.5, -0.25]):
        env = make_random_env(action_limit=0.5)
        env.reset(seed=0)
        results.append(env.step(action))
    np.testing.assert_array_equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


@pytest.mark.parametrize("action", [np.zeros(3), np.array([np.nan, 0.0]), "up"])
def test_bad_actions_are_refused(action):
    env = make_random_env()
    env.reset(seed=0)
    with pytest.raises(ValueError, match="action"):
        env.step(action)


@pytest.mark.parametrize("noise", ["gaussian", "uniform", "rademacher", "student-t"])
def test_noise_has_the_stated_covariance(noise):
    system = lg.LinearSystem(A=0.5, B=1, C=1, W=2.0, V=0.5, S=0.4)
    run = lg.collect(gym.make("latentgym/Linear-v0", system=system, noise=noise), 200_000)
    w, v = run.x[1:] - 0.5 * run.x[:-1] - run.u[:-1], (run.y - run.x)[:-1]
    np.testing.assert_allclose(np.cov(w.T, v.T), system.noise_cov, rtol=0.15 if noise == "student-t" else 0.02)


def test_only_the_system_seed_changes_the_system(system):
    env = make_random_env()
    env.reset(seed=5)
    np.testing.assert_array_equal(env.unwrapped.system.A, system.A)
    assert not np.allclose(make_random_env(system_seed=1).unwrapped.system.A, system.A)


def test_imports_stay_light_and_leave_warnings_alone():
    pytest.importorskip("torch")
    script = """
import sys, warnings, gymnasium, latentgym as lg
lg.LearnedKalman, lg.compare, lg.read
assert not {"torch", "controlgym", "matplotlib", "pandas"} & set(sys.modules)
before = list(warnings.filters)
gymnasium.make("latentgym/umv-v0")
assert warnings.filters == before
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_missing_extra_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "controlgym", None)
    with pytest.raises(ImportError, match="pip install --no-deps controlgym"):
        gym.make("latentgym/umv-v0")
