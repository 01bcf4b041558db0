"""Fits on measured records: fit the first two thirds, run over the whole record, score the last third.

    python benchmarks/measured.py DIRECTORY [record ...]

DIRECTORY holds the records and an index.json that gives each one's `file`, `inputs`, `outputs`,
`best_peer_prediction_fit` and `best_peer_simulation_fit`. A subdirectory `mirror` may hold the fine steering
mirror's arrays at 300 mV.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import latentgym as lg
from latentgym.statespace.holdout import HoldoutSplit, simulate_run


def fit_timed(data):
    start = time.perf_counter()
    estimator = lg.LearnedKalman().fit(data)
    model, seconds = estimator.model_, time.perf_counter() - start
    return estimator, {"class": estimator.diagnostics_.model_class, "order": model.core.order, "seconds": seconds}


def read_record(directory, record):
    return lg.read(directory / record["file"], record["inputs"], record["outputs"], time=False)


def compute_forecast_coverage(estimator, run, first, steps=30):
    """The percentage of held-out outputs within the 95% band, `steps` ahead of 30 evenly spaced origins."""
    covered = []
    for origin in np.linspace(first, len(run) - steps, 30).astype(int):
        mean, std = estimator.forecast(run[:origin], run.u[origin : origin + steps])
        covered.append(np.abs(mean[-1] - run.y[origin + steps - 1]) <= 1.96 * std[-1])
    return 100 * np.mean(covered)


def score_record(directory, record):
    split = HoldoutSplit(read_record(directory, record), 1 / 3)
    estimator, row = fit_timed(split.head)
    model = estimator.model_
    return row | {
        "forecast covered": compute_forecast_coverage(estimator, *split.scored_runs[0]),
        "prediction": split.compute_fit(model.predict),
        "peer prediction": record["best_peer_prediction_fit"],
        "simulation": split.compute_fit(partial(simulate_run, model)),
        "peer simulation": record["best_peer_simulation_fit"],
    }


def score_mirror(directory):
    """The RMSE in µm of the second period of each test realisation, simulated from the start of the first."""

    def load_runs(part):
        u, y = (np.load(directory / f"{name}_300mV_{part}.npy").transpose(2, 3, 0, 1) for name in "uy")
        return [lg.Trajectory(np.vstack(inputs), np.vstack(outputs)) for inputs, outputs in zip(u, y, strict=True)]

    estimator, row = fit_timed(load_runs("train"))
    errors = [(estimator.simulate(run.u) - run.y)[len(run) // 2 :] for run in load_runs("test")]
    return row | {"RMSE (µm)": 1e6 * np.sqrt(np.mean(np.square(errors), axis=1)).mean()}


if __name__ == "__main__":
    directory, names = Path(sys.argv[1]), sys.argv[2:]
    records = json.loads((directory / "index.json").read_text())
    rows = {name: score_record(directory, record) for name, record in records.items() if name in (names or records)}
    print(pd.DataFrame.from_dict(rows, orient="index").to_string(float_format="{:.2f}".format))
    if (directory / "mirror").is_dir() and (not names or "mirror" in names):
        print("Steering mirror:", score_mirror(directory / "mirror"))
