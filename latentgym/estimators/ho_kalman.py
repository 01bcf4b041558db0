"""The Ho-Kalman baseline."""

from typing import Self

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

    The arguments are those of `LearnedKalman`. After `fit`: `model_`, `history_`, `singular_values_`, `notes_`.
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

    @limit_blas_threads
    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        runs, options = as_runs(data), FitOptions(methods=(STATE_SPACE,), **self.settings())
        result = identify(runs, options, _compute_hankel_encoder)
        self._set_identification(result)
        self.history_ = result.fit.evidence.history
        self.singular_values_ = result.fit.evidence.singular_values
        self.notes_ = [*describe_undecided_inputs(runs, options, result.data), *result.notes]
        return self

    def summary(self) -> str:
        """The sizes, and what the data cannot determine."""
        model = self._get_model()
        title = f"Ho-Kalman of order {model.core.order}, history {self.history_}."
        return "\n".join(
            [
                title,
                *self.notes_,
                *summarize_plant(self),
                *describe_delays(model),
            ]
        )


def _compute_hankel_encoder(structure: ModelStructure, min_horizon: int) -> Encoder:
    """Return the state of the Hankel factorisation. The two-layer optimum still gives the first guess of the order."""
    hankel, moments = compute_predictor_hankel(structure, min_horizon), structure.moments
    d = moments.channel_count
    innovations = np.linalg.norm(moments.truncate(structure.history).factor[-d:, -d:], axis=0) / moments.count**0.5
    left, singular_values, _ = np.linalg.svd(
        hankel.matrix * np.tile(innovations, structure.history), full_matrices=False
    )
    return compute_encoder(structure, min_horizon)._replace(
        matrix=left.T @ hankel.matrix, singular_values=singular_values
    )
