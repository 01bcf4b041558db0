"""Comparisons on logged data: `lg.compare` of a `Trajectory`, and `lg.validate_estimator`."""

from collections.abc import Iterable

from latentgym.comparisons.presentation import SIZE_COLUMNS, describe_refits
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.base import Estimator
from latentgym.evaluation.holdout import LogScores, score_on_log
from latentgym.evaluation.specs import EstimatorSpec
from latentgym.evaluation.validation import score_horizons
from latentgym.reporting.results import Column, Comparison, LazyPlot

DEFAULT_HOLDOUT = 1 / 3
_LOG_COLUMNS = [
    Column("prediction_fit", "prediction fit %", ".2f"),
    Column("simulation_fit", "simulation fit %", ".2f"),
]
_VALIDATION_COLUMNS = [Column("fit", "fit %", ".2f"), Column("persistence_fit", "repeating the last sample", ".2f")]
_FIT_LEGEND = (
    "Fit is 100 (1 - |y - yhat| / |y - mean y|), averaged over outputs: 100 is perfect, 0 no better than the mean.\n"
    "Prediction is one step ahead, from past outputs. Simulation is a free run from the inputs alone."
)


def compare_on_log(
    data: Trajectory | list[Trajectory], specs: list[EstimatorSpec], holdout: float | None
) -> Comparison:
    """Fit each estimator on the head of `data`, and return its scores on the last fraction `holdout`."""
    scores = score_on_log(data, specs, DEFAULT_HOLDOUT if holdout is None else holdout)
    return Comparison(
        title=f"Fitted on the first {scores.training_count:,} samples, scored on {len(scores.tail):,} later ones",
        table=scores.table,
        runs=scores.per_output,
        columns=_LOG_COLUMNS + SIZE_COLUMNS,
        draw=LazyPlot("plots.plot_outputs", scores.tail, scores.outputs),
        notes=[_FIT_LEGEND, *describe_refits(specs)],
        log_scores=scores,
    )


def validate_estimator(
    estimator: Estimator, data: Trajectory | list[Trajectory], horizons: Iterable[int] = (1, 10)
) -> Comparison:
    """Score a fitted estimator on new data, without refitting it.

    All horizons are scored on the same rows, after each run's first 20, by

    ```text
    fit = 100 (1 - |y - yhat| / |y - mean y|)
    ```

    Args:
        estimator: A fitted estimator. An adaptive one does not learn from `data`.
        data: A run, or a list of runs.
        horizons: How many samples ahead to predict, each from 1 to 1,000.

    Returns:
        A `Comparison` whose `table` has a row per horizon and one for the free run: the fit in percent, averaged and
        per output, and that of repeating the last sample. Its `residuals` has the tests of the one-step errors.

    Raises:
        ValueError: If the estimator is not fitted, `data` does not match its model, or a horizon is too long.

    Examples:
        >>> import latentgym as lg
        >>> estimator = lg.HoKalman().fit(lg.collect("random", 1000))
        >>> result = lg.validate_estimator(estimator, lg.collect("random", 500, seed=1))
        >>> result.table.index.tolist()
        [1, 10, 'free run']
    """
    scores = score_horizons(estimator, data, horizons)
    output_fit_names = scores.table.columns.drop(["fit", "persistence_fit"])
    columns = list(_VALIDATION_COLUMNS)
    if len(output_fit_names) > 1:
        columns += [Column(name, name, ".2f") for name in output_fit_names]

    table = scores.table.assign(error="")
    outputs = {type(estimator).__name__: scores.outputs}
    runs = as_runs(data)
    log_scores = LogScores(
        table=table, per_output=table, training_count=0, tail=scores.scored, outputs=outputs, runs=runs, tail_runs=runs
    )
    return Comparison(
        title=f"{estimator!r} on {len(scores.scored):,} samples, not refitted",
        table=table,
        runs=table.reset_index(),
        columns=columns,
        draw=LazyPlot("plots.plot_outputs", scores.scored, outputs),
        notes=scores.residuals.describe(),
        log_scores=log_scores,
        residuals=scores.residuals,
    )
