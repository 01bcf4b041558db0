"""Dead time: a global scan for each input, and the comparison of models with different delays."""

from dataclasses import dataclass, field
from math import log

import numpy as np

from latentgym.core.limits import MAX_DELAY
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification.budget import WorkBudget
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.lag_bank import BankFit, LagBank, make_lag_bank
from latentgym.identification.likelihood.criterion import (
    DRIFT_LIKE_PENALTY,
    MAX_FREE_TIME_CONSTANT,
    STATE_PENALTY,
    TIME_CONSTANT_PENALTY,
    get_drift_time_constant,
)
from latentgym.identification.likelihood.objective import Evaluation
from latentgym.identification.likelihood.sample_objective import SampleObjective
from latentgym.identification.plant import compute_time_constants

MAX_DELAY_SHARE = 0.25  # of the longest run
MAX_SCAN_ROUNDS = 4
MIN_SCAN_GAIN = 25.0  # noise reaches about 20 somewhere among 1,000 delays and a dozen lags
PEAK_TOLERANCE = 0.02  # a periodic input has equal peaks a period apart, of which the first is causal
MAX_ONSET_LOSS = 8.0  # the latest onset that loses less than this is taken
MAX_SCAN_CHANNEL_PAIRS = 64  # inputs x outputs; with more, only the one-step regression proposes delays


def get_max_delay(dataset: Dataset) -> int:
    return min(int(MAX_DELAY_SHARE * (dataset.run_stops - dataset.run_starts).max()), MAX_DELAY)


def scan_delays(dataset: Dataset, feedthrough: Mask, may_delay: Mask) -> Indices:
    """Return each input's dead time (p,), by the lag bank; 0 outside `may_delay`."""
    delays, max_delay = np.zeros(dataset.p, dtype=np.int64), get_max_delay(dataset)
    if dataset.p * dataset.m > MAX_SCAN_CHANNEL_PAIRS or not may_delay.any():
        return delays
    if (bank := make_lag_bank(dataset, feedthrough)) is None:
        return delays
    y, peaks = dataset.y[: len(bank.u)], delays.copy()
    fit = bank.fit(y, delays)
    for round_index in range(MAX_SCAN_ROUNDS):
        previous = delays.copy()
        for channel in np.flatnonzero(may_delay).tolist():
            gains = bank.scan_delays(fit, delays, channel, max_delay)
            rows = gains.sum(axis=0), *gains[np.argsort(-gains.max(axis=1))[:2]]
            proposals = [_find_first_peak(row) for row in rows if row.max() > MIN_SCAN_GAIN]
            peaks[channel] = proposals[0] if proposals else -1
            fits = {delay: _fit_at(bank, fit, delays, channel, delay) for delay in {*proposals} - {delays[channel]}}
            fits[delays[channel]] = fit
            delays[channel] = min(fits, key=lambda delay: (fits[delay].costs.sum(), delay))
            fit = fits[delays[channel]]
        if round_index and (delays == previous).all():
            break
        fit = bank.refit(y, delays, fit)
    # One lag mistakes the slow start of a higher-order response for dead time, which the whole bank does not.
    for channel in np.flatnonzero(may_delay).tolist():
        latest = max(peaks[channel], delays[channel]) * (peaks[channel] >= 0)
        steps = np.round(1.5 ** np.arange(log(latest + 1) / log(1.5) + 1)).astype(np.int64)
        candidates = np.unique(np.append(latest - steps, [latest, delays[channel]]).clip(0, latest))
        costs = np.array([_fit_at(bank, fit, delays, channel, delay).costs.sum() for delay in candidates])
        delays[channel] = candidates[costs < costs.min() + MAX_ONSET_LOSS][-1]
        fit = bank.change_delays(fit, delays)
    return delays


def _fit_at(bank: LagBank, fit: BankFit, delays: Indices, channel: int, delay: int) -> BankFit:
    return bank.change_delays(fit, np.where(np.arange(len(delays)) == channel, delay, delays))


def _find_first_peak(gains: Array) -> int:
    delay = int(np.argmax(gains >= (1 - PEAK_TOLERANCE) * gains.max()))
    while delay + 1 < len(gains) and gains[delay + 1] > gains[delay]:
        delay += 1
    return delay


@dataclass(frozen=True, eq=False)
class DelayComparison:
    """Scores models whose delays are at most `max_delay`, all on the same rows."""

    dataset: Dataset
    max_delay: int
    burn_in: int
    budget: WorkBudget
    _latest: dict[bytes, SampleObjective] = field(default_factory=dict)

    def get_objective(self, delays: Indices) -> SampleObjective:
        if (key := delays.tobytes()) not in self._latest:
            self._latest.clear()  # each holds a copy of the record
            delayed = self.dataset.delay_inputs(delays, self.max_delay)
            self._latest[key] = SampleObjective(delayed, self.burn_in, self.budget)
        return self._latest[key]

    def compute_score(self, delays: Indices, evaluation: Evaluation | None) -> float:
        """Return the criterion for an evaluation by `get_objective(delays)`.

        A delayed input costs half as much as a state, plus the digits of its delay. Slow input-driven modes cost extra.
        """
        objective = self.get_objective(delays)
        penalty = STATE_PENALTY / 2 * np.count_nonzero(delays) * objective.redundancy * log(max(objective.count, 2))
        penalty += 2 * np.log1p(delays).sum()  # the description length of the delays, which a scan has chosen
        if evaluation is not None:
            time_constants = compute_time_constants(evaluation.model).clip(MAX_FREE_TIME_CONSTANT, objective.count)
            penalty += TIME_CONSTANT_PENALTY * np.log(time_constants / MAX_FREE_TIME_CONSTANT).sum()
            penalty += (
                DRIFT_LIKE_PENALTY * np.log(time_constants / get_drift_time_constant(objective.count)).clip(0, 2).sum()
            )
        return objective.compute_score(evaluation) + float(penalty)
