import gymnasium as gym
import numpy as np
import pytest

import latentgym as lg


def make_scalar_system(pole, noise=0.0):
    return lg.LinearSystem(A=pole, B=1, C=1, W=noise, V=noise)


def test_replaced_system_continues_from_the_current_state():
    env = lg.LinearEnv(make_scalar_system(0.5, noise=1.0))
    env.reset(seed=0, options={"state": [2.0]})
    env.system = make_scalar_system(0.25)
    np.testing.assert_allclose(env.step([1.0])[0], [1.5])


def test_step_requires_reset_after_the_system_is_replaced():
    env = lg.LinearEnv(make_scalar_system(0.5, noise=1.0))
    env.system = make_scalar_system(0.25)
    with pytest.raises(gym.error.ResetNeeded):
        env.step([1.0])


def test_system_with_other_sizes_is_rejected(system):
    with pytest.raises(ValueError, match="must keep the sizes"):
        lg.LinearEnv(make_scalar_system(0.5)).system = system


def test_unknown_reset_option_is_rejected(system):
    with pytest.raises(ValueError, match="Did you mean 'state'"):
        lg.LinearEnv(system).reset(options={"states": np.zeros(4)})


def test_stepping_continues_after_a_compiled_pass(system):
    u = np.random.default_rng(0).normal(size=(20, 2))
    expected = lg.collect(gym.Wrapper(lg.LinearEnv(system)), excitation=u, seed=1).y
    env = lg.LinearEnv(system)
    env.reset(seed=1)
    np.testing.assert_allclose(env.run_compiled(u[:10])[1], expected[:10])
    np.testing.assert_allclose(env.step(u[10])[0], expected[11])


def test_render_plots_the_recent_steps(system):
    env = lg.LinearEnv(system, render_mode="rgb_array")
    env.reset(seed=0)
    empty_frame = env.render()
    for _ in range(3):
        env.step(np.ones(2))
    assert env.render().shape == (360, 640, 3)
    assert not np.array_equal(env.render(), empty_frame)
