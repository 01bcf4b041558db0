"""The estimator that continues to learn after its fit."""

import copy
from itertools import pairwise
from typing import Self, override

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
from latentgym.online.initialization import start_learner
from latentgym.online.learner import Learner, estimate_model
from latentgym.statespace.change_detection import ChangeReport
from latentgym.statespace.model import Forecast


class AdaptiveKalman(LearnedKalman):
    """A `LearnedKalman` whose tracker continues to learn, in constant memory, and follows changes of the plant.

    `fit` takes the first few hundred samples, and fixes dead time and feedthrough. The tracker adds each further
    sample to the lagged moments, refines the model on them as they grow, and revises its order and offsets. When its
    change detector raises an alarm, it reduces the weight of the earlier samples if the new ones contradict them.

    `estimate`, `predict` and `forecast` learn along each run, as a new tracker does.

    Args:
        order: The number of states, without those of dead time. None lets the data decide, and lets it grow.
        max_order: The size of the state, up to which the order may grow. By default it is the order of the first fit,
            plus half of that or at least 3. A state is zero until the model needs it. It excludes `order`.
        feedthrough: Whether `y[t]` may depend on `u[t]`; or the inputs, by name or index, for which it may. None lets
            the data decide.
        intercept: Whether to fit an operating point, or to take it as zero. None lets the data decide.

    Attributes:
        model_: The `InnovationModel` of the first fit. A tracker's current one is `tracker.model`.
        learner_: The moments and the model from which each tracker starts.

    Examples:
        >>> import numpy as np
        >>> import latentgym as lg
        >>> from scipy.signal import lfilter
        >>> u, noise = np.random.default_rng(0).standard_normal((2, 1000))
        >>> y = lfilter([0, 1], [1, -0.5], u) + 0.1 * noise
        >>> tracker = lg.AdaptiveKalman().fit(lg.Trajectory(u[:300], y[:300])).online()
        >>> for t in range(300, 1000):
        ...     state = tracker.step(u[t], y[t])
        >>> tracker.to_estimator().compute_dc_gain().mean.round(1)
        array([[2.]])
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
        """Start a running filter that continues to learn.

        Returns:
            An independent tracker at t = 0. What it learns does not change this estimator.

        Raises:
            ValueError: If the estimator is not fitted.
        """
        self.require_fit("learner_")
        return AdaptiveTracker(copy.copy(self))

    @override
    @accept_runs
    def estimate(self, data: Trajectory) -> Array:
        states, _, _ = self._run_tracker(data)
        return states

    @override
    @accept_runs
    def predict(self, data: Trajectory) -> Array:
        _, predictions, _ = self._run_tracker(data)
        return predictions

    @override
    def forecast(self, data: Trajectory, u: ArrayLike | None = None, steps: int | None = None) -> Forecast:
        _, _, tracker = self._run_tracker(data)
        return LearnedKalman.forecast(tracker.to_estimator(), data, u, steps)

    def detect_changes(self, data: Trajectory) -> ChangeReport:
        """Find the changes of the plant, with a tracker that learns along `data`.

        Args:
            data: One run of T samples.

        Returns:
            The alarms, and the alarm flags (T,). Each alarm lasts one sample, as the tracker adapts to the change.
        """
        _, _, tracker = self._run_tracker(data)
        alarms = tracker.alarms
        is_alarmed = np.isin(np.arange(len(data)), [alarm.sample for alarm in alarms])
        return ChangeReport(alarms, is_alarmed)

    def summary(self) -> str:
        """Describe the first fit; or the current plant, for the result of `tracker.to_estimator()`.

        Returns:
            Several lines of text.
        """
        self.require_fit("learner_")
        state_size = self.learner_.model.core.order
        sizes = f"The state has {state_size} entries, of which {self.model_.core.order} are in use."
        if self.diagnostics_ is not None:
            return f"{super().summary()}\n{sizes}"
        title = f"{type(self).__name__}, from the equivalent of {self.learner_.sample_count:,} samples"
        return "\n".join([title, *summarize_plant(self), *describe_delays(self.model_), sizes])

    def with_learner(self, learner: Learner) -> Self:
        """Return a copy that has the model of `learner`. Its `diagnostics_` is None, as those need the samples."""
        estimator = type(self)(**self.settings())
        model, uncertainty = estimate_model(learner)
        vars(estimator).update(model_=model, uncertainty_=uncertainty, learner_=learner, diagnostics_=None, notes_=[])
        return estimator

    @override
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

    @override
    def _set_identification(self, result: Identification) -> None:
        self.learner_ = start_learner(result, self._get_options(), self.max_order)
        super()._set_identification(result)

    @override
    def _count_training_samples(self) -> float:
        return self.learner_.sample_count

    def _run_tracker(self, data: Trajectory) -> tuple[Array, Array, AdaptiveTracker]:
        """Return the predicted states (T, n) and outputs (T, m) of a new tracker, and that tracker after `data`."""
        tracker = self.online()
        u, y = tracker.model.select_signals(data)
        states = np.empty((len(y), tracker.model.order))
        models = [tracker.model]
        starts = [0]  # the first sample of each model
        state = tracker.state
        for t in range(len(y)):
            states[t] = state
            state = tracker.step(u[t], y[t])
            if tracker.model is not models[-1]:
                models.append(tracker.model)
                starts.append(t + 1)

        inputs, _ = models[0].prepare_inputs(u)
        predictions = np.empty(y.shape)
        for model, (start, stop) in zip(models, pairwise([*starts, len(y)]), strict=True):
            predictions[start:stop] = states[start:stop] @ model.C.T + inputs[start:stop] @ model.D.T + model.y_offset
        return states, predictions, tracker
