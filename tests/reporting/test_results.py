import json

import numpy as np
import pandas as pd
import pytest

from latentgym.reporting.results import Column, Comparison, LazyPlot


@pytest.fixture
def comparison():
    columns = {"fit": [1.5, 2.0, np.nan], "fit_spread": 0.25, "fit_low": [np.nan, 1.0, np.nan], "fit_high": 3.0}
    table = pd.DataFrame(columns | {"error": ["", "", "diverged"]}, index=pd.Index(list("abc"), name="estimator"))
    runs = pd.DataFrame({"env": ["random"], "seed": 0, "estimator": "c"})
    draw = LazyPlot("sweep_plots.plot_regret", runs)
    return Comparison("Title", table, runs, [Column("fit", "fit %", ".2f")], draw, ["A note."])


def test_the_text_table_shows_spreads_intervals_and_failures(comparison):
    assert repr(comparison).splitlines() == [
        "Title",
        "estimator              fit %",
        "----------------------------",
        "a                 1.50 ±0.25",
        "b          2.00 [1.00, 3.00]",
        "c                     failed",
        "c: diverged",
        "A note.",
    ]


def test_a_missing_score_is_null_in_json(comparison):
    assert [row["fit"] for row in json.loads(comparison.to_json())["table"]] == [1.5, 2.0, None]


def test_plotting_without_traces_raises(comparison):
    with pytest.raises(ValueError, match="nothing to plot"):
        comparison.plot()
