"""Forecast bands that include the model's own error."""

import numpy as np
from numpy.typing import ArrayLike

from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.open_loop import Forecast
from latentgym.statespace.uncertainty import ModelUncertainty, list_gaussian_components, perturb_model

MAX_PAST_ROWS = 3000
PROBE_COUNT = 16  # random directions that estimate the variance due to the parameters
MIN_PROBE_COUNT = 4  # for any one model of the mixture
PROBE_SIZE = 1e-3  # standard deviations; small enough to leave the filter stable
MIN_PAST_WINDOWS = 4  # a horizon is checked on the past only if that holds this many of its length


def forecast_with_model_error(
    model: InnovationModel, uncertainty: ModelUncertainty, data: Trajectory, u: ArrayLike | None, steps: int | None
) -> Forecast:
    """Return `model.forecast`, widened by the parameters' error, and to the errors that it made within `data`."""
    forecast = model.forecast(data, u, steps)
    recent = data[-MAX_PAST_ROWS:]
    if not uncertainty.root.any():
        return forecast
    variance = forecast.std**2 * _measure_variance_ratio(model, recent, forecast.std**2)
    components = list_gaussian_components(model, uncertainty)
    models = dict.fromkeys([model, *(each.model for each in uncertainty.alternatives)])
    means = {each: each.forecast(recent, u, steps).mean for each in models}
    rng = np.random.default_rng(0)
    for each, errors, weight in components:
        probe_count = max(round(weight * PROBE_COUNT), MIN_PROBE_COUNT)
        probes = PROBE_SIZE * rng.standard_normal((probe_count, len(errors.root)))
        changes = [perturb_model(each, errors, probe).forecast(recent, u, steps).mean - means[each] for probe in probes]
        variance += weight * np.mean(np.square(changes), axis=0) / PROBE_SIZE**2
    for alternative in uncertainty.alternatives:
        variance += alternative.weight * (means[alternative.model] - means[model]) ** 2
    return Forecast(forecast.mean, np.sqrt(variance))


def _measure_variance_ratio(model: InnovationModel, data: Trajectory, variances: Array) -> Array:
    """Return (steps, m), at least 1: by how much the errors within `data` exceeded `variances`, beyond chance."""
    y = model.select_signals(data)[1]
    skipped = min(model.order + 20, len(data) // 2)
    longest = min(len(variances), (len(data) - skipped) // (MIN_PAST_WINDOWS + 1))
    if not longest:
        return np.ones(variances.shape)
    horizons = np.unique(np.geomspace(1, longest, 6).round().astype(int))
    ratios = []
    for horizon in horizons:
        squares = (y - model.predict(data, horizon))[skipped + horizon :] ** 2
        counts = np.sum(~np.isnan(squares), axis=0).clip(1)
        ratio = np.nansum(squares, axis=0) / counts / variances[horizon - 1].clip(1e-300)
        ratios.append(np.where(ratio > 1 + np.sqrt(2 * horizon / counts), ratio, 1.0))
    steps = np.arange(1, len(variances) + 1)
    return np.column_stack([np.interp(steps, horizons, channel) for channel in np.transpose(ratios)])
