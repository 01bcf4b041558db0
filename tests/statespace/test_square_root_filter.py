"""The planned gains against those of the reference filter."""

import numpy as np
import pytest
from reference_filter import PRIORS, make_test_model, make_test_signals, run_reference_filter

from latentgym.statespace.square_root_filter import make_excess_covariance


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("gap_share", [0.0, 0.02, 0.5])
@pytest.mark.parametrize("input_error", [0.0, 0.7])
def test_the_tables_match_the_reference(prior, gap_share, input_error):
    model = make_test_model(prior)
    u, y = make_test_signals(150, gap_share)
    input_std = np.zeros(u.shape)
    input_std[[3, 4, 90], [0, 1, 1]] = input_error
    planner = model.filter_matrices.planner
    gains = planner.plan_gains(planner.start.copy(), y, input_std, covariances=True)
    expected = run_reference_filter(model, u, y, input_std)
    whitening = gains.matrices[gains.indices, 3:]
    np.testing.assert_allclose(gains.matrices[gains.indices, :3], expected.gains, atol=1e-8)
    np.testing.assert_allclose(whitening.mT @ whitening, expected.precisions, atol=1e-8)
    np.testing.assert_allclose(gains.log_dets[gains.indices], expected.log_dets, atol=1e-8)
    np.testing.assert_allclose(gains.covariances[gains.indices], expected.covariances, atol=1e-8)


def test_the_gains_return_to_the_steady_entry():
    planner = make_test_model().filter_matrices.planner
    excess = planner.start.copy()
    gains = planner.plan_gains(excess, np.zeros((200, 2)))
    assert excess.is_zero
    assert 0 < gains.count_varying_rows() == len(gains.matrices) - 1 < 100


def test_a_duplicated_output_gets_no_pivot():
    model = make_test_model(C=[[1.0, 0.0, 0.5]] * 2, innovation_cov=np.ones((2, 2)))
    np.testing.assert_allclose(model.filter_matrices.planner.steady_gains[3:], [[1, 0], [0, 0]], atol=1e-12)


def test_the_excess_is_the_difference_of_its_factors():
    positive, negative, readout = np.random.default_rng(0).normal(size=(3, 2, 4))
    excess = make_excess_covariance(positive, negative)
    expected = readout @ (positive.T @ positive - negative.T @ negative) @ readout.T
    np.testing.assert_allclose(excess.transform(readout), expected)
    np.testing.assert_allclose(excess.compute_variances(readout), expected.diagonal())
