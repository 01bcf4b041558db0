"""Rebuilds a saved estimator."""

from contextlib import suppress

from latentgym.core.files import PathLike
from latentgym.estimators.base import Estimator
from latentgym.estimators.registry import get_plugins
from latentgym.estimators.subclasses import iterate_subclasses
from latentgym.persistence.schema import SavedEstimator


def restore_estimator(content: SavedEstimator, path: PathLike) -> Estimator:
    """Return the estimator in `content`. An attribute that its class has gained since it was saved stays unset.

    Raises:
        ValueError: if the class is unknown, or does not accept the saved settings. The message names `path`.
    """
    estimator_class = _find_class(content.name)
    if estimator_class is None:
        raise ValueError(f"{path} holds a {content.name}; install or import the plugin that defines it.")
    try:
        estimator = estimator_class(**content.settings)
        vars(estimator).update(content.learned)
    except TypeError as error:
        raise ValueError(f"{path} does not match this version of {content.name} ({error!r}).") from None
    return estimator


def _find_class(name: str) -> type[Estimator] | None:
    """Return the registered class called `name`, else an imported subclass of `Estimator`, else None."""
    for plugin in get_plugins().values():
        with suppress(ValueError):  # an unrelated plugin that cannot be imported must not prevent loading
            factory = plugin.factory
            if isinstance(factory, type) and factory.__name__ == name:
                return factory
    return next((subclass for subclass in iterate_subclasses(Estimator) if subclass.__name__ == name), None)
