import json
from pathlib import Path

import numpy as np
import pytest

import latentgym as lg
from latentgym.core.archive import decode_archive, open_arrays
from latentgym.persistence.schema import load_content

FIXTURES = Path(__file__).parents[1] / "fixtures"


def list_field_paths(state, prefix=""):
    """Return the dotted path of each value in nested dicts."""
    paths = []
    for name, value in state.items():
        paths += list_field_paths(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]
    return sorted(paths)


def list_header_keys(path):
    keys = []

    def record_keys(node):
        keys.extend(node)
        return node

    with np.load(path) as arrays:
        json.loads(str(arrays["latentgym"]), object_hook=record_keys)
    return keys


def test_a_saved_tracker_or_controller_has_no_private_names(train, tmp_path):
    estimator = lg.AdaptiveKalman().fit(train[:500])
    for content in (estimator.online(), lg.LQG(estimator)):
        content.save(tmp_path / "content.npz")
        keys = list_header_keys(tmp_path / "content.npz")
        assert "learner_" in keys
        assert [key for key in keys if key.startswith("_")] == []


@pytest.mark.parametrize("version", [3, 4])
def test_a_tracker_file_has_exactly_the_declared_fields(version):
    path = FIXTURES / f"v{version}/tracker.npz"
    assert list_field_paths(load_content(path).state) == list_field_paths(lg.load(path).get_running_state())


@pytest.mark.parametrize("file_name", ["tracker.npz", "tracker-two-outputs.npz"])
def test_a_version_3_tracker_keeps_its_values(file_name):
    """The second file was saved after a restart, a gap and an outlier, between `observe` and `advance`."""
    path = FIXTURES / "v3" / file_name
    with open_arrays(path) as arrays:
        old = decode_archive(arrays, path, lambda record, version: record.fields)["state"]
    new = lg.load(path).get_running_state()
    # Both versions list these fields in the same order.
    for old_part, new_part in [(old, new), (old["_detector"], new["change_detector"])]:
        for (name, expected), actual in zip(old_part.items(), new_part.values(), strict=False):
            if name in ("_gate", "_detector", "_learner", "_responses"):
                continue
            np.testing.assert_equal(list_values(actual), list_values(expected), err_msg=name)

    detector = old["_detector"]
    gate = new["change_detector"]["outlier_gate"]
    cusum = new["change_detector"]["cusum"]
    gate_rows = np.broadcast_arrays(gate["recent_variances"], gate["consecutive_outlier_counts"], gate["sample_count"])
    np.testing.assert_array_equal(gate_rows, detector["_gate"]["_memory"])
    counters = [cusum[name] for name in ("sample_count", "run_sample_count", "is_alarmed", "has_alarmed")]
    np.testing.assert_array_equal(counters, detector["_counters"])
    output_moments = np.append(cusum["residual_mean_squares"], cusum["previous_residuals"])
    np.testing.assert_array_equal(output_moments, detector["_moments"][1, : len(output_moments)])
    np.testing.assert_array_equal(cusum["signal_mean_squares"], detector["_moments"][0, len(output_moments) :])
    np.testing.assert_equal(
        [cusum[name] for name in ("input_responses", "cumulative_sums", "onset_samples", "alarms")],
        [detector[name] for name in ("_responses", "_sums", "_onsets", "_alarms")],
    )


def list_values(value):
    """Return the values of a dict or a named tuple, without their names."""
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, tuple) else value


@pytest.mark.parametrize("version", [3, 4])
def test_a_saved_tracker_continues_with_the_expected_states_and_alarms(version):
    """The version 4 file is the version 3 one, migrated. The expected values are from before the migration existed."""
    expected = np.load(FIXTURES / "v4/tracker-expected.npz")
    tracker = lg.load(FIXTURES / f"v{version}/tracker.npz")
    states = [tracker.step(u, y) for u, y in zip(expected["u"], expected["y"], strict=True)]
    np.testing.assert_allclose(states, expected["states"], rtol=1e-6, atol=1e-9)
    assert [[alarm.sample, alarm.onset] for alarm in tracker.alarms] == expected["alarms"].tolist()
