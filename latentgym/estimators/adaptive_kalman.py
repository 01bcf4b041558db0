"""The estimator that goes on learning."""

import copy
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from latentgym.core.limits import MAX_ORDER
from latentgym.core.validation import Array, as_size
from latentgym.data.trajectory import Trajectory
from latentgym.estimators.adaptive_tracker import AdaptiveTracker
from latentgym.estimators.base import accept_runs
from latentgym.estimators.learned_kalman import LearnedKalman
from latentgym.estimators.plant_summary import summarize_plant
from latentgym.estimators.summary import describe_delays
from latentgym.identification import BOX_JENKINS, STATE_SPACE, FeedthroughOption, FitOptions, Identification
from latentgym.online.learner import Learner, estimate_model, start_learner
from latentgym.statespace.change_detection import ChangeReport
from latentgym.statespace.model import Forecast


class AdaptiveKalman(LearnedKalman):
    """A `LearnedKalman` whose tracker goes on learning, in constant memory, and follows changes of the plant.

    `fit` takes the first few hundred samples, and settles dead time and feedthrough. The tracker adds each further
    sample to the lagged moments, refines the model on them as they grow, and revises its order and offsets. When its
    change detector raises an alarm, it forgets what the new samples contradict.

    Args:
        order: fixes the number of states, without those of dead time.
        max_order: the size of the state, up to which the order may grow; by default that of the first fit, plus half
            or at least 3. A state is zero until the model needs it.
        feedthrough, intercept: as for `LearnedKalman`.

    `model_` is the first fit's model. `estimate`, `predict` and `forecast` learn along each run, as a new tracker does.
    """

    saved = (*LearnedKalman.saved, "learner_")
    is_adaptive = True

    def __init__(
        self,
        order: int | None = None,
        max_order: int | None = None,
        *,
        feedthrough: FeedthroughOption = None,
        intercept: bool | None = None,
    ) -> None:
        self.order = order
        self.max_order = max_order
        self.feedthrough = feedthrough
        self.intercept = intercept

    def online(self) -> AdaptiveTracker:
        self.require_fit("learner_")
        return AdaptiveTracker(copy.copy(self))

    @accept_runs
    def estimate(self, data: Trajectory) -> Array:
        return self._track(data)[0]

    @accept_runs
    def predict(self, data: Trajectory) -> Array:
        return self._track(data)[1]

    def forecast(self, data: Trajectory, u: ArrayLike | None = None, steps: int | None = None) -> Forecast:
        return LearnedKalman.forecast(self._track(data)[2].to_estimator(), data, u, steps)

    def detect_changes(self, data: Trajectory) -> ChangeReport:
        """Return the alarms of a tracker that learns along `data`. Each ends at once, as the tracker adapts."""
        alarms = self._track(data)[2].alarms
        return ChangeReport(alarms, np.isin(np.arange(len(data)), [alarm.sample for alarm in alarms]))

    def summary(self) -> str:
        """That of the first fit; after `tracker.to_estimator()`, the current plant."""
        self.require_fit("learner_")
        learner, model = self.learner_, self.model_
        sizes = f"The state has {learner.model.core.order} entries, of which {model.core.order} are in use."
        if self.diagnostics_ is not None:
            return f"{super().summary()}\n{sizes}"
        title = f"{type(self).__name__}, from the equivalent of {learner.sample_count:,} samples"
        return "\n".join(
            [
                title,
                *summarize_plant(self),
                *describe_delays(model),
                sizes,
            ]
        )

    def with_learner(self, learner: Learner) -> Self:
        """Return a copy that is fitted as `learner` is. It has no `diagnostics_`, as those need the samples."""
        estimator, (model, uncertainty) = type(self)(**self.settings()), estimate_model(learner)
        vars(estimator).update(model_=model, uncertainty_=uncertainty, learner_=learner, diagnostics_=None, notes_=[])
        return estimator

    def _get_options(self) -> FitOptions:
        if as_size(self.max_order, "max_order", MAX_ORDER) and self.order is not None:
            raise ValueError(f"order={self.order} fixes the number of states, so leave out max_order={self.max_order}.")
        return FitOptions(
            methods=(STATE_SPACE, BOX_JENKINS),  # without its prior, an ARX model has too many parameters to refine
            order=self.order,
            feedthrough=self.feedthrough,
            intercept=self.intercept,
            polish=True,
            remove_spikes=True,
        )

    def _set_identification(self, result: Identification) -> None:
        self.learner_ = start_learner(result, self._get_options(), self.max_order)
        super()._set_identification(result)

    def _count_training_samples(self) -> float:
        return self.learner_.sample_count

    def _track(self, data: Trajectory) -> tuple[Array, Array, AdaptiveTracker]:
        """Return the predicted states and outputs, and the tracker after them."""
        tracker = self.online()
        u, y = tracker.model.select_signals(data)
        states, starts, models = np.empty((len(y), tracker.model.order)), [0], [tracker.model]
        state = tracker.state
        for t in range(len(y)):
            states[t], state = state, tracker.step(u[t], y[t])
            if tracker.model is not models[-1]:
                starts.append(t + 1)
                models.append(tracker.model)
        predictions, inputs = np.empty(y.shape), models[0].prepare_inputs(u)[0]
        for start, stop, model in zip(starts, [*starts[1:], len(y)], models, strict=True):
            predictions[start:stop] = states[start:stop] @ model.C.T + inputs[start:stop] @ model.D.T + model.y_offset
        return states, predictions, tracker
