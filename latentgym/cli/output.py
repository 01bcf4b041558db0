"""Printing, progress and output files."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy from rich.console import Console
lazy from rich.progress import Progress

from latentgym.cli.options import STDOUT
from latentgym.core.files import validate_output_path, write_atomically


def route_messages_to_stderr() -> None:
    """Show what was read, the progress of long fits, and warnings without their source lines."""
    logger = logging.getLogger("latentgym")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"


def check_targets(targets: Iterable[Path | None], sources: Iterable[Path] = ()) -> None:
    """Raise ValueError unless each of `targets` can be written, and is neither a source nor another target."""
    taken = [Path(source) for source in sources]
    for target in targets:
        if target is not None and target != STDOUT:
            path = validate_output_path(target)
            if any(path == other or (path.exists() and other.exists() and path.samefile(other)) for other in taken):
                raise ValueError(f"Writing {target} would overwrite an input or another output; choose another name.")
            taken.append(path)


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of (done, total) that draws a bar on a terminal, and elsewhere prints a line every 10 s."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        reported = console.get_time()

        def update(done: int, total: int) -> None:
            nonlocal reported
            bar.update(task, completed=done, total=total)
            if not console.is_terminal and console.get_time() - reported > 10:
                console.print(f"{label}: {done} of {total}")
                reported = console.get_time()

        yield update


def show(comparison: Any, json: Path | None, csv: Path | None, plot: Path | None, report: Path | None) -> None:
    """Print the table, unless JSON or CSV takes its place, and write the files that were asked for."""
    if STDOUT not in (json, csv):
        print(comparison)
    if json == STDOUT:
        print(comparison.to_json())
    elif json:
        with write_atomically(json) as temporary:
            temporary.write_text(comparison.to_json(), "utf-8")
    if csv:
        comparison.to_csv(None if csv == STDOUT else csv)
    if not comparison.succeeded:
        raise ValueError(f"No estimator gave a result. {comparison.get_remarks()[0]}")
    if plot:
        comparison.plot(plot)
    if report:
        comparison.report(report)
