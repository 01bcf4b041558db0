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

ASSUMED_SAMPLE_COUNT = 500  # behind a model that does not say
CONSTRAINING_OPTIONS = ("order", "history", "feedthrough", "intercept", "method", "delays", "gain_signs")
_UNCERTAINTY_LOCK = threading.RLock()


class ModelEstimator(Estimator):
    """An estimator that has a `model_`. A 95% interval is the mean ± 1.96 standard deviations."""

    @cached_property
    def uncertainty_(self) -> ModelUncertainty | None:
        """Computed at first use, until when the estimator holds its training data. None if it is unknown."""
        attributes = vars(self)
        with _UNCERTAINTY_LOCK:  # of concurrent first calls, the later ones find the result
            if "uncertainty_" not in attributes:
                attributes["uncertainty_"] = attributes.get("_compute_uncertainty", lambda: None)()
                attributes.pop("_compute_uncertainty", None)
            return cast(ModelUncertainty | None, attributes["uncertainty_"])

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle gets the uncertainty, and not the training data."""
        if "_compute_uncertainty" in vars(self):
            _ = self.uncertainty_
        return vars(self)

    def compute_verdict(self) -> Verdict:
        """Return how far the model can be trusted: `.level`, `.is_trusted`, `.findings` and `.is_gain_determined`."""
        options = [name for name in CONSTRAINING_OPTIONS if getattr(self, name, None) is not None]
        return compute_verdict(self._get_model(), self.uncertainty_, options)

    def compute_dc_gain(self) -> DcGain:
        """Return the steady gain: `.mean`, `.std` and `.is_slope`, each (m, p). An integrator has a slope instead."""
        model, uncertainty = self._get_model(), self._get_uncertainty()
        if self.uncertainty_ is None:  # an unknown error would hide every integrator
            gain = responses.compute_dc_gain(model, make_exact_uncertainty(model))
            return gain._replace(std=np.full(gain.std.shape, np.nan))
        return responses.compute_dc_gain(model, uncertainty)

    def compute_dead_time(self) -> Estimate:
        """Return the dead time from each input to each output: `.mean` and `.std`, each (m, p), in samples.

        It does not count the one sample that any sampled plant takes to respond. `box-jenkins` fits it as a real
        number. For other models it is the whole samples until the step response is significant. A dead time that was
        given has deviation 0, and a pair without a significant response has NaN.
        """
        self.require_fit("model_")
        return estimate_dead_time(self, self._get_uncertainty())

    def compute_step_response(self, steps: int = 200) -> Estimate:
        """Return `.mean` and `.std`, each (steps, m, p): entry k is the output k samples after a unit step."""
        return responses.compute_step_response(self._get_model(), self._get_uncertainty(), as_count(steps, "steps"))

    def compute_frequency_response(self, omega: ArrayLike) -> FrequencyResponse:
        """Return `.mean`, `.magnitude_std` and `.phase_std` at `omega` in rad/s, or rad/sample without a `dt`."""
        frequencies = as_floats(omega, "omega").ravel()
        return responses.compute_frequency_response(self._get_model(), self._get_uncertainty(), frequencies)

    def compute_poles(self) -> Estimate:
        """Return the discrete poles without those of dead time: `.mean` (complex) and `.std` (a distance)."""
        return responses.compute_poles(self._get_model(), self._get_uncertainty())

    def compute_zeros(self) -> list[list[Array]]:
        """Return each pair's discrete zeros, by output and then by input. A real one above 1 is an inverse response."""
        model = self._get_model()
        return [[compute_zeros(model, i, j) for j in range(len(model.input_names))] for i in range(len(model.C))]

    def compute_relative_gain_array(self, inputs: Any = None, outputs: Any = None) -> Estimate:
        """Return Bristol's array G * inv(G)' of the steady-state gains G, which shows how single loops would interact.

        Args:
            inputs, outputs: equally many names or indices; by default all.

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
        """Return models that the data allow, on which controllers are checked too. They may differ in order."""
        model = self._get_model()
        if self.uncertainty_ is None:
            raise ValueError(NO_UNCERTAINTY)
        return sample_models(model, self.uncertainty_, as_count(count, "count"), seed)

    def smooth_outputs(self, data: Trajectory) -> Estimate:
        """Return `.mean` and `.std`, each (T, m): gaps filled from past and future samples, the rest as measured."""
        return smooth_outputs(self._get_model(), data)

    def monitor(self) -> MonitoredTracker:
        """Return a tracker of `model_` that also reports, in `alarms`, when the plant departs from that model."""
        return MonitoredTracker(self._get_model(), self._count_training_samples())

    def detect_changes(self, data: Trajectory) -> ChangeReport:
        """Return the `alarms` that `monitor()` raises on `data`, and `is_alarmed` (T,): whether one is on."""
        return detect_changes(self._get_model(), self._count_training_samples(), data)

    def _count_training_samples(self) -> float:
        diagnostics = getattr(self, "diagnostics_", None)
        return diagnostics.sample_count if isinstance(diagnostics, FitDiagnostics) else ASSUMED_SAMPLE_COUNT

    def _set_identification(self, result: Identification) -> None:
        self.model_ = result.model
        vars(self).pop("uncertainty_", None)
        self._compute_uncertainty = partial(estimate_uncertainty, result)

    def _get_uncertainty(self) -> ModelUncertainty:
        if self.uncertainty_ is None:
            warnings.warn(f"{NO_UNCERTAINTY} Its standard deviations are NaN.", stacklevel=3)
            return replace(make_exact_uncertainty(self._get_model()), root=np.full((1, 1), np.nan))
        return self.uncertainty_

    def _get_model(self) -> InnovationModel:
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
