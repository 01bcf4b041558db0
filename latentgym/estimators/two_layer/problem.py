"""The training problem of the two-layer network, and the conversions between its two sets of coordinates.

An encoder reads the dataset's standardised samples, newest first. `G1` is the same layer for the paper's
`z[t] = (y[t-1], ..., y[t-L], u[t-1], ..., u[t-L])`, in the user's units.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentgym.core.validation import Array, Indices
from latentgym.estimators.two_layer.exact import Regression, make_regression
from latentgym.estimators.two_layer.sizes import choose_sizes
from latentgym.identification import (
    LaggedMoments,
    ModelStructure,
    PreparedData,
    compute_lagged_moments,
    compute_predictor_hankel,
)
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.window_filter import WindowFilter, get_paper_order


@dataclass(frozen=True, eq=False)
class TrainingProblem:
    """The data and the sizes of a network.

    Attributes:
        data: the prepared record.
        history: L.
        horizon: H.
        hidden: h.
        moments: of the windows of L + H samples.
        regression: of the next H targets on the last L samples.
        feedthrough: (m, p) D, in the user's units. The targets are `y - D u`, as `z[t]` does not contain `u[t]`.
        center: (p + m,) the operating point that is subtracted from each sample of `z`.
    """

    data: PreparedData
    history: int
    horizon: int
    hidden: int
    moments: LaggedMoments
    regression: Regression
    feedthrough: Array
    center: Array

    @cached_property
    def paper_order(self) -> Indices:
        """The index of each entry of `z` in a flattened window of rows (u, y), oldest first."""
        m, p = self.feedthrough.shape
        return get_paper_order(self.history, p, m)

    def convert_to_paper(self, encoder: Array) -> Array:
        """Return `G1` (h, (m + p) L) for an `encoder`."""
        reverse_time = np.eye(self.history)[::-1]
        return np.asarray(encoder @ np.kron(reverse_time, self.data.transform.from_user)[:, self.paper_order])

    def convert_to_encoder(self, G1: Array) -> Array:
        """Return the encoder for `G1` (h, (m + p) L)."""
        reverse_time = np.eye(self.history)[::-1]
        return np.asarray(G1 @ np.kron(reverse_time, self.data.transform.to_user)[self.paper_order])

    def compute_bias(self, G1: Array, G2: Array) -> Array:
        """Return the bias (m H,) with which the network's errors have zero mean."""
        p = self.feedthrough.shape[1]
        transform = self.data.transform
        standardized_means = self.moments.samples[0] / self.moments.constant[0]
        means = transform.mean + standardized_means @ transform.to_user.T  # (L + H, p + m)
        mean_z = (means[: self.history] - self.center).ravel()[self.paper_order]
        future_means = means[self.history :]
        mean_targets = future_means[:, p:] - (future_means[:, :p] - self.center[:p]) @ self.feedthrough.T
        return np.asarray(mean_targets.ravel() - G2 @ (G1 @ mean_z))

    def make_filter(self, G1: Array, G2: Array, bias: Array, model: InnovationModel) -> WindowFilter:
        """Return the filter that runs the network. It takes dead times and the treatment of gaps from `model`."""
        m = len(self.feedthrough)
        return WindowFilter(
            encoder=np.ascontiguousarray(G1[:, np.argsort(self.paper_order)]),
            center=self.center,
            readout=np.column_stack([G2[:m], self.feedthrough, bias[:m]]),
            innovation_cov=model.innovation_cov,
            input_delays=model.input_delays,
            input_std=model.input_std,
            input_correlation=model.input_correlation,
        )


def make_problem(
    data: PreparedData, structure: ModelStructure, *, horizon: int | None, hidden: int | None, intercept: bool
) -> TrainingProblem:
    """Return the training problem for the history of `structure`. A size that is None is chosen from the data."""
    dataset = data.delayed_dataset
    transform = data.transform
    history = structure.history
    p = len(transform.input_names)
    D = np.zeros((dataset.m, dataset.p))
    if structure.feedthrough.any():
        D = compute_predictor_hankel(structure).feedthrough
    to_targets = transform.to_user[p:, dataset.p :] @ np.hstack([-D, np.eye(dataset.m)])
    origin = None if intercept else dataset.origin
    if horizon is None or hidden is None:
        horizon, hidden = choose_sizes(dataset, structure, to_targets, origin, horizon=horizon, hidden=hidden)

    window_length = history + horizon
    dataset.require_windows(window_length, (history + 1) * (dataset.p + dataset.m) + 2)
    moments = structure.moments
    if moments.lags != window_length - 1:
        moments = compute_lagged_moments(dataset, window_length - 1)
    return TrainingProblem(
        data=data,
        history=history,
        horizon=horizon,
        hidden=hidden,
        moments=moments,
        regression=make_regression(moments, history, horizon, to_targets, origin),
        feedthrough=-to_targets[:, : dataset.p] @ transform.from_user[: dataset.p, :p],
        center=transform.mean if structure.origin is None else np.zeros(len(transform.mean)),
    )
