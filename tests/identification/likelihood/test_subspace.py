import numpy as np
import pytest
from plants import make_random_env
from scipy.signal import lfilter

import latentgym as lg
from latentgym.identification.data.preprocessing import preprocess_data
from latentgym.identification.data.structure import select_structure
from latentgym.identification.state_space.subspace import (
    compute_encoder,
    compute_predictor_hankel,
    make_subspace_builder,
)


def test_the_hankel_matrix_holds_the_shifted_regression_weights():
    u, noise = np.random.default_rng(0).standard_normal((2, 500))
    dataset = preprocess_data([lg.Trajectory(u, lfilter([0, 1], [1, -0.5], u) + noise)]).dataset
    hankel = compute_predictor_hankel(select_structure(dataset, np.array([False]), history=2))
    regressors = np.hstack([dataset.signals[1:-1], dataset.signals[:-2], np.ones((498, 1))])
    weights, squares = np.linalg.lstsq(regressors, dataset.y[2:, 0])[:2]
    expected = np.array([weights[:4], [*weights[2:4], 0, 0]]) / np.sqrt(squares / 494)
    np.testing.assert_allclose(np.abs(hankel.matrix), np.abs(expected))


@pytest.mark.parametrize(("noise", "tolerance"), [(0.0, 1e-6), (0.01, 0.02)])
def test_the_subspace_model_has_the_true_order_and_poles(noise, tolerance):
    env = make_random_env(states=3, process_noise=noise, sensor_noise=noise)
    dataset = preprocess_data([lg.collect(env, 3000)]).dataset
    structure = select_structure(dataset, np.zeros(dataset.p, dtype=bool))
    encoder = compute_encoder(structure)
    assert encoder.significant_order == 3
    model = make_subspace_builder(structure, encoder, 3)[0](3)
    np.testing.assert_allclose(np.poly(model.A), np.poly(env.unwrapped.system.A), atol=tolerance)
