import subprocess
import sys
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest

from latentgym.core.runtime import import_optional
from latentgym.envs.controlgym_data import discretize_zero_order_hold, read_plant
from latentgym.envs.registry import CONTROLGYM_PLANTS

requires_controlgym = pytest.mark.skipif(not find_spec("controlgym"), reason="ControlGym is not installed")


def test_zero_order_hold_of_a_double_integrator():
    A, B = discretize_zero_order_hold(np.array([[0.0, 1.0], [0.0, 0.0]]), np.array([[0.0], [1.0]]), 0.5)
    np.testing.assert_allclose(A, [[1, 0.5], [0, 1]])
    np.testing.assert_allclose(B, [[0.5**2 / 2], [0.5]])


@pytest.mark.parametrize("name", CONTROLGYM_PLANTS)
def test_matrices_match_controlgym(name):
    expected = import_optional("controlgym", "controlgym").make(name, sample_time=0.05)
    plant = read_plant(name, 0.05)
    for matrix in ("A", "B1", "B2", "C", "D21"):
        np.testing.assert_allclose(getattr(plant, matrix), getattr(expected, matrix), rtol=1e-12)
    for weight in "QRS":
        np.testing.assert_allclose(getattr(plant.cost, weight), getattr(expected, weight), rtol=1e-12)
    np.testing.assert_array_equal(plant.initial_mean, expected.init_state)


@requires_controlgym
def test_init_state_sets_the_initial_mean():
    env = gym.make("latentgym/he1-v0", init_state=[1, 2, 3, 4], random_init_state_cov=0)
    np.testing.assert_array_equal(env.reset(seed=0)[1]["state"], [1, 2, 3, 4])
    with pytest.raises(ValueError, match="init_state must have 4"):
        gym.make("latentgym/he1-v0", init_state=[1, 2])


@requires_controlgym
def test_compare_command_imports_neither_torch_nor_controlgym():
    script = """
import sys
from latentgym.cli.app import main
sys.argv = ["latentgym", "compare", "umv", "ac6", "random", "--seeds", "1"]
try:
    main()
except SystemExit as error:
    assert not error.code, error.code
assert not {"torch", "controlgym"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(name in result.stdout for name in ("umv", "ac6", "random"))
