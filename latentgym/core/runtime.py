"""Optional imports, numba compilation and BLAS thread control."""

import functools
import importlib
import logging
import threading
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

lazy import numba
lazy import numba.core.event
lazy import numba.extending
lazy from threadpoolctl import OpenBLASController, ThreadpoolController

# ControlGym pins a NumPy that has no build for this Python, yet runs on the newest.
_INSTALL_ARGUMENTS = {"controlgym": "--no-deps controlgym==1.0.0"}
# Reordering sums lets loops vectorise; the other fast-math flags would break NaN checks.
_ARITHMETIC: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, which belongs to the optional dependencies `extra`.

    Raises:
        ImportError: if it or one of its own dependencies is missing. The message gives the command that installs it.
    """
    try:
        # Importing ControlGym turns every warning in the process into an error.
        with warnings.catch_warnings():
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        raise ImportError(
            f"This needs {missing}, which is optional (latentgym[{extra}]). "
            f"Install it with: pip install {_INSTALL_ARGUMENTS.get(missing, missing)}"
        ) from error


@functools.cache
def _announce_compilation() -> None:
    """Log one line when numba first compiles a kernel of this package. A kernel from its cache logs nothing."""

    class Announcer(numba.core.event.Listener):  # type: ignore[misc]
        has_announced = False

        def on_start(self, event: Any) -> None:
            if not self.has_announced and event.data["dispatcher"].__module__.startswith("latentgym."):
                self.has_announced = True
                logging.getLogger("latentgym").info("Compiling with numba. This takes some seconds, at first use only.")

        def on_end(self, event: Any) -> None:
            pass

    numba.core.event.register("numba:compile", Announcer())


def compile_kernel[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Compile with numba on first use, with a disk cache where a directory is writable."""
    _announce_compilation()
    options = _ARITHMETIC | {"nogil": True, "no_cfunc_wrapper": True}
    try:
        return cast(Callable[P, T], numba.njit(cache=True, **options)(function))
    except RuntimeError:
        return cast(Callable[P, T], numba.njit(**options)(function))


def compile_step[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` callable from a `compile_kernel` function, into which it is inlined.

    A call between separate kernels updates the reference count of each array, which costs more than a small step.
    The kernel's disk cache notices only changes to its own file, so a step belongs in that file.
    """
    register = numba.extending.register_jitable(forceinline=True, **_ARITHMETIC)
    return cast(Callable[P, T], register(function))


class _BlasThreadLimit:
    """A reference-counted limit: the thread count is process-wide, so only the last caller may restore it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0

    @functools.cached_property
    def _controller(self) -> Any:
        importlib.import_module("scipy.linalg")  # its BLAS must be loaded to be found
        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                counts = ((pool, pool.get_num_threads()) for pool in self._controller.lib_controllers)
                self._original = [(pool, count) for pool, count in counts if count != 1]
                self._set_thread_counts([(pool, 1) for pool, _ in self._original])
            self._user_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._set_thread_counts(self._original)

    @staticmethod
    def _set_thread_counts(counts: list[tuple[Any, int]]) -> None:
        # threadpoolctl obeys only the thread that first set OpenBLAS's count; the last caller may be another.
        for pool, thread_count in counts:
            OpenBLASController.clear_controlling_thread(force=True)
            pool.set_num_threads(thread_count)
        OpenBLASController.clear_controlling_thread()


_BLAS_THREAD_LIMIT = _BlasThreadLimit()


def limit_blas_threads[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` with one BLAS thread.

    NumPy and SciPy each have a thread pool, and on many small products the two contend for the cores.
    One thread is faster, and gives identical results in every worker.
    """

    @functools.wraps(function)
    def call_limited(*args: P.args, **kwargs: P.kwargs) -> T:
        with _BLAS_THREAD_LIMIT:
            return function(*args, **kwargs)

    return call_limited
