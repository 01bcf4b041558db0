"""The frames of `render_mode="rgb_array"`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from latentgym.core.validation import Array

MAX_PLOTTED_CHANNELS = 8


def render_signals(steps: Sequence[tuple[Array, Array]]) -> Array:
    """Return an RGB image (360, 640, 3) of recent (input, output) pairs."""
    figure = Figure(figsize=(6.4, 3.6), dpi=100)
    input_axes, output_axes = figure.subplots(2, sharex=True)
    times = np.arange(1 - len(steps), 1)
    input_axes.plot(times, [u[:MAX_PLOTTED_CHANNELS] for u, _ in steps], linewidth=1)
    input_axes.set_ylabel("inputs")
    output_axes.plot(times, [y[:MAX_PLOTTED_CHANNELS] for _, y in steps], linewidth=1)
    output_axes.set_ylabel("outputs")
    output_axes.set_xlabel("steps before now")
    figure.subplots_adjust(bottom=0.14, top=0.97, right=0.98)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return np.array(canvas.buffer_rgba())[:, :, :3]  # type: ignore[no-untyped-call]
