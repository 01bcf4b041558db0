"""`lg.compare_online`: the regret of estimators that keep learning."""

from collections.abc import Iterable
from typing import Any

from latentgym.comparisons.presentation import SIZE_SCORES, describe_feedback, drop_traces, make_title
from latentgym.core.files import PathLike
from latentgym.core.validation import as_count, as_vector
from latentgym.estimators.recursive_least_squares import RecursiveLeastSquares
from latentgym.evaluation.aggregation import aggregate_runs
from latentgym.evaluation.regret import Regret, count_final_steps
from latentgym.evaluation.specs import as_estimator_specs
from latentgym.evaluation.sweeps import Progress, as_labelled_envs, has_true_filters, run_sweep
from latentgym.reporting.results import Column, Comparison, LazyPlot

MIN_RUN_STEPS = 100
FORGETTING = 0.998  # of recursive least squares under a gain change; near the best for runs of 20,000 steps
_COLUMNS = [
    Column("prediction_regret", "prediction regret", ".4g"),
    Column("relative_regret", "/ d ln(T/T0)", ".3g"),
    Column("final_error_ratio", "final error / true", ".4f"),
    Column("control_regret", "control regret", ".4g"),
    Column("final_cost_ratio", "final cost / true", ".4f"),
]


def compare_online(
    env: Any,
    estimators: Any = None,
    steps: int = 20_000,
    seeds: int | Iterable[int] = 3,
    *,
    initial_steps: int = 500,
    gain_change: float | None = None,
    output_weight: Any = None,
    input_weight: Any = None,
    scale: Any = "auto",
    feedback: bool | str = "unstable",
    jobs: int | None = None,
    cache: PathLike | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Fit on `initial_steps` samples, continue to `steps`, and sum each estimator's regret.

    The prediction regret is the summed `excess_error` on an excited run. An efficient estimator of d parameters has

    ```text
    prediction regret = d ln(steps / initial_steps)
    ```

    The control regret is the summed cost of the estimator's LQG, excitation included, minus the true LQG's under the
    same noise.

    Args:
        env: A linear env or its name, a list of them, or a dict of labels to them.
        estimators: Names, instances, or a dict of labels to either. The default is `AdaptiveKalman`, its first model
            frozen, and an ARX model by recursive least squares.
        steps: The total number of samples, at least 100 more than `initial_steps`.
        seeds: The number of seeds, or the seeds themselves.
        initial_steps: The length of the initial training run.
        gain_change: Multiplies the inputs' gain halfway through each run. The true filter and LQG know the change.
        output_weight: Q, as in `lg.compare_control`.
        input_weight: R, as in `lg.compare_control`.
        scale: Multiplies the excitation. "auto" scales it to the plant's noise.
        feedback: Whether the excited runs are under the true LQG. With "unstable" they are if the plant is unstable.
        jobs: The number of joblib workers.
        cache: A directory from which an interrupted comparison resumes, as in `lg.sweep`.
        progress: Called after each trial with the number of finished trials and the total.

    Returns:
        A `Comparison` whose `table` has both regrets, and the final error and cost relative to the optimal ones. Its
        `plot` shows the regrets against time.

    Raises:
        ValueError: If an env has no true filter, `steps` is too small, or `gain_change` is not a finite number.

    Examples:
        >>> import latentgym as lg
        >>> result = lg.compare_online("random", ["kalman", "ho-kalman"], steps=1000, seeds=1)
        >>> result.table["prediction_regret"].idxmin()
        'kalman'
    """
    envs = as_labelled_envs(env)
    initial_steps = as_count(initial_steps, "initial_steps")
    steps = as_count(steps, "steps", minimum=initial_steps + MIN_RUN_STEPS)
    gain = None if gain_change is None else float(as_vector(gain_change, "gain_change", 1)[0])
    if not has_true_filters(envs):
        raise ValueError("Regret is measured against the true filter, so it needs one of latentgym's linear envs.")
    if estimators is None:
        forgetting = 1.0 if gain is None else FORGETTING
        estimators = {
            "adaptive-kalman": "adaptive-kalman",
            "frozen": "learned-kalman",
            "recursive-least-squares": RecursiveLeastSquares(steps, forgetting),
        }
    traced_runs = run_sweep(
        envs,
        as_estimator_specs(estimators),
        Regret(steps, gain, output_weight, input_weight),
        steps=initial_steps,
        seeds=seeds,
        rollout={"scale": scale, "feedback": feedback},
        jobs=jobs,
        cache=cache,
        progress=progress,
    )
    runs = drop_traces(traced_runs)

    scores = [column.name for column in _COLUMNS]
    notes = [f"Final: over the last {count_final_steps(steps - initial_steps):,} steps.", *describe_feedback(runs)]
    if gain is not None:
        notes.append(f"The inputs' gain is multiplied by {gain} at step {(steps + initial_steps) // 2:,}.")
    return Comparison(
        title=make_title(runs, prefix=f"on to {steps:,} steps after "),
        table=aggregate_runs(runs, [*scores, *SIZE_SCORES], with_spread=scores),
        runs=runs,
        columns=_COLUMNS,
        draw=LazyPlot("sweep_plots.plot_regret", traced_runs),
        notes=notes,
    )
