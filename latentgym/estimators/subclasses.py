"""Lists imported classes, so that a saved class name can be resolved without an import."""

from collections.abc import Iterator
from typing import Any


def iterate_subclasses(base_class: type) -> Iterator[type[Any]]:
    """Yield all subclasses of `base_class`, newest first, so that a class redefined in a notebook takes precedence."""
    subclass: type
    for subclass in reversed(base_class.__subclasses__()):
        yield subclass
        yield from iterate_subclasses(subclass)
