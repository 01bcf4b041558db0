"""Upgrades the records of older files, one format version at a time.

A migration states what its version held, so it uses literals, and no constants that may change later.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from latentgym.core.archive import FORMAT_VERSION, Record
from latentgym.identification import FitDiagnostics
from latentgym.statespace.checks import ModelChecks
from latentgym.statespace.load_filter import LoadFilter
from latentgym.statespace.uncertainty import Alternative, ModelUncertainty


def _rename_fields(fields: dict[str, Any], **new_names: str) -> dict[str, Any]:
    """Return `fields` with each key that is in `new_names` replaced by its new name."""
    return {new_names.get(name, name): value for name, value in fields.items()}


def _migrate_from_version_1(record: Record) -> Record:
    """Return a version 2 record. Version 1 filters start at the steady gain, hold missing inputs and have no delays."""
    fields = dict(record.fields)
    match record.type:
        case "Trajectory":
            fields["strictly_proper"] = False
        case "InnovationModel":
            fields = _convert_model(fields)
        case "WindowFilter":
            input_count = len(fields["centre"]) - len(fields["readout"])
            fields = _rename_fields(fields, centre="center") | _make_held_input_fields(input_count)
        case "ResidualTests":
            fields = _rename_fields(
                fields, samples="sample_count", white_p="whiteness_p_value", input_p="input_p_value"
            )
        case "Findings":
            return Record("FitDiagnostics", _convert_findings(fields))
        case "SavedEstimator" if isinstance(fields["learned"].get("findings_"), FitDiagnostics):
            fields["learned"] = _rename_fields(fields["learned"], findings_="diagnostics_")
    return Record(record.type, fields)


def _make_held_input_fields(input_count: int) -> dict[str, Any]:
    """Return the fields of inputs that have no dead time, and are held at their last value when missing."""
    return {
        "input_delays": np.zeros(input_count, dtype=np.int64),
        "input_std": np.zeros(input_count),
        "input_correlation": np.ones(input_count),
    }


def _convert_model(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the version 2 fields of a version 1 `InnovationModel`."""
    fields = fields | {"initial_mean": 0.0, "initial_excess_cov": None} | _make_held_input_fields(fields["B"].shape[1])
    # Version 1 did not validate dt or the names, and nothing that it computed depends on them.
    if not (isinstance(fields["dt"], int | float) and 0 < fields["dt"] < np.inf):
        fields["dt"] = None
    for key, channel_count in zip(("output_names", "input_names"), fields["D"].shape, strict=True):
        if not len(set(fields[key])) == len(fields[key]) == channel_count:
            fields[key] = None
    return fields


def _convert_findings(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the version 2 `FitDiagnostics` fields of a version 1 `Findings`."""
    fields = _rename_fields(
        fields,
        samples="sample_count",
        runs="run_count",
        reach="max_lag",
        strengths="singular_values",
        spikes="outlier_count",
    )
    fields["status"] = "converged" if fields.pop("converged") else "off, or stopped at its work limit"
    fields["model_class"] = "regularised ARX" if fields.pop("regularised") else "joint"
    fields["warnings"] = ()
    return fields


def _migrate_from_version_2(record: Record) -> Record:
    """Return a version 3 record. Version 2 has no estimate of the model error."""
    if record.type == "ModelUncertainty":
        return Record(record.type, record.fields | {"model_error": None})
    return record


def _migrate_from_version_3(record: Record) -> Record:
    """Return a version 4 record.

    Version 3 has one tap per input, times in seconds, at most one alternative, and no record of the candidates.
    It saves a tracker's state under the names of private attributes.
    """
    fields = dict(record.fields)
    match record.type:
        case "InnovationModel":
            fields |= {"input_taps": None, "time_unit": "s"}
        case "Trajectory" | "ChannelTransform":
            fields["time_unit"] = "s"
        case "ModelUncertainty":
            alternative = fields.pop("alternative")
            weight = fields.pop("alternative_weight")
            fields["alternatives"] = () if alternative is None else (Alternative(alternative, weight),)
            fields |= {"unidentified_inputs": (), "checks": ModelChecks(change_sample=fields.pop("change_sample"))}
        case "SavedEstimator":
            fields["learned"] = _copy_tests_to_checks(fields["learned"])
        case "SavedTracker":
            fields["state"] = _convert_tracker_state(fields["state"])
        case "OnlineFit":
            fields |= {"has_block_means": False, "gain_std": None}
        case "SavedController":
            fields = _convert_controller(fields)
        case "FitDiagnostics":
            methods = {"joint": "state-space", "Box-Jenkins": "box-jenkins", "regularised ARX": "arx"}
            model_class = fields.pop("model_class")
            fields["method"] = methods.get(model_class, model_class)
            fields |= {"candidates": (), "dead_time": None, "dead_time_std": None}
    return Record(record.type, fields)


def _convert_tracker_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the version 4 fields of a version 3 tracker's running state."""
    inputs = state["_inputs"]
    windows = state["_windows"]
    return {
        "current_signal": state["_signal"],
        "previous_signal": state["_previous"],
        "excess_covariance": state["_excess"],
        "input_buffer": {
            "last_observed": inputs["_last"],
            "samples_since_observed": inputs["_age"],
            "imputed_history": inputs["_history"],
        },
        "has_measurement": state["_is_observed"],
        "missing_outputs": state["_missing"],
        "is_on_fast_path": state["_is_fast"],
        "change_detector": _convert_detector_state(state["_detector"]),
        "block_signals": state["_rows"],
        "block_input_std": state["_input_std"],
        "block_row_count": state["_row_count"],
        "inspected_row_count": state["_inspected_count"],
        "block_size": state["_block_rows"],
        "learner": state["_learner"],
        "window_buffer": {
            "samples": windows["_rows"],
            "pending_row_count": windows["new_count"],
            "last_outputs": windows["_last_outputs"],
        },
        "samples_since_alarm": state["_changed_count"],
    }


def _convert_detector_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the version 4 fields of a change detector, whose statistics version 3 packs into three arrays."""
    recent_variances, outlier_counts, gate_sample_counts = state["_gate"]["_memory"]
    signal_moments, output_moments = state["_moments"]
    sample_count, run_sample_count, is_alarmed, has_alarmed = state["_counters"].tolist()
    m = len(recent_variances)
    return {
        "filter_state": state["_state"],
        "excess_covariance": state["_excess"],
        "outlier_gate": {
            "recent_variances": recent_variances,
            "consecutive_outlier_counts": outlier_counts.astype(np.int64),
            "sample_count": int(gate_sample_counts[0]),  # the same for every output
        },
        "cusum": {
            "input_responses": state["_responses"],
            "residual_mean_squares": output_moments[:m],
            "previous_residuals": output_moments[m : 2 * m],
            "signal_mean_squares": signal_moments[2 * m :],
            "cumulative_sums": state["_sums"],
            "onset_samples": state["_onsets"],
            "sample_count": sample_count,
            "run_sample_count": run_sample_count,
            "is_alarmed": bool(is_alarmed),
            "has_alarmed": bool(has_alarmed),
            "alarms": state["_alarms"],
        },
    }


def _convert_controller(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the version 4 fields of a version 3 controller.

    Version 3 averages the innovation into the bias, which is a load filter with the gain (K, adaptation I).
    """
    model = fields["model"]
    adaptation = fields["adaptation"]
    settings = dict(fields["settings"])
    follower = settings.pop("follower", None)
    load_gain = np.vstack([model.core.K, adaptation * np.eye(len(model.C))])
    return fields | {
        "uncertainty": None,
        "weights": (fields["output_weight"], fields["input_weight"], fields["rate_weight"]),
        "from_zero": bool(follower and follower["from_zero"]),  # a fixed model has been shifted already
        "cost": None if fields["correction_gain"] is None else fields["cost"],
        "load_filter": None if fields["setpoint"] is None else LoadFilter(adaptation, load_gain, model.innovation_cov),
        "follower": follower and {key: follower[key] for key in ("estimator", "excitation", "seed")},
        "settings": settings,
    }


def _copy_tests_to_checks(learned: dict[str, Any]) -> dict[str, Any]:
    """Return an estimator's attributes, with the tests in its diagnostics also where the verdict reads them."""
    uncertainty = learned.get("uncertainty_")
    diagnostics = learned.get("diagnostics_")
    if not isinstance(uncertainty, ModelUncertainty) or not isinstance(diagnostics, FitDiagnostics):
        return learned
    checks = replace(
        uncertainty.checks,
        whiteness_p_value=diagnostics.residuals.whiteness_p_value,
        input_p_value=diagnostics.residuals.input_p_value,
        feedback_inputs=tuple(range(len(learned["model_"].input_names))) if diagnostics.feedback else (),
    )
    return learned | {"uncertainty_": replace(uncertainty, checks=checks)}


MIGRATIONS: dict[int, Callable[[Record], Record]] = {
    1: _migrate_from_version_1,
    2: _migrate_from_version_2,
    3: _migrate_from_version_3,
}


def migrate_record(record: Record, version: int) -> Record:
    """Return a `record` of format `version` in the current format. The records within it are already built."""
    for source_version in range(version, FORMAT_VERSION):
        record = MIGRATIONS[source_version](record)
    return record
