"""The titles, notes and columns that several comparisons share."""

lazy import pandas as pd

from latentgym.evaluation.aggregation import compute_paired_differences
from latentgym.evaluation.specs import EstimatorSpec
from latentgym.reporting.results import Column

MAX_NAMED_ENVS = 3  # in a title
SIZE_SCORES = ["state_size", "fit_seconds"]
SIZE_COLUMNS = [Column("state_size", "states", "g"), Column("fit_seconds", "fit (s)", ".3f")]


def drop_traces(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of a sweep without the `traces` column, which only the plots use."""
    return runs.drop(columns="traces", errors="ignore")


def add_paired_column(
    table: pd.DataFrame, runs: pd.DataFrame, specs: list[EstimatorSpec], score: str
) -> tuple[pd.DataFrame, list[Column]]:
    """Compare each row's `score` with the first learned estimator's, seed by seed.

    Returns:
        The extended table, and the column to show. With one seed or no learned estimator, nothing is added.
    """
    reference = next((spec.label for spec in specs if spec.is_learned), None)
    if reference is None or score not in runs or runs["seed"].nunique() < 2:
        return table, []
    as_ratio = score in ("excess_error", "cost")
    differences = compute_paired_differences(runs, score, reference, as_ratio=as_ratio)
    operator = "/" if as_ratio else "-"
    style = ".4g" if score == "cost" else ".3g"
    return table.join(differences), [Column("paired", f"{score} {operator} {reference}'s [95%]", style)]


def make_title(runs: pd.DataFrame, *, prefix: str = "", episodes: int | None = None) -> str:
    """Return a title that names the envs, the amount of training data after `prefix`, and the number of seeds."""
    env_names = runs["env"].unique()
    subject = ", ".join(env_names) if len(env_names) <= MAX_NAMED_ENVS else f"{len(env_names)} envs"
    lengths = ", ".join(f"{steps:,}" for steps in runs["steps"].unique())
    training = f"{episodes:,} episodes" if episodes else f"{lengths} training steps"
    seed_count = runs["seed"].nunique()
    spread = f"median ± half range of {seed_count} seeds" if seed_count > 1 else "one seed"
    return f"{subject}: {prefix}{training}; {spread}"


def describe_feedback(runs: pd.DataFrame, *, reason: str = "") -> list[str]:
    """Return a note that names the envs whose data were collected under feedback, if there are any."""
    env_names = runs.loc[runs["feedback"], "env"].unique()
    return [f"Collected under feedback{reason}: {', '.join(env_names)}."] if len(env_names) else []


def describe_refits(specs: list[EstimatorSpec]) -> list[str]:
    """Return a note that names the estimators that were already fitted, if there are any."""
    labels = ", ".join(spec.label for spec in specs if spec.is_fitted)
    if not labels:
        return []
    return [f"Already fitted, so a copy was refitted: {labels}. lg.validate_estimator scores a fit as it is."]
