"""`lg.compare_online`: regret with its presentation."""

from collections.abc import Iterable
from typing import Any

from latentgym.comparisons.batch import describe_feedback, make_title
from latentgym.core.files import PathLike
from latentgym.core.validation import as_count, as_vector
from latentgym.estimators.recursive_least_squares import RecursiveLeastSquares
from latentgym.evaluation.aggregation import aggregate_runs
from latentgym.evaluation.regret import FINAL_STEPS, Regret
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
    """Fit on `initial_steps` samples, run on to `steps`, and sum what each estimator loses. `.plot()` has the curves.

    The prediction regret is the summed `excess_error` on an excited run; an efficient estimator has d ln(T / T0).
    The control regret is the summed cost of its LQG, excitation included, less the true LQG's under the same noise.

    Args:
        env: a linear env or its name, or a list of them.
        estimators: as for `lg.compare`. By default `AdaptiveKalman`, its first model frozen, and an ARX model by
            recursive least squares.
        gain_change: multiplies the inputs' gain halfway through each run. The true filter and LQG know of it.

    See `lg.compare_control` for the other arguments.
    """
    envs, initial_steps = as_labelled_envs(env), as_count(initial_steps, "initial_steps")
    steps = as_count(steps, "steps", minimum=initial_steps + MIN_RUN_STEPS)
    gain = None if gain_change is None else float(as_vector(gain_change, "gain_change", 1)[0])
    if not has_true_filters(envs):
        raise ValueError("Regret is measured against the true filter, so it needs one of latentgym's linear envs.")
    if estimators is None:
        baseline = RecursiveLeastSquares(steps, 1.0 if gain is None else FORGETTING)
        estimators = {
            "adaptive-kalman": "adaptive-kalman",
            "frozen": "learned-kalman",
            "recursive-least-squares": baseline,
        }
    measure, rollout = Regret(steps, gain, output_weight, input_weight), {"scale": scale, "feedback": feedback}
    traced = run_sweep(
        envs, as_estimator_specs(estimators), initial_steps, seeds, measure, rollout, jobs, cache, progress
    )
    runs, scores = traced.drop(columns="traces", errors="ignore"), [column.name for column in _COLUMNS]
    table = aggregate_runs(runs, [*scores, "state_size", "fit_seconds"], scores)
    notes = [
        f"Final: over the last {min(FINAL_STEPS, (steps - initial_steps) // 4):,} steps.",
        *describe_feedback(runs, ""),
    ]
    notes += [f"The inputs' gain is multiplied by {gain} at step {(steps + initial_steps) // 2:,}."] * (
        gain is not None
    )
    title = make_title(runs, f"on to {steps:,} steps after ", None)
    return Comparison(title, table, runs, _COLUMNS, LazyPlot("plot_regret", traced), notes)
