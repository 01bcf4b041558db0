import numpy as np

from latentgym.estimators.summary import format_candidates
from latentgym.identification import HORIZONS, CandidateSummary


def test_candidates_show_instability_and_missing_errors():
    horizon_count = len(HORIZONS)
    unstable = CandidateSummary("arx", 3, False, 7, -10.0, (0.12345,) * horizon_count, "chosen")
    failed = CandidateSummary("box-jenkins", 0, True, 0, np.nan, (np.nan,) * horizon_count, "failed")
    assert format_candidates([unstable, failed])[1:] == [
        ["arx, order 3, unstable", *["0.123"] * horizon_count, "chosen"],
        ["box-jenkins", *["-"] * horizon_count, "failed"],
    ]
