"""`lg.compare`: the accuracy of estimators on an env or a log."""

from collections.abc import Iterable
from typing import Any

import numpy as np
lazy import pandas as pd

from latentgym.comparisons.logs import compare_on_log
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
from latentgym.data.trajectory import Trajectory
from latentgym.evaluation.accuracy import Accuracy
from latentgym.evaluation.aggregation import aggregate_runs
from latentgym.evaluation.specs import BASELINES, as_estimator_specs
from latentgym.evaluation.sweeps import Progress, as_labelled_envs, has_true_filters, run_sweep
from latentgym.reporting.results import Column, Comparison, LazyPlot
from latentgym.rollout.collector import StateGetter

DEFAULT_SEED_COUNT = 5
_SCORES = ["excess_error", "state_error", "reverse_r2", "prediction_fit", "error_ratio", "r2_mean", "r2_worst"]
_TRUE_FILTER_COLUMNS = [Column("excess_error", "excess_error", ".2g"), Column("state_error", "state_error", ".2g")]
_HELD_OUT_COLUMNS = [Column("prediction_fit", "prediction fit %", ".2f"), Column("r2_mean", "state R²", ".4f")]
_REVERSE_R2_COLUMN = Column("reverse_r2", "reverse_r2", ".3f")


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
    """Fit each estimator on the same data, and score it on new data.

    Args:
        env: Any env or its name, a list of them, or a dict of labels to them. It may also be a logged `Trajectory`
            or a list of them; then only `estimators`, `settings` and `holdout` apply.
        estimators: Names, instances, or a dict of labels to either. The default is the true filter,
            "learned-kalman", "two-layer-ar", "ho-kalman" and all registered plugins. An instance is copied and
            fitted again. The baselines are always added.
        steps: The training length, 10,000 by default, or several lengths. An env whose episodes end gives several
            runs.
        seeds: The number of seeds, 5 by default, or the seeds themselves.
        excitation: The training input, as in `lg.collect`.
        scale: Multiplies the excitation, as in `lg.collect`.
        feedback: Whether to collect under the true LQG. By default it is used at every length if open loop diverges
            at the longest.
        settings: Constructor arguments such as `{"history": 10}`, for the named estimators that take them.
        holdout: The fraction at the end of a log that is scored, a third by default.
        jobs: The number of joblib workers.
        cache: A directory from which an interrupted comparison resumes, as in `lg.sweep`.
        progress: Called after each trial with the number of finished trials and the total.
        episodes: Train on this many episodes. On latentgym's linear envs they share the `steps`.
        get_state: A function from the env to its true state. The default is `info["state"]`.

    Returns:
        A `Comparison` whose `table` has a row per estimator: `excess_error`, `state_error` and `reverse_r2` on an env
        with a true filter, `prediction_fit` on any env, and `prediction_fit` and `simulation_fit` on a log. An
        estimator that fails has the reason in `error`.

    Raises:
        ValueError: If an env, estimator or setting is unknown, or an argument does not apply to this kind of data.

    Examples:
        >>> import latentgym as lg
        >>> result = lg.compare("random", "ho-kalman", steps=1000, seeds=1)
        >>> result.table["excess_error"].idxmin()
        'ho-kalman'
    """
    rollout = {"excitation": excitation, "scale": scale, "feedback": feedback, "get_state": get_state}
    if _is_log(env):
        _reject_env_arguments(
            steps=steps,
            seeds=seeds,
            feedback=feedback,
            jobs=jobs,
            cache=cache,
            episodes=episodes,
            get_state=get_state,
            scale=None if np.all(np.equal(scale, 1)) else scale,
            excitation=None if isinstance(excitation, str) and excitation == "gaussian" else str(excitation),
        )
        specs = as_estimator_specs(estimators, settings, baselines=("untrained",), has_system=False)
        return compare_on_log(env, specs, holdout)
    if holdout is not None:
        raise ValueError("holdout applies to logged data; an env is scored on fresh runs.")

    envs = as_labelled_envs(env, get_state)
    specs = as_estimator_specs(estimators, settings, baselines=BASELINES, has_system=has_true_filters(envs))
    traced_runs = run_sweep(
        envs,
        specs,
        Accuracy(keep_traces=True),
        steps=steps,
        seeds=DEFAULT_SEED_COUNT if seeds is None else seeds,
        rollout=rollout,
        jobs=jobs,
        cache=cache,
        progress=progress,
        episodes=episodes,
    )
    runs = drop_traces(traced_runs)

    columns = _choose_columns(runs, has_true_filters(envs))
    spread_scores = [*(column.name for column in columns), "error_ratio", "r2_mean", "r2_worst"]
    table = aggregate_runs(runs, [*_SCORES, *SIZE_SCORES], with_spread=spread_scores)
    paired_score = "excess_error" if "excess_error" in runs else "prediction_fit"
    table, paired_columns = add_paired_column(table, runs, specs, paired_score)
    feedback_reason = "" if feedback else ", as open loop diverges"
    plot_name = "plot_scaling" if runs["steps"].nunique() > 1 else "plot_accuracy"
    return Comparison(
        title=make_title(runs, episodes=episodes),
        table=table,
        runs=runs,
        columns=[*columns, *paired_columns, *SIZE_COLUMNS],
        draw=LazyPlot(f"sweep_plots.{plot_name}", traced_runs),
        notes=describe_feedback(runs, reason=feedback_reason) + describe_refits(specs),
    )


def _is_log(source: Any) -> bool:
    """Return whether `source` is a `Trajectory`, or a list or tuple that starts with one."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    return isinstance(first, Trajectory)


def _reject_env_arguments(**arguments: Any) -> None:
    """Raise `ValueError` if any of the `arguments`, which do not apply to a log, is not None."""
    if names := [name for name, value in arguments.items() if value is not None]:
        raise ValueError(f"{', '.join(names)}: these apply to an env, not to logged data.")


def _choose_columns(runs: pd.DataFrame, all_envs_have_true_filters: bool) -> list[Column]:
    """Return the score columns to show, so that every env has some."""
    if "excess_error" not in runs:
        return [column for column in (*_HELD_OUT_COLUMNS, _REVERSE_R2_COLUMN) if column.name in runs]
    columns = [*_TRUE_FILTER_COLUMNS, _REVERSE_R2_COLUMN]
    return columns if all_envs_have_true_filters else columns + _HELD_OUT_COLUMNS
