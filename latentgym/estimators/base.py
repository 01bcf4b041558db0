"""The plugin contract."""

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


def get_parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Annotations stay text, as a plugin's may name types that it imports only for a type checker."""
    return inspect.signature(factory, annotation_format=Format.STRING).parameters


@lru_cache
def _get_setting_names(estimator_class: type) -> tuple[str, ...]:
    """Return the constructor's parameters. Inspecting them takes a tenth of a small fit, hence the cache."""
    return tuple(get_parameters(estimator_class))


def accept_runs[**P](method: Callable[P, Array]) -> Callable[P, Array]:
    """Let a method of one Trajectory also take a list of them, and then return a list."""

    @wraps(method)
    def call(self: Any, data: Any) -> Any:
        single: Any = method
        return [single(self, run) for run in as_runs(data)] if isinstance(data, list | tuple) else single(self, data)

    return cast(Callable[P, Array], call)


class Tracker(ABC):
    """A running filter. At each sample: `observe(y[t])`, choose u[t], then `advance(u[t])`."""

    @abstractmethod
    def reset(self) -> Array | None:
        """Forget all samples, and return the predicted state (h,) for t = 0; None stands for zeros."""

    @abstractmethod
    def observe(self, y: Any) -> Array:
        """Take y[t] (m,) and return the innovation y[t] - yhat[t], which is 0 where y is NaN."""

    @abstractmethod
    def advance(self, u: Any) -> Array:
        """Take u[t] (p,) and return the predicted state (h,) for t + 1."""

    def restart(self) -> Array | None:
        """`reset` for a new run of the same plant: a tracker that goes on learning keeps what it has learned."""
        return self.reset()

    def step(self, u: Any, y: Any) -> Array:
        """`observe` and `advance` at once."""
        self.observe(y)
        return self.advance(u)

    def __copy__(self) -> Self:
        """A copy that shared its buffers would disturb the original."""
        return copy.deepcopy(self)


class Estimator(ABC):
    """Learns a state estimator from `u` and `y`. Subclasses write `fit` and `online`.

    The constructor only stores its arguments, under their own names; learned attributes end in `_`.
    Set `model_` to work with `lg.LQG`, and name the learned attributes in `saved` to be saveable.
    """

    saved: tuple[str, ...] = ()
    is_adaptive = False  # whether its tracker goes on learning
    model_: InnovationModel

    @abstractmethod
    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        """Learn from one run or several, forgetting any earlier fit."""

    @abstractmethod
    def online(self) -> Tracker:
        """An independent running copy of the filter, at t = 0."""

    @accept_runs
    def estimate(self, data: Trajectory) -> Array:
        """Predicted states (T, h): row t uses only samples before t. A list of runs gives a list."""
        tracker = self.online()
        first = tracker.reset()
        states = [None if first is None else np.array(first)]
        for u, y in zip(data.u, data.y, strict=True):
            tracker.observe(y)
            states.append(np.array(tracker.advance(u)))
        if first is None:
            states[0] = np.zeros_like(states[1])
        return np.array(states[:-1], dtype=float)

    @accept_runs
    def predict(self, data: Trajectory) -> Array:
        """One-step predictions (T, m) in the user's units: row t uses no output from t on."""
        tracker = self.online()
        predictions = np.empty(data.y.shape)
        for t, (u, y) in enumerate(zip(data.u, data.y, strict=True)):
            if np.isnan(y).any():  # a gap hides the prediction, so ask a copy what it makes of zero
                predictions[t] = -np.asarray(copy.deepcopy(tracker).observe(np.zeros_like(y)))
                tracker.observe(y)
            else:
                predictions[t] = y - tracker.observe(y)
            tracker.advance(u)
        return predictions

    def summary(self) -> str:
        """What the fit chose, for people."""
        return repr(self)

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {name: getattr(self, name) for name in _get_setting_names(type(self))}

    def save(self, path: PathLike) -> None:
        """Write an .npz file that `lg.load` gives back exactly."""
        save_content(path, self.to_saved())

    def to_saved(self) -> SavedEstimator:
        if not self.saved:
            raise ValueError(f"{type(self).__name__} cannot be saved: its class names no attributes in `saved`.")
        self.require_fit(*self.saved)
        return SavedEstimator(type(self).__name__, self.settings(), {name: getattr(self, name) for name in self.saved})

    def require_fit(self, *learned: str) -> None:
        if not all(hasattr(self, name) for name in learned):
            raise ValueError(f"This {type(self).__name__} is not fitted yet; call fit(data) first.")

    def __repr__(self) -> str:
        parameters = get_parameters(type(self)).values()
        shown = ((each, repr(getattr(self, each.name, each.default))) for each in parameters)
        changed = ", ".join(f"{each.name}={text}" for each, text in shown if text != repr(each.default))
        return f"{type(self).__name__}({changed})"
