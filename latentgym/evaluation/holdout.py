"""Scores on the held-out tail of a log, where there is no true system."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.analysis import ModelEstimator
from latentgym.estimators.base import Estimator
from latentgym.evaluation.specs import MAX_FLOOR_WIDTH, EstimatorSpec, describe_error
from latentgym.statespace.holdout import HoldoutSplit, compute_fit_percent, compute_known_mean, simulate_run
from latentgym.statespace.missing_inputs import find_last_observed

type ScoreTable = pd.DataFrame  # an alias, as a dataclass would otherwise resolve the lazy import

PERSISTENCE = "repeat the last sample"
LOG_SCORES = ("prediction_fit", "simulation_fit", "state_size", "fit_seconds")


class TailOutputs(NamedTuple):
    """An estimator fitted on the head of a log, and its outputs on the scored rows."""

    estimator: Estimator
    predicted: Array
    simulated: Array | None


@dataclass(frozen=True, eq=False)
class LogScores:
    table: ScoreTable  # a row per estimator
    per_output: ScoreTable
    training_count: int
    tail: Trajectory  # the scored rows of all runs
    outputs: dict[str, TailOutputs]
    runs: list[Trajectory]
    tail_runs: list[Trajectory]  # the scored rows, run by run


def compute_tail_outputs(split: HoldoutSplit, estimator: Estimator) -> TailOutputs:
    model = getattr(estimator, "model_", None)
    simulated = None if model is None else split.stack_tail(partial(simulate_run, model))
    return TailOutputs(estimator, split.stack_tail(estimator.predict), simulated)


def predict_by_persistence(run: Trajectory, horizon: int = 1) -> Array:
    """Return (T, m): the last value observed at least `horizon` samples earlier, or else NaN."""
    values, age = find_last_observed(run.y)
    return np.vstack([np.full((horizon, run.y.shape[1]), np.nan), np.where(np.isinf(age), np.nan, values)])[: len(run)]


def add_scores_to_verdict(scores: LogScores, label: str, estimator: Estimator) -> None:
    """Let the verdict of `estimator`, which was fitted to the whole log, count the tail score of its row `label`.

    The verdict then never trusts a model beside a table in which it loses to repeating the last sample.
    """
    if not isinstance(estimator, ModelEstimator) or not estimator.uncertainty_ or label not in scores.outputs:
        return
    relative_errors = 100 - scores.per_output.set_index("estimator")["prediction_fit"]
    ratios = relative_errors[[label]].to_numpy() / relative_errors[[PERSISTENCE]].to_numpy().clip(1e-100)
    checks = estimator.uncertainty_.checks
    worst_ratios = np.fmax(ratios, checks.persistence_ratios or np.nan)
    checks = replace(checks, persistence_ratios=tuple(worst_ratios.tolist()))
    estimator.uncertainty_ = replace(estimator.uncertainty_, checks=checks)


def score_on_log(data: Trajectory | list[Trajectory], specs: list[EstimatorSpec], holdout: float) -> LogScores:
    """Fit each estimator on the head of `data`, and score all of them on the same rows of the tail."""
    if not 0 < holdout < 1:
        raise ValueError(f"holdout must lie between 0 and 1, not {holdout}.")
    split = HoldoutSplit(data, holdout)
    persistence = split.stack_tail(predict_by_persistence)
    y = np.where(np.isnan(persistence), np.nan, split.tail.y)
    outputs, per_output = {}, []
    rows: dict[str, dict[str, Any]] = {}

    def add_row(label: str, predicted: Array, simulated: Array | None, **others: float) -> None:
        fits = {
            "prediction_fit": compute_fit_percent(y, predicted),
            "simulation_fit": np.full(y.shape[1], np.nan) if simulated is None else compute_fit_percent(y, simulated),
        }
        rows[label] = {name: compute_known_mean(values) for name, values in fits.items()} | others | {"error": ""}
        per_output.append(pd.DataFrame({"estimator": label, "output": split.tail.output_names} | fits))

    width = None
    for spec in specs:
        try:
            estimator, seconds = spec.fit(split.head, None, width)
            result = outputs[spec.label] = compute_tail_outputs(split, estimator)
            size = estimator.estimate(split.tail[:2]).shape[1]
            width = width or min(size, MAX_FLOOR_WIDTH) * spec.is_learned
            add_row(spec.label, result.predicted, result.simulated, state_size=size, fit_seconds=seconds)
        except Exception as error:  # a plugin may raise anything, and must not end the comparison
            rows[spec.label] = {"error": describe_error(error)}
    add_row(PERSISTENCE, persistence, None)
    table = pd.DataFrame.from_dict(rows, orient="index").reindex(list(rows), columns=[*LOG_SCORES, "error"])
    return LogScores(
        table.rename_axis("estimator"),
        pd.concat(per_output, ignore_index=True),
        split.training_count,
        split.tail,
        outputs,
        as_runs(data),
        [run[first:] for run, first in split.scored_runs],
    )
