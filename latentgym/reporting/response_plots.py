"""Figures of one fitted model, with 95% bands."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from scipy.signal import welch

from latentgym.core.validation import Array
from latentgym.data.time_units import make_time_axis
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.analysis import ModelEstimator
from latentgym.evaluation.validation import score_horizons
from latentgym.reporting.plots import MAX_PANELS, MAX_POINTS, add_legend, escape_math, make_grid
from latentgym.statespace.model import InnovationModel

MAX_INPUTS = 4
MIN_EXCITED_POWER = 1e-3  # of an input's peak spectral density


def plot_step_response(estimator: ModelEstimator, steps: int | None = None) -> Figure:
    """Return the response of each output (rows) to a unit step on each input (columns); by default until it settles."""
    model = _require_inputs(estimator)
    response = estimator.compute_step_response(steps or _choose_steps(model))
    m, p = min(len(model.C), MAX_PANELS), min(len(model.input_names), MAX_INPUTS)
    figure, axes = make_grid(m, p, width=max(11 / p, 2.8), height=max(1.7, 3.0 / m), sharex=True)
    times = np.arange(len(response.mean)) * model.time_axis.step
    for (i, j), ax in np.ndenumerate(axes):
        mean, band = response.mean[:, i, j], 1.96 * response.std[:, i, j]
        ax.plot(times, mean)
        ax.fill_between(times, mean - band, mean + band, alpha=0.25)
        ax.set_title(_name_pair(model, i, j, band), fontsize=9)
    figure.supxlabel(f"time ({model.time_axis.unit})", fontsize=10)
    return figure


def plot_frequency_response(
    estimator: ModelEstimator,
    data: Trajectory | list[Trajectory] | None = None,
    *,
    others: Mapping[str, InnovationModel] | None = None,
) -> Figure:
    """Return Bode magnitude and phase for each input and output.

    With `data`, unexcited frequencies are shaded. The magnitudes of the `others` are drawn too, under their labels.
    """
    model = _require_inputs(estimator)
    angles = np.geomspace(min(0.5 / _choose_steps(model), 0.01), np.pi, 300)  # rad/sample
    response = estimator.compute_frequency_response(angles / (model.dt or 1))
    other_responses = {
        label: other.frequency_response(angles / (model.dt or 1)) for label, other in (others or {}).items()
    }
    omega = angles / model.time_axis.rate_step
    m, p = min(len(model.C), MAX_PANELS), min(len(model.input_names), MAX_INPUTS)
    figure, axes = make_grid(2 * m, p, width=max(11 / p, 2.8), height=max(1.2, 2.0 / m), sharex=True)
    u = None if data is None else model.select_signals(max(as_runs(data), key=len))[0]
    for i, j in np.ndindex(m, p):
        magnitude, phase = np.abs(response.mean[:, i, j]), np.degrees(np.unwrap(np.angle(response.mean[:, i, j])))
        spread, angle = (
            1.96 * response.magnitude_std[:, i, j],
            np.degrees(1.96 * response.phase_std[:, i, j]).clip(0, 180),
        )
        top, bottom = axes[2 * i : 2 * i + 2, j]
        if magnitude.all():
            top.loglog(omega, magnitude)
            top.fill_between(omega, np.maximum(magnitude - spread, magnitude.min() / 3), magnitude + spread, alpha=0.25)
            bottom.semilogx(omega, phase)
            bottom.fill_between(omega, phase - angle, phase + angle, alpha=0.25)
            bottom.set_ylim(bottom=max(bottom.get_ylim()[0], phase[0] - 540))  # dead time turns the phase without end
            for number, (label, other) in enumerate(other_responses.items(), start=1):
                top.loglog(omega, np.abs(other[:, i, j]), f"C{number}--", linewidth=1, label=escape_math(label))
        top.set_title(_name_pair(model, i, j, spread), fontsize=9)
        top.tick_params(axis="y", which="minor", labelleft=False)  # they would overlap in so low a panel
        top.set_ylabel("gain"), bottom.set_ylabel("phase (°)")
        for ax in (top, bottom) if u is not None else ():
            unexcited = ~_find_excited(u[:, j], angles)  # type: ignore[index]
            ax.fill_between(omega, 0, 1, unexcited, color="grey", alpha=0.15, transform=ax.get_xaxis_transform())
    figure.supxlabel(f"rad/{model.time_axis.rate_unit}" + "; grey: not excited" * (u is not None), fontsize=10)
    if axes[0, 0].get_legend_handles_labels()[0]:
        add_legend(figure, axes[0, 0])
    return figure


def plot_horizon_fit(estimator: ModelEstimator, data: Trajectory | list[Trajectory]) -> Figure:
    """Return the fit on `data` against the prediction horizon, beside that of repeating the last sample."""
    longest = max(min(max(map(len, as_runs(data))) // 5, 200), 1)
    horizons = np.unique(np.geomspace(1, longest, 10).astype(int))
    table = score_horizons(estimator, data, horizons).table
    figure, axes = make_grid(1, 1, width=7, height=3.2)
    axes[0, 0].semilogx(horizons, table["fit"].iloc[: len(horizons)], "o-", label="model")
    axes[0, 0].semilogx(
        horizons, table["persistence_fit"].iloc[: len(horizons)], "o:", label="repeating the last sample"
    )
    axes[0, 0].axhline(table["fit"].iloc[-1], color="grey", linestyle="--", label="free run")
    axes[0, 0].set(xlabel="horizon (samples)", ylabel="fit %", ylim=(max(axes[0, 0].get_ylim()[0], -20), 100))
    add_legend(figure, axes[0, 0])
    return figure


def plot_inputs(data: Trajectory) -> Figure:
    """Return the first rows of each input."""
    u = data.u[:MAX_POINTS, :MAX_PANELS]
    axis = make_time_axis(data.dt, data.time_unit)
    figure, axes = make_grid(u.shape[1], 1, width=11, height=1.5, sharex=True)
    for ax, signal, name in zip(axes[:, 0], u.T, data.input_names, strict=False):
        known = np.flatnonzero(~np.isnan(signal))
        ax.step(known * axis.step, signal[known], where="post", linewidth=1)
        ax.set_ylabel(escape_math(name))
    axes[-1, 0].set_xlabel(f"time ({axis.unit})")
    return figure


def _name_pair(model: InnovationModel, i: int, j: int, band: Array) -> str:
    """Return a panel's title. An infinite band cannot be drawn, so the title says so."""
    name = escape_math(f"{model.input_names[j]} to {model.output_names[i]}")
    return f"{name}: not determined" if np.isinf(band).all() else name


def _require_inputs(estimator: ModelEstimator) -> InnovationModel:
    estimator.require_fit("model_")
    if not estimator.model_.input_names:
        raise ValueError("The model has no inputs, so it has no response to plot.")
    return estimator.model_


def _choose_steps(model: InnovationModel) -> int:
    """Return a length over which 97% of the impulse response passes, with a margin; 100 for an unstable plant."""
    with np.errstate(all="ignore"):
        passed = np.abs(model.core.impulse_response(5000)).cumsum(axis=0)
        has_passed = (passed >= 0.97 * passed[-1]).all(axis=(1, 2))
    settling = int(has_passed.argmax()) if np.isfinite(passed[-1]).all() and has_passed[4500] else 100
    return max(3 * settling // 2, 20) + int(model.taps.lags.max())


def _find_excited(u: Array, omega: Array) -> Array:
    known = u[~np.isnan(u)]
    frequencies, density = welch(known, 2 * np.pi, nperseg=max(len(known) // 4, 2))
    return np.asarray(np.interp(omega, frequencies[1:], density[1:]) > MIN_EXCITED_POWER * density[1:].max())
