import numpy as np
import pytest
from reference_filter import PRIORS, make_test_model, make_test_signals, run_reference_filter

import latentgym as lg
from latentgym.statespace.batch_filter import MIN_RUN_COUNT, filter_runs


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("gap_share", [0.0, 0.1])
def test_runs_of_different_lengths_match_the_reference(prior, gap_share):
    model = make_test_model(prior)
    runs = [lg.Trajectory(*make_test_signals(1 + 4 * seed, gap_share, seed)) for seed in range(MIN_RUN_COUNT)]
    expected = [run_reference_filter(model, run.u, run.y) for run in runs]
    states = filter_runs(model, runs, predict=False)
    predictions = filter_runs(model, runs, predict=True)
    assert [len(each) for each in states] == [len(run) for run in runs]
    np.testing.assert_allclose(np.vstack(states), np.vstack([each.states for each in expected]), atol=1e-7)
    np.testing.assert_allclose(np.vstack(predictions), np.vstack([each.predictions for each in expected]), atol=1e-7)
