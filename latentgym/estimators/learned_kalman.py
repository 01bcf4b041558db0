"""The estimator that needs no tuning."""

from typing import Self

lazy import pandas as pd

from latentgym.core.runtime import limit_blas_threads
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.ambiguity import describe_undecided_inputs
from latentgym.estimators.plant_summary import summarize_plant
from latentgym.estimators.state_space import StateSpaceEstimator
from latentgym.estimators.summary import summarize_fit, tabulate_candidates
from latentgym.identification import METHODS, FeedthroughOption, FitOptions, PairOption, compute_diagnostics, identify


class LearnedKalman(StateSpaceEstimator):
    """A compact Kalman filter learned from `u` and `y`, with every choice made from the data.

    Three methods compete: a joint state-space model, a Box-Jenkins model with a dead time for each input-output pair,
    and a regularised ARX model. If the first passes its residual tests it is taken at once. Otherwise the errors on
    held-out rows decide. Each argument is a constraint that all three methods obey, and None leaves the choice to the
    data. The result is a model in innovation form, around its operating point:

    ```text
    e[t]   = y[t] - C x[t] - D u[t]
    x[t+1] = A x[t] + B u[t] + K e[t]
    ```

    Args:
        order: the number of states, without those of dead time.
        history: the number of past samples in each method's regression.
        feedthrough: whether `y[t]` may depend on `u[t]`; or the inputs, by name or index, for which it may.
        intercept: whether to fit an operating point, or to take it as zero.
        polish: False stops each method after its first estimate.
        remove_spikes: False keeps outliers, sentinel values and clipped samples in the fit.
        method: "state-space", "box-jenkins" or "arx", to fit that one alone.
        delays: (m, p) the dead time from each input to each output, in samples; None where it is unknown. One row
            stands for all outputs.
        gain_signs: (m, p) the sign of each steady-state gain: 1, -1, 0 for no path, or None where it is unknown.

    Attributes:
        model_: the fitted `InnovationModel`.
        diagnostics_: what the fit chose, and the results of its residual tests.
        notes_: warnings about the data and the model.

    Examples:
        >>> import numpy as np
        >>> import latentgym as lg
        >>> rng = np.random.default_rng(0)
        >>> u = rng.normal(size=1000)
        >>> y = np.convolve(u, [0, *0.5 ** np.arange(30)])[:1000] + 0.01 * rng.normal(size=1000)
        >>> estimator = lg.LearnedKalman().fit(lg.Trajectory(u=u, y=y))
        >>> estimator.compute_dc_gain().mean.round(1)
        array([[2.]])
    """

    saved: tuple[str, ...] = ("model_", "diagnostics_", "notes_", "uncertainty_")

    def __init__(
        self,
        order: int | None = None,
        history: int | None = None,
        *,
        feedthrough: FeedthroughOption = None,
        intercept: bool | None = None,
        polish: bool = True,
        remove_spikes: bool = True,
        method: str | None = None,
        delays: PairOption = None,
        gain_signs: PairOption = None,
    ) -> None:
        self.order = order
        self.history = history
        self.feedthrough = feedthrough
        self.intercept = intercept
        self.polish = polish
        self.remove_spikes = remove_spikes
        self.method = method
        self.delays = delays
        self.gain_signs = gain_signs

    @property
    def candidates_(self) -> pd.DataFrame:
        """A row for each candidate, the winner first.

        The columns are `method`, `order`, `is_stable`, `parameter_count`, `log_likelihood`, the held-out errors
        `error_1` to `error_100` at that many samples ahead, and the `reason` why it won or lost. An error is the RMS
        value over the output's standard deviation, as a geometric mean over the outputs; NaN if no rows were held out.
        """
        self.require_fit("diagnostics_")
        return tabulate_candidates(self.diagnostics_.candidates if self.diagnostics_ else ())

    def _get_options(self) -> FitOptions:
        """Return the settings as options for `identify`."""
        settings = self.settings()
        method = settings.pop("method")
        methods = METHODS if method is None else (method,)
        return FitOptions(methods=methods, **settings)

    @limit_blas_threads
    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        """Learn the filter from data.

        Args:
            data: one run, or several runs of the same plant.

        Returns:
            This estimator.

        Raises:
            ValueError: if an argument does not fit the data, the record is too short, or the plant cannot be
                identified, as under feedback with no excitation.
        """
        runs = as_runs(data)
        options = self._get_options()
        result = identify(runs, options)
        warnings = describe_undecided_inputs(runs, options, result.data)
        self._set_identification(result)
        self.notes_ = list(result.notes)
        self.diagnostics_ = compute_diagnostics(runs, result, warnings)
        return self

    def summary(self) -> str:
        """Describe the fit.

        Returns:
            Text with the plant and the verdict; then the choices, the tests, and what the data cannot determine.
        """
        model = self._get_model()
        plant_lines = summarize_plant(self)
        return summarize_fit(
            type(self).__name__,
            model,
            self.diagnostics_,
            self._get_options(),
            notes=self.notes_,
            plant_lines=plant_lines,
        )
