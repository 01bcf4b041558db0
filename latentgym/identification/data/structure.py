"""The one-step regression of the outputs on the past, and the tests that it gives."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentgym.core.linalg import compute_triangular_factor, solve_upper
from latentgym.core.validation import Array, Mask
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.history import select_history
from latentgym.identification.data.moments import LaggedMoments, get_lagged_moments
from latentgym.identification.likelihood.criterion import is_significant

MAX_COLLINEAR_RESIDUAL = 0.03  # of an input's standard deviation, given the earlier inputs


@dataclass(frozen=True, eq=False)
class ModelStructure:
    """The regressors of y[t].

    Attributes:
        moments: at the longest history tried.
        history: the number of past samples.
        feedthrough: (p,) the entries of u[t] that are regressors.
        origin: (p + m,) a fixed operating point, or None if a constant is a regressor.
    """

    moments: LaggedMoments
    history: int
    feedthrough: Mask
    origin: Array | None = None

    @cached_property
    def factor(self) -> Array:
        """R of (1, the past with the newest sample first, the inputs with feedthrough, y[t])."""
        moments = self.moments.truncate(self.history)
        past_size = len(moments.factor) - moments.channel_count
        is_kept = np.ones(len(moments.factor), dtype=bool)
        is_kept[past_size : past_size + moments.p] = self.feedthrough
        factor: Array = moments.factor[:, is_kept]
        width = factor.shape[1]
        factor[past_size:width, past_size:] = compute_triangular_factor(factor[past_size:, past_size:])
        return factor[:width]


def select_structure(
    dataset: Dataset, feedthrough: Mask, origin: Array | None = None, history: int | None = None, min_history: int = 1
) -> ModelStructure:
    """Return the regression on `history` samples or, if that is None, on the best number from `min_history` up.

    Raises:
        ValueError: if the dataset is too short for that history.
    """
    if history is None:
        moments, best_history = select_history(dataset)
        history = max(best_history, min_history)
        if history <= moments.lags:
            return ModelStructure(moments, history, feedthrough, origin)
    dataset.require_windows(history + 1, (history + 1) * dataset.signals.shape[1] + 2)
    return ModelStructure(get_lagged_moments(dataset, history), history, feedthrough, origin)


def has_offset(structure: ModelStructure, origin: Array) -> bool:
    """Wald test: return whether the regression predicts other outputs than `origin` (p + m,) when it rests there."""
    p = structure.moments.p
    m = len(origin) - p
    point = np.concatenate([[1.0], np.tile(origin, structure.history), origin[:p][structure.feedthrough], origin[p:]])
    whitened = solve_upper(structure.factor, point, transposed=True)
    ratio = whitened[-m:].dot(whitened[-m:]) / whitened[:-m].dot(whitened[:-m])
    return is_significant((structure.moments.count - len(point)) * np.log1p(ratio), m)


def find_collinear_inputs(dataset: Dataset, structure: ModelStructure) -> tuple[list[int], list[int]]:
    """Return the inputs that earlier inputs nearly determine, and those among them that add nothing significant."""
    residuals = np.abs(structure.moments.factor.diagonal()[1 : 1 + dataset.p]) / np.sqrt(structure.moments.count)
    if (residuals[1:] < MAX_COLLINEAR_RESIDUAL).any():  # the windows lack each run's first rows, such as a baseline
        inputs = dataset.u[~np.isnan(dataset.u).any(axis=1)]
        R = compute_triangular_factor(inputs - inputs.mean(axis=0))
        residuals = np.maximum(residuals, np.abs(R.diagonal()) / np.sqrt(max(len(inputs), 1)))
    collinear = [channel for channel in range(1, dataset.p) if residuals[channel] < MAX_COLLINEAR_RESIDUAL]
    redundant: list[int] = []
    for channel in reversed(collinear):
        is_rounding = residuals[channel] < 10 * dataset.resolution[channel]
        if is_rounding or not _improves_regression(structure, channel, redundant):
            redundant.append(channel)
    return collinear, redundant


def _improves_regression(structure: ModelStructure, channel: int, excluded: list[int]) -> bool:
    """Likelihood-ratio test: return whether input `channel` adds to the regression without the `excluded` inputs."""
    moments = structure.moments
    m = moments.channel_count - moments.p
    length = structure.history + 1
    windows = moments.samples[1:, -length:]
    others = np.delete(windows, [channel, *excluded], axis=2).reshape(len(windows), -1)
    R = compute_triangular_factor(np.hstack([others[:, :-m], windows[:, :, channel], others[:, -m:]]))
    pivots_with = R.diagonal()[-m:]
    pivots_without = compute_triangular_factor(R[-m - length :, -m:]).diagonal()
    statistic = 2 * (moments.count - len(R)) * np.log(np.abs(pivots_without / pivots_with)).sum()
    return is_significant(statistic, m * length)
