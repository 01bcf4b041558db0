"""Applies a saved estimator to a new log."""

from pathlib import Path
from typing import Any

import pandas as pd

from latentgym.core.validation import Mask
from latentgym.data.channels import make_default_names
from latentgym.data.trajectory import Trajectory
from latentgym.estimators.adaptive_tracker import AdaptiveTracker
from latentgym.estimators.analysis import ModelEstimator
from latentgym.estimators.base import Estimator
from latentgym.io.options import ReadOptions
from latentgym.io.reader import read_runs
from latentgym.io.writing import make_signal_frame
from latentgym.loading import load
from latentgym.statespace.smoothing import smooth_outputs


def load_with_log(
    saved: Path, logs: list[Path], inputs: Any, outputs: Any, allow_absent_outputs: bool = False, **reading: Any
) -> tuple[Estimator, list[Trajectory]]:
    """Return a saved estimator, and logs whose columns go by its model's names."""
    estimator = load(saved)
    if isinstance(estimator, AdaptiveTracker):
        estimator = estimator.to_estimator()
    if not isinstance(estimator, Estimator):
        raise ValueError(f"{saved} holds data, not a fitted estimator; make one with `latentgym fit`.")
    model = getattr(estimator, "model_", None)
    allow_absent_outputs = allow_absent_outputs and model is not None and outputs is None
    if model is not None:
        inputs, outputs = inputs or model.input_names, outputs or model.output_names
    runs = read_runs(logs, ReadOptions(inputs, outputs, **reading, allow_absent_outputs=allow_absent_outputs))
    if model is not None:
        model.check_sample_time(runs[0].dt)
    return estimator, runs


def tabulate_smoothed(estimator: Estimator, run: Trajectory) -> pd.DataFrame:
    """Return the outputs with their gaps filled from both sides, and their deviations."""
    if not hasattr(estimator, "model_"):
        raise ValueError(f"Smoothing needs a model_, which {type(estimator).__name__} lacks.")
    names, smoothed = estimator.model_.output_names, smooth_outputs(estimator.model_, run)
    return make_signal_frame(
        run.dt,
        ([f"{name}_smoothed" for name in names], smoothed.mean),
        ([f"{name}_std" for name in names], smoothed.std),
    )


def tabulate_predictions(estimator: Estimator, run: Trajectory) -> pd.DataFrame:
    """Return one-step predictions and predicted states, a row per sample."""
    model = getattr(estimator, "model_", None)
    states = estimator.estimate(run)
    names = [f"{name}_predicted" for name in (model or run).output_names]
    return make_signal_frame(
        run.dt, (names, estimator.predict(run)), (make_default_names("x", states.shape[1]), states)
    )


def monitor_log(estimator: Estimator, run: Trajectory) -> tuple[Mask, list[str]]:
    """Return whether an alarm is on (T,), and a line for each alarm."""
    if not isinstance(estimator, ModelEstimator):
        raise ValueError(f"Monitoring needs a state-space model, which {type(estimator).__name__} lacks.")
    report = estimator.detect_changes(run)

    def locate(sample: int) -> str:
        return f"sample {sample:,}" + (f" ({sample * run.dt:.6g} s)" if run.dt else "")

    lines = [
        f"Alarm at {locate(each.sample)}: the {each.cause} changed near {locate(each.onset)}." for each in report.alarms
    ]
    return report.is_alarmed, lines or ["No alarm: the log agrees with the model."]
