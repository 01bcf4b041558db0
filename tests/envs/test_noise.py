import numpy as np
import pytest

from latentgym.envs.noise import NOISE_SAMPLERS, draw_gaussian


def test_compiled_gaussian_matches_numpy():
    expected = np.random.default_rng(0).standard_normal((50, 3))
    np.testing.assert_array_equal(draw_gaussian(np.random.default_rng(0), (50, 3)), expected)


@pytest.mark.parametrize("name", NOISE_SAMPLERS)
def test_block_equals_single_samples(name):
    draw_noise = NOISE_SAMPLERS[name]
    rng = np.random.default_rng(0)
    expected = [draw_noise(rng, 3) for _ in range(50)]
    np.testing.assert_array_equal(draw_noise(np.random.default_rng(0), (50, 3)), expected)
