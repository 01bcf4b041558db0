"""The plugin contract: an `Estimator` learns a filter from data, and a `Tracker` runs it one sample at a time.

Shapes use `T` samples, `p` inputs, `m` outputs and `h` entries of the estimator's state. Row `t` of a run holds `y[t]`
and the `u[t]` that was applied after measuring it. NaN marks a missing value.
"""

import copy
import inspect
from abc import ABC, abstractmethod
from annotationlib import Format
from collections.abc import Callable, Mapping
from functools import lru_cache, wraps
from typing import Any, Self, cast

import numpy as np

from latentgym.core.files import PathLike
from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.persistence.schema import SavedEstimator, save_content
from latentgym.statespace.model import InnovationModel


def accept_runs[**P](method: Callable[P, Array]) -> Callable[P, Array]:
    """Decorate a method of one `Trajectory`, so that for a list of them it returns a list of results."""
    untyped_method: Any = method

    @wraps(method)
    def apply_to_runs(self: Any, data: Any) -> Any:
        if isinstance(data, list | tuple):
            return [untyped_method(self, run) for run in as_runs(data)]
        return untyped_method(self, as_runs(data)[0])

    return cast(Callable[P, Array], apply_to_runs)


class Tracker(ABC):
    """A filter that runs one sample at a time. A subclass implements `reset`, `observe` and `advance`.

    Each sample takes two calls, so that a controller can choose `u[t]` after it has seen `y[t]`:

    ```text
    state = tracker.reset()                 the predicted state for t = 0
    for each t:
        innovation = tracker.observe(y[t])  y[t] - yhat[t]
        state = tracker.advance(u[t])       the predicted state for t + 1
    ```

    `Estimator.online` creates a tracker. See `Estimator` for an example that implements both classes.
    """

    @abstractmethod
    def reset(self) -> Array | None:
        """Discard all samples, and return to `t = 0`.

        Returns:
            (h,) the predicted state for `t = 0`, or None if it is zero.
        """

    @abstractmethod
    def observe(self, y: Any) -> Array:
        """Process the measurement `y[t]`.

        Args:
            y: (m,) the outputs, with NaN for a missing one.

        Returns:
            (m,) the innovation `y[t] - yhat[t]`, which is 0 where `y` is NaN.
        """

    @abstractmethod
    def advance(self, u: Any) -> Array:
        """Process the input `u[t]`, and move to `t + 1`.

        Args:
            u: (p,) the inputs that are applied after measuring `y[t]`.

        Returns:
            (h,) the predicted state for `t + 1`.
        """

    def step(self, u: Any, y: Any) -> Array:
        """Process a whole sample: `observe(y)`, and then `advance(u)`.

        Args:
            u: (p,) the inputs `u[t]`.
            y: (m,) the outputs `y[t]`, with NaN for a missing one.

        Returns:
            (h,) the predicted state for `t + 1`.
        """
        self.observe(y)
        return self.advance(u)

    def restart(self) -> Array | None:
        """Start a new run of the same plant.

        The default calls `reset`. A tracker that learns online overrides this method to keep its learned model.

        Returns:
            (h,) the predicted state for `t = 0`, or None if it is zero.
        """
        return self.reset()

    def __copy__(self) -> Self:
        """Return a deep copy, because a shallow one would write to the buffers of the original."""
        return copy.deepcopy(self)


class Estimator(ABC):
    """Learns a state estimator from inputs `u` and outputs `y`. A subclass implements `fit` and `online`.

    `estimate` and `predict` run the tracker that `online` returns; override them only for speed.

    The constructor only stores its arguments, under their own names, and learned attributes end in `_`.
    `lg.check_estimator` tests the other rules:

    - `fit` returns `self`, does not modify the data, is repeatable, and discards any earlier fit.
    - Row `t` of `estimate` depends only on samples before `t`, and equals the tracker's state.
    - Trackers are independent of each other, and a missing output does not make their results NaN.

    Attributes:
        saved: the names of the learned attributes that `save` writes. Their values may be arrays, scalars, strings, or
            lists and dicts of those. If it is empty, the estimator cannot be saved.
        is_adaptive: whether the tracker continues to learn after `fit`.
        model_: a linear model of the plant. It is optional; `lg.LQG` and `lg.MPC` require it.

    Examples:
        A complete plugin, which predicts that each output keeps its last value:

        >>> import numpy as np
        >>> import latentgym as lg
        >>> class HoldTracker(lg.Tracker):
        ...     def __init__(self, initial_state):
        ...         self.initial_state = initial_state
        ...         self.reset()
        ...
        ...     def reset(self):
        ...         self.state = self.initial_state
        ...         return self.state
        ...
        ...     def observe(self, y):
        ...         innovation = np.nan_to_num(y - self.state)
        ...         self.state = self.state + innovation
        ...         return innovation
        ...
        ...     def advance(self, u):
        ...         return self.state
        >>> class Hold(lg.Estimator):
        ...     saved = ("mean_",)
        ...
        ...     def fit(self, data):
        ...         runs = data if isinstance(data, list) else [data]
        ...         self.mean_ = np.nanmean(np.vstack([run.y for run in runs]), axis=0)
        ...         return self
        ...
        ...     def online(self):
        ...         return HoldTracker(self.mean_)
        >>> lg.check_estimator(Hold())
        >>> run = lg.Trajectory(u=np.zeros(4), y=[1.0, 2.0, np.nan, 6.0])
        >>> Hold().fit(run).predict(run).ravel()
        array([3., 1., 2., 2.])
    """

    saved: tuple[str, ...] = ()
    is_adaptive = False
    model_: InnovationModel

    @abstractmethod
    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        """Learn from data, and discard any earlier fit.

        Args:
            data: one run, or several runs of the same plant.

        Returns:
            This estimator.
        """

    @abstractmethod
    def online(self) -> Tracker:
        """Create a tracker that runs the fitted filter.

        Returns:
            A new tracker at `t = 0`, which shares no mutable state with any other.
        """

    @accept_runs
    def estimate(self, data: Trajectory) -> Array:
        """Compute the predicted states `x[t|t-1]` of a run.

        Args:
            data: a run of T samples, or a list of runs.

        Returns:
            (T, h) the states, or a list with those of each run. Row `t` depends only on samples before `t`.
        """
        tracker = self.online()
        # Each state is copied, because a tracker may return an array that it later overwrites.
        initial_state = copy.deepcopy(tracker.reset())
        next_states = []
        for u, y in zip(data.u, data.y, strict=True):
            tracker.observe(y)
            next_states.append(np.array(tracker.advance(u)))
        if initial_state is None:
            initial_state = np.zeros_like(next_states[0])
        return np.array([initial_state, *next_states[:-1]], dtype=float)

    @accept_runs
    def predict(self, data: Trajectory) -> Array:
        """Compute the one-step predictions `yhat[t]` of a run, including those of missing outputs.

        Args:
            data: a run of T samples, or a list of runs.

        Returns:
            (T, m) the predictions in the units of `data.y`, or a list with those of each run. Row `t` depends only on
                outputs before `t`.
        """
        tracker = self.online()
        predictions = np.empty(data.y.shape)
        for t, (u, y) in enumerate(zip(data.u, data.y, strict=True)):
            if np.isnan(y).any():
                predictions[t] = _compute_next_prediction(tracker, len(y))
                tracker.observe(y)
            else:
                innovation = tracker.observe(y)
                predictions[t] = y - innovation
            tracker.advance(u)
        return predictions

    def summary(self) -> str:
        """Describe the fit.

        Returns:
            Text to print. The default is `repr(self)`.
        """
        return repr(self)

    def settings(self) -> dict[str, Any]:
        """Return the constructor's arguments.

        Returns:
            The values by parameter name, so that `type(self)(**self.settings())` is an unfitted copy.
        """
        return {name: getattr(self, name) for name in _get_setting_names(type(self))}

    def save(self, path: PathLike) -> None:
        """Write the settings and the attributes in `saved` to a file that `lg.load` restores exactly.

        Args:
            path: the `.npz` file to create or replace.

        Raises:
            ValueError: if `saved` is empty, the estimator is not fitted, or a value has an unsupported type.
        """
        save_content(path, self.to_saved())

    def to_saved(self) -> SavedEstimator:
        """Convert the estimator to the record that `save` writes.

        Returns:
            The class name, the settings and the attributes in `saved`.

        Raises:
            ValueError: if `saved` is empty, or the estimator is not fitted.
        """
        class_name = type(self).__name__
        if not self.saved:
            raise ValueError(f"{class_name} cannot be saved: its class names no attributes in `saved`.")
        self.require_fit(*self.saved)
        learned = {name: getattr(self, name) for name in self.saved}
        return SavedEstimator(class_name, self.settings(), learned)

    def require_fit(self, *learned: str) -> None:
        """Check that `fit` has been called.

        Args:
            *learned: the names of attributes that `fit` sets.

        Raises:
            ValueError: if one of those attributes is not set.
        """
        if not all(hasattr(self, name) for name in learned):
            raise ValueError(f"This {type(self).__name__} is not fitted yet; call fit(data) first.")

    def __repr__(self) -> str:
        """Return the constructor call, with the arguments that differ from their defaults."""
        arguments = []
        for name, parameter in get_parameters(type(self)).items():
            value_text = repr(getattr(self, name, parameter.default))
            if value_text != repr(parameter.default):  # compared as text, because == on arrays is elementwise
                arguments.append(f"{name}={value_text}")
        return f"{type(self).__name__}({', '.join(arguments)})"


def get_parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a class or function, by name."""
    # Annotations are not evaluated, because a plugin may import their types only for a type checker.
    return inspect.signature(factory, annotation_format=Format.STRING).parameters


@lru_cache
def _get_setting_names(estimator_class: type) -> tuple[str, ...]:
    """Return the constructor's parameter names. They are cached, because inspection takes a tenth of a small fit."""
    return tuple(get_parameters(estimator_class))


def _compute_next_prediction(tracker: Tracker, output_count: int) -> Array:
    """Return `yhat[t]` (m,) without modifying `tracker`: the innovation of the measurement 0 is `-yhat[t]`."""
    innovation = copy.deepcopy(tracker).observe(np.zeros(output_count))
    return -np.asarray(innovation)
