"""The filter of one run against the reference filter."""

import numpy as np
import pytest
from reference_filter import PRIORS, make_test_model, make_test_signals, run_reference_filter

import latentgym as lg


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("gap_share", [0.0, 0.01, 0.4])
def test_states_predictions_and_likelihood_match_the_reference(prior, gap_share):
    model = make_test_model(prior)
    u, y = make_test_signals(200, gap_share)
    data = lg.Trajectory(u, y)
    expected = run_reference_filter(model, u, y)
    np.testing.assert_allclose(model.estimate(data), expected.states, atol=1e-7)
    np.testing.assert_allclose(model.predict(data), expected.predictions, atol=1e-7)
    assert model.compute_log_likelihood(data) == pytest.approx(expected.log_likelihood, rel=1e-8)
