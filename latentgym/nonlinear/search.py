"""Chooses a network's order, width, decay, horizon and random start by cross-validation, against the linear model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from latentgym.core.validation import Array, Mask
from latentgym.identification import STATE_SPACE, WorkLimit
from latentgym.nonlinear.consensus import find_consensus
from latentgym.nonlinear.network import Network
from latentgym.nonlinear.record import Record
from latentgym.nonlinear.scoring import HORIZONS, compute_errors, compute_linear_errors, compute_score
from latentgym.nonlinear.starts import add_hidden_units, fit_linear_model, whiten_states
from latentgym.nonlinear.training import estimate_step_work, train_network

WIDTHS = (4, 8, 16)
DECAYS = (0.1, 0.3, 2.0, 10.0)
SHORT_HORIZON = 10
LONG_HORIZON = 100
FOLD_COUNT = 4
BLOCKS_PER_FOLD = 4
SEARCH_ROWS = 3200
FINAL_ROWS = 20_000
MAX_CANDIDATES = 48
REDRAW_PROBABILITIES = (0.5, 0.5, 0.5, 0.15)  # of each of the `Settings`
SEARCH_WORK = 3.2e10  # multiplications, for each output
MAX_WORK_FACTOR = 2
FINAL_WORK = 3e10
START_ITERATIONS = 10  # at the short horizon
FOLD_ITERATIONS = 30
REFIT_ITERATIONS = 20
MAX_FINAL_ITERATIONS = 150
CONSENSUS_SIZE = 7
MAX_ERROR_RATIO = 0.9  # to the linear model's; the best of many candidates looks a little better than it is
MAX_SINGLE_RATIO = 1.25  # likewise, at any one horizon
MAX_DISAGREEMENT_RATIO = 0.75  # of the best networks on new inputs, to the linear model's error in a long forecast


class Settings(NamedTuple):
    """The hyperparameters of one candidate."""

    order: int
    hidden: int
    decay: float
    horizon: int


class Candidate(NamedTuple):
    """A network that was trained without one fold of the rows, scored on that fold, and then trained on all.

    Attributes:
        settings: its hyperparameters.
        fold: the index of that fold.
        error_ratios: (4,) its held-out errors over the linear model's; see `compute_errors`.
        held_out_score: the average of its held-out errors.
        training_score: the same on all rows, after the training on them.
        network: after that training.
        is_free: see `train_network`.
    """

    settings: Settings
    fold: int
    error_ratios: Array
    held_out_score: float
    training_score: float
    network: Network
    is_free: Mask

    @property
    def rank_key(self) -> float:
        """Lower is better. A fold has a quarter of the rows, and all rows count three times as much."""
        return compute_score(self.error_ratios) * self.training_score**3


class SearchResult(NamedTuple):
    """The outcome of the search.

    Attributes:
        network: the final one; None if the linear model won.
        error_ratios: (4,) the held-out errors of each fold's best candidate over the linear model's, averaged.
        candidate_count: the networks that were trained.
        overfit_ratio: of those candidates' held-out errors to their errors in training; at least 1.
    """

    network: Network | None
    error_ratios: Array
    candidate_count: int
    overfit_ratio: float = 1.0


@dataclass
class _Search:
    """Trains candidates on `record`, with each fold's linear models computed once."""

    record: Record
    feedthrough: Mask
    linear_method: str
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self.work_limit = WorkLimit(SEARCH_WORK * min(self.record.y.shape[1], MAX_WORK_FACTOR))
        self._get_start: Callable[[int, int], Network] = functools.cache(self._fit_start)
        self.get_linear_errors: Callable[[int], Array] = functools.cache(self._compute_linear_errors)

    def try_candidate(self, settings: Settings, fold: int) -> Candidate | None:
        """Return None if the record is too short for the candidate, or if it would pass the work limit."""
        try:
            linear = self._get_start(settings.order, fold)
            linear_errors = self.get_linear_errors(fold)
        except ValueError, np.linalg.LinAlgError:
            return None
        network, is_free = add_hidden_units(linear, settings.hidden, self.feedthrough, self.rng)
        iterations = START_ITERATIONS + FOLD_ITERATIONS + REFIT_ITERATIONS
        if not self.work_limit.try_spend(iterations * estimate_step_work(network, len(self.record.y))):
            return None

        train = functools.partial(train_network, is_free=is_free, decay=settings.decay, horizon=settings.horizon)
        is_held_out = self._select_fold(fold)
        training = self.record.take_rows(~is_held_out)
        network = train(network, training, horizon=SHORT_HORIZON, iterations=START_ITERATIONS)
        network = train(network, training, iterations=FOLD_ITERATIONS)
        errors = compute_errors(network, self.record, is_held_out)
        network = train(network, self.record, iterations=REFIT_ITERATIONS)
        scores = compute_score(errors), _score_on_all_rows(network, self.record)
        return Candidate(settings, fold, errors / linear_errors, *scores, network, is_free)

    def _select_fold(self, fold: int) -> Mask:
        """Return the rows of a fold. They are several blocks, so that they cover the record's operating points."""
        row_count = len(self.record.y)
        blocks = np.arange(row_count) * FOLD_COUNT * BLOCKS_PER_FOLD // row_count
        return np.asarray(blocks % FOLD_COUNT == fold)

    def _fit_start(self, order: int, fold: int) -> Network:
        training = self.record.take_rows(~self._select_fold(fold))
        return whiten_states(fit_linear_model(training, self.feedthrough, STATE_SPACE, order), training)

    def _compute_linear_errors(self, fold: int) -> Array:
        is_held_out = self._select_fold(fold)
        linear = fit_linear_model(self.record.take_rows(~is_held_out), self.feedthrough, self.linear_method)
        return compute_linear_errors(linear, self.record, is_held_out)


def search_network(
    record: Record,
    feedthrough: Mask,
    linear_method: str,
    *,
    orders: tuple[int, ...],
    widths: tuple[int, ...],
    seed: int,
) -> SearchResult:
    """Return the best network of `record`, unless the linear model is about as good on held-out rows.

    Args:
        record: the samples.
        feedthrough: (p,) the inputs that may act within the sample.
        linear_method: of the linear model to beat.
        orders: the numbers of states to try, the most promising first.
        widths: the numbers of hidden units to try.
        seed: of the random starts.
    """
    rng = np.random.default_rng(seed)
    search = _Search(record.take_blocks(SEARCH_ROWS), feedthrough, linear_method, rng)
    choices = (orders, widths, DECAYS, (LONG_HORIZON, SHORT_HORIZON))
    first = Settings(orders[0], widths[len(widths) // 2], DECAYS[1], LONG_HORIZON)
    queue = [first, first._replace(horizon=SHORT_HORIZON), *(first._replace(order=order) for order in orders[1:])]
    candidates: list[Candidate] = []
    for index in range(MAX_CANDIDATES):
        if index >= len(queue) and not candidates:
            return SearchResult(None, np.full(len(HORIZONS), np.nan), 0)
        settings = queue[index] if index < len(queue) else _vary_settings(candidates, choices, rng)
        if candidate := search.try_candidate(settings, len(candidates) % FOLD_COUNT):
            candidates = sorted([*candidates, candidate], key=lambda each: each.rank_key)

    fold_winners = {each.fold: each for each in reversed(candidates)}.values()
    error_ratios = _average_folds([each.error_ratios for each in fold_winners])
    result = SearchResult(None, error_ratios, len(candidates))
    if not _is_better(error_ratios):
        return result

    record = record.take_blocks(FINAL_ROWS)
    if len(record.y) <= SEARCH_ROWS and candidates[0].settings.horizon == LONG_HORIZON:
        consensus = find_consensus(record, [each.network for each in candidates[:CONSENSUS_SIZE]], rng)
        linear_errors = _average_folds([search.get_linear_errors(each.fold) for each in fold_winners])
        if consensus.disagreement > MAX_DISAGREEMENT_RATIO * np.nanmax(linear_errors):
            return result  # the record does not determine the networks, however well they fit it
        finalists = [candidates[index] for index in sorted({0, consensus.nearest})]
        networks = [_train_further(each, consensus.record, FOLD_ITERATIONS, len(record.y)) for each in finalists]
        network = min(networks, key=lambda each: _score_on_all_rows(each, record))
    else:
        network = _train_further(candidates[0], record, MAX_FINAL_ITERATIONS, len(record.y))
    overfit_ratio = _average_folds([each.held_out_score / each.training_score for each in fold_winners])
    return result._replace(network=network, overfit_ratio=max(float(overfit_ratio), 1.0))


def _is_better(error_ratios: Array) -> bool:
    """Return whether the networks beat the linear model clearly on average, and lose clearly at no horizon."""
    return compute_score(error_ratios) < MAX_ERROR_RATIO and not (error_ratios > MAX_SINGLE_RATIO).any()


def _average_folds(values: list[Any]) -> Array:
    """Return the geometric mean of the positive `values`."""
    return np.asarray(np.exp(np.log(values).mean(axis=0)))


def _vary_settings(
    candidates: list[Candidate], choices: tuple[tuple[Any, ...], ...], rng: np.random.Generator
) -> Settings:
    """Return the settings of one of the best quarter of the sorted `candidates`, with some drawn again."""
    parent = candidates[rng.integers(1 + len(candidates) // 4)].settings
    values = [options[rng.integers(len(options))] for options in choices]
    is_varied = rng.random(len(choices)) < REDRAW_PROBABILITIES
    return Settings._make(new if flag else old for old, new, flag in zip(parent, values, is_varied, strict=True))


def _train_further(candidate: Candidate, record: Record, iterations: int, measured_rows: int) -> Network:
    """Return the candidate's network after training on `record`, within `FINAL_WORK`; see `train_network`."""
    affordable = int(FINAL_WORK / estimate_step_work(candidate.network, len(record.y)))
    return train_network(
        candidate.network,
        record,
        candidate.is_free,
        horizon=candidate.settings.horizon,
        decay=candidate.settings.decay,
        iterations=min(iterations, affordable),
        measured_rows=measured_rows,
    )


def _score_on_all_rows(network: Network, record: Record) -> float:
    return compute_score(compute_errors(network, record, np.ones(len(record.y), dtype=bool)))
