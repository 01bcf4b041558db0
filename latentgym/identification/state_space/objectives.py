"""Chooses between the likelihood on the lagged moments, which is quick, and that on the samples, which is exact."""

from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.history import count_affordable_lags, count_default_lags
from latentgym.identification.data.moments import get_lagged_moments
from latentgym.identification.data.structure import ModelStructure
from latentgym.identification.likelihood.moment_objective import MomentObjective, count_required_lags
from latentgym.identification.likelihood.objective import Objective
from latentgym.identification.likelihood.realization import Realization
from latentgym.identification.likelihood.sample_objective import SampleObjective, make_sample_objective

MIN_SEARCH_LAGS = 14
MIN_WINDOW_SHARE = 0.85  # with fewer complete windows per sample, the moments waste too many samples
MAX_MOMENT_WIDTH = 400  # lags x channels, past which the samples are cheaper
LAG_MARGIN = 1.25  # the refined predictor may need more lags than its start


def make_search_objective(dataset: Dataset, structure: ModelStructure, order: int | None) -> Objective:
    """Return the objective on the structure's moments, unless they are too wide, or too short to choose an order."""
    moments = structure.moments
    lags = min(moments.lags, max(2 * structure.history + 2, MIN_SEARCH_LAGS))
    min_lags = 2 * -(-order // dataset.m) if order else min(count_default_lags(dataset), MIN_SEARCH_LAGS)
    width = (lags + 1) * moments.channel_count
    if lags < min_lags or (width > MAX_MOMENT_WIDTH and lags * width > 4 * len(dataset)):
        return make_sample_objective(dataset, order or structure.history)
    return MomentObjective(moments.truncate(lags))


def is_exact(objective: Objective, dataset: Dataset, model: Realization) -> bool:
    """Return whether `objective` holds nearly all samples of `dataset`, and the whole memory of the predictor."""
    if not isinstance(objective, MomentObjective):
        return isinstance(objective, SampleObjective)
    holds_samples = objective.count >= MIN_WINDOW_SHARE * len(dataset)
    return holds_samples and count_required_lags(model, objective.count, objective.lags) <= objective.lags


def make_exact_objective(dataset: Dataset, model: Realization) -> Objective:
    """Return the cheaper of the objectives that are exact for `model`: longer moments, or the samples."""
    max_lags = count_affordable_lags(dataset, MAX_MOMENT_WIDTH // dataset.signals.shape[1])
    lags = round(LAG_MARGIN * count_required_lags(model, len(dataset), max_lags))
    if lags <= max_lags and dataset.count_windows(lags + 1) >= MIN_WINDOW_SHARE * len(dataset):
        return MomentObjective(get_lagged_moments(dataset, lags))
    return make_sample_objective(dataset, model.order)
