"""The running filter of `AdaptiveKalman`."""

from dataclasses import replace
from typing import Any, ClassVar, Protocol, Self

from latentgym.core.files import PathLike
from latentgym.core.linalg import replace_zero_scales
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import Array
from latentgym.estimators.monitor import BLOCK_ROWS, MonitoredTracker
from latentgym.online.learner import (
    Learner,
    add_samples,
    continue_learning,
    estimate_model,
    filter_history,
)
from latentgym.online.update import Stage, take_alarm
from latentgym.online.windows import WindowBuffer
from latentgym.persistence.schema import SavedEstimator, SavedTracker, save_content
from latentgym.statespace.change_detection import Inspection
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.uncertainty import ModelUncertainty

MAX_WAITING_WORK = 1e7  # rows x the moments' entries; many rows at once cost less per row
SHORT_BLOCK_ROWS = 32  # after an alarm, and in a control loop, where a late model is costly


class LearnerSource(Protocol):
    learner_: Learner

    def to_saved(self) -> SavedEstimator: ...

    def with_learner(self, learner: Learner) -> Self: ...


class AdaptiveTracker(MonitoredTracker):
    """A tracker that goes on learning. `model` is its current `InnovationModel`, whose state is the tracker's.

    `reset()` returns to the estimator's model. `restart()` begins a new run and keeps what was learned.
    """

    running: ClassVar[tuple[str, ...]] = (*MonitoredTracker.running, "_learner", "_windows", "_changed_count")

    is_in_loop = False
    expects_loads = False  # as under a set point; a mean per block would otherwise hide slow modes

    def __init__(self, estimator: LearnerSource) -> None:
        self._estimator = estimator
        super().__init__(estimator.learner_.model, estimator.learner_.sample_count)

    def reset(self) -> Array:
        self._learner, self._changed_count = self._estimator.learner_, 0  # the samples since an alarm began
        self._set_model(self._learner.model)
        self._windows = WindowBuffer(self._learner.fit.recent.lags, *self._shapes[0], *self._shapes[1])
        state, self._block_rows = super().reset(), SHORT_BLOCK_ROWS
        return state

    @property
    def sample_count(self) -> int:
        """The samples behind `model`. Those from before a change count by their weight."""
        return self._learner.sample_count

    @property
    def count_since_alarm(self) -> int | None:
        """The samples that have been learned from since the latest suspected change; None if there is none."""
        fit = self._learner.fit
        return None if fit.outdated is None else fit.updated_count

    @property
    def minimal_model(self) -> InnovationModel:
        """`model` without spare states, in a basis of its own and about its own operating point."""
        return self._learner.minimal_model

    @limit_blas_threads
    def estimate_model(self) -> tuple[InnovationModel, ModelUncertainty | None]:
        """Return an equivalent of `minimal_model`, and its uncertainty."""
        return estimate_model(self._learner)

    def to_estimator(self) -> Any:
        """Return an `AdaptiveKalman` that is fitted to all samples so far, for gains, forecasts and controllers."""
        return self._estimator.with_learner(self._learner)

    def save(self, path: PathLike) -> None:
        """Write an .npz file from which `lg.load` resumes this tracker at the same sample."""
        save_content(path, self.to_saved())

    def to_saved(self) -> SavedTracker:
        return SavedTracker(self._estimator.to_saved(), self.get_running_state())

    def set_running_state(self, state: dict[str, Any]) -> None:
        super().set_running_state(state)
        self._set_model(self._learner.model)
        self._detector.set_model(self.model, self.sample_count)

    def _take_rows(self, u: Array, input_std: Array, y: Array, may_alarm: bool = True) -> Inspection:
        transform, p = self._learner.transform, u.shape[1]
        y = self._windows.mask_sentinels(y, transform.mean[p:], replace_zero_scales(transform.scale[p:]))
        result = super()._take_rows(u, input_std, y, self._learner.is_settled)
        self._windows.append(u, y, result)
        if self._changed_count:
            self._changed_count += len(y)
        elif self._detector.has_alarmed:
            self._changed_count = len(y) - int(result.is_alarmed.argmax())
        return result

    def _end_block(self, is_run_over: bool = False) -> None:
        super()._end_block()
        if self._changed_count:
            # A load may have changed, so no window is to span the alarm. But a series of alarms must not drop them all.
            if not self._learner.fit.is_undecided or (self.expects_loads and self._windows.has_enough_windows):
                self._windows.truncate(self._changed_count)
            self._detector.clear()
            self._learner, self._changed_count = replace(self._learner, fit=take_alarm(self._learner.fit)), 0
        new_count = self._windows.new_count
        if (
            is_run_over
            or new_count * self._learner.fit.recent.factor.size >= MAX_WAITING_WORK
            or self._learner.fit.is_due(new_count)
        ):
            self._learn(is_run_over)
        if is_run_over:
            self._windows.truncate(0)
        is_updating, is_settled = self._learner.fit.is_due(), self._learner.is_settled
        self._block_rows = 1 if is_updating else BLOCK_ROWS if is_settled and not self.is_in_loop else SHORT_BLOCK_ROWS

    @limit_blas_threads
    def _learn(self, is_run_over: bool) -> None:
        """Add the waiting samples to the moments, and run one stage of an update if one is due."""
        if self._learner.fit.stage == Stage.IDLE or is_run_over:
            has_own_mean = self.expects_loads and self._learner.fit.is_undecided
            self._learner = add_samples(self._learner, *self._windows.take_windows(is_run_over), has_own_mean)
        if self._learner.fit.is_due():
            self._learner = continue_learning(self._learner, self._windows.get_history)
        if self._learner.model is not self.model:
            self._adopt_model()

    def _adopt_model(self) -> None:
        """The old filter's state would start a transient in the new one, so that one runs over the latest samples."""
        self._set_model(self._learner.model)
        _, state, self._excess = filter_history(self.model, *self._windows.get_history())
        self._signal[self._x], self._is_fast = state, self._is_fast and self._excess.is_zero
        self._detector.set_model(self.model, self.sample_count)
        self._detector.set_filter_state(state, self._excess)
