"""What an estimator with a `model_` says about the plant, and how far that can be trusted."""

import threading
import warnings
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from latentgym.core.validation import Array, as_count, as_floats
from latentgym.data.channels import select_channels
from latentgym.data.trajectory import Trajectory
from latentgym.estimators.base import Estimator
from latentgym.estimators.monitor import MonitoredTracker
from latentgym.estimators.verdict import NO_UNCERTAINTY, Verdict, compute_verdict
from latentgym.identification import FitDiagnostics, Identification, estimate_uncertainty
from latentgym.statespace import responses
from latentgym.statespace.change_detection import ChangeReport, detect_changes
from latentgym.statespace.dead_time import measure_dead_time
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.pair_dynamics import compute_relative_gains, compute_zeros
from latentgym.statespace.responses import DcGain, FrequencyResponse
from latentgym.statespace.smoothing import smooth_outputs
from latentgym.statespace.uncertainty import Estimate, ModelUncertainty, make_exact_uncertainty, sample_models

ASSUMED_SAMPLE_COUNT = 500  # the training length of a model that does not record it
CONSTRAINING_OPTIONS = ("order", "history", "feedthrough", "intercept", "method", "delays", "gain_signs")
_UNCERTAINTY_LOCK = threading.RLock()


class ModelEstimator(Estimator):
    """An estimator with a `model_`, and the methods that analyse it.

    A 95% interval is the mean ± 1.96 standard deviations. If `uncertainty_` is None, the standard deviations are NaN.
    Every method raises ValueError before `fit`.
    """

    @cached_property
    def uncertainty_(self) -> ModelUncertainty | None:
        """The uncertainty of `model_`, or None if it is unknown.

        It is computed on first access. Until then, the estimator keeps a reference to its training data.
        """
        attributes = vars(self)
        with _UNCERTAINTY_LOCK:  # of concurrent first calls, the later ones find the result
            if "uncertainty_" not in attributes:
                compute_uncertainty = attributes.get("_compute_uncertainty")
                attributes["uncertainty_"] = None if compute_uncertainty is None else compute_uncertainty()
                attributes.pop("_compute_uncertainty", None)
            return cast(ModelUncertainty | None, attributes["uncertainty_"])

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes for a copy or a pickle, with the uncertainty in place of the training data."""
        if "_compute_uncertainty" in vars(self):
            _ = self.uncertainty_
        return vars(self)

    def compute_verdict(self) -> Verdict:
        """Assess how far the model can be trusted.

        Returns:
            The verdict, with `.level`, `.is_trusted`, `.findings` and `.is_gain_determined`.
        """
        options = [name for name in CONSTRAINING_OPTIONS if getattr(self, name, None) is not None]
        return compute_verdict(self._get_model(), self.uncertainty_, options)

    def compute_dc_gain(self) -> DcGain:
        """Compute the steady-state gain from each input to each output.

        Returns:
            `.mean`, `.std` and `.is_slope`, each (m, p). For an integrating pair, `.is_slope` is True and the value is
                the slope of its step response.
        """
        model = self._get_model()
        uncertainty = self._get_uncertainty()
        if self.uncertainty_ is None:  # with NaN deviations, no integrator would be detected
            gain = responses.compute_dc_gain(model, make_exact_uncertainty(model))
            return gain._replace(std=np.full(gain.std.shape, np.nan))
        return responses.compute_dc_gain(model, uncertainty)

    def compute_dead_time(self) -> Estimate:
        """Compute the dead time from each input to each output, in samples.

        It does not count the one sample that any sampled plant takes to respond. `box-jenkins` fits it as a real
        number. For other models it is the number of whole samples until the step response is significant.

        Returns:
            `.mean` and `.std`, each (m, p). A dead time that was given has deviation 0, and a pair without a
                significant response has NaN.
        """
        self.require_fit("model_")
        return estimate_dead_time(self, self._get_uncertainty())

    def compute_step_response(self, steps: int = 200) -> Estimate:
        """Compute the response of each output to a unit step of each input.

        Args:
            steps: the number of samples.

        Returns:
            `.mean` and `.std`, each (steps, m, p). Entry k is the output k samples after the step.
        """
        return responses.compute_step_response(self._get_model(), self._get_uncertainty(), as_count(steps, "steps"))

    def compute_frequency_response(self, omega: ArrayLike) -> FrequencyResponse:
        """Compute the frequency response from each input to each output.

        Args:
            omega: (k,) the frequencies in rad/s, or in rad/sample if the model has no `dt`.

        Returns:
            `.mean` (complex), `.magnitude_std` and `.phase_std`, each (k, m, p).
        """
        frequencies = as_floats(omega, "omega").ravel()
        return responses.compute_frequency_response(self._get_model(), self._get_uncertainty(), frequencies)

    def compute_poles(self) -> Estimate:
        """Compute the discrete poles, without those of dead time.

        Returns:
            `.mean` (complex) and `.std` (a distance in the complex plane), with one entry for each pole.
        """
        return responses.compute_poles(self._get_model(), self._get_uncertainty())

    def compute_zeros(self) -> list[list[Array]]:
        """Compute the discrete zeros of each input-output pair. A real zero above 1 causes an inverse response.

        Returns:
            Nested lists, in which `zeros[i][j]` is the array for output i and input j.
        """
        model = self._get_model()
        m, p = model.D.shape
        return [[compute_zeros(model, i, j) for j in range(p)] for i in range(m)]

    def compute_relative_gain_array(self, inputs: Any = None, outputs: Any = None) -> Estimate:
        """Compute Bristol's array `G * inv(G)'` of the steady-state gains G, which shows how single loops interact.

        Args:
            inputs: the names or indices of the inputs; by default all.
            outputs: the names or indices of equally many outputs; by default all.

        Returns:
            `.mean` and `.std`, with a row per output and a column per input, in the model's order.

        Raises:
            ValueError: if the numbers of inputs and outputs differ, or their gains are singular.
        """
        model = self._get_model()
        is_input = select_channels(model.input_names if inputs is None else inputs, model.input_names, "inputs")
        is_output = select_channels(model.output_names if outputs is None else outputs, model.output_names, "outputs")
        if is_input.sum() != is_output.sum() or not is_input.any():
            raise ValueError(
                f"A relative gain array needs equally many inputs and outputs, not {is_input.sum()} and "
                f"{is_output.sum()}; choose them with inputs= and outputs=."
            )
        return compute_relative_gains(model, self._get_uncertainty(), is_output, is_input)

    def sample_models(self, count: int = 100, seed: int | None = 0) -> list[InnovationModel]:
        """Draw models from the uncertainty. Controllers are checked for stability on such models.

        Args:
            count: the number of models.
            seed: the seed of the draws; None gives different ones at each call.

        Returns:
            The models, which may differ in order.

        Raises:
            ValueError: if `uncertainty_` is None.
        """
        model = self._get_model()
        if self.uncertainty_ is None:
            raise ValueError(NO_UNCERTAINTY)
        return sample_models(model, self.uncertainty_, as_count(count, "count"), seed)

    def smooth_outputs(self, data: Trajectory) -> Estimate:
        """Fill the missing outputs of a run from past and future samples.

        Args:
            data: a run of T samples.

        Returns:
            `.mean` and `.std`, each (T, m). Measured outputs are unchanged.
        """
        return smooth_outputs(self._get_model(), data)

    def monitor(self) -> MonitoredTracker:
        """Create a tracker that also detects changes of the plant.

        Returns:
            A tracker of `model_`, whose `alarms` report when the plant departs from that model.
        """
        return MonitoredTracker(self._get_model(), self._count_training_samples())

    def detect_changes(self, data: Trajectory) -> ChangeReport:
        """Detect changes of the plant in a recorded run.

        Args:
            data: a run of T samples.

        Returns:
            The `.alarms` that `monitor()` raises on `data`, and `.is_alarmed` (T,): whether one is active.
        """
        return detect_changes(self._get_model(), self._count_training_samples(), data)

    def _count_training_samples(self) -> float:
        """Return the number of samples to which `model_` was fitted."""
        diagnostics = getattr(self, "diagnostics_", None)
        return diagnostics.sample_count if isinstance(diagnostics, FitDiagnostics) else ASSUMED_SAMPLE_COUNT

    def _set_identification(self, result: Identification) -> None:
        """Set `model_` from `result`, and defer the computation of `uncertainty_` to its first access."""
        self.model_ = result.model
        vars(self).pop("uncertainty_", None)
        self._compute_uncertainty = partial(estimate_uncertainty, result)

    def _get_uncertainty(self) -> ModelUncertainty:
        """Return `uncertainty_`. If it is None, warn and return one that gives NaN deviations."""
        if self.uncertainty_ is None:
            warnings.warn(f"{NO_UNCERTAINTY} Its standard deviations are NaN.", stacklevel=3)
            return replace(make_exact_uncertainty(self._get_model()), root=np.full((1, 1), np.nan))
        return self.uncertainty_

    def _get_model(self) -> InnovationModel:
        """Return `model_`, or raise ValueError if the estimator is not fitted."""
        self.require_fit("model_")
        return self.model_


def estimate_dead_time(estimator: ModelEstimator, uncertainty: ModelUncertainty) -> Estimate:
    """Return the dead times (m, p) that were given or fitted, and for the other pairs what their response shows."""
    measured = measure_dead_time(estimator.model_, uncertainty)
    diagnostics = getattr(estimator, "diagnostics_", None)
    if not isinstance(diagnostics, FitDiagnostics) or diagnostics.dead_time is None:
        return measured
    fitted = np.array([diagnostics.dead_time, diagnostics.dead_time_std])
    return Estimate(*np.where(np.isnan(fitted), measured, fitted))
