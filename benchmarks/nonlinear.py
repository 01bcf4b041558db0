"""`NonlinearKalman()` on measured records: beside the published figures, the linear filter, and a GRU.

    python benchmarks/nonlinear.py DIRECTORY [--seeds 5] [--first-seed 0] [published] [records] [gru]

DIRECTORY is as for measured.py, and also holds cascaded_tanks.csv.
"""

import argparse
import logging
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import joblib
import numpy as np
import pandas as pd

import latentgym as lg
from latentgym.nonlinear import search

HORIZONS = (1, 5, 25, 100)
WARM_UP_ROWS = 150  # of a test run that does not continue the training run
GRU_ITERATIONS = 10_000


def load_published(directory, name):
    """Return the training runs, the test runs by name, and the rows that give each test's initial state."""
    if name == "cascaded tanks":
        table = pd.read_csv(directory / "cascaded_tanks.csv")
        runs = [lg.Trajectory(table[f"u{part}"].to_numpy(), table[f"y{part}"].to_numpy()) for part in ("Est", "Val")]
        return runs[:1], {name: runs[1]}, 50
    stems = ["ced_low", "ced_high"] if name == "coupled drives" else [name]
    training_runs = []
    tests = {}
    for stem in stems:
        record = np.load(directory / "records" / f"{stem}.npz")
        training_runs.append(lg.Trajectory(record["u_train"], record["y_train"]))
        for part in ("test", "arrow"):
            if f"y_{part}" in record:
                tests[f"{stem}, {part}"] = lg.Trajectory(record[f"u_{part}"], record[f"y_{part}"])
    return training_runs, tests, 10 if name == "coupled drives" else 50


def fit_timed(estimator, runs):
    logging.getLogger("latentgym").setLevel(logging.ERROR)
    start = time.process_time()
    return estimator.fit(runs), time.process_time() - start


def score_published(directory, name, seed):
    """Return a row for each test run, with the RMS error of the free run."""
    training_runs, tests, window = load_published(directory, name)
    estimator, seconds = fit_timed(lg.NonlinearKalman(seed=seed), training_runs)
    errors = {key: (estimator.simulate(run.u, run.y[:window]) - run.y)[window:] for key, run in tests.items()}
    return [{"test": key, "RMSE": np.sqrt(np.mean(each**2)), "seconds": seconds} for key, each in errors.items()]


def score_record(path, seed):
    """Return the held-out errors over the linear filter's, and the share of a 25-step forecast within its 95% band."""
    record = np.load(path)
    train = lg.Trajectory(record["u_train"], record["y_train"])
    run = lg.Trajectory(record["u_test"], record["y_test"])
    first = WARM_UP_ROWS
    if record["is_continued"]:
        run = lg.Trajectory(np.vstack([train.u, run.u]), np.vstack([train.y, run.y]))
        first = len(train)
    estimator, seconds = fit_timed(lg.NonlinearKalman(seed=seed), train)
    row = {"record": path.stem, "nonlinear": estimator.is_nonlinear, "seconds": seconds}
    models = estimator.model_, lg.LearnedKalman().fit(train).model_
    for horizon in HORIZONS:
        squares = [np.mean((run.y - model.predict(run, horizon))[first:] ** 2, axis=0) for model in models]
        row[horizon] = np.exp(np.log(squares[0] / squares[1]).mean() / 2)
    covered = []
    for origin in np.linspace(first, len(run) - 25, 20).astype(int):
        mean, std = estimator.forecast(run[:origin], run.u[origin : origin + 25])
        covered.append(np.mean(np.abs(run.y[origin : origin + 25] - mean) < 1.96 * std))
    return row | {"covered": np.mean(covered)}


def race_gru(directory, name):
    """Return the one-step test error and the time of a GRU, of the default fit, and of its first candidate alone."""
    training_runs, tests, window = load_published(directory, name)
    run = next(iter(tests.values()))
    estimators = {
        "GRU": lg.make_estimator("gru", iterations=GRU_ITERATIONS),
        "NonlinearKalman": lg.NonlinearKalman(),
        "its first candidate": lg.NonlinearKalman(),
    }
    rows = []
    for label, estimator in estimators.items():
        is_cut_short = label == "its first candidate"
        with mock.patch.multiple(search, MAX_CANDIDATES=1, FINAL_WORK=0) if is_cut_short else nullcontext():
            estimator, seconds = fit_timed(estimator, training_runs)
        error = np.sqrt(np.mean((run.y - estimator.predict(run))[window:] ** 2))
        rows.append({"record": name, "estimator": label, "one-step RMSE": error, "seconds": seconds})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("trials", nargs="*", default=["published", "records", "gru"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    directory = options.directory
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    parallel = joblib.Parallel(2)
    if "published" in options.trials:
        names = ("silverbox", "exchanger", "cascaded tanks", "coupled drives")
        rows = parallel(joblib.delayed(score_published)(directory, name, seed) for name in names for seed in seeds)
        groups = pd.DataFrame(sum(rows, [])).groupby("test", sort=False)
        print(groups.agg(["median", "max"]).to_string(float_format="{:.3g}".format), flush=True)
    if "records" in options.trials:
        paths = sorted((directory / "records").glob("*.npz"))
        rows = parallel(joblib.delayed(score_record)(path, options.first_seed) for path in paths)
        print(pd.DataFrame(rows).to_string(index=False, float_format="{:.2f}".format), flush=True)
    if "gru" in options.trials:
        rows = parallel(joblib.delayed(race_gru)(directory, name) for name in ("silverbox", "exchanger"))
        print(pd.DataFrame(sum(rows, [])).to_string(index=False, float_format="{:.3g}".format))
