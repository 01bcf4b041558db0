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
from latentgym.evaluation.specs import MAX_BASELINE_WIDTH, EstimatorSpec, describe_error
from latentgym.statespace.holdout import HoldoutSplit, compute_fit_percent, compute_known_mean, simulate_run
from latentgym.statespace.missing_inputs import find_last_observed

type ScoreTable = pd.DataFrame  # an alias, as a dataclass would otherwise resolve the lazy import

PERSISTENCE = "repeat the last sample"
LOG_SCORES = ("prediction_fit", "simulation_fit", "state_size", "fit_seconds")


class TailOutputs(NamedTuple):
    """A fitted estimator, and its outputs on the scored rows of a log.

    Attributes:
        estimator: The estimator.
        predicted: Its one-step predictions, (T, m).
        simulated: The free run of its model, (T, m), or None if it has no model.
    """

    estimator: Estimator
    predicted: Array
    simulated: Array | None


@dataclass(frozen=True, eq=False, kw_only=True)
class LogScores:
    """The scores of estimators on the held-out tail of a log.

    Attributes:
        table: A row per estimator.
        per_output: A row per estimator and output.
        training_count: The number of samples before the tail.
        tail: The scored rows of all runs, concatenated.
        outputs: The outputs on `tail` of each estimator that succeeded, by label.
        runs: The whole log.
        tail_runs: The scored rows of each run.
    """

    table: ScoreTable
    per_output: ScoreTable
    training_count: int
    tail: Trajectory
    outputs: dict[str, TailOutputs]
    runs: list[Trajectory]
    tail_runs: list[Trajectory]


def compute_tail_outputs(split: HoldoutSplit, estimator: Estimator) -> TailOutputs:
    """Return the predictions and the free run of a fitted estimator on the scored rows of `split`."""
    model = getattr(estimator, "model_", None)
    simulated = None if model is None else split.stack_tail(partial(simulate_run, model))
    return TailOutputs(estimator, split.stack_tail(estimator.predict), simulated)


def predict_by_persistence(run: Trajectory, horizon: int = 1) -> Array:
    """Return (T, m): the last value observed at least `horizon` samples earlier, or else NaN."""
    values, age = find_last_observed(run.y)
    last_observed = np.where(np.isinf(age), np.nan, values)
    padding = np.full((horizon, run.y.shape[1]), np.nan)
    return np.vstack([padding, last_observed])[: len(run)]


def add_scores_to_verdict(scores: LogScores, label: str, estimator: Estimator) -> None:
    """Add the tail score of row `label` to the verdict of `estimator`, which was fitted on the whole log.

    The verdict then never trusts a model that the table shows to be worse than repeating the last sample.
    """
    if not isinstance(estimator, ModelEstimator) or not estimator.uncertainty_ or label not in scores.outputs:
        return
    relative_errors = 100 - scores.per_output.set_index("estimator")["prediction_fit"]
    persistence_errors = relative_errors[[PERSISTENCE]].to_numpy().clip(1e-100)
    ratios = relative_errors[[label]].to_numpy() / persistence_errors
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
    y = np.where(np.isnan(persistence), np.nan, split.tail.y)  # only rows that the baseline can predict are scored
    outputs = {}
    output_tables = []
    rows: dict[str, dict[str, Any]] = {}

    def add_row(label: str, predicted: Array, simulated: Array | None, **other_scores: float) -> None:
        fits = {
            "prediction_fit": compute_fit_percent(y, predicted),
            "simulation_fit": np.full(y.shape[1], np.nan) if simulated is None else compute_fit_percent(y, simulated),
        }
        mean_fits = {name: compute_known_mean(values) for name, values in fits.items()}
        rows[label] = mean_fits | other_scores | {"error": ""}
        output_tables.append(pd.DataFrame({"estimator": label, "output": split.tail.output_names} | fits))

    baseline_width = None
    for spec in specs:
        try:
            estimator, fit_seconds = spec.fit(split.head, None, baseline_width)
            result = compute_tail_outputs(split, estimator)
            outputs[spec.label] = result
            state_size = estimator.estimate(split.tail[:2]).shape[1]
            if spec.is_learned and not baseline_width:
                baseline_width = min(state_size, MAX_BASELINE_WIDTH)
            add_row(spec.label, result.predicted, result.simulated, state_size=state_size, fit_seconds=fit_seconds)
        except Exception as error:  # a plugin may raise anything, and must not end the comparison
            rows[spec.label] = {"error": describe_error(error)}
    add_row(PERSISTENCE, persistence, None)

    table = pd.DataFrame.from_dict(rows, orient="index").reindex(list(rows), columns=[*LOG_SCORES, "error"])
    return LogScores(
        table=table.rename_axis("estimator"),
        per_output=pd.concat(output_tables, ignore_index=True),
        training_count=split.training_count,
        tail=split.tail,
        outputs=outputs,
        runs=as_runs(data),
        tail_runs=[run[first_row:] for run, first_row in split.scored_runs],
    )
