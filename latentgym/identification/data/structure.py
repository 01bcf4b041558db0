"""Stage 3: what a one-step regression says about the history, the offsets and each input."""

from dataclasses import dataclass
from math import log

import numpy as np
from scipy.special import chdtri

from latentgym.core.limits import MAX_HISTORY, MAX_ORDER
from latentgym.core.linalg import compute_triangular_factor, solve_upper
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.feedback import InputCoupling, compute_residual_factors, select_input_coupling
from latentgym.identification.data.moments import LaggedMoments, compute_lagged_moments
from latentgym.identification.likelihood.criterion import SIGNIFICANCE_LEVEL, compute_aicc_penalty, is_significant
from latentgym.identification.likelihood.realization import Realization

LAGS_PER_LOG_SAMPLE = 2.4  # a typical predictor decays below the estimation error within this many times ln N lags
MAX_NARROW_BAND_ORDER = 12  # a narrow band determines few states; further ones follow a nonlinearity's harmonics
MAX_REGRESSORS = 1200
MAX_AUTOMATIC_LAGS = 100  # longer memory is a slow mode or dead time, which later stages model in fewer parameters
MIN_WINDOWS_PER_REGRESSOR = 3
LAG_EXTENSION_SHARE = 0.7  # a best history above this share of the lags tried may be cut short
MAX_COLLINEAR_RESIDUAL = 0.03  # of an input's standard deviation, given the earlier inputs


@dataclass(frozen=True, eq=False)
class ModelStructure:
    moments: LaggedMoments  # at the longest history tried
    history: int
    is_history_extended: bool  # the predictor outlasts the default lags
    origin: Array | None  # the operating point in the dataset's units; None if it is to be fitted
    coupling: InputCoupling
    leading_zeros: Indices  # (p,): initial lags at which the input has no significant effect
    correlated_inputs: tuple[str, ...]  # those that earlier inputs nearly determine
    collinear_inputs: tuple[str, ...]  # those among them that add nothing significant
    max_order: int


def get_affordable_lags(dataset: Dataset, maximum: int) -> int:
    """Return the most lags, up to `maximum`, that leave enough complete windows for a regression."""
    d, low = dataset.signals.shape[1], 1
    high, minimum_count = max(min(maximum, MAX_HISTORY, MAX_REGRESSORS // d), 1), dataset.count_windows(2) / 3
    middle = high
    while low < high:
        if dataset.count_windows(middle + 1) >= max(MIN_WINDOWS_PER_REGRESSOR * d * middle, minimum_count):
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low


def get_default_lags(dataset: Dataset) -> int:
    return get_affordable_lags(dataset, round(LAGS_PER_LOG_SAMPLE * log(len(dataset))))


def select_structure(
    dataset: Dataset,
    history: int | None = None,
    feedthrough: Mask | None = None,
    intercept: bool | None = None,
    min_history: int = 1,
    moments: LaggedMoments | None = None,
    may_feed_through: Mask | None = None,
) -> ModelStructure:
    """Make each choice that is None from the data.

    `moments` saves a pass if the caller has them. Inputs outside `may_feed_through` get D = 0 untested.
    """
    p, m, d = dataset.p, dataset.m, dataset.signals.shape[1]
    if history is None:
        dataset.require_windows(3, 2 * d + m + 4)
        moments, history = _select_history(dataset)
        history = max(history, min_history)
    if moments is None or moments.lags < history:
        dataset.require_windows(history + 1, history * d + d + 2)
        moments = compute_lagged_moments(dataset, history)
    coupling = select_input_coupling(dataset, moments, history, feedthrough, may_feed_through)
    regression = _get_regression_factor(moments.truncate(history), coupling.feedthrough)
    if intercept is None:
        intercept = not dataset.spans_zero.all() or _has_offset(
            regression, history, dataset.origin, coupling.feedthrough, moments.count
        )
    return ModelStructure(
        moments,
        history,
        history >= LAG_EXTENSION_SHARE * LAGS_PER_LOG_SAMPLE * log(len(dataset)),
        None if intercept else dataset.origin,
        coupling,
        _count_leading_zeros(regression, moments, history) * ~coupling.feedthrough,
        *_find_collinear_inputs(dataset, moments, history),
        MAX_NARROW_BAND_ORDER if p and coupling.narrow_band.all() else MAX_ORDER,
    )


def revise_structure(moments: LaggedMoments, model: Realization, resolution: Array, may_shift: bool) -> ModelStructure:
    """Return the structure of `model` on new moments, with the history and, if `may_shift`, a zero offset retested."""
    affordable = max(moments.count // (MIN_WINDOWS_PER_REGRESSOR * moments.channel_count), 1)
    history = find_best_history(moments.truncate(min(moments.lags, affordable)), resolution)
    history, origin = min(max(history, model.order // model.m + 1), moments.lags), model.origin
    if may_shift and origin is not None:
        regression = _get_regression_factor(moments.truncate(history), model.feedthrough)
        origin = None if _has_offset(regression, history, origin, model.feedthrough, moments.count) else origin
    none = np.zeros(model.p, dtype=bool)
    coupling = InputCoupling(none, model.feedthrough, none, none, ())
    return ModelStructure(moments, history, False, origin, coupling, none.astype(np.int64), (), (), MAX_ORDER)


def _select_history(dataset: Dataset) -> tuple[LaggedMoments, int]:
    """Return the moments, and the history with the best AICc, doubling the lags while it is near their end."""
    lags = get_default_lags(dataset)
    while True:
        moments = compute_lagged_moments(dataset, lags)
        history = find_best_history(moments, dataset.resolution)
        if history < LAG_EXTENSION_SHARE * lags:
            return moments, history
        if (lags := get_affordable_lags(dataset, min(2 * lags, MAX_AUTOMATIC_LAGS))) <= moments.lags:
            return moments, history


def find_best_history(moments: LaggedMoments, channel_resolution: Array) -> int:
    p, d, count = moments.p, moments.channel_count, moments.count
    m = d - p
    residuals = compute_residual_factors(moments.factor[1:, -d:], d, moments.lags)[1:]
    deviations = np.abs(residuals.diagonal(axis1=1, axis2=2)[:, p:])
    # Once only the resolution is left, as on noise-free data, a longer history merely averages that away.
    for history in np.flatnonzero(deviations.max(axis=1) < 1e-4 * np.sqrt(count)) + 1:
        R = moments.truncate(int(history)).factor
        resolution = np.concatenate([[0.0], np.tile(channel_resolution, history + 1)])
        weights = solve_upper(R[:-m, :-m], R[:-m, -m:]) * resolution[:-m, None]
        floor = np.hypot(np.linalg.norm(weights, axis=0), resolution[-m:]) * np.sqrt(count)
        if (np.linalg.norm(R[-m:, -m:], axis=0) < 1.5 * floor).all():
            return int(history)
    penalties = [compute_aicc_penalty(m * (1 + p + lags * d), count, m) for lags in range(1, moments.lags + 1)]
    return int(np.argmin(2 * count * np.log(deviations).sum(axis=1) + penalties)) + 1


def _get_regression_factor(moments: LaggedMoments, feedthrough: Mask) -> Array:
    """Return R of (1, the past, the inputs with feedthrough, y[t])."""
    d = moments.channel_count
    size = len(moments.factor) - d
    columns = np.ones(len(moments.factor), dtype=bool)
    columns[size : size + moments.p] = feedthrough
    factor: Array = moments.factor[:, columns]
    factor[size : factor.shape[1], size:] = compute_triangular_factor(factor[size:, size:])
    return factor[: factor.shape[1]]


def _has_offset(regression: Array, history: int, origin: Array, feedthrough: Mask, count: int) -> bool:
    """Wald test: does the regression predict other outputs than `origin`, when all its regressors are there?"""
    p, m = len(feedthrough), len(origin) - len(feedthrough)
    point = np.concatenate([[1.0], np.tile(origin, history), origin[:p][feedthrough], origin[p:]])
    whitened = solve_upper(regression, point, transposed=True)
    ratio = whitened[-m:].dot(whitened[-m:]) / whitened[:-m].dot(whitened[:-m])
    return is_significant((count - len(regression)) * np.log1p(ratio), m)


def _count_leading_zeros(regression: Array, moments: LaggedMoments, history: int) -> Indices:
    """Return, per input, the lags before its first significant coefficient; `history` if there is none."""
    p, d = moments.p, moments.channel_count
    m, size = d - p, len(regression) - (d - p)
    targets = solve_upper(regression[size:, size:], regression[:size, size:].T, transposed=True)
    threshold = chdtri(m, SIGNIFICANCE_LEVEL) / max(moments.count - size, 1)
    for lags in (1, history):  # the first lag settles the usual case
        selector = np.zeros((size, lags * p))
        selector[(1 + np.arange(lags)[:, None] * d + np.arange(p)).ravel(), np.arange(lags * p)] = 1.0
        rows = solve_upper(regression[:size, :size], selector, transposed=True) if p else selector
        significant = (((targets @ rows) ** 2).sum(axis=0) > threshold * (rows**2).sum(axis=0)).reshape(lags, p)
        if significant[0].all():
            break
    return np.where(significant.any(axis=0), significant.argmax(axis=0), history)


def _find_collinear_inputs(
    dataset: Dataset, moments: LaggedMoments, history: int
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    p, m, count = dataset.p, dataset.m, moments.count
    residuals = np.abs(moments.factor.diagonal()[2 : 1 + p]) / np.sqrt(count)
    collinear: list[int] = []
    correlated = np.flatnonzero(residuals < MAX_COLLINEAR_RESIDUAL) + 1
    for channel in correlated[::-1]:
        window = moments.samples[1:, -history - 1 :]
        others = np.delete(window, [channel, *collinear], axis=2).reshape(len(window), -1)
        R = compute_triangular_factor(np.hstack([others[:, :-m], window[:, :, channel], others[:, -m:]]))
        without = compute_triangular_factor(R[-m - history - 1 :, -m:]).diagonal()
        statistic = 2 * (count - len(R)) * np.log(np.abs(without / R.diagonal()[-m:])).sum()
        # A difference at the resolution of the dataset is rounding, however significant.
        if residuals[channel - 1] < 10 * dataset.resolution[channel] or not is_significant(
            statistic, m * (history + 1)
        ):
            collinear.append(channel)
    return tuple(dataset.names[k] for k in correlated), tuple(dataset.names[k] for k in collinear)
