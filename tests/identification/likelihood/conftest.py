import numpy as np
import pytest

from latentgym.identification.likelihood.realization import assemble_realization, normalize_basis


@pytest.fixture
def model():
    """An output-normal model with 3 states, 1 input and 2 outputs, whose predictor has poles at 0.97 and 0.9 ± 0.3j."""
    rng = np.random.default_rng(0)
    F = np.array([[0.97, 0.0, 0.0], [0.0, 0.9, 0.3], [0.0, -0.3, 0.9]])
    C = rng.standard_normal((2, 3))
    K = 0.02 * rng.standard_normal((3, 2))
    noise = np.vstack([K, np.eye(2)]) @ np.array([[0.5, 0.0], [0.1, 0.3]])
    B = rng.standard_normal((3, 1))
    return normalize_basis(
        assemble_realization(F + K @ C, B, C, np.ones((2, 1)), noise, np.array([True]), None), 10**12
    )
