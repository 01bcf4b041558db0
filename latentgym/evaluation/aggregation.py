"""Reduces the rows of a sweep over its seeds."""

import numpy as np
from scipy.special import stdtrit
lazy import pandas as pd


def _get_row_keys(runs: pd.DataFrame) -> list[str]:
    return [
        key
        for key in ("env", "steps", "estimator", "controller")
        if key == "estimator" or (key in runs and runs[key].nunique() > 1)
    ]


def compute_paired_differences(runs: pd.DataFrame, score: str, reference: str, as_ratio: bool) -> pd.DataFrame:
    """Return `paired`, `paired_low` and `paired_high`: each row's mean difference from the `reference` estimator
    on the same seeds, with Student's 95% interval. With `as_ratio`, it is the geometric mean of the ratios."""
    values = runs[score].astype(float).replace([np.inf, -np.inf], np.nan)
    values = pd.Series(np.log(values.where(values > 0))) if as_ratio else values
    trials = [runs[key] for key in ("env", "steps", "seed", "controller") if key in runs]
    differences = values - values.where(runs["estimator"] == reference).groupby(trials).transform("first")
    groups = differences.where(runs["estimator"] != reference).groupby(
        [runs[key] for key in _get_row_keys(runs)], sort=False
    )
    margin = groups.sem() * stdtrit(groups.count().to_numpy() - 1, 0.975)
    table = pd.DataFrame(
        {"paired": groups.mean(), "paired_low": groups.mean() - margin, "paired_high": groups.mean() + margin}
    )
    return table.apply(np.exp) if as_ratio else table


def aggregate_runs(runs: pd.DataFrame, scores: list[str], with_spread: list[str]) -> pd.DataFrame:
    """Medians over seeds, half the range as the spread, and the first failure's reason."""
    keys = _get_row_keys(runs)
    groups = runs.reindex(columns=[*keys, *scores, "error"]).groupby(keys, sort=False)
    table = groups[scores].median()
    for name in dict.fromkeys(with_spread):
        table[f"{name}_spread"] = ((groups[name].max() - groups[name].min()) / 2).where(groups[name].count() > 1)

    def describe_failures(errors: pd.Series) -> str:
        failed = errors[errors != ""]
        share = f"failed on {len(failed)} of {len(errors)} seeds: " if len(errors) > 1 else ""
        return share + failed.iloc[0] if len(failed) else ""

    table["error"] = groups["error"].agg(describe_failures)
    return table
