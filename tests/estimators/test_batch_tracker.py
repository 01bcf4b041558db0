import numpy as np
import pytest
from reference_filter import PRIORS, make_test_model, make_test_signals, run_reference_filter

from latentgym.estimators import batch_tracker


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("table_length", [5, 2000])
def test_streams_with_gaps_and_a_reset_match_the_reference(monkeypatch, prior, table_length):
    monkeypatch.setattr(batch_tracker, "MAX_START_STEPS", table_length)
    model = make_test_model(prior)
    signals = [make_test_signals(120, share, seed) for seed, share in enumerate([0.0, 0.0, 0.3, 0.1])]
    u, y = np.stack(signals, axis=2)  # (T, streams, channels)
    y[70, 1, 0] = np.nan  # the first gap of a stream that is already steady
    reset_row = 50
    batch = batch_tracker.ModelBatch(model, 4)
    states = []
    for t in range(len(y)):
        if t == reset_row:
            batch.reset(np.array([False, False, False, True]))
        states.append(batch.states.copy())
        batch.observe(y[t], np.ones(4, dtype=bool))
        batch.advance(u[t])
    segments = [np.s_[:, 0], np.s_[:, 1], np.s_[:, 2], np.s_[:reset_row, 3], np.s_[reset_row:, 3]]
    for segment in segments:
        expected = run_reference_filter(model, u[segment], y[segment]).states
        np.testing.assert_allclose(np.array(states)[segment], expected, atol=1e-7)
