"""The default fit's held-out error on measured records, relative to that of a least-squares ARX model.

    python benchmarks/measured.py DIRECTORY [record ...]

DIRECTORY/records holds an .npz file per record, with `u_train`, `y_train`, `u_test`, `y_test`, `is_continued` (the
test run follows the training run) and `is_closed_loop`. DIRECTORY/mirror may hold the fine steering mirror's arrays.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import fftconvolve

import latentgym as lg

HORIZONS = (1, 5, 25, 100)
BASELINE_ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 22, 30)
MAX_ERROR = 3.0  # standard deviations of the output, which a diverging forecast counts as
UNSCORED_ROWS = 150  # of a test run that does not follow the training run


def load_record(path):
    """Return the training run, the run to predict, its first scored row, and whether the loop was closed."""
    arrays = np.load(path)
    train, test = (lg.Trajectory(arrays[f"u_{part}"], arrays[f"y_{part}"]) for part in ("train", "test"))
    if not arrays["is_continued"]:
        return train, test, UNSCORED_ROWS, bool(arrays["is_closed_loop"])
    whole = lg.Trajectory(np.vstack([train.u, test.u]), np.vstack([train.y, test.y]))
    return train, whole, len(train), bool(arrays["is_closed_loop"])


def stack_regressors(run, train, order, first_input_lag):
    """Return (T, k): `order` past outputs, newest first, then as many inputs and 1. A run begins at rest."""
    times = np.arange(len(run))
    y = run.y - train.y.mean(axis=0)
    u = (run.u - train.u.mean(axis=0)) / train.u.std(axis=0)
    outputs = [y[np.maximum(times - lag, 0)] for lag in range(1, order + 1)]
    inputs = [u[np.maximum(times - lag, 0)] for lag in range(first_input_lag, first_input_lag + order)]
    return np.column_stack([*outputs, *inputs, np.ones(len(run))])


def fit_baseline(train, first_input_lag):
    """Return the order with the best AICc, and its weights (k, m)."""
    m = train.y.shape[1]
    max_order = int(np.clip(len(train) // (5 * (train.u.shape[1] + m)), 1, max(BASELINE_ORDERS)))
    targets = (train.y - train.y.mean(axis=0))[max_order:]
    fits = {}
    for order in np.unique(np.minimum(BASELINE_ORDERS, max_order)):
        regressors = stack_regressors(train, train, order, first_input_lag)[max_order:]
        weights = np.linalg.lstsq(regressors, targets)[0]
        errors = targets - regressors @ weights
        count, width = regressors.shape
        penalty = 2 * m * width * count / max(count - width - m - 1, 1)
        fits[count * np.linalg.slogdet(errors.T @ errors).logabsdet + penalty] = order, weights
    return fits[min(fits)]


def compute_baseline_errors(train, run, is_closed_loop):
    """Return the baseline's errors (T, m) at each horizon: its one-step errors, through its own noise model."""
    first_input_lag = int(is_closed_loop)  # under feedback, u[t] would reveal y[t]
    order, weights = fit_baseline(train, first_input_lag)
    m = run.y.shape[1]
    one_step = run.y - train.y.mean(axis=0) - stack_regressors(run, train, order, first_input_lag) @ weights
    response = np.zeros((order + max(HORIZONS), m, m))  # [lag, source, output], after `order` zeros
    response[order] = np.eye(m)
    for index in range(order + 1, len(response)):
        response[index] = np.hstack(response[index - order : index][::-1]) @ weights[: order * m]
    return [
        fftconvolve(one_step[:, :, None], response[order : order + horizon], axes=0).sum(axis=1)[: len(run)]
        for horizon in HORIZONS
    ]


def compute_rms(errors, run, first_row):
    """Return the RMS error, as a geometric mean over the outputs."""
    rms = np.fmin(np.sqrt(np.mean(errors[first_row:] ** 2, axis=0)), MAX_ERROR * run.y.std(axis=0))
    return np.exp(np.log(rms).mean())


def fit_timed(data):
    """Return the default fit, and a row that describes it."""
    start = time.perf_counter()
    estimator = lg.LearnedKalman().fit(data)
    seconds = time.perf_counter() - start
    order = estimator.model_.core.order
    return estimator, {"method": estimator.diagnostics_.method, "order": order, "seconds": seconds}


def score_record(path):
    """Return a row with the ratio of the errors at each horizon."""
    train, run, first_row, is_closed_loop = load_record(path)
    estimator, row = fit_timed(train)
    with np.errstate(all="ignore"):
        for horizon, baseline in zip(HORIZONS, compute_baseline_errors(train, run, is_closed_loop), strict=True):
            errors = run.y - estimator.model_.predict(run, horizon)
            row[horizon] = compute_rms(errors, run, first_row) / compute_rms(baseline, run, first_row)
    return row


def score_mirror(directory):
    """Return the RMSE in µm of the second period of each test realisation, simulated from the start of the first."""

    def load_runs(part):
        u, y = (np.load(directory / f"{name}_300mV_{part}.npy").transpose(2, 3, 0, 1) for name in "uy")
        return [lg.Trajectory(np.vstack(inputs), np.vstack(outputs)) for inputs, outputs in zip(u, y, strict=True)]

    estimator, row = fit_timed(load_runs("train"))
    errors = [(estimator.simulate(run.u) - run.y)[len(run) // 2 :] for run in load_runs("test")]
    return row | {"RMSE (µm)": float(1e6 * np.sqrt(np.mean(np.square(errors), axis=1)).mean())}


if __name__ == "__main__":
    directory, names = Path(sys.argv[1]), sys.argv[2:]
    paths = [path for path in sorted((directory / "records").glob("*.npz")) if path.stem in names or not names]
    if paths:
        table = pd.DataFrame({path.stem: score_record(path) for path in paths}).T.infer_objects()
        log_ratios = np.log(table[list(HORIZONS)])
        print(table.to_string(float_format="{:.2f}".format))
        print("Geometric mean by horizon:", np.exp(log_ratios.mean()).round(2).to_dict())
        print(f"Over all horizons: {np.exp(log_ratios.mean(axis=None)):.3f}. Worst at one step: {table[1].max():.2f}.")
    if (directory / "mirror").is_dir() and (not names or "mirror" in names):
        print("Steering mirror:", score_mirror(directory / "mirror"))
