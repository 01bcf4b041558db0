"""The running state of a mutable object, as values that an archive can hold."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np


class Resumable:
    """An object whose running state can be saved, and restored into a new instance with the same configuration.

    Attributes:
        saved_fields: Maps each field of the saved state to the attribute that holds it. The keys are part of the
            saved format, so changing one needs a migration. The attributes may be renamed freely.
    """

    saved_fields: ClassVar[Mapping[str, str]] = {}

    def get_running_state(self) -> dict[str, Any]:
        """Return the value of each saved field, without copying it. A `Resumable` value becomes a nested dict."""
        state = {}
        for field, attribute in self.saved_fields.items():
            value = getattr(self, attribute)
            state[field] = value.get_running_state() if isinstance(value, Resumable) else value
        return state

    def set_running_state(self, state: dict[str, Any]) -> None:
        """Restore a result of `get_running_state`, without copying its values.

        Args:
            state: The value of each saved field.

        Raises:
            ValueError: If an array in `state` differs in shape from the non-empty array that it replaces.
        """
        for field, attribute in self.saved_fields.items():
            current = getattr(self, attribute)
            value = state[field]
            if isinstance(current, Resumable):
                current.set_running_state(value)
                continue
            # Compiled kernels do not check bounds, so a wrong shape must not reach them.
            if isinstance(current, np.ndarray) and current.size and np.shape(value) != current.shape:
                raise ValueError(f"{field} has shape {np.shape(value)}, not {current.shape}.")
            setattr(self, attribute, value)
