"""The running filter of `AdaptiveKalman`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Protocol, Self, override

from latentgym.core.files import PathLike
from latentgym.core.linalg import replace_zero_scales
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import Array
from latentgym.estimators.monitor import BLOCK_ROWS, MonitoredTracker
from latentgym.online.learner import Learner, add_samples, continue_learning, estimate_model, filter_history
from latentgym.online.update import Stage, split_moments_at_alarm
from latentgym.online.windows import WindowBuffer
from latentgym.persistence.schema import SavedEstimator, SavedTracker, save_content
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.uncertainty import ModelUncertainty

MAX_PENDING_WORK = 1e7  # rows x the moments' entries; many rows at once cost less per row
SHORT_BLOCK_ROWS = 32  # after an alarm, and in a control loop, where a late model is costly


class LearnerSource(Protocol):
    """What the tracker needs of `AdaptiveKalman`, which imports this module."""

    learner_: Learner

    def to_saved(self) -> SavedEstimator:
        """Return the estimator's record."""

    def with_learner(self, learner: Learner) -> Self:
        """Return a copy of the estimator that has the model of `learner`."""


class AdaptiveTracker(MonitoredTracker):
    """A tracker that continues to learn its model. `AdaptiveKalman.online` returns one.

    `restart` and `save` keep the learned model. `reset` returns to the estimator's model.

    Attributes:
        model: The current `InnovationModel`, whose state is the tracker's.
        is_in_loop: Whether a controller uses the model, so that samples are processed in short blocks.
        expects_loads: Whether each block after an alarm has its own mean, as under a set point. Without a set point,
            that would hide slow modes.
    """

    saved_fields: ClassVar[Mapping[str, str]] = {
        **MonitoredTracker.saved_fields,
        "learner": "_learner",
        "window_buffer": "_windows",
        "samples_since_alarm": "_alarm_age",
    }

    is_in_loop = False
    expects_loads = False

    def __init__(self, estimator: LearnerSource) -> None:
        self._estimator = estimator
        super().__init__(estimator.learner_.model, estimator.learner_.sample_count)

    @override
    def reset(self) -> Array:
        self._learner = self._estimator.learner_
        self._alarm_age = 0  # the samples since an alarm began, until the end of the block handles it
        self._set_model(self._learner.model)
        self._windows = WindowBuffer(self._learner.fit.recent.lags, *self._input_shape, *self._output_shape)
        state = super().reset()
        self._block_size = SHORT_BLOCK_ROWS
        return state

    @property
    def sample_count(self) -> int:
        """The number of samples to which `model` is fitted. Those from before a change count by their weight."""
        return self._learner.sample_count

    @property
    def count_since_alarm(self) -> int | None:
        """The number of samples learned from since the latest suspected change; None if there is none."""
        fit = self._learner.fit
        return None if fit.outdated is None else fit.updated_count

    @property
    def minimal_model(self) -> InnovationModel:
        """`model` without spare states, in a basis of its own and about its own operating point."""
        return self._learner.minimal_model

    @limit_blas_threads
    def estimate_model(self) -> tuple[InnovationModel, ModelUncertainty | None]:
        """Compute the uncertainty of the current model.

        Returns:
            An equivalent of `minimal_model`, and its uncertainty in the same basis, or None if that is unavailable.
        """
        return estimate_model(self._learner)

    def to_estimator(self) -> Any:
        """Convert the current model to an estimator, for gains, forecasts and controllers.

        Returns:
            An `AdaptiveKalman` that is fitted to all samples so far.
        """
        return self._estimator.with_learner(self._learner)

    def save(self, path: PathLike) -> None:
        """Write a file from which `lg.load` resumes this tracker at the same sample.

        Args:
            path: The .npz file to write.
        """
        save_content(path, self.to_saved())

    def to_saved(self) -> SavedTracker:
        """Return the record that `save` writes."""
        return SavedTracker(self._estimator.to_saved(), self.get_running_state())

    @override
    def set_running_state(self, state: dict[str, Any]) -> None:
        super().set_running_state(state)
        self._set_model(self._learner.model)
        self._detector.set_model(self.model, self.sample_count)

    @override
    def _inspect_rows(self, u: Array, input_std: Array, y: Array) -> None:
        transform = self._learner.transform
        p = u.shape[1]
        y = self._windows.mask_sentinels(y, transform.mean[p:], replace_zero_scales(transform.scale[p:]))
        inspection = self._detector.inspect(u - self._tap_offset, input_std, y, may_alarm=self._learner.is_settled)
        self._windows.append(u, y, inspection)
        if self._alarm_age:
            self._alarm_age += len(y)
        elif self._detector.has_alarmed:
            self._alarm_age = len(y) - int(inspection.is_alarmed.argmax())

    @override
    def _end_block(self, *, is_run_over: bool = False) -> None:
        super()._end_block()
        if self._alarm_age:
            self._handle_alarm()
        fit = self._learner.fit
        pending_count = self._windows.pending_count
        pending_work = pending_count * fit.recent.factor.size
        if is_run_over or pending_work >= MAX_PENDING_WORK or fit.is_due(pending_count):
            self._update_learner(is_run_over=is_run_over)
        if is_run_over:
            self._windows.truncate(0)
        self._block_size = self._choose_block_size()

    def _handle_alarm(self) -> None:
        """Separate the samples before the alarm from those after it, and reset the detector."""
        fit = self._learner.fit
        # A load may have changed, so no window may span the alarm. But repeated alarms must not drop every window.
        if not fit.is_undecided or (self.expects_loads and self._windows.has_enough_windows):
            self._windows.truncate(self._alarm_age)
        self._detector.clear()
        self._learner = replace(self._learner, fit=split_moments_at_alarm(fit))
        self._alarm_age = 0

    def _choose_block_size(self) -> int:
        """Return the number of samples until `_end_block` runs again."""
        if self._learner.fit.is_due():  # an update runs one stage per sample
            return 1
        if self._learner.is_settled and not self.is_in_loop:
            return BLOCK_ROWS
        return SHORT_BLOCK_ROWS

    @limit_blas_threads
    def _update_learner(self, *, is_run_over: bool) -> None:
        """Add the pending samples to the moments, and run one stage of an update if one is due."""
        if self._learner.fit.stage == Stage.IDLE or is_run_over:
            has_own_mean = self.expects_loads and self._learner.fit.is_undecided
            samples, is_usable = self._windows.take_windows(is_run_over=is_run_over)
            self._learner = add_samples(self._learner, samples, is_usable, has_own_mean=has_own_mean)
        if self._learner.fit.is_due():
            self._learner = continue_learning(self._learner, self._windows.get_history)
        if self._learner.model is not self.model:
            self._adopt_model()

    def _adopt_model(self) -> None:
        """Switch the filter and the detector to the learner's model."""
        self._set_model(self._learner.model)
        # The old filter's state would start a transient in the new one, so the new one runs over the latest samples.
        _, state, self._excess = filter_history(self.model, *self._windows.get_history())
        self._signal[self._x] = state
        self._is_fast = self._is_fast and self._excess.is_zero
        self._detector.set_model(self.model, self.sample_count)
        self._detector.set_filter_state(state, self._excess)
