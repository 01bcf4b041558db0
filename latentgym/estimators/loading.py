"""Rebuilds a saved estimator."""

from collections.abc import Iterator
from contextlib import suppress

from latentgym.core.files import PathLike
from latentgym.estimators.base import Estimator
from latentgym.estimators.registry import get_plugins
from latentgym.persistence.schema import SavedEstimator


def restore_estimator(content: SavedEstimator, path: PathLike) -> Estimator:
    """An attribute that the class has gained since the file was written stays unset."""
    kind = _find_class(content.name)
    if kind is None:
        raise ValueError(f"{path} holds a {content.name}; install or import the plugin that defines it.")
    try:
        estimator = kind(**content.settings)
        vars(estimator).update(content.learned)
    except TypeError as error:
        raise ValueError(f"{path} does not match this version of {content.name} ({error!r}).") from None
    return estimator


def _find_class(name: str) -> type[Estimator] | None:
    for plugin in get_plugins().values():
        with suppress(ValueError):  # another package's broken plugin is no reason to fail here
            factory = plugin.factory
            if isinstance(factory, type) and factory.__name__ == name:
                return factory
    return next((kind for kind in _iterate_subclasses(Estimator) if kind.__name__ == name), None)


def _iterate_subclasses(kind: type) -> Iterator[type[Estimator]]:
    """Newest first, as a class redefined in a notebook should win."""
    child: type[Estimator]
    for child in reversed(kind.__subclasses__()):
        yield child
        yield from _iterate_subclasses(child)
