"""`lg.compare_control`: the closed-loop cost of each estimator's controller."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

lazy import pandas as pd

from latentgym.comparisons.presentation import (
    SIZE_COLUMNS,
    SIZE_SCORES,
    add_paired_column,
    describe_feedback,
    describe_refits,
    drop_traces,
    make_title,
)
from latentgym.core.files import PathLike
from latentgym.core.validation import as_count
from latentgym.evaluation.aggregation import aggregate_runs
from latentgym.evaluation.closed_loop import LoopCost, as_controller_factories
from latentgym.evaluation.specs import EstimatorSpec, as_estimator_specs
from latentgym.evaluation.sweeps import Progress, as_labelled_envs, has_true_filters, run_sweep
from latentgym.reporting.results import Column, Comparison, LazyPlot

MIN_RUN_STEPS = 10
_SCORES = ["cost_ratio", "cost", "zero_action_ratio", "loop_radius", "env_return", "zero_action_return"]
_COST_COLUMNS = [
    Column("cost_ratio", "cost / true LQG", ".4f"),
    Column("zero_action_ratio", "cost / zero action", ".4g"),
    Column("loop", "loop"),
    Column("loop_radius", "radius", ".5f"),
]
_RETURN_COLUMNS = [Column("env_return", "return", ".5g"), Column("zero_action_return", "return of zero action", ".5g")]


def compare_control(
    env: Any,
    estimators: Any = None,
    steps: int | None = None,
    seeds: int | Iterable[int] = 3,
    *,
    run_steps: int | None = None,
    output_weight: Any = None,
    input_weight: Any = None,
    scale: Any = "auto",
    feedback: bool | str = "unstable",
    settings: dict[str, Any] | None = None,
    jobs: int | None = None,
    cache: PathLike | None = None,
    progress: Progress | None = None,
    episodes: int | None = None,
    controllers: Any = "lqg",
) -> Comparison:
    """Collect data, fit, design a controller and run it, for each estimator and seed.

    ```text
    cost = mean(y' Q y + u' R u)
    ```

    Args:
        env: Any env with continuous actions or its name, a list of them, or a dict of labels to them.
        estimators: Names, instances, or a dict of labels to either, as in `lg.compare`.
        steps: The training length, 10,000 by default.
        seeds: The number of seeds, or the seeds themselves.
        run_steps: The length of each closed-loop run. The default is 10,000 with a true filter, and otherwise 2,000.
        output_weight: Q, a number or (m, m). The default comes from a `cost` that you gave the env, or is 1.
        input_weight: R, a number or (p, p), with the same default.
        scale: Multiplies the training excitation. "auto" scales it to the plant's noise.
        feedback: Whether to collect the training data under the true LQG. "unstable" does if the plant is unstable.
        settings: Constructor arguments, for the named estimators that take them.
        jobs: The number of joblib workers.
        cache: A directory from which an interrupted comparison resumes, as in `lg.sweep`.
        progress: Called after each trial with the number of finished trials and the total.
        episodes: Train on this many episodes. On latentgym's linear envs they share the `steps`.
        controllers: "lqg", "mpc", a function, a list of them, or a dict of labels to them. Each estimator runs with
            each. A function gets the estimator and those of `output_weight`, `input_weight`, `action_limit` and
            `from_zero` that it names, and returns a `Controller`.

    Returns:
        A `Comparison`. On an env with a true filter, its `table` has the cost relative to the true LQG's and to that
        of zero action, and whether the loop is stable: its exact spectral radius is below 1. An unstable loop has
        infinite cost. On any other env it has the env's return per episode, and that of zero action.

    Raises:
        ValueError: If a name is unknown, the actions are not continuous, or the env's cost is not a function of its
            outputs and no weights are given.

    Examples:
        >>> import latentgym as lg
        >>> result = lg.compare_control("random", ["kalman", "ho-kalman"], steps=2000, seeds=1, run_steps=500)
        >>> result.table["loop"].tolist()
        ['stable', 'stable']
    """
    envs = as_labelled_envs(env)
    if run_steps is not None:
        run_steps = as_count(run_steps, "run_steps", minimum=MIN_RUN_STEPS)
    specs = as_estimator_specs(estimators, settings, has_system=has_true_filters(envs))
    factories = as_controller_factories(controllers)
    specs_by_controller = _label_specs(specs, list(factories))
    sweeps = [
        run_sweep(
            envs,
            specs_by_controller[label],
            LoopCost(run_steps, output_weight, input_weight, factory),
            steps=steps,
            seeds=seeds,
            rollout={"scale": scale, "feedback": feedback},
            jobs=jobs,
            cache=cache,
            progress=progress,
            episodes=episodes,
        )
        for label, factory in factories.items()
    ]
    traced_runs = pd.concat(sweeps, ignore_index=True)
    runs = drop_traces(traced_runs)
    runs["stable"] = runs["stable"].eq(True) if "stable" in runs else False  # a failed row has NaN

    first_specs = next(iter(specs_by_controller.values()))
    paired_score = "cost" if "cost" in runs else "env_return"
    table, paired_columns = add_paired_column(_tabulate_loops(runs), runs, first_specs, paired_score)
    notes = describe_feedback(runs) + describe_refits(first_specs)
    notes += _describe_warnings(runs) + _describe_stable_plants(table, runs)
    return Comparison(
        title=make_title(runs, prefix="control after ", episodes=episodes),
        table=table,
        runs=runs,
        columns=[*_choose_columns(runs), *paired_columns, *SIZE_COLUMNS],
        draw=LazyPlot("sweep_plots.plot_loops", traced_runs),
        notes=notes,
    )


def _label_specs(specs: list[EstimatorSpec], controller_labels: list[str]) -> dict[str, list[EstimatorSpec]]:
    """Return the specs for each controller. With several controllers, their labels also name the controller."""
    if len(controller_labels) == 1:
        return {controller_labels[0]: specs}
    return {label: [replace(spec, label=f"{spec.label} + {label}") for spec in specs] for label in controller_labels}


def _tabulate_loops(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the medians over seeds, with `stable` (on all seeds) and its description `loop`."""
    table = aggregate_runs(runs, [*_SCORES, *SIZE_SCORES], with_spread=["cost_ratio", "env_return"])
    stability = runs.groupby(table.index.names, sort=False)["stable"]
    table["stable"] = stability.all()
    table["loop"] = stability.agg(_describe_stability).where(table["cost"].notna(), "-")
    return table


def _describe_stability(is_stable: pd.Series) -> str:
    """Return the `loop` cell of one row, from a flag per seed."""
    if is_stable.all():
        return "stable"
    if not is_stable.any():
        return "diverges"
    return f"diverges {(~is_stable).sum()}/{len(is_stable)}"


def _describe_warnings(runs: pd.DataFrame) -> list[str]:
    """Return a note with the first design warning of each env and estimator."""
    if "warning" not in runs:
        return []
    warned_runs = runs.dropna(subset="warning").drop_duplicates(["env", "estimator"])
    return [f"{row.env}, {row.estimator}: {row.warning}" for row in warned_runs.itertuples()]


def _describe_stable_plants(table: pd.DataFrame, runs: pd.DataFrame) -> list[str]:
    """Return a note per estimator with the number of plants that it stabilises, if there are several plants."""
    env_count = runs["env"].nunique()
    if env_count == 1 or "cost" not in runs:
        return []
    stable_counts = table["stable"].groupby("estimator", sort=False).sum()
    return [f"{label}: stable on {count} of {env_count} plants." for label, count in stable_counts.items()]


def _choose_columns(runs: pd.DataFrame) -> list[Column]:
    """Return the cost columns, the return columns, or both if the envs are of both kinds."""
    if "env_return" not in runs:
        return _COST_COLUMNS
    return _COST_COLUMNS + _RETURN_COLUMNS if "cost" in runs else _RETURN_COLUMNS
