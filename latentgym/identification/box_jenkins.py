"""The Box-Jenkins candidate: a stable plant that only the inputs drive, plus a noise model of its own.

Drift, load steps and interference then cannot change the path from input to output.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from latentgym.core.linalg import invert_triangular
from latentgym.core.riccati import NotStabilisableError
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.imputation import impute_gaps
from latentgym.identification.data.structure import select_structure
from latentgym.identification.delays import DelayComparison
from latentgym.identification.lag_bank import make_lag_bank
from latentgym.identification.likelihood.bounds import project_stable
from latentgym.identification.likelihood.criterion import get_drift_time_constant
from latentgym.identification.likelihood.moment_objective import MomentObjective
from latentgym.identification.likelihood.objective import Evaluation, Objective
from latentgym.identification.likelihood.optimizer import FitResult, minimize_prediction_error, step_to_stability
from latentgym.identification.likelihood.realization import Realization
from latentgym.identification.likelihood.sample_objective import SampleObjective
from latentgym.identification.plant import (
    Plant,
    balance_plant,
    compute_output_error,
    compute_time_constants,
    drop_slow_modes,
    extract_plant,
    truncate_plant,
)
from latentgym.identification.state_space.order_search import drop_weakest_state, make_subspace_builder, scan_orders
from latentgym.identification.state_space.subspace import compute_encoder, compute_predictor_hankel

MAX_PLANT_ORDER = 40
MAX_NOISE_ORDER_PER_OUTPUT = 6
TREND_GAINS = (0.005, 0.2)  # nearly deterministic, and a random walk
MAX_MOVES = 24
MAX_WORSE_ORDERS = 3  # consecutive orders that score worse end a scan
MIN_IMPROVEMENT = 1.0  # of the score, for a move to count
MAX_DEFICIT_PER_SAMPLE = 0.05  # a fit this far behind the joint model ends the search early
MIN_DEFICIT = 200.0
LOST_DEFICITS = 10.0  # no change of order makes up for so many, once the delays are settled


class DelayedFit(NamedTuple):
    fit: FitResult
    delays: Indices


@dataclass(frozen=True, eq=False)
class NoiseModels:
    """Subspace models of a plant's output error."""

    errors: Array
    build: Callable[[int], Realization] | None
    max_order: int
    best_order: int

    def get_model(self, order: int) -> Realization:
        if self.build and order:
            return self.build(min(order, self.max_order))
        errors = self.errors[~np.isnan(self.errors).any(axis=1)]
        covariance = np.atleast_2d(np.cov(errors.T))
        root = np.linalg.cholesky(covariance + 1e-12 * np.diag(covariance.diagonal() + 1e-12))
        return Realization(np.column_stack([errors.mean(axis=0), root]), 0, np.zeros(0, dtype=bool), None)

    def get_trend_model(self, gain: float) -> Realization:
        """Return an integrator on each output, with the errors' linear trend and the filter gain `gain`."""
        m, rows = self.errors.shape[1], np.flatnonzero(~np.isnan(self.errors).any(axis=1))
        slope = np.polyfit(rows, self.errors[rows], 1)[0]
        root = np.diag(np.nanstd(np.diff(self.errors[rows], axis=0), axis=0) / np.sqrt(2) + 1e-12)
        matrix = np.block([[slope[:, None], np.eye(m), gain * root], [np.zeros((m, 1)), np.eye(m), root]])
        return Realization(matrix, m, np.zeros(0, dtype=bool), None)

    def get_factories(self, order: int) -> list[Callable[[], Realization]]:
        """The subspace model and, unless the errors are white, two trends: a short regression cannot find those."""
        trends = [partial(self.get_trend_model, gain) for gain in TREND_GAINS]
        return [partial(self.get_model, order), *trends * bool(order)]

    @property
    def correlation(self) -> float:
        """Of successive errors, averaged over the outputs."""
        centered = np.nan_to_num(self.errors - np.nanmean(self.errors, axis=0))
        return float(np.mean(np.sum(centered[1:] * centered[:-1], axis=0) / (np.sum(centered**2, axis=0) + 1e-300)))


def fit_noise_models(objective: Objective, dataset: Dataset, plant: Plant, white: bool = False) -> NoiseModels:
    errors = compute_output_error(plant, dataset)
    if white:
        return NoiseModels(errors, None, 0, 0)
    try:
        structure = select_structure(dataset.as_time_series(errors), intercept=True, min_history=3)
        encoder = compute_encoder(compute_predictor_hankel(structure))
        guess = min(encoder.significant_order, MAX_NOISE_ORDER_PER_OUTPUT * dataset.m)
        build, orders = make_subspace_builder(structure, encoder, guess)
        best = next(
            iter(scan_orders(MomentObjective(structure.moments, objective.budget), build, guess, orders[: guess + 1]))
        )
    except ValueError, NotStabilisableError:  # too few windows, or no error at all
        return NoiseModels(errors, None, 0, 0)
    return NoiseModels(errors, build, orders[-1], best if encoder.singular_values[0] > 1 else 0)


def combine_models(
    plant: Plant, noise: Realization, feedthrough: Mask, sample_count: int, max_radius: float
) -> Realization:
    """Return the Box-Jenkins model of `plant` plus `noise`, a model without inputs."""
    size = len(plant.A)
    dynamics = np.vstack([block_diag(plant.A, noise.A), np.hstack([plant.C, noise.C])])
    inputs = np.vstack([plant.B[:, 1:], np.zeros((noise.order, len(feedthrough))), plant.D * feedthrough])
    padding = (size, 0), (0, 0)
    matrix = np.hstack(
        [np.vstack([plant.B[:, :1], noise.matrix[:, :1]]), dynamics, inputs, np.pad(noise.noise, padding)]
    )
    return project_stable(
        Realization(matrix, size + noise.order, feedthrough, None, size, None, max_radius), sample_count
    )


def extract_noise_model(model: Realization, errors: Array) -> Realization:
    """Return the noise block of a Box-Jenkins `model`, with the constants that put its mean at that of `errors`."""
    size = model.plant_order or 0
    matrix = np.delete(model.matrix[size:], np.r_[1 : 1 + size, 1 + model.order : 1 + model.order + model.p], axis=1)
    matrix[:, 0] = np.append(np.zeros(model.order - size), np.nanmean(errors, axis=0))
    return Realization(matrix, model.order - size, np.zeros(0, dtype=bool), None)


@dataclass(frozen=True, eq=False)
class StartFactory:
    """Makes Box-Jenkins starts for one objective."""

    objective: SampleObjective
    dataset: Dataset  # the objective's, with gaps imputed
    feedthrough: Mask
    max_time_constant: float = np.inf

    @property
    def max_radius(self) -> float:
        return float(np.exp(-1 / min(self.max_time_constant, 1e9)))

    def fit_bank(self, y: Array) -> Plant | None:
        """Return the lag bank's plant for the outputs `y`, or None if the record is too short for it."""
        if (bank := make_lag_bank(self.dataset, self.feedthrough, self.max_time_constant)) is None:
            return None
        y, delays = y[: len(bank.u)], np.zeros(self.dataset.p, dtype=np.int64)
        return bank.get_plant(bank.refit(y, delays, bank.refit(y, delays, bank.fit(y, delays))))

    def evaluate(self, plant: Plant, make_noise: Callable[[], Realization]) -> Evaluation | None:
        count = self.objective.count
        return self.objective.try_evaluate(
            lambda: combine_models(plant, make_noise(), self.feedthrough, count, self.max_radius)
        )

    def balance(self, plant: Plant, noise: NoiseModels) -> Plant:
        whitening = invert_triangular(noise.get_model(noise.best_order).root, lower=True)
        return balance_plant(plant, self.dataset, whitening, noise.correlation)

    def add_noise(self, plant: Plant, max_order: int = MAX_PLANT_ORDER) -> Evaluation | None:
        """Return `plant` with a new model of its output error."""
        noise = fit_noise_models(self.objective, self.dataset, plant)
        starts = (self.evaluate(plant, factory) for factory in noise.get_factories(min(noise.best_order, max_order)))
        return min(starts, key=self.objective.compute_score)

    def reduce_source(self, source: Plant) -> Evaluation | None:
        """Return the best truncation of a high-order plant, under the noise model of that plant."""
        noise = fit_noise_models(self.objective, self.dataset, source)
        balanced, best, worse_count = self.balance(source, noise), None, 0
        top = truncate_plant(balanced, min(len(balanced.A), 2 * source.D.size, MAX_PLANT_ORDER))
        make_noise = min(
            noise.get_factories(noise.best_order),
            key=lambda each: self.objective.compute_score(self.evaluate(top, each)),
        )
        for order in range(1, min(len(balanced.A), MAX_PLANT_ORDER) + 1):
            start = self.evaluate(truncate_plant(balanced, order), make_noise)
            if self.objective.compute_score(start) < self.objective.compute_score(best):
                best, worse_count = start, 0
            elif (worse_count := worse_count + 1) == MAX_WORSE_ORDERS or self.objective.budget.remaining <= 0:
                break
        return best

    def change_plant_order(self, best: FitResult, change: int, source: Plant | None) -> Iterator[Evaluation | None]:
        plant = extract_plant(best.model)
        noise, order = fit_noise_models(self.objective, self.dataset, plant), len(plant.A) + change
        kept_noise = extract_noise_model(best.model, noise.errors)
        sources = [plant, source]
        if change > 0 and (correction := self.fit_bank(noise.errors)):
            sources[0] = plant.add(correction)
        for each in sources if 0 <= order <= MAX_PLANT_ORDER else ():
            if each is not None and len((balanced := self.balance(each, noise)).A) >= order:
                truncated = truncate_plant(balanced, order)
                starts = self.evaluate(truncated, lambda: kept_noise), self.add_noise(truncated, kept_noise.order + 2)
                yield min(starts, key=self.objective.compute_score)

    def toggle_pole_bound(self, best: FitResult) -> Iterator[Evaluation | None]:
        """Release the bound on the plant's time constants if it is active; impose it if a mode is past it."""
        bound, longest = (
            get_drift_time_constant(self.objective.count),
            compute_time_constants(best.model).max(initial=0),
        )
        if longest > 1.01 * bound:
            bounded = replace(self, max_time_constant=bound)
            plant = extract_plant(best.model)
            yield step_to_stability(
                self.objective, best.evaluation._replace(model=best.model._replace(max_radius=bounded.max_radius))
            )
            yield bounded.add_noise(drop_slow_modes(plant, bounded.max_radius))
        elif longest > 0.99 * bound:
            yield best.evaluation._replace(
                model=best.model._replace(max_radius=replace(self, max_time_constant=np.inf).max_radius)
            )

    def change_noise_order(self, best: FitResult, change: int) -> Iterator[Evaluation | None]:
        plant = extract_plant(best.model)
        order = best.model.order - len(plant.A) + change
        if 0 <= order <= MAX_NOISE_ORDER_PER_OUTPUT * best.model.m:
            noise = fit_noise_models(self.objective, self.dataset, plant)
            orders = {order, max(order - 1, 0), 0} if change < 0 else {order, order + 1, max(noise.best_order, order)}
            starts = [self.evaluate(plant, partial(noise.get_model, each)) for each in sorted(orders)]
            if best.model.order - len(plant.A) != best.model.m:
                starts += [self.evaluate(plant, partial(noise.get_trend_model, gain)) for gain in TREND_GAINS]
            if change < 0:
                starts.append(self.objective.try_evaluate(drop_weakest_state, best.evaluation, self.objective.count))
            yield min(starts, key=self.objective.compute_score)


def fit_box_jenkins(
    comparison: DelayComparison, delays: Indices, joint: Realization, joint_score: float, may_delay: Mask
) -> DelayedFit | None:
    """Search the two orders and the delays, from the lag bank and from the plant of the `joint` model."""
    feedthrough, source = joint.feedthrough & (delays == 0), extract_plant(joint)
    max_deficit = max(MAX_DEFICIT_PER_SAMPLE * comparison.get_objective(delays).count * joint.m, MIN_DEFICIT)

    def make_factory(delays: Indices) -> StartFactory:
        objective = comparison.get_objective(delays)
        return StartFactory(objective, impute_gaps(objective.dataset), feedthrough)

    def improve(best: DelayedFit | None, delays: Indices, starts: Iterable[Evaluation | None]) -> DelayedFit | None:
        for start in filter(None, starts):
            score = np.inf if best is None else comparison.compute_score(best.delays, best.fit.evaluation)
            target = score - MIN_IMPROVEMENT - (comparison.compute_score(delays, start) - start.cost)
            target = min(target, start.cost + joint_score + 3 * max_deficit - comparison.compute_score(delays, start))
            fit = minimize_prediction_error(comparison.get_objective(delays), start, target, stable=True)
            if comparison.compute_score(delays, fit.evaluation) < score - MIN_IMPROVEMENT:
                best = DelayedFit(fit, delays)
        return best

    def search_delays(best: DelayedFit) -> DelayedFit:
        for channel in np.flatnonzero(may_delay & ~feedthrough):
            for direction in (-1, 1):
                step = 1
                while step and comparison.budget.remaining > 0:
                    trial = best.delays.copy()
                    trial[channel] = np.clip(trial[channel] + direction * step, 0, comparison.max_delay)
                    if trial[channel] == best.delays[channel]:
                        break
                    start = comparison.get_objective(trial).try_evaluate(lambda fit=best.fit: fit.model)
                    better = improve(best, trial, [start]) or best
                    step, best = (2 * step, better) if better is not best else (step // 4, best)
        return best

    factory = make_factory(delays)
    bounded = replace(factory, max_time_constant=get_drift_time_constant(factory.objective.count))
    sources = (
        (bounded, bounded.fit_bank(factory.dataset.y)),
        (factory, factory.fit_bank(factory.dataset.y)),
        (factory, source),
    )
    starts = [each.reduce_source(plant) for each, plant in sources if plant is not None]
    if (best := improve(None, delays, starts)) is None:
        return None

    def repeat(
        make_starts: Callable[[StartFactory, FitResult], Iterable[Evaluation | None]],
    ) -> Callable[[DelayedFit], DelayedFit]:
        def move(best: DelayedFit) -> DelayedFit:
            unbounded = make_factory(best.delays)
            while comparison.budget.remaining > 0:
                factory = replace(unbounded, max_time_constant=-1 / np.log(best.fit.model.max_radius))
                if (better := improve(best, best.delays, make_starts(factory, best.fit)) or best) is best:
                    break
                best = better
            return best

        return move

    moves = (
        search_delays,
        repeat(partial(StartFactory.change_plant_order, change=1, source=source)),
        repeat(partial(StartFactory.change_noise_order, change=1)),
        repeat(partial(StartFactory.change_plant_order, change=-1, source=source)),
        repeat(partial(StartFactory.change_noise_order, change=-1)),
        repeat(StartFactory.toggle_pole_bound),
    )
    failure_count = 0
    for index, move in enumerate(islice(cycle(moves), MAX_MOVES)):
        deficit = comparison.compute_score(best.delays, best.fit.evaluation) - joint_score
        is_lost = deficit > max_deficit and (failure_count > 2 or (index > 0 and deficit > LOST_DEFICITS * max_deficit))
        if failure_count == len(moves) or comparison.budget.remaining <= 0 or is_lost:
            break
        previous, best = best, move(best)
        failure_count = failure_count + 1 if best is previous else 1
    return best
