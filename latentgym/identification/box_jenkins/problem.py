"""The least-squares problem of one output's plant, under a fixed noise model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import log, log1p
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from latentgym.core.validation import Array, Indices
from latentgym.identification.box_jenkins import filters
from latentgym.identification.box_jenkins.noise import MIN_VARIANCE, NoiseModel
from latentgym.identification.box_jenkins.paths import Path
from latentgym.identification.data.dataset import fill_ranges

PARAMETER_PENALTY = 1.5  # times ln N; BIC's is 1, but each pole and delay is also the best of a search
MAX_TERM_SIZE = 10.0  # the prior deviation of each term of a numerator, relative to that of the output
RIDGE = 1e-12  # relative to each regressor's energy

type Plant = Mapping[int, Path]  # by input; one without an effect has no entry


class Record(NamedTuple):
    """One output and all inputs.

    Attributes:
        u: (p, T) without gaps, measured from the level at which the plant's states are zero.
        y: (T,), NaN where missing.
        bounds: the first row of each run, and then T.
        has_constant: False if the operating point is fixed, and `y` is measured from it.
        max_delay: the longest dead time, in samples.
    """

    u: Array
    y: Array
    bounds: Indices
    has_constant: bool
    max_delay: int


class Nuisance(NamedTuple):
    """What is fitted with the plant, but is no part of it.

    Attributes:
        has_initial_state: False if the plant starts at rest, under the first input.
        has_trend: whether a ramp is a regressor.
        shift_rows: the rows at which the output's level changes.
        skipped_count: the rows at the start of each run that depend on inputs from before it.
    """

    has_initial_state: bool = True
    has_trend: bool = True
    shift_rows: tuple[int, ...] = ()
    skipped_count: int = 0


class Solution(NamedTuple):
    """The best numerators for a plant's poles and delays.

    Attributes:
        plant: its paths.
        numerators: by input, lowest power first.
        score: the penalised -2 log-likelihood; lower is better.
        residuals: (rows,) whitened.
        filtered: by input, its signal through s^k / F(s), in all rows.
        regressors: (k, rows) whitened, and without their part in the free responses.
        weights: (k,) of the regressors: the numerators, and then the problem's `fixed` rows.
        responses: (r, rows) the orthonormal free responses.
        stops: (runs, r) where those have decayed.
    """

    plant: Plant
    numerators: dict[int, Array]
    score: float
    residuals: Array
    filtered: dict[int, Array]
    regressors: Array
    weights: Array
    responses: Array
    stops: Indices


@dataclass(frozen=True, eq=False)
class PlantProblem:
    """Whitened output = whitened plant response + `fixed` regressors + free responses in each run + white noise.

    Attributes:
        record: the signals.
        noise: the whitening filter, which runs over the used rows.
        nuisance: the further regressors.
        rows: those that are used.
        bounds: the first of `rows` in each run, and then their number.
        is_prewhitened: whether `inputs` are whitened. Without gaps the filters commute, so that is done only once.
        inputs: (p, T).
        target: (rows,).
        fixed: (k, rows) the regressors that do not depend on the plant.
        fixed_responses: (r, rows) likewise for the free responses.
        parameter_penalty: the score that a parameter must gain, in place of the default.
    """

    record: Record
    noise: NoiseModel
    nuisance: Nuisance
    rows: Indices
    bounds: Indices
    is_prewhitened: bool
    inputs: Array
    target: Array
    fixed: Array
    fixed_responses: Array
    parameter_penalty: float | None = None

    @property
    def count(self) -> int:
        """The number of used rows."""
        return len(self.rows)

    @cached_property
    def first_rows(self) -> Indices:
        """The row of each run at which its free responses begin."""
        return np.minimum(self.record.bounds[:-1] + self.nuisance.skipped_count, self.record.bounds[1:])

    def take_rows(self, signals: Array) -> Array:
        """Return the used rows of `signals` (k, T), which derive from `inputs`, whitened."""
        is_contiguous = self.rows[-1] - self.rows[0] + 1 == self.count
        used = signals[:, self.rows[0] : self.rows[-1] + 1] if is_contiguous else signals.take(self.rows, axis=1)
        return used if self.is_prewhitened else self.noise.whiten(used, self.bounds)

    def compute_free_responses(self, path: Path) -> Array:
        """Return the responses (poles, T) to the path's unknown initial state; none if it starts at rest."""
        if not self.nuisance.has_initial_state:
            return np.zeros((0, len(self.record.y)))
        return filters.compute_free_responses(path.coefficients, self.first_rows, len(self.record.y))

    def compute_penalty(self, plant: Plant) -> float:
        """Return the description length of the parameters, in units of -2 log-likelihood."""
        count = sum(path.parameter_count + log1p(path.delay * path.has_free_delay) / 3 for path in plant.values())
        return (self.parameter_penalty or PARAMETER_PENALTY * log(self.count)) * count

    def solve(self, plant: Plant) -> Solution:
        """Return the least-squares solution for the poles and delays of `plant`."""
        filtered = {
            channel: filter_path(self.inputs[channel], self.record.bounds, path) for channel, path in plant.items()
        }
        rows = np.concatenate([*map(self.take_rows, filtered.values()), self.fixed, self.target[None]])
        free = [self.take_rows(self.compute_free_responses(path)) for path in plant.values()]
        responses = np.concatenate([self.fixed_responses, *free])
        stops = np.empty((len(self.bounds) - 1, len(responses)), dtype=np.int64)
        ridge = RIDGE * np.vecdot(rows, rows)[:-1] + 1e-200
        # Between sparse measurements, a fast regressor could otherwise take any weight unseen.
        powers = [np.vecdot(signals, signals) / signals.shape[1] for signals in filtered.values()]
        ridge += self.noise.variance / MAX_TERM_SIZE**2 * np.concatenate([*powers, np.zeros(len(self.fixed))])
        filters.orthonormalize_responses(responses, self.bounds, stops)
        filters.remove_responses(responses, self.bounds, stops, rows)

        regressors = rows[:-1]
        gram = regressors @ rows.T
        weights = lapack.dposv(gram[:, :-1] + np.diag(ridge), gram[:, -1])[1] if len(gram) else np.zeros(0)
        residuals = rows[-1] - weights @ regressors
        cost = self.count * log(residuals @ residuals / self.count + MIN_VARIANCE)
        score = cost + self.compute_penalty(plant) if np.isfinite(cost) else np.inf
        numerators, start = {}, 0
        for channel, signals in filtered.items():
            numerators[channel] = weights[start : start + len(signals)]
            start += len(signals)
        return Solution(plant, numerators, score, residuals, filtered, regressors, weights, responses, stops)

    def differentiate(self, solution: Solution) -> Array:
        """Return the derivatives of the fitted output: by each path's log coefficients and delay, then by the weights.

        The rows are whitened, and have no part in the free responses. That for a delay that is not free is zero.
        """
        bounds = self.record.bounds
        derivatives = []
        for channel, path in solution.plant.items():
            coefficients, numerator = path.coefficients, solution.numerators[channel]
            rows = filters.filter_signal(numerator @ solution.filtered[channel], bounds, coefficients)
            rows[:-1] *= -coefficients[:, None]
            rows[-1] = 0.0
            if path.has_free_delay:
                slopes = filters.differentiate_by_delay(
                    self.inputs[channel], bounds, coefficients, path.delay - path.lead
                )
                rows[-1] = numerator @ slopes[: len(numerator)]
            derivatives.append(self.take_rows(rows))
        jacobian = np.concatenate([*derivatives, solution.regressors])
        filters.remove_responses(
            solution.responses, self.bounds, solution.stops, jacobian[: sum(map(len, derivatives))]
        )
        return jacobian

    def isolate_path(self, solution: Solution, channel: int) -> PlantProblem:
        """Return the problem of one input's path, in which the other paths may change only in gain and in state."""
        others = [other for other in solution.plant if other != channel]
        outputs = [self.take_rows(solution.numerators[other][None] @ solution.filtered[other]) for other in others]
        free = [self.take_rows(self.compute_free_responses(solution.plant[other])) for other in others]
        kept_count = len(self.fixed) - len(self.nuisance.shift_rows)
        shift_sizes = solution.weights[len(solution.weights) - len(self.nuisance.shift_rows) :]
        return replace(
            self,
            target=self.target - shift_sizes @ self.fixed[kept_count:],
            fixed=np.concatenate([*outputs, self.fixed[:kept_count]]),
            fixed_responses=np.concatenate([self.fixed_responses, *free]),
        )


def filter_path(signal: Array, bounds: Indices, path: Path) -> Array:
    """Return `signal` (T,) through s^k / F(s) and the delay, for k up to the degree of N: (zeros + 1, T)."""
    return filters.filter_signal(signal, bounds, path.coefficients, path.delay - path.lead)[: path.zero_count + 1]


def make_problem(record: Record, noise: NoiseModel, nuisance: Nuisance) -> PlantProblem:
    """Return the problem of `record` under `noise`.

    Raises:
        ValueError: if too few measured rows remain.
    """
    length, starts, stops = len(record.y), record.bounds[:-1], record.bounds[1:]
    is_measured = ~np.isnan(record.y)
    rows = np.flatnonzero(is_measured & fill_ranges(length, np.minimum(starts + nuisance.skipped_count, stops), stops))
    if len(rows) < 10:
        raise ValueError(f"Too little data: an output has only {len(rows)} usable samples.")
    bounds = np.searchsorted(rows, record.bounds)
    # The whitening filter's unknown state at the first used row is a free response, so it may start anywhere.
    sources = np.concatenate([make_nuisance_regressors(record, nuisance), record.y[None]])
    whitened = noise.whiten(sources.take(rows, axis=1), bounds)
    is_prewhitened = bool(is_measured.all())
    inputs = noise.whiten(record.u, record.bounds) if is_prewhitened else record.u
    responses = noise.compute_free_responses(bounds)
    return PlantProblem(
        record, noise, nuisance, rows, bounds, is_prewhitened, inputs, whitened[-1], whitened[:-1], responses
    )


def make_nuisance_regressors(record: Record, nuisance: Nuisance) -> Array:
    """Return the constant, the ramp and the level shifts, as far as they apply: (k, T)."""
    times = np.arange(len(record.y))
    rows: list[Array] = []
    if record.has_constant:
        rows.append(np.ones(len(times)))
    if nuisance.has_trend:
        rows.append(times / len(times))
    rows += [times >= row for row in nuisance.shift_rows]
    return np.array(rows, dtype=float).reshape(-1, len(times))
