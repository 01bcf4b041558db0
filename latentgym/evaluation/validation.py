"""Scores a fitted estimator on new data, without refitting it."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
lazy import pandas as pd

from latentgym.core.validation import Array, as_count
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.base import Estimator
from latentgym.estimators.learned_kalman import LearnedKalman
from latentgym.evaluation.holdout import ScoreTable, TailOutputs, compute_tail_outputs, predict_by_persistence
from latentgym.identification import ResidualTests, run_residual_tests
from latentgym.statespace.holdout import HoldoutSplit, compute_fit_percent, compute_known_mean

MAX_HORIZON = 1000
MAX_COASTED_STEPS = 200_000  # for an estimator without a model, forecasts start at evenly spaced rows only
SIMULATION = "free run"


@dataclass(frozen=True, eq=False)
class ValidationScores:
    table: ScoreTable  # a row per horizon: `fit`, `persistence_fit`, and the fit of each output
    residuals: ResidualTests
    scored: Trajectory  # the scored rows of all runs
    outputs: TailOutputs


def predict_ahead(estimator: Estimator, run: Trajectory, horizon: int, stride: int = 1) -> Array:
    """Return (T, m): row t is predicted from outputs up to t - `horizon` and inputs up to t. NaN where skipped."""
    if horizon == 1:
        return estimator.predict(run)
    if hasattr(estimator, "model_"):
        return estimator.model_.predict(run, horizon)
    predictions, tracker, missing = np.full(run.y.shape, np.nan), estimator.online(), np.full(run.y.shape[1], np.nan)
    for t in range(len(run) - horizon):
        tracker.step(run.u[t], run.y[t])
        if (t + horizon) % stride == 0:
            coasting = copy.deepcopy(tracker)
            for u in run.u[t + 1 : t + horizon]:
                coasting.step(u, missing)
            predictions[t + horizon] = -np.asarray(coasting.observe(np.zeros_like(missing)))
    return predictions


def score_horizons(
    estimator: Estimator, data: Trajectory | list[Trajectory], horizons: Iterable[int]
) -> ValidationScores:
    """Score every horizon on the same rows."""
    if not isinstance(estimator, Estimator):
        raise ValueError(f"estimator must be a fitted lg.Estimator, not {type(estimator).__name__}.")
    horizons, runs = (
        sorted({as_count(each, "horizons", maximum=MAX_HORIZON) for each in np.ravel(list(horizons))}),
        as_runs(data),
    )
    if (model := getattr(estimator, "model_", None)) is not None:
        model.check_sample_time(runs[0].dt)
        runs = [
            Trajectory(u, y, None, runs[0].dt, input_names=model.input_names, output_names=model.output_names)
            for u, y in map(model.select_signals, runs)
        ]
    if estimator.is_adaptive and model is not None:  # its own predictions would learn from these data
        estimator = LearnedKalman()
        estimator.model_ = model
    split = HoldoutSplit(runs, 1.0)
    outputs, stride = compute_tail_outputs(split, estimator), sum(horizons) * len(split.tail) // MAX_COASTED_STEPS + 1
    predictions: dict[int | str, Array] = {
        horizon: split.stack_tail(partial(predict_ahead, estimator, horizon=horizon, stride=stride))
        for horizon in horizons
    }
    baselines = {horizon: split.stack_tail(partial(predict_by_persistence, horizon=horizon)) for horizon in horizons}
    y = np.where(np.isnan([*predictions.values(), *baselines.values(), split.tail.y]).any(axis=0), np.nan, split.tail.y)
    if np.isnan(y).all():
        raise ValueError(
            f"No measured output lies {max(horizons, default=1)} samples into a run; use shorter horizons."
        )
    if outputs.simulated is not None:
        predictions[SIMULATION] = outputs.simulated
    rows = {}
    for label, predicted in predictions.items():
        fits = compute_fit_percent(y, predicted)
        baseline = compute_known_mean(compute_fit_percent(y, baselines[label])) if isinstance(label, int) else np.nan
        rows[label] = [compute_known_mean(fits), baseline, *fits]
    columns = ["fit", "persistence_fit", *(f"fit of {name}" for name in split.tail.output_names)]
    table = pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("horizon")
    return ValidationScores(
        table, run_residual_tests(split.tail.u, split.tail.y - outputs.predicted, 0), split.tail, outputs
    )
