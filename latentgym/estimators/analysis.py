"""What an estimator with a `model_` says about the plant, and how far that can be trusted."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentgym.core.validation import as_count, as_floats
from latentgym.data.trajectory import Trajectory
from latentgym.estimators.base import Estimator
from latentgym.estimators.monitor import MonitoredTracker
from latentgym.identification import FitDiagnostics, Identification, estimate_uncertainty
from latentgym.statespace import uncertainty as responses
from latentgym.statespace.change_detection import ChangeReport, detect_changes
from latentgym.statespace.dead_time import measure_dead_time
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.smoothing import smooth_outputs
from latentgym.statespace.uncertainty import DcGain, Estimate, FrequencyResponse, ModelUncertainty

ASSUMED_SAMPLE_COUNT = 500  # behind a model that does not say
NO_UNCERTAINTY = "This model has no uncertainty: it is from a version 1 file or a plugin, or has over 3,000 parameters."


class ModelEstimator(Estimator):
    """An estimator that has a `model_`. A 95% interval is the mean ± 1.96 standard deviations."""

    @cached_property
    def uncertainty_(self) -> ModelUncertainty | None:
        """Computed at first use, until when the estimator holds its training data. None if it is unknown."""
        compute: Callable[[], ModelUncertainty | None] = vars(self).get("_compute_uncertainty", lambda: None)
        uncertainty = compute()
        vars(self).pop("_compute_uncertainty", None)
        return uncertainty

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle gets the uncertainty, and not the training data."""
        if "_compute_uncertainty" in vars(self):
            _ = self.uncertainty_
        return vars(self)

    def compute_dc_gain(self) -> DcGain:
        """Return the steady gain: `.mean`, `.std` and `.is_slope`, each (m, p). An integrator has a slope instead."""
        model, uncertainty = self._get_model(), self._get_uncertainty()
        if self.uncertainty_ is None:  # an unknown error would hide every integrator
            gain = responses.compute_dc_gain(model, responses.make_exact_uncertainty(model))
            return gain._replace(std=np.full(gain.std.shape, np.nan))
        return responses.compute_dc_gain(model, uncertainty)

    def compute_dead_time(self) -> Estimate:
        """Return the dead time from each input to each output: `.mean` and `.std`, each (m, p), in samples.

        It does not count the one sample that any sampled plant takes to respond. `box-jenkins` fits it as a real
        number. For other models it is the whole samples until the step response is significant. A dead time that was
        given has deviation 0, and a pair without a significant response has NaN.
        """
        return self._estimate_dead_time(self._get_uncertainty())

    def _estimate_dead_time(self, uncertainty: ModelUncertainty | None = None) -> Estimate:
        model = self._get_model()
        measured = measure_dead_time(model, uncertainty or self.uncertainty_ or responses.make_exact_uncertainty(model))
        diagnostics = getattr(self, "diagnostics_", None)
        if not isinstance(diagnostics, FitDiagnostics) or diagnostics.dead_time is None:
            return measured
        fitted = np.array([diagnostics.dead_time, diagnostics.dead_time_std])
        return Estimate(*np.where(np.isnan(fitted), measured, fitted))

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

    def sample_models(self, count: int = 100, seed: int | None = 0) -> list[InnovationModel]:
        """Return models that the data allow, drawn from the asymptotic distribution. They may differ in order."""
        model = self._get_model()
        if self.uncertainty_ is None:
            raise ValueError(NO_UNCERTAINTY)
        return responses.sample_models(model, self.uncertainty_, as_count(count, "count"), seed)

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
            return replace(responses.make_exact_uncertainty(self._get_model()), root=np.full((1, 1), np.nan))
        return self.uncertainty_

    def _get_model(self) -> InnovationModel:
        self.require_fit("model_")
        return self.model_
