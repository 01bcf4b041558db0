from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from plants import LastOutput, make_random_env

import latentgym as lg


@pytest.mark.parametrize("limited", [lambda env: env, gym.wrappers.ClipAction])
def test_features_follow_the_applied_actions_and_reset(learned, limited):
    env = lg.EstimatedState(limited(make_random_env(action_limit=0.5)), learned, include_raw=True)
    actions = 2 * np.random.default_rng(0).standard_normal((20, 2))
    for seed in (0, 1):
        features = np.array([env.reset(seed=seed)[0], *(env.step(action)[0] for action in actions[:-1])])
        run = lg.collect(make_random_env(action_limit=0.5), seed=seed, excitation=actions)
        expected = np.hstack([learned.estimate(run), run.y - learned.predict(run), run.y])
        np.testing.assert_allclose(features, expected, atol=1e-10)


@pytest.mark.filterwarnings("ignore")
def test_passes_the_checker_with_ours_and_with_a_plugin(learned, train):
    for estimator in (learned, LastOutput().fit(train)):
        assert check_env(lg.EstimatedState(make_random_env(action_limit=1.0), estimator, normalise=train)) is None


def test_normalised_features_suit_a_network(learned, train):
    env = lg.EstimatedState(make_random_env(), learned, normalise=train)
    features = lg.collect(env, len(train), seed=0).y
    np.testing.assert_allclose([features.mean(axis=0), features.std(axis=0) - 1], 0, atol=1e-6)
    np.testing.assert_allclose(lg.collect(env, 50, record="measurement").y, train.y[:50], atol=1e-10)


def test_async_workers_match_sync(learned):
    makers = [lambda: lg.EstimatedState(gym.make("latentgym/RandomLDS-v0", max_episode_steps=5), learned)] * 2
    results = []
    for kind in (SyncVectorEnv, partial(AsyncVectorEnv, context="spawn")):
        envs = kind(makers)
        results.append([envs.reset(seed=3)[0], *(envs.step(np.ones((2, 2)))[0] for _ in range(12))])
        envs.close()
    np.testing.assert_array_equal(*results)


def test_an_estimator_for_other_channels_is_refused(learned):
    with pytest.raises(ValueError, match="Expected 2 input"):
        lg.EstimatedState(gym.make("Pendulum-v1"), learned)
