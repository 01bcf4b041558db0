"""Compilation of the small functions that a numba kernel is made of."""

from collections.abc import Callable
from typing import cast

from numba.extending import register_jitable


def compile_step[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` callable from a `compile_kernel` function, into which it is inlined.

    A call between separate kernels updates the reference count of each array, which costs more than a small step.
    The kernel's disk cache notices only changes to its own file, so a step belongs in that file.
    """
    register = register_jitable(forceinline=True, fastmath={"reassoc", "contract"}, error_model="numpy")
    return cast(Callable[P, T], register(function))
