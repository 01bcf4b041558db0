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
from latentgym.estimators.nonlinear_kalman import NonlinearKalman
from latentgym.estimators.raw_history import RawHistory
from latentgym.estimators.sequence.estimator import GRUEstimator, TransformerEstimator
from latentgym.estimators.two_layer.estimator import TwoLayerAR, UntrainedAR
from latentgym.identification import METHODS
from latentgym.statespace.system import LinearSystem


class Plugin:
    """A named factory of estimators.

    Args:
        name: the registered name.
        source: the factory, or an entry point. That is loaded on first use, so a broken one affects no other plugin.
        needs_system: whether the factory takes the true system as its first argument.
        **fixed_settings: the settings that `name` implies, which the user cannot change.
    """

    def __init__(
        self,
        name: str,
        source: Callable[..., Estimator] | EntryPoint,
        *,
        needs_system: bool = False,
        **fixed_settings: Any,
    ) -> None:
        self.name = name
        self._source = source
        self._needs_system = needs_system
        self._fixed_settings = fixed_settings

    @property
    def factory(self) -> Callable[..., Estimator]:
        """The class or function that creates the estimator. A failed import raises ValueError."""
        if not isinstance(self._source, EntryPoint):
            return self._source
        try:
            return cast(Callable[..., Estimator], self._source.load())
        except Exception as error:
            raise ValueError(f"The plugin {self.name!r} cannot be imported: {error!r}") from error

    @property
    def needs_system(self) -> bool:
        """Whether the registration or the factory's own `needs_system` asks for the true system."""
        return self._needs_system or bool(getattr(self.factory, "needs_system", False))

    def accepts(self, setting: str) -> bool:
        """Return whether `build` takes a setting with the name `setting`."""
        try:
            return setting in get_parameters(self.factory) and setting not in self._fixed_settings
        except ValueError:
            return False  # `build` reports why it cannot be imported

    def build(self, system: LinearSystem | None = None, **settings: Any) -> Estimator:
        """Return a new estimator. The arguments and errors are those of `make_estimator`."""
        if unknown := [name for name in settings if not self.accepts(name)]:
            raise ValueError(f"The estimator {self.name!r} has no setting {unknown[0]!r}.")
        if not self.needs_system:
            return self.factory(**settings, **self._fixed_settings)
        if system is None:
            raise ValueError(f"The estimator {self.name!r} needs the true system, which a log does not give.")
        return self.factory(system, **settings)


_BUILT_IN = (
    Plugin("kalman", Kalman, needs_system=True),
    Plugin("learned-kalman", LearnedKalman),
    Plugin("two-layer-ar", TwoLayerAR),
    Plugin("ho-kalman", HoKalman),
    Plugin("adaptive-kalman", AdaptiveKalman),
    Plugin("nonlinear-kalman", NonlinearKalman),
    *(Plugin(method, LearnedKalman, method=method) for method in METHODS),
    Plugin("untrained", UntrainedAR),
    Plugin("raw-history", RawHistory),
    Plugin("gru", GRUEstimator),
    Plugin("transformer", TransformerEstimator),
)
# A comparison takes these only by name: they are baselines, slow, part of another, or learn from the test data.
ON_REQUEST = (*METHODS, "adaptive-kalman", "nonlinear-kalman", "untrained", "raw-history", "gru", "transformer")


@functools.cache
def get_plugins() -> dict[str, Plugin]:
    """Return the registry, by name. It is one shared dict, to which `register_estimator` adds."""
    plugins = {plugin.name: plugin for plugin in _BUILT_IN}
    for entry_point in entry_points(group="latentgym.estimators"):
        plugins.setdefault(entry_point.name, Plugin(entry_point.name, entry_point))
    return plugins


def find_plugin(name: str) -> Plugin:
    """Return the plugin called `name`, or raise a ValueError that lists the valid names."""
    return get_plugins()[as_choice(name, "estimator", get_plugins())]


def register_estimator(name: str, factory: Callable[..., Estimator], *, needs_system: bool = False) -> None:
    """Make an estimator available by name, in this process.

    Args:
        name: the name for `lg.make_estimator` and `lg.compare`. It replaces an earlier plugin of that name.
        factory: a class or function that returns an `Estimator`, given its settings as keyword arguments.
        needs_system: whether `factory` takes the true `LinearSystem` as its first argument.

    Raises:
        ValueError: if `name` is empty or that of a built-in estimator, or `factory` is not callable.
    """
    if not (isinstance(name, str) and name and callable(factory)):
        raise ValueError("register_estimator takes a name and a class or function that returns an Estimator.")
    if any(plugin.name == name for plugin in _BUILT_IN):
        raise ValueError(f"{name!r} is a built-in estimator; choose another name.")
    get_plugins()[name] = Plugin(name, factory, needs_system=needs_system)


def make_estimator(name: str, system: LinearSystem | None = None, **settings: Any) -> Estimator:
    """Create an estimator by name.

    Args:
        name: one of `lg.list_estimators()`.
        system: the true system. It is passed only to an estimator that is registered as needing it.
        **settings: arguments of the estimator's constructor.

    Returns:
        A new estimator.

    Raises:
        ValueError: if the name or a setting is unknown, a required `system` is None, or the plugin cannot be imported.

    Examples:
        >>> import latentgym as lg
        >>> lg.make_estimator("arx", history=10)
        LearnedKalman(history=10, method='arx')
    """
    return find_plugin(name).build(system, **settings)


def list_estimators() -> list[str]:
    """List the registered estimators.

    Returns:
        The names of the built-in ones, then those of installed packages and of `register_estimator`.
    """
    return list(get_plugins())
