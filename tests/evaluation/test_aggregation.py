import pandas as pd
import pytest
from scipy.stats import gmean, ttest_rel

from latentgym.evaluation.aggregation import aggregate_runs, compute_paired_differences

FIRST = [1.0, 2.0, 4.0]
SECOND = [2.0, 5.0, 6.0]
RUNS = pd.DataFrame({"estimator": list("aaabbb"), "seed": [0, 1, 2] * 2, "score": FIRST + SECOND, "error": ""})


def test_the_paired_interval_equals_that_of_the_paired_t_test():
    row = compute_paired_differences(RUNS, "score", "a", as_ratio=False).loc["b"]
    assert row.tolist() == pytest.approx([2.0, *ttest_rel(SECOND, FIRST).confidence_interval()])


def test_the_paired_ratio_is_the_geometric_mean():
    row = compute_paired_differences(RUNS, "score", "a", as_ratio=True).loc["b"]
    assert row["paired"] == pytest.approx(gmean(SECOND) / gmean(FIRST))


def test_a_row_has_the_median_the_half_range_and_the_first_error():
    runs = RUNS.assign(error=["", "first", "second", "", "", ""])
    table = aggregate_runs(runs, ["score"], with_spread=["score"])
    assert table.to_numpy().tolist() == [[2.0, 1.5, "failed on 2 of 3 seeds: first"], [5.0, 2.0, ""]]
