import numpy as np
import pytest
from reference_filter import make_test_model, make_test_signals, run_reference_filter

from latentgym.statespace.initial_state import estimate_initial_state


@pytest.mark.parametrize("prior", ["steady", "wide"])
def test_noise_free_outputs_give_the_true_initial_state(prior):
    expected = np.array([2.0, 0.5, -1.0])
    u, y = make_test_signals(20)
    y = run_reference_filter(make_test_model(initial_mean=expected), u, np.full(y.shape, np.nan)).predictions
    y[2, 0] = np.nan
    model = make_test_model(prior)
    estimate = estimate_initial_state(model.filter_matrices, model.initial_mean, u - model.u_offset, u[:0], y)
    np.testing.assert_allclose(estimate, expected, atol=1e-6 if prior == "steady" else 0.5)


def test_without_outputs_the_state_is_the_prior_mean():
    model = make_test_model()
    u = np.zeros((5, 2))
    estimate = estimate_initial_state(model.filter_matrices, model.initial_mean, u, u[:0], np.full((5, 2), np.nan))
    np.testing.assert_array_equal(estimate, model.initial_mean)
