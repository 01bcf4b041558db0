"""The key under which a sweep caches a trial: it changes whenever the code behind a score does."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
lazy import joblib

from latentgym.estimators.registry import Plugin

MAX_DEPTH = 8


def compute_cache_key(*values: object) -> str:
    """Return a digest of the values, of latentgym's source, and of every other function and class that they hold."""
    digest = hashlib.sha256(_read_own_source())
    for part in _describe(values, {}, MAX_DEPTH):
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()


@functools.cache
def _read_own_source() -> bytes:
    return hashlib.sha256(
        b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
    ).digest()


def _is_installed_library(module_name: str | None) -> bool:
    root = (module_name or "").partition(".")[0]
    return root in sys.stdlib_module_names or root in ("latentgym", "numpy", "scipy", "torch", "gymnasium", "pandas")


def _describe(value: Any, visited: dict[int, object], depth: int) -> Iterator[object]:
    if value is None or isinstance(value, bool | int | float | str | bytes):
        yield value
    elif isinstance(value, np.ndarray | np.generic | np.random.Generator) or hasattr(value, "__dlpack__"):
        yield joblib.hash(value.detach().numpy() if hasattr(value, "detach") else value)
    elif id(value) not in visited and depth:
        visited[id(value)] = value
        for child in _get_children(value):
            yield from _describe(child, visited, depth - (not isinstance(value, tuple | list | Mapping | CodeType)))


def _get_children(value: Any) -> list[object]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, set | frozenset):
        return [*sorted(map(repr, value))]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, ModuleType):
        file = None if _is_installed_library(value.__name__) else getattr(value, "__file__", None)
        return [value.__name__, Path(file).read_bytes() if file and Path(file).is_file() else None]
    if isinstance(value, Plugin):
        with suppress(ValueError):  # one that cannot be imported fails, and is not cached
            return [value.name, value.needs_system, value.factory]
    if not isinstance(value, type | FunctionType):
        return [type(value), getattr(value, "__dict__", None)]
    children: list[object] = [value.__qualname__]
    if isinstance(value, FunctionType):
        children += [[cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__, value.__kwdefaults__]
    if _is_installed_library(value.__module__):
        return children
    # The file covers helpers that are not named directly; the bytecode covers a notebook, which has no file.
    children.append(inspect.getmodule(value) if value.__module__ != "__main__" else None)
    if isinstance(value, type):
        return [
            *children,
            value.__bases__,
            {name: each for name, each in vars(value).items() if not name.startswith(("_abc", "__f"))},
        ]
    used = {name: value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__}
    return [*children, value.__code__, used]
