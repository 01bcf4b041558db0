"""Figures. They are built without pyplot, so they need no display and touch no global state."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from latentgym.core.validation import Array
from latentgym.data.time_units import make_time_axis
from latentgym.data.trajectory import Trajectory
from latentgym.identification import FitDiagnostics, ResidualTests
from latentgym.statespace.model import InnovationModel

MAX_PANELS = 8
MAX_POINTS = 2000


def make_grid(
    rows: int, columns: int, width: float = 3.6, height: float = 2.4, **sharing: Any
) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **sharing)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
    return figure, axes


def add_legend(figure: Figure, ax: Any) -> None:
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)


def escape_math(name: str) -> str:
    """A user's name, which matplotlib must not take for mathematics."""
    return name.replace("$", r"\$")


def _get_first_traces(runs: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, tuple[Array, Array]]]:
    """The first env's rows, and the traces of its first seed."""
    rows = runs[runs["env"] == runs["env"].iloc[0]]
    first = rows[rows["seed"] == rows["seed"].iloc[0]]
    traces = zip(first["estimator"], first.get("traces", []), strict=False)
    found = {label: trace for label, trace in traces if isinstance(trace, tuple)}
    if not found:
        raise ValueError("There is nothing to plot: every estimator failed.")
    return rows, found


def _plot_dots(ax: Any, runs: pd.DataFrame, score: str, colours: dict[str, str]) -> None:
    """A dot per seed, on a row per estimator."""
    for row, (label, colour) in enumerate(colours.items()):
        values = runs.loc[runs["estimator"] == label, score]
        ax.plot(values, np.full(len(values), row), "o", color=colour, alpha=0.6)
    ax.set_yticks(range(len(colours)), [escape_math(label) for label in colours])
    ax.set_ylim(len(colours) - 0.5, -0.5)


def plot_accuracy(runs: pd.DataFrame) -> Figure:
    """Learned against Kalman states, their errors, and the scores of every seed."""
    runs, traces = _get_first_traces(runs)
    traces = {label: trace for label, trace in traces.items() if label not in ("kalman", "raw-history")} or traces
    has_reference = "excess_error" in runs
    subject = "state" if "r2_mean" in runs else "output"
    colours = {label: f"C{number}" for number, label in enumerate(traces)}
    reference = next(iter(traces.values()))[0][:100]
    figure, axes = make_grid(reference.shape[1] + 1, 2, width=5.5, height=1.8)
    for state, (left, right) in enumerate(axes[:-1]):
        left.plot(
            reference[:, state],
            color="black",
            linewidth=3,
            alpha=0.3,
            label="true Kalman filter" if has_reference else "truth",
        )
        for label, (_, learned) in traces.items():
            style = {"color": colours[label], "linewidth": 1, "alpha": 0.4 if label == "untrained" else 1}
            left.plot(learned[:100, state], label=escape_math(label), **style)
            if label != "untrained" or len(traces) == 1:  # its error would flatten the others
                right.plot(learned[:100, state] - reference[:, state], **style)
        left.set_ylabel(f"{subject} {state + 1}")
    axes[0, 0].set_title(f"{runs['env'].iloc[0]}: {subject}s on fresh data")
    axes[0, 1].set_title("Learned minus true")
    for ax in axes[-2]:
        ax.set_xlabel("sample")
    colours["raw-history"] = "grey"
    scores = ("reverse_r2", "state_error") if has_reference else ("prediction_fit", "r2_mean")
    for ax, score in zip(axes[-1], scores, strict=True):
        ax.set_visible(score in runs)
        if score in runs:
            _plot_dots(ax, runs, score, colours)
            ax.set(
                xlabel=f"{score}, per seed",
                xscale="log" if score == "state_error" and runs[score].max() > 0 else "linear",
            )
    add_legend(figure, axes[0, 0])
    return figure


def plot_scaling(runs: pd.DataFrame) -> Figure:
    """The error against the training length, with the range over seeds, for each env."""
    figure, axes = make_grid(1, runs["env"].nunique(), width=7 if runs["env"].nunique() == 1 else 4.5, height=4.2)
    for ax, (name, rows) in zip(axes[0], runs.groupby("env", sort=False), strict=True):
        has_reference = "excess_error" in rows and rows["excess_error"].notna().any()
        errors = rows["excess_error"] if has_reference else 100 - rows["prediction_fit"]
        for label, own in errors.where(errors > 1e-12).groupby(rows["estimator"], sort=False):
            if own.notna().any():
                groups = own.groupby(rows["steps"])
                (line,) = ax.loglog(groups.median(), "o-", label=escape_math(str(label)))
                ax.fill_between(groups.min().index, groups.min(), groups.max(), color=line.get_color(), alpha=0.15)
        if has_reference:
            ax.loglog(rows.groupby("steps")["statistical_limit"].max(), "k--", label="d / T")
        ax.set(
            title=escape_math(str(name)),
            xlabel="training steps T",
            ylabel="excess_error" if has_reference else "100 - prediction fit %",
        )
    add_legend(figure, axes[0, 0])
    return figure


def plot_loops(runs: pd.DataFrame) -> Figure:
    """Outputs and inputs of each loop under the same noise."""
    runs, traces = _get_first_traces(runs)
    first = next(iter(traces.values()))
    figure, axes = make_grid(max(signal.shape[1] for signal in first), 2, width=5.5, height=2.0, sharex=True)
    for side, kind in enumerate(("output", "input")):
        for channel, ax in enumerate(axes[:, side]):
            if channel >= first[side].shape[1]:
                ax.set_axis_off()
                continue
            for label, signals in traces.items():
                style = {"color": "black", "linewidth": 3, "alpha": 0.3} if label == "kalman" else {"linewidth": 1}
                ax.plot(signals[side][:100, channel], label=escape_math(label), **style)
            reach = 2 * np.abs(first[side][:100, channel]).max() or 1.0  # a diverging loop leaves the frame
            ax.set(ylabel=f"{kind} {channel + 1}", ylim=(-reach, reach))
        axes[0, side].set_title(f"{runs['env'].iloc[0]}: closed-loop {kind}s")
        last = axes[first[side].shape[1] - 1, side]
        last.set_xlabel("sample")
        last.tick_params(labelbottom=True)
    add_legend(figure, axes[0, 0])
    return figure


def plot_regret(runs: pd.DataFrame) -> Figure:
    """For each env, the median regrets against time, with the range over seeds."""
    runs = runs.reindex(columns=[*runs.columns.drop("traces", errors="ignore"), "traces"]).dropna(subset="traces")
    if runs.empty:
        raise ValueError("There is nothing to plot: every estimator failed.")
    figure, axes = make_grid(runs["env"].nunique(), 2, width=5.5, height=3.4)
    for pair, (name, rows) in zip(axes, runs.groupby("env", sort=False), strict=True):
        for label, own in rows.groupby("estimator", sort=False):
            steps, *regrets = np.stack(list(own["traces"]), axis=1)
            for ax, curves in zip(pair, regrets, strict=True):
                low, median, high = np.quantile(curves.clip(max=1e300), [0, 0.5, 1], axis=0, method="nearest")
                note = " (loop diverges)" * bool(np.isinf(regrets[1][:, -1]).mean() > 0.5)
                (line,) = ax.plot(
                    steps[0], np.where(median < 1e300, median, np.nan), label=escape_math(f"{label}{note}")
                )
                ax.fill_between(steps[0], low, np.where(high < 1e300, high, np.nan), color=line.get_color(), alpha=0.15)
        for ax, kind in zip(pair, ("prediction regret", "control regret"), strict=True):
            top = max((np.nanmax(line.get_ydata(), initial=0) for line in ax.lines), default=0) or 1.0
            floor = min(
                (each for line in ax.lines if (each := np.nanmax(line.get_ydata(), initial=0)) > 0), default=1.0
            )
            ax.set(title=escape_math(f"{name}: {kind}"), xlabel="step", yscale="log", ylim=(floor / 30, 3 * top))
    add_legend(figure, axes[0, 0])
    return figure


def plot_outputs(tail: Trajectory, scored: dict[str, Any]) -> Figure:
    """Measured against predicted and simulated outputs, over the start of the held-out tail."""
    y = tail.y[:MAX_POINTS, :MAX_PANELS]
    axis = make_time_axis(tail.dt, tail.time_unit)
    times = np.arange(len(y)) * axis.step
    figure, axes = make_grid(y.shape[1], 2, width=5.5, height=max(2.0, 3.2 / y.shape[1]), sharex=True)
    for channel, pair in enumerate(axes):
        for ax, kind in zip(pair, ("predicted", "simulated"), strict=True):
            known = ~np.isnan(y[:, channel])  # a line between gaps would hide isolated samples
            ax.plot(times[known], y[known, channel], color="black", linewidth=2.5, alpha=0.3, label="measured")
            low, high = ax.get_ylim()
            for number, (label, result) in enumerate(scored.items()):
                if (signal := getattr(result, kind)) is not None and label != "untrained":
                    ax.plot(times, signal[: len(y), channel], f"C{number}", linewidth=1, label=escape_math(label))
            ax.set_ylim(np.clip(ax.get_ylim(), 2 * low - high, 2 * high - low))  # a diverging run leaves the frame
        pair[0].set_ylabel(escape_math(tail.output_names[channel]))
    axes[0, 0].set_title("Prediction, one step ahead")
    axes[0, 1].set_title("Simulation, from the inputs alone")
    for ax in axes[-1]:
        ax.set_xlabel(f"time into the held-out tail ({axis.unit})")
    add_legend(figure, axes[0, 0])
    return figure


def plot_order(estimator: Any) -> Figure | None:
    """The evidence for the state size, in whatever form the estimator has it."""
    diagnostics: FitDiagnostics | None = getattr(estimator, "diagnostics_", None)
    panels = []
    if isinstance(diagnostics, FitDiagnostics) and len(diagnostics.orders):
        panels.append(
            ("Penalised -2 log-likelihood above the best", diagnostics.orders, diagnostics.order_scores, "symlog")
        )
    spectra = {
        "Strength of each hidden unit (noise: about 1)": getattr(diagnostics, "singular_values", None),
        "Hankel singular values": getattr(estimator, "singular_values_", None),
        "Optimal training loss": getattr(estimator, "losses_", None),
    }
    for title, values in spectra.items():
        if values is not None and len(values):
            shown = values[: 2 * estimator.model_.core.order + 6]
            panels.append((title, np.arange(1, len(shown) + 1), shown, "log"))
    if not panels:
        return None
    figure, axes = make_grid(1, len(panels), width=5.5, height=2.8)
    for ax, (title, orders, values, scale) in zip(axes[0], panels, strict=True):
        ax.plot(orders, values, "o-")
        ax.axvline(estimator.model_.core.order, color="C3", linestyle=":", label="chosen")
        ax.set(title=title, xlabel="order", yscale=scale)
        ax.set_ylim(bottom=-0.3 if scale == "symlog" else None)
        ax.xaxis.get_major_locator().set_params(integer=True)
        ax.legend(frameon=False)
    return figure


def plot_poles(models: dict[str, InnovationModel]) -> Figure:
    """The poles of each model, without those of dead time, and the unit circle."""
    figure = Figure(figsize=(4.5, 4.0), layout="constrained")
    ax, circle = figure.subplots(), np.exp(1j * np.linspace(0, 2 * np.pi, 200))
    ax.plot(circle.real, circle.imag, color="grey", linewidth=0.8)
    for number, (label, model) in enumerate(models.items()):
        poles = model.core.poles
        ax.plot(poles.real, poles.imag, "x+1234"[number % 6], markersize=8, label=escape_math(label))
    ax.set(aspect="equal")
    ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.1))
    return figure


def plot_residuals(tests: ResidualTests, data: Trajectory) -> Figure:
    """Correlations of the one-step errors, with the band that chance stays within 99% of the time."""
    lags, m, p = tests.input_correlation.shape
    figure, axes = make_grid(1, 1 + bool(p), width=5.5, height=2.8, sharey=True)
    x, band = np.arange(1, lags + 1), 2.58 / np.sqrt(tests.sample_count)
    for channel, name in enumerate(data.output_names[:MAX_PANELS]):
        axes[0, 0].plot(
            x, tests.autocorrelation[:, channel], f"C{channel}.-", linewidth=0.8, label=escape_math(f" {name}")
        )
        if p:
            axes[0, 1].plot(x, tests.input_correlation[:, channel], f"C{channel}.-", linewidth=0.8)
    for ax, title in zip(axes[0], ("Error against its own past", "Error against each past input"), strict=False):
        ax.axhspan(-band, band, color="grey", alpha=0.2)
        ax.set(title=title, xlabel="lag")
        ax.xaxis.get_major_locator().set_params(integer=True)
    axes[0, 0].set_ylabel("correlation")
    axes[0, 0].legend(frameon=False)
    return figure
