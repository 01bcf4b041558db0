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


def _migrate_from_version_1(record: Record) -> Record:
    """Version 1 filters start at the steady gain, hold missing inputs and have no delays; they stay so."""
    name, fields = record.type, dict(record.fields)

    def rename(**names: str) -> dict[str, Any]:
        return {names.get(key, key): value for key, value in fields.items()}

    def hold_inputs(count: int) -> dict[str, Any]:
        delays = np.zeros(count, dtype=np.int64)
        return {"input_delays": delays, "input_std": np.zeros(count), "input_correlation": np.ones(count)}

    match name:
        case "Trajectory":
            fields["strictly_proper"] = False
        case "InnovationModel":
            fields |= {"initial_mean": 0.0, "initial_excess_cov": None} | hold_inputs(fields["B"].shape[1])
            # Version 1 did not validate these, and nothing that it computed depends on them.
            fields["dt"] = fields["dt"] if isinstance(fields["dt"], int | float) and 0 < fields["dt"] < np.inf else None
            for key, count in zip(("output_names", "input_names"), fields["D"].shape, strict=True):
                fields[key] = fields[key] if len(set(fields[key])) == len(fields[key]) == count else None
        case "WindowFilter":
            fields = rename(centre="center") | hold_inputs(len(fields["centre"]) - len(fields["readout"]))
        case "ResidualTests":
            fields = rename(samples="sample_count", white_p="whiteness_p_value", input_p="input_p_value")
        case "Findings":
            regularized, converged = fields.pop("regularised"), fields.pop("converged")
            name, fields = "FitDiagnostics", rename(
                samples="sample_count", runs="run_count", reach="max_lag", strengths="singular_values",
                spikes="outlier_count",
            )  # fmt: skip
            status = "converged" if converged else "off, or stopped at its work limit"
            model_class = "regularised ARX" if regularized else "joint"
            fields |= {"status": status, "model_class": model_class, "warnings": ()}
        case "SavedEstimator" if isinstance(fields["learned"].get("findings_"), FitDiagnostics):
            fields["learned"]["diagnostics_"] = fields["learned"].pop("findings_")
    return Record(name, fields)


def _migrate_from_version_2(record: Record) -> Record:
    return Record(record.type, record.fields | {"model_error": None}) if record.type == "ModelUncertainty" else record


def _migrate_from_version_3(record: Record) -> Record:
    """Version 3 has one tap per input, times in seconds, at most one alternative, and no record of the candidates."""
    fields = dict(record.fields)
    match record.type:
        case "InnovationModel":
            fields |= {"input_taps": None, "time_unit": "s"}
        case "Trajectory" | "ChannelTransform":
            fields["time_unit"] = "s"
        case "ModelUncertainty":
            other, weight = fields.pop("alternative"), fields.pop("alternative_weight")
            fields["alternatives"] = () if other is None else (Alternative(other, weight),)
            fields |= {"unidentified_inputs": (), "checks": ModelChecks(change_sample=fields.pop("change_sample"))}
        case "SavedEstimator":
            fields["learned"] = _copy_tests_to_checks(fields["learned"])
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


def _convert_controller(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 3 averages the innovation into the bias, which is a load filter with the gain (K, adaptation I)."""
    model, adaptation, settings = fields["model"], fields["adaptation"], dict(fields["settings"])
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
    uncertainty, diagnostics = learned.get("uncertainty_"), learned.get("diagnostics_")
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
