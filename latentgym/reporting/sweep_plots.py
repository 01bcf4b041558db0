"""Figures of the rows of a sweep."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latentgym.core.validation import Array
from latentgym.reporting.layout import REFERENCE_STYLE, add_legend, escape_math, make_grid

TRACE_STEPS = 100
MIN_PLOTTED_ERROR = 1e-12  # the true filter's own error is rounding, and would stretch a logarithmic axis
MAX_REGRET = 1e300  # replaces infinity in quantiles
_NO_TRACES_MESSAGE = "There is nothing to plot: every estimator failed."

type Traces = dict[str, tuple[Array, Array]]


def _get_first_traces(runs: pd.DataFrame) -> tuple[pd.DataFrame, Traces]:
    """Return the first env's rows, and the traces of its first seed by estimator."""
    env_runs = runs[runs["env"] == runs["env"].iloc[0]]
    seed_runs = env_runs[env_runs["seed"] == env_runs["seed"].iloc[0]]
    labelled_traces = zip(seed_runs["estimator"], seed_runs.get("traces", []), strict=False)
    traces = {label: trace for label, trace in labelled_traces if isinstance(trace, tuple)}  # a failed row has NaN
    if not traces:
        raise ValueError(_NO_TRACES_MESSAGE)
    return env_runs, traces


def plot_accuracy(runs: pd.DataFrame) -> Figure:
    """Return a figure of the learned and the reference states, their differences, and the scores of every seed."""
    runs, traces = _get_first_traces(runs)
    traces = {label: trace for label, trace in traces.items() if label not in ("kalman", "raw-history")} or traces
    has_true_filter = "excess_error" in runs
    subject = "state" if "r2_mean" in runs else "output"
    colours = {label: f"C{index}" for index, label in enumerate(traces)}
    reference = next(iter(traces.values()))[0][:TRACE_STEPS]
    reference_label = "true Kalman filter" if has_true_filter else "truth"

    figure, axes = make_grid(reference.shape[1] + 1, 2, width=5.5, height=1.8)
    for channel, (signal_ax, error_ax) in enumerate(axes[:-1]):
        signal_ax.plot(reference[:, channel], label=reference_label, **REFERENCE_STYLE)
        for label, (_, estimates) in traces.items():
            estimate = estimates[:TRACE_STEPS, channel]
            style = {"color": colours[label], "linewidth": 1, "alpha": 0.4 if label == "untrained" else 1}
            signal_ax.plot(estimate, label=escape_math(label), **style)
            if label != "untrained" or len(traces) == 1:  # its error would dominate the axis
                error_ax.plot(estimate - reference[:, channel], **style)
        signal_ax.set_ylabel(f"{subject} {channel + 1}")
    axes[0, 0].set_title(f"{runs['env'].iloc[0]}: {subject}s on fresh data")
    axes[0, 1].set_title("Learned minus true")
    for ax in axes[-2]:
        ax.set_xlabel("sample")

    scores = ("reverse_r2", "state_error") if has_true_filter else ("prediction_fit", "r2_mean")
    for ax, score in zip(axes[-1], scores, strict=True):
        ax.set_visible(score in runs)
        if score in runs:
            _draw_seed_scores(ax, runs, score, colours | {"raw-history": "grey"})
    add_legend(figure, axes[0, 0])
    return figure


def _draw_seed_scores(ax: Axes, runs: pd.DataFrame, score: str, colours: dict[str, str]) -> None:
    """Draw a dot per seed, on a row for each estimator in `colours`."""
    for row, (label, colour) in enumerate(colours.items()):
        values = runs.loc[runs["estimator"] == label, score]
        ax.plot(values, np.full(len(values), row), "o", color=colour, alpha=0.6)
    ax.set_yticks(range(len(colours)), [escape_math(label) for label in colours])
    ax.set_ylim(len(colours) - 0.5, -0.5)
    is_logarithmic = score == "state_error" and runs[score].max() > 0
    ax.set(xlabel=f"{score}, per seed", xscale="log" if is_logarithmic else "linear")


def plot_scaling(runs: pd.DataFrame) -> Figure:
    """Return a figure of the error against the training length, with its range over seeds, for each env."""
    env_count = runs["env"].nunique()
    figure, axes = make_grid(1, env_count, width=7 if env_count == 1 else 4.5, height=4.2)
    for ax, (env_name, env_runs) in zip(axes[0], runs.groupby("env", sort=False), strict=True):
        has_true_filter = "excess_error" in env_runs and env_runs["excess_error"].notna().any()
        errors = env_runs["excess_error"] if has_true_filter else 100 - env_runs["prediction_fit"]
        errors = errors.where(errors > MIN_PLOTTED_ERROR)
        for label, estimator_errors in errors.groupby(env_runs["estimator"], sort=False):
            if estimator_errors.notna().any():
                groups = estimator_errors.groupby(env_runs["steps"])
                (line,) = ax.loglog(groups.median(), "o-", label=escape_math(str(label)))
                ax.fill_between(groups.min().index, groups.min(), groups.max(), color=line.get_color(), alpha=0.15)
        if has_true_filter:
            ax.loglog(env_runs.groupby("steps")["statistical_limit"].max(), "k--", label="d / T")
        error_label = "excess_error" if has_true_filter else "100 - prediction fit %"
        ax.set(title=escape_math(str(env_name)), xlabel="training steps T", ylabel=error_label)
    add_legend(figure, axes[0, 0])
    return figure


def plot_loops(runs: pd.DataFrame) -> Figure:
    """Return a figure of the outputs and inputs of each closed loop, under the same noise."""
    runs, traces = _get_first_traces(runs)
    channel_counts = [signal.shape[1] for signal in next(iter(traces.values()))]
    figure, axes = make_grid(max(channel_counts), 2, width=5.5, height=2.0, sharex=True)
    for column, (kind, channel_count) in enumerate(zip(("output", "input"), channel_counts, strict=True)):
        for channel, ax in enumerate(axes[:channel_count, column]):
            _draw_loop_signals(ax, {label: trace[column][:TRACE_STEPS, channel] for label, trace in traces.items()})
            ax.set_ylabel(f"{kind} {channel + 1}")
        for ax in axes[channel_count:, column]:
            ax.set_axis_off()
        axes[0, column].set_title(f"{runs['env'].iloc[0]}: closed-loop {kind}s")
        bottom_ax = axes[channel_count - 1, column]
        bottom_ax.set_xlabel("sample")
        bottom_ax.tick_params(labelbottom=True)
    add_legend(figure, axes[0, 0])
    return figure


def _draw_loop_signals(ax: Axes, signals: dict[str, Array]) -> None:
    """Draw one channel (T,) of each loop. The first loop sets the limits, so that a diverging one is clipped."""
    for label, signal in signals.items():
        style: dict[str, Any] = REFERENCE_STYLE if label == "kalman" else {"linewidth": 1}
        ax.plot(signal, label=escape_math(label), **style)
    first_signal = next(iter(signals.values()))
    limit = 2 * np.abs(first_signal).max() or 1.0
    ax.set_ylim(-limit, limit)


def plot_regret(runs: pd.DataFrame) -> Figure:
    """Return a figure of the median regrets against time, with their range over seeds, for each env."""
    if "traces" not in runs or runs["traces"].isna().all():
        raise ValueError(_NO_TRACES_MESSAGE)
    runs = runs.dropna(subset="traces")
    figure, axes = make_grid(runs["env"].nunique(), 2, width=5.5, height=3.4)
    for (prediction_ax, control_ax), (env_name, env_runs) in zip(axes, runs.groupby("env", sort=False), strict=True):
        for label, estimator_runs in env_runs.groupby("estimator", sort=False):
            steps, prediction_regrets, control_regrets = np.stack(list(estimator_runs["traces"]), axis=1)
            diverged_fraction = np.isinf(control_regrets[:, -1]).mean()
            legend_label = f"{label} (loop diverges)" if diverged_fraction > 0.5 else str(label)
            _draw_regret(prediction_ax, steps[0], prediction_regrets, legend_label)
            _draw_regret(control_ax, steps[0], control_regrets, legend_label)
        _format_regret_axes(prediction_ax, f"{env_name}: prediction regret")
        _format_regret_axes(control_ax, f"{env_name}: control regret")
    add_legend(figure, axes[0, 0])
    return figure


def _draw_regret(ax: Axes, steps: Array, regrets: Array, label: str) -> None:
    """Draw the median and the range of `regrets` (seeds, T), where they are finite."""
    low, median, high = np.quantile(regrets.clip(max=MAX_REGRET), [0, 0.5, 1], axis=0, method="nearest")
    (line,) = ax.plot(steps, np.where(median < MAX_REGRET, median, np.nan), label=escape_math(label))
    ax.fill_between(steps, low, np.where(high < MAX_REGRET, high, np.nan), color=line.get_color(), alpha=0.15)


def _format_regret_axes(ax: Axes, title: str) -> None:
    """Label `ax`, and give it a logarithmic range that shows the maximum of every line."""
    maxima = [np.nanmax(np.asarray(line.get_ydata()), initial=0) for line in ax.lines]
    positive_maxima = [value for value in maxima if value > 0] or [1.0]
    limits = (min(positive_maxima) / 30, 3 * max(positive_maxima))
    ax.set(title=escape_math(title), xlabel="step", yscale="log", ylim=limits)
