"""A network's errors on held-out rows, at several horizons."""

import numpy as np

from latentgym.core.validation import Array, Mask
from latentgym.nonlinear.network import Network, run_ahead, run_network
from latentgym.nonlinear.record import Record
from latentgym.nonlinear.starts import convert_linear_model
from latentgym.statespace.model import InnovationModel

HORIZONS = (1, 5, 25, 100)
MAX_ORIGINS = 200
MIN_ERROR = 1e-6  # in standard deviations of the output
MAX_ERROR = 1.0  # likewise; a forecast that is worse than the mean is merely useless


def compute_errors(network: Network, record: Record, is_held_out: Mask) -> Array:
    """Return the RMS error (4,) on the rows `is_held_out` (T,), as a geometric mean over the outputs.

    Entry i covers the predictions that are more than `HORIZONS[i - 1]` and at most `HORIZONS[i]` samples ahead. It is
    NaN if no run is that long.
    """
    return _average_bands(*_list_errors(network, record, is_held_out, *run_network(network, *record)))


def compute_linear_errors(model: InnovationModel, record: Record, is_held_out: Mask) -> Array:
    """Return `compute_errors` of a linear model. Its exact filter finds each run's state sooner than its steady one."""
    runs = record.list_runs()
    states = np.vstack([model.estimate(run) for run in runs])
    predictions = np.vstack([model.predict(run) for run in runs])
    network = convert_linear_model(model, np.zeros(record.width), np.ones(record.width))
    return _average_bands(*_list_errors(network, record, is_held_out, states, predictions))


def _average_bands(one_step: Array, ahead: Array) -> Array:
    bands = [one_step, *np.split(ahead, HORIZONS, axis=1)[1:-1]]
    return np.array([_average_errors(band.reshape(-1, one_step.shape[1])) for band in bands])


def compute_error_profile(network: Network, record: Record) -> tuple[Array, Array]:
    """Return the covariance (m, m) of the one-step errors on all rows, and the RMS errors (100, m) by horizon."""
    one_step, ahead = _list_errors(network, record, np.ones(len(record.y), dtype=bool), *run_network(network, *record))
    known = np.nan_to_num(one_step)
    root_counts = np.sqrt(np.count_nonzero(~np.isnan(one_step), axis=0).clip(1))
    mean_squares = np.nansum(ahead**2, axis=0) / np.count_nonzero(~np.isnan(ahead), axis=0).clip(1)
    return known.T @ known / np.outer(root_counts, root_counts), np.sqrt(np.maximum.accumulate(mean_squares))


def _list_errors(
    network: Network, record: Record, is_held_out: Mask, states: Array, predictions: Array
) -> tuple[Array, Array]:
    """Return the one-step errors (rows, m), and those of some free runs (runs, 100, m); NaN where there is none."""
    rows = np.flatnonzero(is_held_out & (record.ages >= record.warm_up_rows))
    origins = rows[:: 1 + len(rows) // MAX_ORIGINS]
    no_noise = np.full((len(origins), HORIZONS[-1], record.y.shape[1]), np.nan)
    forecasts = run_ahead(network, states[origins], record.u, origins, no_noise)

    targets = np.minimum(origins[:, None] + np.arange(HORIZONS[-1]), len(record.y) - 1)
    run_indices = np.cumsum(record.is_start)
    is_valid = (run_indices[targets] == run_indices[origins, None]) & is_held_out[targets]
    return record.y[rows] - predictions[rows], np.where(is_valid[:, :, None], record.y[targets] - forecasts, np.nan)


def _average_errors(errors: Array) -> float:
    counts = np.count_nonzero(~np.isnan(errors), axis=0)
    if not counts.any():
        return np.nan
    with np.errstate(over="ignore"):
        mean_squares = np.nansum(errors**2, axis=0)[counts > 0] / counts[counts > 0]
    return float(np.exp(np.log(np.sqrt(mean_squares).clip(MIN_ERROR, MAX_ERROR)).mean()))


def compute_score(errors: Array) -> float:
    """Return the geometric mean of the result of `compute_errors`."""
    return float(np.exp(np.nanmean(np.log(errors))))
