"""Figures of estimators that were fitted on a log: signals, order selection, poles and residuals."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from latentgym.data.time_units import make_time_axis
from latentgym.data.trajectory import Trajectory
from latentgym.evaluation.holdout import TailOutputs
from latentgym.identification import FitDiagnostics, ResidualTests
from latentgym.reporting.layout import MAX_PANELS, MAX_POINTS, add_legend, escape_math, make_grid
from latentgym.statespace.model import InnovationModel

Z_99 = 2.58  # the half-width of a 99% normal interval, in standard deviations
POLE_MARKERS = "x+1234"


def plot_inputs(data: Trajectory) -> Figure:
    """Return a figure of the first rows of each input."""
    u = data.u[:MAX_POINTS, :MAX_PANELS]
    time_axis = make_time_axis(data.dt, data.time_unit)
    figure, axes = make_grid(u.shape[1], 1, width=11, height=1.5, sharex=True)
    for ax, signal, name in zip(axes[:, 0], u.T, data.input_names, strict=False):
        observed_rows = np.flatnonzero(~np.isnan(signal))
        ax.step(observed_rows * time_axis.step, signal[observed_rows], where="post", linewidth=1)
        ax.set_ylabel(escape_math(name))
    axes[-1, 0].set_xlabel(f"time ({time_axis.unit})")
    return figure


def plot_outputs(tail: Trajectory, outputs: dict[str, TailOutputs]) -> Figure:
    """Return a figure of the measured, predicted and simulated outputs, over the start of the held-out tail."""
    y = tail.y[:MAX_POINTS, :MAX_PANELS]
    time_axis = make_time_axis(tail.dt, tail.time_unit)
    times = np.arange(len(y)) * time_axis.step
    figure, axes = make_grid(y.shape[1], 2, width=5.5, height=max(2.0, 3.2 / y.shape[1]), sharex=True)
    for channel, row_axes in enumerate(axes):
        is_observed = ~np.isnan(y[:, channel])  # a line that breaks at gaps would hide isolated samples
        for ax, kind in zip(row_axes, ("predicted", "simulated"), strict=True):
            ax.plot(times[is_observed], y[is_observed, channel], "k", linewidth=2.5, alpha=0.3, label="measured")
            low, high = ax.get_ylim()
            for index, (label, result) in enumerate(outputs.items()):
                signal = getattr(result, kind)
                if signal is not None and label != "untrained":
                    ax.plot(times, signal[: len(y), channel], f"C{index}", linewidth=1, label=escape_math(label))
            ax.set_ylim(np.clip(ax.get_ylim(), 2 * low - high, 2 * high - low))  # clips a diverging simulation
        row_axes[0].set_ylabel(escape_math(tail.output_names[channel]))
    axes[0, 0].set_title("Prediction, one step ahead")
    axes[0, 1].set_title("Simulation, from the inputs alone")
    for ax in axes[-1]:
        ax.set_xlabel(f"time into the held-out tail ({time_axis.unit})")
    add_legend(figure, axes[0, 0])
    return figure


class _OrderPanel(NamedTuple):
    """One curve against the model order."""

    title: str
    orders: ArrayLike
    values: ArrayLike
    scale: str


def plot_order(estimator: Any) -> Figure | None:
    """Return a figure of the evidence for the estimator's order, or None if it records none."""
    panels = _list_order_panels(estimator)
    if not panels:
        return None
    figure, axes = make_grid(1, len(panels), width=5.5, height=2.8)
    for ax, panel in zip(axes[0], panels, strict=True):
        ax.plot(panel.orders, panel.values, "o-")
        ax.axvline(estimator.model_.core.order, color="C3", linestyle=":", label="chosen")
        ax.set(title=panel.title, xlabel="order", yscale=panel.scale)
        ax.set_ylim(bottom=-0.3 if panel.scale == "symlog" else None)
        ax.xaxis.get_major_locator().set_params(integer=True)
        ax.legend(frameon=False)
    return figure


def _list_order_panels(estimator: Any) -> list[_OrderPanel]:
    """Return a panel for each order criterion and spectrum that the estimator records."""
    diagnostics = getattr(estimator, "diagnostics_", None)
    panels = []
    if isinstance(diagnostics, FitDiagnostics) and len(diagnostics.orders):
        title = "Penalised -2 log-likelihood above the best"
        panels.append(_OrderPanel(title, diagnostics.orders, diagnostics.order_scores, "symlog"))
    spectra = {
        "Strength of each hidden unit (noise: about 1)": getattr(diagnostics, "singular_values", None),
        "Hankel singular values": getattr(estimator, "singular_values_", None),
        "Optimal training loss": getattr(estimator, "losses_", None),
    }
    for title, values in spectra.items():
        if values is not None and len(values):
            leading_values = values[: 2 * estimator.model_.core.order + 6]
            panels.append(_OrderPanel(title, np.arange(1, len(leading_values) + 1), leading_values, "log"))
    return panels


def plot_poles(models: dict[str, InnovationModel]) -> Figure:
    """Return a figure of the unit circle and the poles of each model, without those of dead time."""
    figure = Figure(figsize=(4.5, 4.0), layout="constrained")
    ax = figure.subplots()
    circle = np.exp(1j * np.linspace(0, 2 * np.pi, 200))
    ax.plot(circle.real, circle.imag, color="grey", linewidth=0.8)
    for index, (label, model) in enumerate(models.items()):
        poles = model.core.poles
        marker = POLE_MARKERS[index % len(POLE_MARKERS)]
        ax.plot(poles.real, poles.imag, marker, markersize=8, label=escape_math(label))
    ax.set(aspect="equal")
    ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.1))
    return figure


def plot_residuals(tests: ResidualTests, data: Trajectory) -> Figure:
    """Return a figure of the correlations of the one-step errors, with the 99% band of white noise."""
    lag_count, _, input_count = tests.input_correlation.shape
    lags = np.arange(1, lag_count + 1)
    figure, axes = make_grid(1, 2 if input_count else 1, width=5.5, height=2.8, sharey=True)
    for channel, name in enumerate(data.output_names[:MAX_PANELS]):
        style = f"C{channel}.-"
        label = escape_math(f" {name}")  # matplotlib omits a label that starts with an underscore
        axes[0, 0].plot(lags, tests.autocorrelation[:, channel], style, linewidth=0.8, label=label)
        if input_count:
            axes[0, 1].plot(lags, tests.input_correlation[:, channel], style, linewidth=0.8)
    half_width = Z_99 / np.sqrt(tests.sample_count)
    for ax, title in zip(axes[0], ("Error against its own past", "Error against each past input"), strict=False):
        ax.axhspan(-half_width, half_width, color="grey", alpha=0.2)
        ax.set(title=title, xlabel="lag")
        ax.xaxis.get_major_locator().set_params(integer=True)
    axes[0, 0].set_ylabel("correlation")
    axes[0, 0].legend(frameon=False)
    return figure
