"""The running state of a mutable object, as values that an archive can hold."""

from typing import Any, ClassVar

import numpy as np


class Resumable:
    """`running` names the attributes that change from sample to sample. Those names are part of the saved format."""

    running: ClassVar[tuple[str, ...]] = ()

    def get_running_state(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.running}
        return {
            name: each.get_running_state() if isinstance(each, Resumable) else each for name, each in values.items()
        }

    def set_running_state(self, state: dict[str, Any]) -> None:
        for name in self.running:
            if isinstance(part := getattr(self, name), Resumable):
                part.set_running_state(state[name])
            elif isinstance(part, np.ndarray) and part.size and np.shape(state[name]) != part.shape:
                raise ValueError(f"{name} has shape {np.shape(state[name])}, not {part.shape}.")  # kernels trust it
            else:
                setattr(self, name, state[name])
