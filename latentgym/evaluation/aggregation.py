"""Reduces the rows of a sweep over its seeds."""

import numpy as np
from scipy.special import stdtrit
lazy import pandas as pd


def aggregate_runs(runs: pd.DataFrame, scores: list[str], *, with_spread: list[str]) -> pd.DataFrame:
    """Return a row per estimator, and per env and length if there are several.

    Args:
        runs: The rows of a sweep.
        scores: The columns whose median over the seeds to take. One that `runs` lacks is NaN.
        with_spread: The scores that also get a column `NAME_spread`: half their range over the seeds.
    """
    keys = _get_row_keys(runs)
    groups = runs.reindex(columns=[*keys, *scores, "error"]).groupby(keys, sort=False)
    table = groups[scores].median()
    for name in with_spread:
        half_range = (groups[name].max() - groups[name].min()) / 2
        table[f"{name}_spread"] = half_range.where(groups[name].count() > 1)
    table["error"] = groups["error"].agg(_describe_failures)
    return table


def compute_paired_differences(runs: pd.DataFrame, score: str, reference: str, *, as_ratio: bool) -> pd.DataFrame:
    """Return each row's mean difference in `score` from the `reference` estimator on the same seeds.

    The columns are `paired`, and `paired_low` and `paired_high` for Student's 95% interval. With `as_ratio`, they
    describe the geometric mean of the ratios.
    """
    values = runs[score].astype(float).replace([np.inf, -np.inf], np.nan)
    if as_ratio:
        values = pd.Series(np.log(values.where(values > 0)))
    is_reference = runs["estimator"] == reference
    trial_keys = [runs[key] for key in ("env", "steps", "seed", "controller") if key in runs]
    reference_values = values.where(is_reference).groupby(trial_keys).transform("first")
    differences = (values - reference_values).where(~is_reference)

    groups = differences.groupby([runs[key] for key in _get_row_keys(runs)], sort=False)
    mean = groups.mean()
    degrees_of_freedom = groups.count().to_numpy() - 1
    margin = groups.sem() * stdtrit(degrees_of_freedom, 0.975)
    table = pd.DataFrame({"paired": mean, "paired_low": mean - margin, "paired_high": mean + margin})
    return table.apply(np.exp) if as_ratio else table


def _get_row_keys(runs: pd.DataFrame) -> list[str]:
    """Return the columns that index the aggregated table: `estimator`, and the others that vary."""
    keys = [key for key in ("env", "steps", "estimator", "controller") if key in runs]
    return [key for key in keys if key == "estimator" or runs[key].nunique() > 1]


def _describe_failures(errors: pd.Series) -> str:
    """Return the first of one row's `errors` over the seeds, with their count, or "" if there is none."""
    failures = errors[errors != ""]
    if failures.empty:
        return ""
    prefix = f"failed on {len(failures)} of {len(errors)} seeds: " if len(errors) > 1 else ""
    return f"{prefix}{failures.iloc[0]}"
