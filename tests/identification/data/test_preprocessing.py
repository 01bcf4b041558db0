import numpy as np
import pytest

import latentgym as lg
from latentgym.identification.data.preprocessing import preprocess_data


@pytest.fixture
def signals():
    return np.random.default_rng(0).normal([1, -2, 30, 4], [1, 2, 3, 4], (400, 4))


def preprocess_signals(signals, **options):
    return preprocess_data([lg.Trajectory(signals[:, :2], signals[:, 2:])], **options)


def test_channels_are_standardized_on_their_observed_samples(signals):
    signals[::17, 2] = np.nan
    expected = (signals - np.nanmean(signals, axis=0)) / np.nanstd(signals, axis=0)
    np.testing.assert_allclose(preprocess_signals(signals).dataset.signals, expected, atol=1e-12)


def test_constant_and_repeated_channels_are_dropped_and_restored(signals):
    signals[:, 0] = 5.0
    signals[:, 3] = 2 * signals[:, 2] + 1
    data = preprocess_signals(signals)
    assert data.transform.kept.tolist() == [1, 2]
    np.testing.assert_allclose(data.transform.restore_units(data.dataset.signals[7]), signals[7])
    assert "is constant" in data.transform.notes[0]
    assert "only repeats" in data.transform.notes[1]


def test_an_input_at_a_slower_rate_is_held(signals):
    expected = np.repeat(signals[::4, 0], 4)
    signals[np.arange(400) % 4 > 0, 0] = np.nan
    dataset = preprocess_signals(signals).dataset
    np.testing.assert_allclose(dataset.u[:, 0], (expected - expected.mean()) / expected.std())
    assert dataset.input_correlation[0] == 1


def test_error_codes_are_removed_from_outputs_and_reported_in_inputs(signals):
    signals[[10, 20], 2] = -9999
    signals[[30, 40], 1] = -9999
    data = preprocess_signals(signals, remove_sentinels=True)
    assert data.sentinels.sum() == 2
    assert np.argwhere(np.isnan(data.dataset.signals)).tolist() == [[10, 2], [20, 2]]
    assert np.argwhere(data.isolated_inputs).tolist() == [[30, 1], [40, 1]]
    assert data.has_input_sentinels


@pytest.mark.parametrize(("value", "message"), [(np.nan, "has no samples"), (1.0, "Every output is constant")])
def test_outputs_without_information_are_refused(signals, value, message):
    signals[:, 2:] = value
    with pytest.raises(ValueError, match=message):
        preprocess_signals(signals)
