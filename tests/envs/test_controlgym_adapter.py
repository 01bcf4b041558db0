import numpy as np

import latentgym as lg
from latentgym.core.runtime import import_optional


def make_adapted_env(**settings):
    return lg.from_controlgym(import_optional("controlgym", "controlgym").make("he1", noise_cov=0.0, **settings))


def test_observation_measures_the_current_state_within_its_limit():
    env = make_adapted_env(observation_limit=0.5)
    source = env.unwrapped.source
    state = np.array([0.0, 2.0, 0.0, 0.0])
    y, _ = env.reset(seed=0, options={"state": state})
    np.testing.assert_array_equal(y, [0.5])
    env.reset(options={"state": 0.1 * state})
    y, *_, info = env.step(np.zeros(2))
    np.testing.assert_allclose(info["state"], source.A @ (0.1 * state))
    np.testing.assert_allclose(y, source.C @ info["state"])


def test_reward_limit_terminates_the_episode():
    env = make_adapted_env(reward_limit=1.0)
    env.reset(seed=0, options={"state": np.zeros(4)})
    assert env.step(np.zeros(2))[2:4] == (False, False)
    assert env.step(np.full(2, 100.0))[2:4] == (True, False)
