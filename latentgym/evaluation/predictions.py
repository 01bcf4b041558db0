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
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.smoothing import smooth_outputs


def load_with_log(
    saved: Path, logs: list[Path], inputs: Any, outputs: Any, allow_absent_outputs: bool = False, **reading: Any
) -> tuple[Estimator, list[Trajectory]]:
    """Return a saved estimator, and the runs in the log files.

    Args:
        saved: The estimator's file.
        logs: The log files.
        inputs: The input columns. The default is the model's input names.
        outputs: The output columns. The default is the model's output names.
        allow_absent_outputs: Whether a log may lack some of the model's outputs, if `outputs` is None.
        **reading: Other fields of `ReadOptions`.
    """
    estimator = load(saved)
    if isinstance(estimator, AdaptiveTracker):
        estimator = estimator.to_estimator()
    if not isinstance(estimator, Estimator):
        raise ValueError(f"{saved} holds data, not a fitted estimator; make one with `latentgym fit`.")
    model = getattr(estimator, "model_", None)
    allow_absent_outputs = allow_absent_outputs and model is not None and outputs is None
    if model is not None:
        inputs = inputs or model.input_names
        outputs = outputs or model.output_names
    runs = read_runs(logs, ReadOptions(inputs, outputs, **reading, allow_absent_outputs=allow_absent_outputs))
    if model is not None:
        model.check_sample_time(runs[0].dt)
    return estimator, runs


def tabulate_smoothed(estimator: Estimator, run: Trajectory) -> pd.DataFrame:
    """Return the outputs with their gaps filled from both sides, and their standard deviations."""
    if not isinstance(getattr(estimator, "model_", None), InnovationModel):
        raise ValueError(f"Smoothing needs a linear model_, which {type(estimator).__name__} lacks.")
    names = estimator.model_.output_names
    smoothed = smooth_outputs(estimator.model_, run)
    return make_signal_frame(
        run.dt,
        ([f"{name}_smoothed" for name in names], smoothed.mean),
        ([f"{name}_std" for name in names], smoothed.std),
    )


def tabulate_predictions(estimator: Estimator, run: Trajectory) -> pd.DataFrame:
    """Return one-step predictions and predicted states, a row per sample."""
    model = getattr(estimator, "model_", None)
    states = estimator.estimate(run)
    state_names = make_default_names("x", states.shape[1])
    prediction_names = [f"{name}_predicted" for name in (model or run).output_names]
    return make_signal_frame(run.dt, (prediction_names, estimator.predict(run)), (state_names, states))


def monitor_log(estimator: Estimator, run: Trajectory) -> tuple[Mask, list[str]]:
    """Return whether an alarm is on (T,), and a line for each alarm."""
    if not isinstance(estimator, ModelEstimator):
        raise ValueError(f"Monitoring needs a linear state-space model, which {type(estimator).__name__} lacks.")
    report = estimator.detect_changes(run)

    def format_sample(index: int) -> str:
        time = f" ({index * run.dt:.6g} s)" if run.dt else ""
        return f"sample {index:,}{time}"

    lines = [
        f"Alarm at {format_sample(alarm.sample)}: the {alarm.cause} changed near {format_sample(alarm.onset)}."
        for alarm in report.alarms
    ]
    return report.is_alarmed, lines or ["No alarm: the log agrees with the model."]
