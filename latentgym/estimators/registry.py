"""Estimators by name: built-in ones, those registered by a call, and those of installed packages."""

import functools
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from typing import Any, cast

from latentgym.core.validation import as_choice
from latentgym.estimators.adaptive_kalman import AdaptiveKalman
from latentgym.estimators.base import Estimator, get_parameters
from latentgym.estimators.ho_kalman import HoKalman
from latentgym.estimators.kalman import Kalman
from latentgym.estimators.learned_kalman import LearnedKalman
from latentgym.estimators.raw_history import RawHistory
from latentgym.estimators.sequence.estimator import GRUEstimator, TransformerEstimator
from latentgym.estimators.two_layer.estimator import TwoLayerAR, UntrainedAR
from latentgym.identification import METHODS
from latentgym.statespace.system import LinearSystem


class Plugin:
    """A named way to build an estimator. An entry point loads on first use, so a broken one harms no other."""

    def __init__(
        self, name: str, source: Callable[..., Estimator] | EntryPoint, needs_system: bool = False, **fixed: Any
    ) -> None:
        self.name, self._source, self._needs_system = name, source, needs_system
        self._fixed = fixed  # the settings that the name stands for

    @property
    def factory(self) -> Callable[..., Estimator]:
        if not isinstance(self._source, EntryPoint):
            return self._source
        try:
            return cast(Callable[..., Estimator], self._source.load())
        except Exception as error:
            raise ValueError(f"The plugin {self.name!r} cannot be imported: {error!r}") from error

    @property
    def needs_system(self) -> bool:
        return self._needs_system or bool(getattr(self.factory, "needs_system", False))

    def accepts(self, setting: str) -> bool:
        try:
            return setting in get_parameters(self.factory) and setting not in self._fixed
        except ValueError:
            return False  # `build` reports why it cannot be imported

    def build(self, system: LinearSystem | None = None, **settings: Any) -> Estimator:
        if unknown := [name for name in settings if not self.accepts(name)]:
            raise ValueError(f"The estimator {self.name!r} has no setting {unknown[0]!r}.")
        if not self.needs_system:
            return self.factory(**settings, **self._fixed)
        if system is None:
            raise ValueError(f"The estimator {self.name!r} needs the true system, which a log does not give.")
        return self.factory(system, **settings)


_BUILT_IN = (
    Plugin("kalman", Kalman, needs_system=True),
    Plugin("learned-kalman", LearnedKalman),
    Plugin("two-layer-ar", TwoLayerAR),
    Plugin("ho-kalman", HoKalman),
    Plugin("adaptive-kalman", AdaptiveKalman),
    *(Plugin(method, LearnedKalman, method=method) for method in METHODS),
    Plugin("untrained", UntrainedAR),
    Plugin("raw-history", RawHistory),
    Plugin("gru", GRUEstimator),
    Plugin("transformer", TransformerEstimator),
)
# A comparison takes these only by name: they are baselines, slow, part of another, or learn from the test data.
ON_REQUEST = (*METHODS, "adaptive-kalman", "untrained", "raw-history", "gru", "transformer")


@functools.cache
def get_plugins() -> dict[str, Plugin]:
    known = {plugin.name: plugin for plugin in _BUILT_IN}
    for point in entry_points(group="latentgym.estimators"):
        known.setdefault(point.name, Plugin(point.name, point))
    return known


def find_plugin(name: str) -> Plugin:
    return get_plugins()[as_choice(name, "estimator", get_plugins())]


def register_estimator(name: str, factory: Callable[..., Estimator], *, needs_system: bool = False) -> None:
    """Make `factory()` available by name. With `needs_system`, it is called as `factory(system)`."""
    if not (isinstance(name, str) and name and callable(factory)):
        raise ValueError("register_estimator takes a name and a class or function that returns an Estimator.")
    if any(plugin.name == name for plugin in _BUILT_IN):
        raise ValueError(f"{name!r} is a built-in estimator; choose another name.")
    get_plugins()[name] = Plugin(name, factory, needs_system)


def make_estimator(name: str, system: LinearSystem | None = None, **settings: Any) -> Estimator:
    """A new estimator by name. `system` reaches only those registered as needing it."""
    return find_plugin(name).build(system, **settings)


def list_estimators() -> list[str]:
    """The names of all estimators."""
    return list(get_plugins())
