"""The layout that all figures share. They are built without pyplot, so they need no display or global state."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

MAX_PANELS = 8  # channels per figure
MAX_POINTS = 2000  # samples per line
REFERENCE_STYLE: dict[str, Any] = {"color": "black", "linewidth": 3, "alpha": 0.3}


def make_grid(
    row_count: int, column_count: int, *, width: float = 3.6, height: float = 2.4, **sharing: Any
) -> tuple[Figure, np.ndarray]:
    """Return a figure and its 2-D array of axes, each `width` by `height` inches. `sharing` goes to `subplots`."""
    figure = Figure(figsize=(width * column_count, height * row_count), layout="constrained")
    axes = figure.subplots(row_count, column_count, squeeze=False, **sharing)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
    return figure, axes


def add_legend(figure: Figure, ax: Axes) -> None:
    """Add the legend of `ax` below the whole figure."""
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)


def escape_math(name: str) -> str:
    """Return `name` with its dollar signs escaped, so that matplotlib does not parse it as mathtext."""
    return name.replace("$", r"\$")
