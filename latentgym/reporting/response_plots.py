"""Figures of one fitted model's responses, with 95% bands."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.signal import welch

from latentgym.core.validation import Array, Mask
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.analysis import ModelEstimator
from latentgym.estimators.nonlinear_kalman import NonlinearKalman
from latentgym.evaluation.validation import score_horizons
from latentgym.reporting.layout import MAX_PANELS, add_legend, escape_math, make_grid
from latentgym.statespace.model import InnovationModel

MAX_INPUTS = 4
MAX_HORIZON = 200
MIN_EXCITED_POWER = 1e-3  # relative to an input's peak spectral density
MAX_PHASE_LAG = 540  # degrees; the phase of a dead time is unbounded
Z_95 = 1.96  # the half-width of a 95% normal interval, in standard deviations
IMPULSE_STEPS = 5000
MAX_SETTLING_STEPS = 4500
DEFAULT_SETTLING_STEPS = 100  # for a response that does not settle


def plot_step_response(estimator: ModelEstimator, steps: int | None = None) -> Figure:
    """Plot the response of each output to a unit step on each input, with 95% bands.

    Args:
        estimator: A fitted estimator with a state-space model.
        steps: The number of samples. By default the response is shown until it settles.

    Returns:
        A figure with a row for each of the first 8 outputs, and a column for each of the first 4 inputs.

    Raises:
        ValueError: If the estimator is not fitted, or its model has no inputs.

    Examples:
        >>> import latentgym as lg
        >>> estimator = lg.LearnedKalman().fit(lg.collect("random", 1000))
        >>> len(lg.plot_step_response(estimator, steps=30).axes)  # 3 outputs and 2 inputs
        6
    """
    model = _get_model_with_inputs(estimator)
    response = estimator.compute_step_response(steps or _choose_steps(model))
    m, p = _count_plotted_channels(model)
    figure, axes = make_grid(m, p, width=max(11 / p, 2.8), height=max(1.7, 3.0 / m), sharex=True)
    times = np.arange(len(response.mean)) * model.time_axis.step
    for (i, j), ax in np.ndenumerate(axes):
        mean = response.mean[:, i, j]
        half_width = Z_95 * response.std[:, i, j]
        ax.plot(times, mean)
        ax.fill_between(times, mean - half_width, mean + half_width, alpha=0.25)
        ax.set_title(_make_pair_title(model, i, j, half_width), fontsize=9)
    figure.supxlabel(f"time ({model.time_axis.unit})", fontsize=10)
    return figure


def plot_frequency_response(
    estimator: ModelEstimator,
    data: Trajectory | list[Trajectory] | None = None,
    *,
    others: Mapping[str, InnovationModel] | None = None,
) -> Figure:
    """Plot the Bode magnitude and phase from each input to each output, with 95% bands.

    Args:
        estimator: A fitted estimator with a state-space model.
        data: If given, the frequencies that the inputs of its longest run do not excite are shaded.
        others: Other models, by label, whose magnitudes are drawn too.

    Returns:
        A figure with two rows for each of the first 8 outputs, and a column for each of the first 4 inputs.

    Raises:
        ValueError: If the estimator is not fitted, or its model has no inputs.
    """
    model = _get_model_with_inputs(estimator)
    lowest_angle = min(0.5 / _choose_steps(model), 0.01)
    angles = np.geomspace(lowest_angle, np.pi, 300)  # rad/sample
    model_frequencies = angles / (model.dt or 1)
    axis_frequencies = angles / model.time_axis.rate_step
    response = estimator.compute_frequency_response(model_frequencies)
    other_responses = {label: other.frequency_response(model_frequencies) for label, other in (others or {}).items()}
    u = None if data is None else model.select_signals(max(as_runs(data), key=len))[0]

    m, p = _count_plotted_channels(model)
    figure, axes = make_grid(2 * m, p, width=max(11 / p, 2.8), height=max(1.2, 2.0 / m), sharex=True)
    for i, j in np.ndindex(m, p):
        gain_ax, phase_ax = axes[2 * i : 2 * i + 2, j]
        gain = np.abs(response.mean[:, i, j])
        gain_half_width = Z_95 * response.magnitude_std[:, i, j]
        if gain.all():  # a zero gain has no logarithm or phase
            _draw_gain(gain_ax, axis_frequencies, gain, gain_half_width)
            _draw_phase(phase_ax, axis_frequencies, response.mean[:, i, j], response.phase_std[:, i, j])
            for index, (label, other) in enumerate(other_responses.items(), start=1):
                other_gain = np.abs(other[:, i, j])
                gain_ax.loglog(axis_frequencies, other_gain, f"C{index}--", linewidth=1, label=escape_math(label))
        gain_ax.set_title(_make_pair_title(model, i, j, gain_half_width), fontsize=9)
        gain_ax.tick_params(axis="y", which="minor", labelleft=False)  # the labels would overlap
        gain_ax.set_ylabel("gain")
        phase_ax.set_ylabel("phase (°)")
        if u is not None:
            is_unexcited = ~_find_excited_frequencies(u[:, j], angles)
            for ax in (gain_ax, phase_ax):
                full_height = ax.get_xaxis_transform()
                ax.fill_between(axis_frequencies, 0, 1, is_unexcited, color="grey", alpha=0.15, transform=full_height)

    shading_note = "" if u is None else "; grey: not excited"
    figure.supxlabel(f"rad/{model.time_axis.rate_unit}{shading_note}", fontsize=10)
    if axes[0, 0].get_legend_handles_labels()[0]:
        add_legend(figure, axes[0, 0])
    return figure


def _draw_gain(ax: Axes, frequencies: Array, gain: Array, half_width: Array) -> None:
    """Draw `gain` and its band, whose lower edge is limited to stay on the logarithmic axis."""
    ax.loglog(frequencies, gain)
    lower_edge = np.maximum(gain - half_width, gain.min() / 3)
    ax.fill_between(frequencies, lower_edge, gain + half_width, alpha=0.25)


def _draw_phase(ax: Axes, frequencies: Array, response: Array, phase_std: Array) -> None:
    """Draw the unwrapped phase of the complex `response` in degrees, with its band. `phase_std` is in radians."""
    phase = np.degrees(np.unwrap(np.angle(response)))
    half_width = np.degrees(Z_95 * phase_std).clip(0, 180)
    ax.semilogx(frequencies, phase)
    ax.fill_between(frequencies, phase - half_width, phase + half_width, alpha=0.25)
    ax.set_ylim(bottom=max(ax.get_ylim()[0], phase[0] - MAX_PHASE_LAG))


def plot_horizon_fit(estimator: ModelEstimator, data: Trajectory | list[Trajectory]) -> Figure:
    """Plot the fit against the prediction horizon, with those of the free run and of repeating the last sample.

    Args:
        estimator: A fitted estimator with a state-space model.
        data: The runs to score. The horizons go up to a fifth of the longest, or 200 samples.

    Returns:
        A figure with one panel.

    Raises:
        ValueError: If the estimator is not fitted, or `data` does not match its model.
    """
    run_length = max(map(len, as_runs(data)))
    max_horizon = np.clip(run_length // 5, 1, MAX_HORIZON)
    horizons = np.unique(np.geomspace(1, max_horizon, 10).astype(int))
    table = score_horizons(estimator, data, horizons).table
    horizon_rows = table.iloc[: len(horizons)]

    figure, axes = make_grid(1, 1, width=7, height=3.2)
    ax = axes[0, 0]
    ax.semilogx(horizons, horizon_rows["fit"], "o-", label="model")
    ax.semilogx(horizons, horizon_rows["persistence_fit"], "o:", label="repeating the last sample")
    ax.axhline(table["fit"].iloc[-1], color="grey", linestyle="--", label="free run")
    ax.set(xlabel="horizon (samples)", ylabel="fit %", ylim=(max(ax.get_ylim()[0], -20), 100))
    add_legend(figure, ax)
    return figure


def plot_steady_state(estimator: NonlinearKalman) -> Figure:
    """Plot each output at rest against each input, over that input's range in training."""
    input_names = estimator.model_.input_names[:MAX_INPUTS]
    output_names = estimator.model_.output_names[:MAX_PANELS]
    figure, axes = make_grid(len(output_names), len(input_names), width=4.5, height=3)
    for column, input_name in enumerate(input_names):
        curve = estimator.compute_steady_state_curve(column)
        for row, output_name in enumerate(output_names):
            axes[row, column].plot(curve.inputs, curve.outputs[:, row], ".-")
            axes[row, column].set(xlabel=escape_math(input_name), ylabel=escape_math(output_name))
    return figure


def _make_pair_title(model: InnovationModel, output_index: int, input_index: int, half_width: Array) -> str:
    """Return a panel's title. An infinite band cannot be drawn, so the title reports it."""
    title = escape_math(f"{model.input_names[input_index]} to {model.output_names[output_index]}")
    return f"{title}: not determined" if np.isinf(half_width).all() else title


def _count_plotted_channels(model: InnovationModel) -> tuple[int, int]:
    """Return the numbers of outputs and of inputs that get a panel."""
    return min(len(model.C), MAX_PANELS), min(len(model.input_names), MAX_INPUTS)


def _get_model_with_inputs(estimator: ModelEstimator) -> InnovationModel:
    """Return the estimator's model, or raise `ValueError` if it is not fitted or has no inputs."""
    estimator.require_fit("model_")
    if not estimator.model_.input_names:
        raise ValueError("The model has no inputs, so it has no response to plot.")
    return estimator.model_


def _choose_steps(model: InnovationModel) -> int:
    """Return the longest dead time plus 1.5 times the samples that hold 97% of the absolute impulse response."""
    with np.errstate(all="ignore"):
        cumulative = np.abs(model.core.impulse_response(IMPULSE_STEPS)).cumsum(axis=0)
        has_settled = (cumulative >= 0.97 * cumulative[-1]).all(axis=(1, 2))
    is_stable = np.isfinite(cumulative[-1]).all() and has_settled[MAX_SETTLING_STEPS]
    settling_steps = int(has_settled.argmax()) if is_stable else DEFAULT_SETTLING_STEPS
    return max(3 * settling_steps // 2, 20) + int(model.taps.lags.max())


def _find_excited_frequencies(u: Array, angles: Array) -> Mask:
    """Return whether the input `u` (T,) has power at each of the `angles`, in rad/sample."""
    observed = u[~np.isnan(u)]
    frequencies, density = welch(observed, 2 * np.pi, nperseg=max(len(observed) // 4, 2))
    # `welch` removes the mean, so the first bin is skipped.
    interpolated_density = np.interp(angles, frequencies[1:], density[1:])
    return np.asarray(interpolated_density > MIN_EXCITED_POWER * density[1:].max())
