import pickle
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import latentgym as lg

ID = "latentgym/RandomLDS-v0"


def assert_same_steps(first, second, mode, steps=40):
    np.testing.assert_allclose(first.reset(seed=3)[0], second.reset(seed=3)[0])
    for t, actions in enumerate(np.random.default_rng(0).normal(size=(steps, *first.action_space.shape))):
        (*actual, actual_info), (*expected, expected_info) = first.step(actions), second.step(actions)
        for one, other in zip(actual, expected, strict=True):
            np.testing.assert_allclose(one, other, atol=1e-8)
        np.testing.assert_allclose(actual_info["state"], expected_info["state"], atol=1e-9)
        if "final_obs" in expected_info:
            np.testing.assert_allclose(
                *(np.stack(info["final_obs"][actual[3]]) for info in (actual_info, expected_info)), atol=1e-8
            )
        mask = (actual[3] & (mode is AutoresetMode.DISABLED)) | ((np.arange(first.num_envs) == 1) & (t == 4))
        if mask.any():
            np.testing.assert_allclose(
                *(envs.reset(seed=t, options={"reset_mask": mask})[0] for envs in (first, second)), atol=1e-8
            )


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "settings",
    [{}, {"noise": "uniform", "action_limit": 0.5, "initial_cov": 1.0}, {"resample_system": True}, {"states": 200}],
)
def test_the_native_env_matches_single_envs(mode, settings):
    make = partial(gym.make_vec, ID, 3, max_episode_steps=12, **settings)
    native = make(autoreset_mode=mode)
    assert not isinstance(native, gym.vector.SyncVectorEnv)
    assert_same_steps(native, make("sync", {"autoreset_mode": mode}), mode)


class DropSamples(gym.ObservationWrapper):
    def observation(self, y):
        return np.where(np.sin(1e3 * y) > 0.95, np.nan, y)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["model", "feedthrough", "window"])
def test_the_vector_wrapper_matches_the_single_one(learned, mode, kind):
    data, estimator = lg.collect(ID, 500), lg.LearnedKalman()
    estimator.model_ = replace(learned.model_, D=np.ones((3, 2)) * (kind == "feedthrough"), y_offset=0.3, u_offset=0.1)
    estimator = lg.TwoLayerAR(3, 2, 4).fit(data) if kind == "window" else estimator
    make = partial(
        gym.make_vec,
        ID,
        3,
        "sync",
        {"autoreset_mode": mode},
        max_episode_steps=60,
        action_limit=1.0,
        disable_env_checker=True,
    )
    settings = {"estimator": estimator, "include_raw": True, "normalise": data}
    batched = lg.VectorEstimatedState(make([DropSamples]), **settings)
    assert_same_steps(batched, make([DropSamples, partial(lg.EstimatedState, **settings)]), mode, 130)


def test_each_episode_has_its_own_system():
    envs = gym.make_vec(ID, 2, resample_system=True, process_noise=0, sensor_noise=0, initial_cov=1.0)
    states, first = envs.reset(seed=0)[1]["state"], list(envs.systems)
    expected = [system.A @ state for system, state in zip(first, states, strict=True)]
    np.testing.assert_allclose(envs.step(np.zeros((2, 2)))[4]["state"], expected)
    envs.reset()
    assert len({system.A.tobytes() for system in (*first, *envs.systems)}) == 4
    assert "excess_error" not in lg.compare(gym.make(ID, resample_system=True), "ho-kalman", 600, 1).table.dropna(
        axis=1
    )


def test_bad_actions_are_refused():
    envs = gym.make_vec(ID, 2)
    with pytest.raises(gym.error.ResetNeeded):
        envs.step(np.zeros((2, 2)))
    for actions in (np.zeros(2), np.full((2, 2), np.nan)):
        with pytest.raises(ValueError, match="actions"):
            envs.step(actions)


def test_the_wrapper_keeps_no_training_data(learned):
    assert len(pickle.dumps(lg.EstimatedState(gym.make(ID), learned, normalise=lg.collect(ID, 20_000)).spec)) < 200_000
