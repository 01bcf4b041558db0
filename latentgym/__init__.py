"""Learn a Kalman filter from one trajectory, compare it with the true one, and run it in a loop.

Importing registers the Gymnasium envs. Everything else loads on first use, to keep the import quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from latentgym.envs.registry import register_envs

if TYPE_CHECKING:
    from latentgym.api import *  # noqa: F403

__version__ = "0.2.0"

register_envs()


def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    api = import_module("latentgym.api")
    if name != "__all__" and name not in api.__all__:
        raise AttributeError(f"module 'latentgym' has no attribute {name!r}")
    return globals().setdefault(name, getattr(api, name))


def __dir__() -> list[str]:
    return sorted(import_module("latentgym.api").__all__)
