"""The cache of a sweep: joblib hashes and stores, and cloudpickle extracts the user's code for the key.

Neither library suffices alone. `joblib.hash` identifies a function or class by its name, so it misses an edit.
`cloudpickle.dumps` includes the code, but its output differs between processes, so a sweep could not resume.
"""

import dis
import functools
import importlib.util
import io
import site
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped, unused-ignore]
import joblib
from joblib.hashing import NumpyHasher

from latentgym.estimators.registry import Plugin

type Rows = list[dict[str, Any]]

_SITE_DIRECTORIES = (*site.getsitepackages(), site.getusersitepackages())


class _FailedTrialError(Exception):
    """Carries the rows of a failed trial through `joblib.Memory`, which stores nothing if its function raises."""


def load_or_compute(entry_directory: Path, compute_rows: Callable[[], Rows]) -> Rows:
    """Return the rows cached in `entry_directory`, or compute them if the entry is missing or damaged.

    Rows are stored only if none has an `error`, because a failure may be transient. Each entry has its own
    `joblib.Memory`, so parallel workers never write to the same file.
    """

    def compute_successful_rows() -> Rows:
        rows = compute_rows()
        if any(row["error"] for row in rows):
            raise _FailedTrialError(rows)
        return rows

    # Compression adds a checksum, so that corrupt bytes cannot load as wrong scores.
    get_rows = joblib.Memory(entry_directory, compress=True, verbose=0).cache(compute_successful_rows)
    try:
        get_rows.check_call_in_cache()
    except ValueError:  # joblib recovers from a damaged result, but not from a damaged `func_code.py`
        get_rows.clear(warn=False)
    try:
        return list(get_rows())
    except _FailedTrialError as failure:
        return list(failure.args[0])


def compute_cache_key(*values: object) -> str:
    """Return a digest of `values`, of latentgym's source, and of the code that `values` refer to."""
    hasher = _CodeHasher()
    value_digest = hasher.hash(values)
    module_names = hasher.module_names - {"__main__"} | {"latentgym"}  # a script may change outside its plugin
    return str(joblib.hash((value_digest, {name: _hash_source(name) for name in module_names})))


class _CodeHasher(NumpyHasher):  # type: ignore[misc]
    """The hasher of `joblib.hash`, extended to take the user's functions and classes by value.

    Attributes:
        module_names: The modules of all functions and classes that were hashed, and the modules that they use.
    """

    dispatch_table = cloudpickle.Pickler.dispatch_table

    def __init__(self) -> None:
        super().__init__()
        self.module_names: set[str] = set()
        self._reduce_with_cloudpickle = cloudpickle.Pickler(io.BytesIO()).reducer_override

    def reducer_override(self, value: Any) -> Any:
        """Return the pickle reduction of `value`. It is never unpickled, so `str` replaces the constructor."""
        if isinstance(value, type | FunctionType):
            return self._reduce_definition(value)
        if isinstance(value, ModuleType):
            self.module_names.add(value.__name__)
            return str, (value.__name__,), _get_user_constants(value)
        if isinstance(value, CodeType):  # without its location: a notebook cell has a new file name in every kernel
            self.module_names |= _list_user_imports(value)
            return self.dispatch_table[CodeType](value.replace(co_filename="", co_firstlineno=1, co_linetable=b""))
        if isinstance(value, frozenset):  # joblib sorts only a set
            return str, (set(value),)
        if isinstance(value, Plugin):
            with suppress(ValueError):  # a plugin that cannot be imported fails, and is not cached
                return str, (value.name, value.needs_system), value.factory
        if hasattr(type(value), "__dlpack__") and hasattr(value, "detach"):  # a tensor's pickle has its address
            return str, (value.numpy(force=True),)
        if type(value) in self.dispatch or type(value) in self.dispatch_table:
            return NotImplemented
        attributes = getattr(value, "__dict__", {})
        # `functools.cache` pickles only the function's name, and numba adds a random identifier.
        if "__wrapped__" in attributes and _is_installed(type(value).__module__):
            return str, (type(value),), attributes["__wrapped__"]
        try:
            return value.__reduce_ex__(self.proto)
        except TypeError, NotImplementedError:  # such as a lock in a plugin's globals
            return str, (type(value),), attributes

    def _reduce_definition(self, value: type | FunctionType) -> Any:
        """Return the reduction of a class or function: by name if it is installed, and otherwise by value."""
        module_name = value.__module__ or "__main__"
        self.module_names.add(module_name)
        if _is_installed(module_name):
            return self._reduce_with_cloudpickle(value)
        if isinstance(value, type):  # cloudpickle would add a random identifier
            members = {name: member for name, member in vars(value).items() if _is_user_member(name, member)}
            return str, (value.__qualname__,), (value.__bases__, members)
        # A copy cannot be imported, so cloudpickle takes its code, closure and globals instead of its name.
        function_copy = FunctionType(
            value.__code__, value.__globals__, None, value.__defaults__, value.__closure__, value.__kwdefaults__
        )
        return self._reduce_with_cloudpickle(function_copy)


def _is_user_member(name: str, member: object) -> bool:
    """Return whether a class member is the user's, and not metadata that Python adds and updates at run time."""
    if name.startswith(("_abc", "__annotat")):
        return False
    return callable(member) or not name.startswith("__")


def _get_user_constants(module: ModuleType) -> dict[str, Any]:
    """Return the plain values in a user's module, which may have been assigned since it was imported."""
    if _is_installed(module.__name__):
        return {}
    return {name: each for name, each in vars(module).items() if name[0] != "_" and isinstance(each, int | float | str)}


def _list_user_imports(code: CodeType) -> set[str]:
    """Return the user's modules that a function imports in its own body."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"}
    return {name for name in names if name and not _is_installed(name)}


def _get_module_file(module_name: str) -> str:
    """Return the path of a module's file, or "" if it has none."""
    if module_name in sys.modules:
        return getattr(sys.modules[module_name], "__file__", None) or ""
    with suppress(ImportError):
        return getattr(importlib.util.find_spec(module_name), "origin", None) or ""
    return ""


def _is_installed(module_name: str) -> bool:
    """Return whether a module belongs to latentgym, the standard library or site-packages."""
    package_name = module_name.partition(".")[0]
    if package_name == "latentgym" or package_name in sys.stdlib_module_names:
        return True
    return module_name != "__main__" and _get_module_file(module_name).startswith(_SITE_DIRECTORIES)


def _hash_source(module_name: str) -> tuple[str, str] | None:
    """Return the digests of a module's source file and, if it is installed, of its whole package."""
    path = Path(_get_module_file(module_name))
    if path.suffix != ".py" or not path.is_file():
        return None
    package_digest = _hash_package(module_name.partition(".")[0]) if _is_installed(module_name) else ""
    return joblib.hash(path.read_bytes()), package_digest


@functools.cache
def _hash_package(package_name: str) -> str:
    """Return a digest of all source files of an imported package."""
    directories = getattr(sys.modules.get(package_name), "__path__", ())
    paths = sorted(path for directory in directories for path in Path(directory).rglob("*.py"))
    return str(joblib.hash([path.read_bytes() for path in paths]))
