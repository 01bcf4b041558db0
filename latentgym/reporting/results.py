"""The outcome of any comparison: its tables, and ways to show and save them."""

import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd
lazy from matplotlib.figure import Figure

from latentgym.core.files import PathLike, write_atomically
from latentgym.estimators.base import Estimator
from latentgym.evaluation.holdout import LogScores, ScoreTable
from latentgym.identification import ResidualTests
lazy from latentgym.io.writing import write_csv
lazy from latentgym.reporting.report import write_report

type FigureFactory = Callable[[], Figure]


class Column(NamedTuple):
    """A column of a printed table.

    Attributes:
        name: Its name in `Comparison.table`.
        heading: Its printed heading.
        style: The format specification of its numbers.
    """

    name: str
    heading: str
    style: str = ".4g"


class LazyPlot:
    """A picklable call of a plot function, which imports matplotlib only when it is called.

    Args:
        function_name: The function's name within `latentgym.reporting`, such as "plots.plot_outputs".
        *arguments: Its arguments.
    """

    def __init__(self, function_name: str, *arguments: object) -> None:
        self._function_name = function_name
        self._arguments = arguments

    def __call__(self) -> Figure:
        """Return the figure."""
        make_figure = pkgutil.resolve_name(f"latentgym.reporting.{self._function_name}")
        figure: Figure = make_figure(*self._arguments)
        return figure


@dataclass(repr=False)
class Comparison:
    """The result of `lg.compare` and its relatives. Printing it gives a text table.

    Attributes:
        title: What was compared.
        table: A DataFrame with a row per estimator, with medians over seeds. A validation has a row per horizon.
        runs: A DataFrame with a row per estimator and seed. On a log, it has a row per estimator and output.
        columns: The columns of `table` that are printed.
        draw: The function that builds the figure.
        notes: The lines that are printed below the table.
        log_scores: On a log, the held-out data and each estimator's outputs on them.
        residuals: In a validation, the tests of the one-step errors.
    """

    title: str
    table: ScoreTable
    runs: ScoreTable
    columns: list[Column]
    draw: FigureFactory
    notes: list[str] = field(default_factory=list)
    log_scores: LogScores | None = None
    residuals: ResidualTests | None = None

    @property
    def succeeded(self) -> bool:
        """Whether any estimator has a score."""
        score = "state_size" if "state_size" in self.table else "fit"
        return bool(self.table[score].notna().any())

    def format_cells(self) -> list[list[str]]:
        """Format the printed table.

        Returns:
            The headings, then each row, as lists of strings.
        """
        rows = [[*map(str, self.table.index.names), *(column.heading for column in self.columns)]]
        for label, row in self.table.iterrows():
            cells = [_format_cell(row, column) for column in self.columns]
            if row["error"] and set(cells) == {"-"}:
                cells[0] = "failed"
            rows.append([*_format_labels(label), *cells])
        return rows

    def get_remarks(self) -> list[str]:
        """List the lines below the printed table.

        Returns:
            The reason for each failure, then the notes.
        """
        errors = self.table["error"]
        failures = [f"{', '.join(_format_labels(label))}: {error}" for label, error in errors.items() if error != ""]
        return failures + self.notes

    def __repr__(self) -> str:
        rows = self.format_cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        label_count = self.table.index.nlevels
        header, *lines = (_align_cells(row, widths, label_count) for row in rows)
        return "\n".join([self.title, header, "-" * len(header), *lines, *self.get_remarks()])

    def to_json(self) -> str:
        """Serialise the results.

        Returns:
            A JSON object with `title`, `notes`, `table` and `runs`. A missing or infinite score is null.
        """
        content = {
            "title": self.title,
            "notes": self.notes,
            "table": _to_records(self.table.reset_index()),
            "runs": _to_records(self.runs),
        }
        return json.dumps(content, indent=2)

    def to_csv(self, path: PathLike | None) -> None:
        """Write `table` as CSV.

        Args:
            path: The output file, or None for standard output.
        """
        write_csv(self.table.reset_index(), path)

    def report(self, path: PathLike, final: Estimator | None = None) -> None:
        """Write one self-contained HTML page with the table and figures.

        Args:
            path: The output file.
            final: An estimator fitted on the whole log. If given, the page describes its model.
        """
        subject: LogScores | Figure | None = self.log_scores
        if subject is None and self.succeeded:
            subject = self.draw()
        write_report(
            path, title=self.title, rows=self.format_cells(), remarks=self.get_remarks(), subject=subject, final=final
        )

    def plot(self, path: PathLike | None = None) -> Figure:
        """Build the comparison's figure.

        Args:
            path: If given, the figure is also saved there, in the format of the file's suffix.

        Returns:
            The matplotlib figure.

        Raises:
            ValueError: If every estimator failed on an env.
        """
        figure = self.draw()
        if path is not None:
            save_figure(figure, path)
        return figure


def save_figure(figure: Figure, path: PathLike) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`, or as PNG if it has none."""
    image_format = Path(path).suffix.removeprefix(".") or "png"
    with write_atomically(path) as temporary:
        figure.savefig(temporary, format=image_format, dpi=100)


def _to_records(frame: pd.DataFrame) -> Any:
    """Return a dict per row, with only JSON types."""
    return json.loads(frame.to_json(orient="records", double_precision=15))


def _format_labels(label: object) -> list[str]:
    """Return a string for each level of a row's index."""
    levels = label if isinstance(label, tuple) else (label,)
    return [str(level) for level in levels]


def _align_cells(cells: list[str], widths: list[int], label_count: int) -> str:
    """Return one line, with the first `label_count` cells aligned left and the others right."""
    return "  ".join(
        cell.ljust(width) if index < label_count else cell.rjust(width)
        for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
    )


def _format_cell(row: pd.Series, column: Column) -> str:
    """Return a score with its interval or spread, if the row has one, or "-" if the score is missing."""
    value = row[column.name]
    if isinstance(value, str):
        return value
    if np.isnan(value):
        return "-"
    style = column.style if abs(value) < 1e4 else ".2g"
    low = row.get(f"{column.name}_low", np.nan)
    high = row.get(f"{column.name}_high", np.nan)
    if np.isfinite([low, high]).all():
        return f"{value:{style}} [{low:{style}}, {high:{style}}]"
    spread = row.get(f"{column.name}_spread", np.nan)
    if np.isfinite(spread):
        return f"{value:{style}} ±{spread:{style}}"
    return f"{value:{style}}"
