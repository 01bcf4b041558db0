"""From runs and their linear model to a nonlinear model, if one is better."""

from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import replace_zero_scales
from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory
from latentgym.nonlinear.model import NonlinearModel
from latentgym.nonlinear.record import Record, Scaling
from latentgym.nonlinear.scoring import compute_error_profile
from latentgym.nonlinear.search import FINAL_ROWS, WIDTHS, search_network
from latentgym.statespace.delays import Taps
from latentgym.statespace.model import InnovationModel

MAX_ABSORBED_LAG = 3  # a shorter dead time may be an artefact of the linear fit, so the states model it
EXTRA_ORDERS = (2, 3, 1, 4)  # beyond one state per output, the most promising first
MAX_DEFAULT_ORDER = 12


class NonlinearGain(NamedTuple):
    """What the search found.

    Attributes:
        error_ratios: (4,) the best networks' held-out errors over the linear model's, at 1 sample ahead and up to 5, 25
            and 100; NaN where the runs are too short.
        candidate_count: the networks that were trained.
    """

    error_ratios: Array
    candidate_count: int


def fit_nonlinear_model(
    runs: list[Trajectory], linear: InnovationModel, method: str, *, order: int | None, hidden: int | None, seed: int
) -> tuple[NonlinearModel | None, NonlinearGain]:
    """Return the nonlinear model of `runs`, or None if it is no better than a linear one; and the comparison.

    Args:
        runs: with the channels of `linear`.
        linear: their linear model, which gives the dead time and the feedthrough.
        method: by which `linear` was fitted.
        order: the number of states, or None to choose it.
        hidden: the number of hidden units, or None to choose it.
        seed: of the random starts.
    """
    signals = np.vstack([np.hstack([run.u, run.y]) for run in runs])
    m, p = linear.D.shape
    taps = linear.taps if linear.taps.lags.max(initial=0) > MAX_ABSORBED_LAG else Taps.from_delays(np.zeros(p))
    scaling = Scaling(np.nanmean(signals, axis=0), replace_zero_scales(np.nanstd(signals, axis=0)), taps)
    feedthrough = linear.D.any(axis=0)[taps.channels] & (taps.lags == 0)
    records = [scaling.make_record(run.u, run.y) for run in runs]
    record = Record(*map(np.concatenate, zip(*records, strict=True)))

    orders = [order] if order else [min(m + extra, MAX_DEFAULT_ORDER) for extra in EXTRA_ORDERS]
    widths = (hidden,) if hidden else WIDTHS
    result = search_network(record, feedthrough, method, orders=tuple(dict.fromkeys(orders)), widths=widths, seed=seed)
    gain = NonlinearGain(result.error_ratios, result.candidate_count)
    if result.network is None:
        return None, gain

    covariance, profile = compute_error_profile(result.network, record.take_blocks(FINAL_ROWS))
    output_scales = scaling.output_scales
    model = NonlinearModel(
        network=result.network,
        scaling=scaling,
        feedthrough=feedthrough,
        input_range=np.array([np.nanmin(signals[:, :p], axis=0), np.nanmax(signals[:, :p], axis=0)]),
        innovation_cov=covariance * np.outer(output_scales, output_scales),
        forecast_errors=profile * output_scales * result.overfit_ratio,
        input_names=linear.input_names,
        output_names=linear.output_names,
        dt=linear.dt,
        time_unit=linear.time_unit,
        fallback=NonlinearModel.from_linear(linear),
    )
    return model, gain
