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
from latentgym.statespace.model import InnovationModel

MAX_HORIZON = 1000
MAX_FORECAST_STEPS = 200_000  # beyond it, an estimator without a model forecasts only evenly spaced rows
SIMULATION = "free run"


@dataclass(frozen=True, eq=False)
class ValidationScores:
    """The scores of one fitted estimator on new data.

    Attributes:
        table: A row per horizon and one for the free run, with `fit`, `persistence_fit` and the fit of each output.
        residuals: The tests of the one-step errors.
        scored: The scored rows of all runs, concatenated.
        outputs: The one-step predictions and the free run on those rows.
    """

    table: ScoreTable
    residuals: ResidualTests
    scored: Trajectory
    outputs: TailOutputs


def predict_ahead(estimator: Estimator, run: Trajectory, horizon: int, stride: int = 1) -> Array:
    """Return (T, m): row t is predicted from outputs up to t - `horizon` and inputs up to t.

    Without a model, each forecast steps a copy of the tracker, so only every `stride`-th row is predicted. The other
    rows are NaN.
    """
    if horizon == 1:
        return estimator.predict(run)
    if hasattr(estimator, "model_"):
        return estimator.model_.predict(run, horizon)
    predictions = np.full(run.y.shape, np.nan)
    missing_output = np.full(run.y.shape[1], np.nan)
    tracker = estimator.online()
    for t in range(len(run) - horizon):
        tracker.step(run.u[t], run.y[t])
        if (t + horizon) % stride == 0:
            forecaster = copy.deepcopy(tracker)
            for u in run.u[t + 1 : t + horizon]:
                forecaster.step(u, missing_output)
            # The innovation of a zero measurement is minus the prediction.
            predictions[t + horizon] = -np.asarray(forecaster.observe(np.zeros_like(missing_output)))
    return predictions


def score_horizons(
    estimator: Estimator, data: Trajectory | list[Trajectory], horizons: Iterable[int]
) -> ValidationScores:
    """Return the scores of a fitted estimator at each horizon and in a free run, all on the same rows."""
    if not isinstance(estimator, Estimator):
        raise ValueError(f"estimator must be a fitted lg.Estimator, not {type(estimator).__name__}.")
    horizons = sorted({as_count(horizon, "horizons", maximum=MAX_HORIZON) for horizon in np.ravel(list(horizons))})
    runs = as_runs(data)
    model = getattr(estimator, "model_", None)
    if model is not None:
        runs = _select_model_channels(model, runs)
        if estimator.is_adaptive:  # its own predictions would learn from these data
            estimator = LearnedKalman()
            estimator.model_ = model

    split = HoldoutSplit(runs, 1.0)
    outputs = compute_tail_outputs(split, estimator)
    table = _tabulate_fits(split, outputs, horizons)
    residuals = run_residual_tests(split.tail.u, split.tail.y - outputs.predicted, 0)
    return ValidationScores(table, residuals, split.tail, outputs)


def _select_model_channels(model: InnovationModel, runs: list[Trajectory]) -> list[Trajectory]:
    """Return `runs` with the model's channels in the model's order, after checking their sample time."""
    dt = runs[0].dt
    model.check_sample_time(dt)
    return [
        Trajectory(u, y, None, dt, input_names=model.input_names, output_names=model.output_names)
        for u, y in map(model.select_signals, runs)
    ]


def _tabulate_fits(split: HoldoutSplit, outputs: TailOutputs, horizons: list[int]) -> pd.DataFrame:
    """Return `ValidationScores.table`, on the rows that the estimator and the baseline predict at every horizon."""
    stride = sum(horizons) * len(split.tail) // MAX_FORECAST_STEPS + 1
    predictions: dict[int | str, Array] = {}
    baselines: dict[int | str, Array] = {}
    for horizon in horizons:
        predict = partial(predict_ahead, outputs.estimator, horizon=horizon, stride=stride)
        predictions[horizon] = split.stack_tail(predict)
        baselines[horizon] = split.stack_tail(partial(predict_by_persistence, horizon=horizon))
    is_missing = np.isnan([*predictions.values(), *baselines.values(), split.tail.y]).any(axis=0)
    if is_missing.all():
        max_horizon = max(horizons, default=1)
        raise ValueError(f"No measured output lies {max_horizon} samples into a run; use shorter horizons.")
    y = np.where(is_missing, np.nan, split.tail.y)
    if outputs.simulated is not None:
        predictions[SIMULATION] = outputs.simulated

    rows = {}
    for label, predicted in predictions.items():
        fits = compute_fit_percent(y, predicted)
        baseline_fit = compute_known_mean(compute_fit_percent(y, baselines[label])) if label in baselines else np.nan
        rows[label] = [compute_known_mean(fits), baseline_fit, *fits]
    columns = ["fit", "persistence_fit", *(f"fit of {name}" for name in split.tail.output_names)]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("horizon")
