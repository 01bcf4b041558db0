import numpy as np
import pytest

from latentgym.envs.random_system import make_random_env


def test_system_has_the_requested_sizes_and_spectral_radius():
    system = make_random_env(states=5, inputs=1, outputs=2, spectral_radius=0.7).system
    assert (system.B.shape, system.C.shape) == ((5, 1), (2, 5))
    assert np.abs(np.linalg.eigvals(system.A)).max() == pytest.approx(0.7)


def test_reset_seed_fixes_a_resampled_system():
    env = make_random_env(resample_system=True)
    env.reset(seed=7)
    np.testing.assert_array_equal(env.system.A, make_random_env(system_seed=7).system.A)
