"""Runs experiments by name, and saves their tables and figures."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from latentgym.core.validation import as_choice
from latentgym.io.writing import write_csv
from latentgym.paper import beyond, landscape, published, theory
from latentgym.paper.in_context import run_in_context_experiment
from latentgym.paper.nonlinear_states import run_nonlinear_experiment
from latentgym.paper.protocol import Protocol, Result
from latentgym.paper.sequence_models import run_sequence_experiment
from latentgym.reporting.results import save_figure

EXPERIMENTS = {
    "width": published.run_width_experiment,
    "recovery": published.run_recovery_experiment,
    "complexity": published.run_complexity_experiment,
    "truncation": theory.run_truncation_experiment,
    "landscape": landscape.run_landscape_experiment,
    "rates": theory.run_rates_experiment,
    "excitation": theory.run_excitation_experiment,
    "horizon": beyond.run_horizon_experiment,
    "noise": beyond.run_noise_experiment,
    "larger": beyond.run_larger_experiment,
}

# Each of these takes minutes.
ON_REQUEST = {
    "sequence": run_sequence_experiment,
    "in-context": run_in_context_experiment,
    "nonlinear": run_nonlinear_experiment,
}


def reproduce(names: Sequence[str] | None, protocol: Protocol, output_directory: Path) -> Iterator[Result]:
    """Yield each result (by default the quick ones), after writing NAME.csv and NAME.png to `output_directory`."""
    as_choice(protocol.solver, "solver", ("exact", "adam"))
    all_experiments = EXPERIMENTS | ON_REQUEST
    names = [as_choice(name, "experiment", all_experiments) for name in names or EXPERIMENTS]
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        result = all_experiments[name](protocol)
        write_csv(result.table, output_directory / f"{name}.csv")
        save_figure(result.figure, output_directory / f"{name}.png")
        yield result
