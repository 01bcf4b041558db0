"""The estimator that needs no tuning."""

from typing import Self

from latentgym.core.runtime import limit_blas_threads
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.ambiguity import describe_undecided_inputs
from latentgym.estimators.state_space import StateSpaceEstimator
from latentgym.estimators.summary import summarize_fit
from latentgym.identification.options import FeedthroughOption, FitOptions
from latentgym.identification.pipeline import compute_diagnostics, identify


class LearnedKalman(StateSpaceEstimator):
    """A compact Kalman filter learned from `u` and `y`, with every choice made from the data.

    A two-layer model with whitened targets gives the states, a regression gives A, B, C, D and K, and
    Levenberg-Marquardt steps take them to the maximum of the one-step likelihood. Where the data call for it, a
    plant with a noise model of its own, an output-error plant and a regularised ARX model compete.

    Args:
        order: the number of states, without those of dead time.
        history: the number of past samples in the first regression.
        feedthrough: whether y[t] may depend on u[t]; or the inputs, by name or index, for which it may.
        intercept: whether to fit an operating point, or to take it as zero.
        polish: False stops after the regression.
        remove_spikes: False keeps outliers and sentinel values in the fit.

    After `fit`: `model_` (an `InnovationModel`), `diagnostics_`, `notes_` and `summary()`.
    """

    saved: tuple[str, ...] = ("model_", "diagnostics_", "notes_", "uncertainty_")

    def __init__(
        self,
        order: int | None = None,
        history: int | None = None,
        feedthrough: FeedthroughOption = None,
        intercept: bool | None = None,
        polish: bool = True,
        remove_spikes: bool = True,
    ) -> None:
        self.order = order
        self.history = history
        self.feedthrough = feedthrough
        self.intercept = intercept
        self.polish = polish
        self.remove_spikes = remove_spikes

    def _get_options(self) -> FitOptions:
        return FitOptions(self.order, self.history, self.feedthrough, self.intercept, self.polish, self.remove_spikes)

    @limit_blas_threads
    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        runs, options = as_runs(data), self._get_options()
        result = identify(runs, options)
        warnings = describe_undecided_inputs(runs, options, result.candidate.structure.coupling, result.transform)
        self._set_identification(result)
        self.notes_ = list(result.notes)
        self.diagnostics_ = compute_diagnostics(runs, result, warnings)
        return self

    def summary(self) -> str:
        """The plant and how far to trust it; then the choices, the tests, and what the data cannot determine."""
        return summarize_fit(
            type(self).__name__,
            self._get_model(),
            self.diagnostics_,
            self._get_options(),
            self.notes_,
            self.uncertainty_,
        )
