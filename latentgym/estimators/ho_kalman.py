"""The Ho-Kalman baseline."""

from typing import Self, override

import numpy as np

from latentgym.core.runtime import limit_blas_threads
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.ambiguity import describe_undecided_inputs
from latentgym.estimators.plant_summary import summarize_plant
from latentgym.estimators.state_space import StateSpaceEstimator
from latentgym.estimators.summary import describe_delays
from latentgym.identification import (
    STATE_SPACE,
    Encoder,
    FeedthroughOption,
    FitOptions,
    ModelStructure,
    compute_encoder,
    compute_predictor_hankel,
    identify,
)


class HoKalman(StateSpaceEstimator):
    """Ho and Kalman's Hankel factorisation (1966), applied to the Markov parameters of the predictor.

    Those come from one least-squares regression, as in OKID (Juang and others, 1993), and decay even where the
    plant's do not, so this works at spectral radius 1 and under feedback. The Hankel matrix is block triangular,
    as lags past `history` count as zero. Its rows are whitened and each column is scaled by its channel's
    innovation. The SVD gives the controllability matrix. A, B, C, D and K are then regressed on the states that
    it defines, not read from the shifted Hankel matrix as in the original.

    Args:
        order: the number of states, without those of dead time; None chooses it from the data.
        history: the number of past samples in the regression; None chooses it from the data.
        feedthrough: whether `y[t]` may depend on `u[t]`; or the inputs, by name or index, for which it may. None
            decides from the data.
        intercept: whether to fit an operating point, or to take it as zero. None decides from the data.

    Attributes:
        model_: the fitted `InnovationModel`.
        history_: the history, as given or chosen.
        singular_values_: those of the weighted Hankel matrix, in descending order.
        notes_: warnings about the data and the model.

    Examples:
        >>> import latentgym as lg
        >>> run = lg.collect("random", steps=1000, seed=0)
        >>> lg.HoKalman(order=4, history=10).fit(run).estimate(run).shape
        (1000, 4)
    """

    saved = ("model_", "history_", "singular_values_", "notes_", "uncertainty_")

    def __init__(
        self,
        order: int | None = None,
        history: int | None = None,
        *,
        feedthrough: FeedthroughOption = None,
        intercept: bool | None = None,
    ) -> None:
        self.order = order
        self.history = history
        self.feedthrough = feedthrough
        self.intercept = intercept

    @override
    @limit_blas_threads
    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        runs = as_runs(data)
        options = FitOptions(methods=(STATE_SPACE,), **self.settings())
        result = identify(runs, options, _compute_hankel_encoder)
        self._set_identification(result)
        self.history_ = result.fit.evidence.history
        self.singular_values_ = result.fit.evidence.singular_values
        self.notes_ = [*describe_undecided_inputs(runs, options, result.data), *result.notes]
        return self

    @override
    def summary(self) -> str:
        model = self._get_model()
        title = f"Ho-Kalman of order {model.core.order}, history {self.history_}."
        return "\n".join([title, *self.notes_, *summarize_plant(self), *describe_delays(model)])


def _compute_hankel_encoder(structure: ModelStructure, min_horizon: int) -> Encoder:
    """Return the state of the Hankel factorisation. The two-layer optimum still gives the first guess of the order."""
    hankel = compute_predictor_hankel(structure, min_horizon).matrix
    moments = structure.moments
    channel_count = moments.channel_count
    residual_factor = moments.truncate(structure.history).factor[-channel_count:, -channel_count:]
    innovation_std = np.linalg.norm(residual_factor, axis=0) / moments.count**0.5
    weighted_hankel = hankel * np.tile(innovation_std, structure.history)
    left_vectors, singular_values, _ = np.linalg.svd(weighted_hankel, full_matrices=False)
    encoder = compute_encoder(structure, min_horizon)
    return encoder._replace(matrix=left_vectors.T @ hankel, singular_values=singular_values)
