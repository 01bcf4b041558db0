"""Trains a network on its one-step errors and its multi-step errors at once.

The cost is the sum, over both kinds and over the outputs, of N ln(mean square error), plus a weight decay. One model is
then good both as a filter and in a free run.
"""

from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np

from latentgym.core.validation import Array, Mask
from latentgym.identification import Problem, minimize_cost
from latentgym.nonlinear.network import Network, differentiate_predictions, run_network
from latentgym.nonlinear.record import Record

OUTER_DECAY_RATIO = 10.0  # of the decay on W2 to that on W1
MIN_VARIANCE = 1e-12  # of an error, relative to its output's; it keeps a constant or noise-free output finite
STATE_LIMIT_RATIO = 2.0  # of a state's limit to its largest magnitude in training
MIN_FREE_RUN_ROWS = 3500
MAX_PHASES = 3
ROW_OVERHEAD = 1500  # multiplications


class _Term(NamedTuple):
    """One kind of error. The filter sees `visible` (T, m), and its errors count where `is_scored` (T, m)."""

    visible: Array
    is_scored: Mask
    weight: float = 1.0


class _Point(NamedTuple):
    network: Network
    cost: float
    errors: list[Array]  # (T, m) for each term, and 0 where not scored
    variances: list[Array]  # (m,) for each term


class _Quadratic(NamedTuple):
    network: Network
    gradient: Array
    information: Array


def flatten_weights(network: Network) -> Array:
    """Return M, W1, W2 and K as one vector."""
    return np.concatenate([part.ravel() for part in network[:4]])


def replace_weights(network: Network, weights: Array) -> Network:
    """The inverse of `flatten_weights`."""
    stops = np.cumsum([part.size for part in network[:3]])
    parts = [flat.reshape(part.shape) for flat, part in zip(np.split(weights, stops), network, strict=False)]
    return Network._make([*parts, *network[4:]])


@dataclass
class _TrainingProblem(Problem[_Point, _Quadratic]):
    record: Record
    terms: list[_Term]
    is_free: Mask  # (k,) the weights that may change
    decays: Array  # (k,)

    def __post_init__(self) -> None:
        self.count = len(self.record.y)

    def evaluate(self, network: Network) -> _Point:
        u, y, is_start = self.record
        cost = self.decays @ flatten_weights(network) ** 2
        all_errors = []
        all_variances = []
        for visible, is_scored, weight in self.terms:
            predictions = run_network(network, u, visible, is_start)[1]
            errors = np.where(is_scored, y - predictions, 0.0)
            counts = np.count_nonzero(is_scored, axis=0)
            variances = np.sum(errors**2, axis=0) / np.maximum(counts, 1) + MIN_VARIANCE
            cost += weight * counts @ np.log(variances)
            all_errors.append(errors)
            all_variances.append(variances)
        return _Point(network, float(cost), all_errors, all_variances)

    @override
    def linearize(self, point: _Point) -> _Quadratic:
        columns = np.flatnonzero(self.is_free)
        gradient = (self.decays * flatten_weights(point.network))[columns]
        information = np.diag(self.decays[columns])
        for term, errors, variances in zip(self.terms, point.errors, point.variances, strict=True):
            weights = term.is_scored * np.sqrt(term.weight / variances)
            jacobian = differentiate_predictions(
                point.network, self.record.u, term.visible, self.record.is_start, weights, columns
            ).reshape(-1, len(columns))
            gradient -= (weights * errors).ravel() @ jacobian
            information += jacobian.T @ jacobian
        return _Quadratic(point.network, gradient, information)

    @override
    def try_step(self, quadratic: _Quadratic, step: Array) -> _Point:
        weights = flatten_weights(quadratic.network)
        weights[self.is_free] += step
        return self.evaluate(replace_weights(quadratic.network, weights))


def train_network(
    network: Network,
    record: Record,
    is_free: Mask,
    *,
    horizon: int,
    decay: float,
    iterations: int,
    measured_rows: int | None = None,
) -> Network:
    """Return `network` after some Levenberg-Marquardt steps, with its limits set for `record`.

    Args:
        network: the start.
        record: the training samples.
        is_free: (k,) the entries of `flatten_weights` that may change.
        horizon: the length of the free runs in the cost.
        decay: the precision of the Gaussian prior on W1.
        iterations: the most steps.
        measured_rows: the leading rows that have real noise, if not all do. Only their one-step errors count.
    """
    sizes = [part.size for part in network[:4]]
    decays = np.repeat([0.0, decay, OUTER_DECAY_RATIO * decay, 0.0], sizes)
    problem = _TrainingProblem(record, _list_terms(record, horizon, measured_rows or len(record.y)), is_free, decays)
    result = minimize_cost(problem, problem.evaluate(network), max_iterations=iterations)[0]
    return set_limits(result.network, record)


def set_limits(network: Network, record: Record) -> Network:
    """Return `network` with the limits and ranges that `record` shows."""
    states = run_network(network, *record)[0]
    ranges = np.nanmax(np.abs(np.hstack([record.u, record.y])), axis=0, initial=1.0)
    return network._replace(state_limits=STATE_LIMIT_RATIO * np.abs(states).max(axis=0), signal_ranges=ranges)


def _list_terms(record: Record, horizon: int, measured_rows: int) -> list[_Term]:
    """Return the one-step errors, and those of free runs that each follow a few measured rows."""
    ages = record.ages[:, None]
    warm_up_rows = record.warm_up_rows
    is_scored = (ages >= warm_up_rows) & ~np.isnan(record.y)
    period = horizon + warm_up_rows
    phase_count = _count_phases(len(ages))
    is_measured = np.arange(len(ages))[:, None] < measured_rows
    one_step_weight = phase_count * len(ages) / measured_rows  # as much as all free runs together
    terms = [_Term(record.y, is_scored & is_measured, one_step_weight)]
    for phase in range(phase_count):
        is_hidden = ((ages + phase * period // phase_count) % period >= warm_up_rows) & (ages >= warm_up_rows)
        terms.append(_Term(np.where(is_hidden, np.nan, record.y), is_scored & is_hidden))
    return terms


def _count_phases(row_count: int) -> int:
    """A short record has few free runs, so it is cut into them at several offsets."""
    return int(np.clip(MIN_FREE_RUN_ROWS // row_count, 1, MAX_PHASES))


def estimate_step_work(network: Network, row_count: int) -> float:
    """Return the multiplications that one step of `train_network` is worth."""
    n, m = network.K.shape
    weight_count = len(flatten_weights(network))
    row_work = ROW_OVERHEAD + weight_count * (n * (n + m) + m * weight_count / 16)
    return float((1 + _count_phases(row_count)) * row_count * row_work + weight_count**3)
