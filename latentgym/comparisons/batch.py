"""`lg.compare`, `lg.compare_control` and `lg.validate_estimator`: evaluations with their presentation."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
lazy import pandas as pd

from latentgym.core.files import PathLike
from latentgym.core.validation import as_count
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.base import Estimator
from latentgym.evaluation.accuracy import Accuracy
from latentgym.evaluation.aggregation import aggregate_runs, compute_paired_differences
from latentgym.evaluation.closed_loop import LoopCost, as_controller_factories
from latentgym.evaluation.holdout import LogScores, score_on_log
from latentgym.evaluation.specs import FLOORS, EstimatorSpec, as_estimator_specs
from latentgym.evaluation.sweeps import Progress, as_labelled_envs, has_true_filters, run_sweep
from latentgym.evaluation.validation import score_horizons
from latentgym.reporting.results import Column, Comparison, LazyPlot
from latentgym.rollout.collector import StateGetter

_SIZE_COLUMNS = [Column("state_size", "states", "g"), Column("fit_seconds", "fit (s)", ".3f")]
_TRUE_FILTER_COLUMNS = [
    Column("excess_error", "excess_error", ".2g"),
    Column("state_error", "state_error", ".2g"),
    Column("reverse_r2", "reverse_r2", ".3f"),
]
_HELD_OUT_COLUMNS = [
    Column("prediction_fit", "prediction fit %", ".2f"),
    Column("r2_mean", "state R²", ".4f"),
    Column("reverse_r2", "reverse_r2", ".3f"),
]
_ACCURACY_SCORES = ["excess_error", "state_error", "reverse_r2", "prediction_fit", "error_ratio", "r2_mean", "r2_worst"]
_COST_COLUMNS = [
    Column("cost_ratio", "cost / true LQG", ".4f"),
    Column("zero_action_ratio", "cost / zero action", ".4g"),
    Column("loop", "loop"),
    Column("loop_radius", "radius", ".5f"),
]
_RETURN_COLUMNS = [Column("env_return", "return", ".5g"), Column("zero_action_return", "return of zero action", ".5g")]
_LOG_COLUMNS = [
    Column("prediction_fit", "prediction fit %", ".2f"),
    Column("simulation_fit", "simulation fit %", ".2f"),
]
_FIT_LEGEND = (
    "Fit is 100 (1 - |y - yhat| / |y - mean y|), averaged over outputs: 100 is perfect, 0 no better than the mean.\n"
    "Prediction is one step ahead, from past outputs. Simulation is a free run from the inputs alone."
)


def compare(
    env: Any,
    estimators: Any = None,
    steps: int | Iterable[int] | None = None,
    seeds: int | Iterable[int] | None = None,
    *,
    excitation: Any = "gaussian",
    scale: Any = 1.0,
    feedback: bool | None = None,
    settings: dict[str, Any] | None = None,
    holdout: float | None = None,
    jobs: int | None = None,
    cache: PathLike | None = None,
    progress: Progress | None = None,
    episodes: int | None = None,
    get_state: StateGetter | None = None,
) -> Comparison:
    """Fit each estimator on the same data and score it on fresh data. `.table` has a row for each.

    Args:
        env: any env or its name, or a list of them. Or a logged Trajectory, or a list of them: then the last
            `holdout` (a third) of the data gives prediction and simulation fits.
        estimators: names, instances, or a dict of labels to either; by default all but the neural ones. An
            instance is copied and fitted again. The floors are always added.
        steps: the training length, 10,000 by default, or several. An env whose episodes end gives several runs.
        seeds: how many (5), or which.
        feedback: by default, used for every length if open loop diverges at the longest.
        settings: constructor arguments such as {"history": 10}, for the named estimators that take them.
        episodes: train on this many episodes. On our own envs they share the `steps`.
        get_state: a function from the env to its true state; by default `info["state"]`.

    See `lg.collect` for `excitation` and `scale`, and `lg.sweep` for `jobs`, `cache` and `progress`.
    """
    if isinstance(env[0] if isinstance(env, list | tuple) and env else env, Trajectory):
        for_envs: dict[str, Any] = {"steps": steps, "seeds": seeds, "feedback": feedback, "jobs": jobs, "cache": cache}
        for_envs |= {
            "episodes": episodes,
            "get_state": get_state,
            "scale": None if np.all(np.equal(scale, 1)) else scale,
        }
        for_envs["excitation"] = None if isinstance(excitation, str) and excitation == "gaussian" else "given"
        if given := [name for name, value in for_envs.items() if value is not None]:
            raise ValueError(f"{', '.join(given)}: these apply to an env, not to logged data.")
        specs = as_estimator_specs(estimators, settings, floors=FLOORS[:1], has_system=False)
        return compare_on_log(env, specs, holdout)
    if holdout is not None:
        raise ValueError("holdout applies to logged data; an env is scored on fresh runs.")
    envs = as_labelled_envs(env, get_state)
    specs = as_estimator_specs(estimators, settings, FLOORS, has_true_filters(envs))
    rollout = {"excitation": excitation, "scale": scale, "feedback": feedback, "get_state": get_state}
    measure, seeds = Accuracy(keep_traces=True), 5 if seeds is None else seeds
    traced = run_sweep(envs, specs, steps, seeds, measure, rollout, jobs, cache, progress, episodes)
    runs = traced.drop(columns="traces", errors="ignore")
    has_reference = "excess_error" in runs
    columns = _TRUE_FILTER_COLUMNS if has_reference else [each for each in _HELD_OUT_COLUMNS if each.name in runs]
    columns = columns + _HELD_OUT_COLUMNS[:2] * (has_reference and not has_true_filters(envs))
    table = aggregate_runs(
        runs,
        [*_ACCURACY_SCORES, "state_size", "fit_seconds"],
        [each.name for each in columns] + ["error_ratio", "r2_mean", "r2_worst"],
    )
    table, paired = _add_paired_column(table, runs, specs, "excess_error" if has_reference else "prediction_fit")
    notes = describe_feedback(runs, "" if feedback else ", as open loop diverges") + _describe_refits(specs)
    plot = LazyPlot("plot_scaling" if runs["steps"].nunique() > 1 else "plot_accuracy", traced)
    return Comparison(make_title(runs, "", episodes), table, runs, [*columns, *paired, *_SIZE_COLUMNS], plot, notes)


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
    """Collect, fit, design a controller and run it for `run_steps`, for each estimator and seed.

    On an env with a true filter, `.table` has the cost relative to the true LQG's and to zero action's, and
    whether the loop is stable: its exact spectral radius is below 1. An unstable loop has infinite cost. On any
    other env it has the env's own return per episode, beside that of zero action.

    The weights default to those of a `cost` that you gave the env, and else to 1. By default the training run is
    under feedback where the plant is unstable, with the excitation scaled to the plant's noise. `run_steps` is
    10,000 with a true filter, and else 2,000.

    `controllers` is "lqg", "mpc", a function, a list of them, or a dict of labels to them; each estimator runs with
    each. A function gets the estimator and those of `output_weight`, `input_weight`, `action_limit` and `from_zero`
    that it names, and returns a `Controller`. See `lg.compare` for the other arguments.
    """
    envs, run_steps = as_labelled_envs(env), None if run_steps is None else as_count(run_steps, "run_steps", minimum=10)
    specs = as_estimator_specs(estimators, settings, has_system=has_true_filters(envs))
    factories, rollout, parts = as_controller_factories(controllers), {"scale": scale, "feedback": feedback}, []
    for label, factory in factories.items():
        measure = LoopCost(run_steps, output_weight, input_weight, factory)
        labelled = [replace(spec, label=f"{spec.label} + {label}") for spec in specs] if len(factories) > 1 else specs
        parts.append(
            (labelled, run_sweep(envs, labelled, steps, seeds, measure, rollout, jobs, cache, progress, episodes))
        )
    specs, traced = parts[0][0], pd.concat([runs for _, runs in parts], ignore_index=True)
    runs = traced.drop(columns="traces", errors="ignore")
    runs["stable"] = runs.get("stable", False) == True  # noqa: E712 (a failed row has NaN here)
    scores = ["cost_ratio", "cost", "zero_action_ratio", "loop_radius", "env_return", "zero_action_return"]
    table = aggregate_runs(runs, [*scores, "state_size", "fit_seconds"], ["cost_ratio", "env_return"])
    stable = runs.groupby(table.index.names, sort=False)["stable"]
    table["stable"] = stable.all()
    verdicts = stable.agg(
        lambda each: "stable" if each.all() else f"diverges {(~each).sum()}/{len(each)}" if each.any() else "diverges"
    )
    table["loop"] = verdicts.where(table["cost"].notna(), "-")
    table, paired = _add_paired_column(table, runs, specs, "cost" if "cost" in runs else "env_return")
    notes = describe_feedback(runs, "") + _describe_refits(specs)
    if "warning" in runs:
        warned = runs.dropna(subset="warning").drop_duplicates(["env", "estimator"])
        notes += [f"{row.env}, {row.estimator}: {row.warning}" for row in warned.itertuples()]
    if runs["env"].nunique() > 1 and "cost" in runs:
        counts = table["stable"].groupby("estimator", sort=False).sum()
        notes += [f"{label}: stable on {count} of {runs['env'].nunique()} plants." for label, count in counts.items()]
    columns = _COST_COLUMNS * ("env_return" not in runs or "cost" in runs) + _RETURN_COLUMNS * ("env_return" in runs)
    title = make_title(runs, "control after ", episodes)
    return Comparison(title, table, runs, [*columns, *paired, *_SIZE_COLUMNS], LazyPlot("plot_loops", traced), notes)


def compare_on_log(
    data: Trajectory | list[Trajectory], specs: list[EstimatorSpec], holdout: float | None
) -> Comparison:
    scores = score_on_log(data, specs, 1 / 3 if holdout is None else holdout)
    title = f"Fitted on the first {scores.training_count:,} samples, scored on {len(scores.tail):,} later ones"
    plot, notes = LazyPlot("plot_outputs", scores.tail, scores.outputs), [_FIT_LEGEND, *_describe_refits(specs)]
    return Comparison(title, scores.table, scores.per_output, _LOG_COLUMNS + _SIZE_COLUMNS, plot, notes, scores)


def validate_estimator(
    estimator: Estimator, data: Trajectory | list[Trajectory], horizons: Iterable[int] = (1, 10)
) -> Comparison:
    """Score a fitted estimator on new data, without refitting it.

    `.table` has a row per horizon, and one for the free run: the fit in percent, averaged and per output, beside
    that of repeating the last sample. All are scored on the same rows, after each run's first 20. `.residuals`
    has the tests of the one-step errors.
    """
    scores = score_horizons(estimator, data, horizons)
    columns = [Column("fit", "fit %", ".2f"), Column("persistence_fit", "repeating the last sample", ".2f")]
    columns += [Column(name, name, ".2f") for name in scores.table.columns[2:]] * (len(scores.table.columns) > 3)
    outputs, table = {type(estimator).__name__: scores.outputs}, scores.table.assign(error="")
    log_scores = LogScores(table, table, 0, scores.scored, outputs, as_runs(data), as_runs(data))
    title, plot = (
        f"{estimator!r} on {len(scores.scored):,} samples, not refitted",
        LazyPlot("plot_outputs", scores.scored, outputs),
    )
    return Comparison(
        title, table, table.reset_index(), columns, plot, scores.residuals.describe(), log_scores, scores.residuals
    )


def _add_paired_column(
    table: pd.DataFrame, runs: pd.DataFrame, specs: list[EstimatorSpec], score: str
) -> tuple[pd.DataFrame, list[Column]]:
    """Pair each row, seed by seed, with the first learned estimator."""
    reference = next((spec.label for spec in specs if spec.is_learned), None)
    if reference is None or score not in runs or runs["seed"].nunique() < 2:
        return table, []
    as_ratio = score in ("excess_error", "cost")
    table = table.join(compute_paired_differences(runs, score, reference, as_ratio))
    heading = f"{score} {'/' if as_ratio else '-'} {reference}'s [95%]"
    return table, [Column("paired", heading, ".4g" if score == "cost" else ".3g")]


def make_title(runs: pd.DataFrame, prefix: str, episodes: int | None) -> str:
    envs, seed_count = runs["env"].unique(), runs["seed"].nunique()
    training = (
        f"{episodes:,} episodes"
        if episodes
        else f"{', '.join(f'{each:,}' for each in runs['steps'].unique())} training steps"
    )
    spread = f"median ± half range of {seed_count} seeds" if seed_count > 1 else "one seed"
    return f"{', '.join(envs) if len(envs) < 4 else f'{len(envs)} envs'}: {prefix}{training}; {spread}"


def describe_feedback(runs: pd.DataFrame, reason: str) -> list[str]:
    names = runs.loc[runs["feedback"], "env"].unique()
    return [f"Collected under feedback{reason}: {', '.join(names)}."] if len(names) else []


def _describe_refits(specs: list[EstimatorSpec]) -> list[str]:
    labels = ", ".join(spec.label for spec in specs if spec.is_fitted)
    return [f"Already fitted, so a copy was refitted: {labels}. lg.validate_estimator scores a fit as it is."] * bool(
        labels
    )
