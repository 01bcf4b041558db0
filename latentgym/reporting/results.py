"""The outcome of any comparison: its tables, and ways to show and save them."""

import json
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
lazy from latentgym.reporting import plots
lazy from latentgym.reporting.report import write_report

type FigureFactory = Callable[[], Figure]


class Column(NamedTuple):
    name: str
    heading: str
    style: str = ".4g"


class LazyPlot:
    """A function of `latentgym.reporting.plots` with its arguments. It can be pickled, and loads matplotlib late."""

    def __init__(self, function_name: str, *arguments: object) -> None:
        self._function_name, self._arguments = function_name, arguments

    def __call__(self) -> Figure:
        figure: Figure = getattr(plots, self._function_name)(*self._arguments)
        return figure


@dataclass(repr=False)
class Comparison:
    """`table` has a row per estimator, with medians over seeds; `runs` has a row per estimator and seed."""

    title: str
    table: ScoreTable
    runs: ScoreTable
    columns: list[Column]
    draw: FigureFactory
    notes: list[str] = field(default_factory=list)
    log_scores: LogScores | None = None
    residuals: ResidualTests | None = None  # of a validation

    @property
    def succeeded(self) -> bool:
        """Whether any estimator has a score."""
        return bool(self.table["state_size" if "state_size" in self.table else "fit"].notna().any())

    def format_cells(self) -> list[list[str]]:
        """The headings, then each row, as text."""
        rows = [[*map(str, self.table.index.names), *(column.heading for column in self.columns)]]
        for label, row in self.table.iterrows():
            labels = label if isinstance(label, tuple) else (label,)
            shown = [_format_cell(row, column) for column in self.columns]
            if row["error"] and set(shown) == {"-"}:
                shown[0] = "failed"
            rows.append([*map(str, labels), *shown])
        return rows

    def get_remarks(self) -> list[str]:
        """The reason for each failure, then the notes."""
        failures = self.table["error"][self.table["error"] != ""]
        named = (
            (", ".join(map(str, label)) if isinstance(label, tuple) else label, text)
            for label, text in failures.items()
        )
        return [f"{label}: {text}" for label, text in named] + self.notes

    def __repr__(self) -> str:
        rows = self.format_cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        labels = self.table.index.nlevels
        lines = [
            "  ".join(
                cell.ljust(width) if position < labels else cell.rjust(width)
                for position, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in rows
        ]
        return "\n".join([self.title, lines[0], "-" * len(lines[0]), *lines[1:], *self.get_remarks()])

    def to_json(self) -> str:
        """The title, notes, table and runs; a score that is missing or infinite is null."""

        def to_records(frame: pd.DataFrame) -> Any:
            return json.loads(frame.to_json(orient="records", double_precision=15))

        tables = {"table": to_records(self.table.reset_index()), "runs": to_records(self.runs)}
        return json.dumps({"title": self.title, "notes": self.notes} | tables, indent=2)

    def to_csv(self, path: PathLike | None) -> None:
        """Write `table`; None stands for standard output."""
        write_csv(self.table.reset_index(), path)

    def report(self, path: PathLike, final: Estimator | None = None) -> None:
        """Write one self-contained HTML page; with `final`, its model is the one described."""
        subject = self.log_scores or (self.draw() if self.succeeded else None)
        write_report(path, self.title, self.format_cells(), self.get_remarks(), subject, final)

    def plot(self, path: PathLike | None = None) -> Figure:
        """The figure, also saved if a path is given."""
        figure = self.draw()
        if path is not None:
            save_figure(figure, path)
        return figure


def save_figure(figure: Figure, path: PathLike) -> None:
    with write_atomically(path) as temporary:
        figure.savefig(temporary, format=Path(path).suffix[1:] or "png", dpi=100)


def _format_cell(row: pd.Series, column: Column) -> str:
    value, spread = row[column.name], row.get(f"{column.name}_spread", np.nan)
    if isinstance(value, str):
        return value
    if np.isnan(value):
        return "-"
    style = column.style if abs(value) < 1e4 else ".2g"
    low, high = row.get(f"{column.name}_low", np.nan), row.get(f"{column.name}_high", np.nan)
    if np.isfinite([low, high]).all():
        return f"{value:{style}} [{low:{style}}, {high:{style}}]"
    return f"{value:{style}}" + (f" ±{spread:{style}}" if np.isfinite(spread) else "")
