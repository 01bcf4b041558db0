"""Builds python-control systems."""

from collections.abc import Sequence

import numpy as np
lazy import control

from latentgym.core.runtime import import_optional
from latentgym.core.validation import Array


def make_state_space(
    matrices: Sequence[Array], dt: float | None, inputs: Sequence[str], outputs: Sequence[str]
) -> control.StateSpace:
    """Return a python-control system, continuous if `dt` is 0. Dots in names become underscores, as it requires."""
    import_optional("control", "control")
    inputs, outputs = ([name.replace(".", "_") for name in names] for names in (inputs, outputs))
    if not inputs:  # python-control cannot hold a system without inputs, so this one has no effect
        A, _, C, _ = matrices
        matrices, inputs = (A, np.zeros((len(A), 1)), C, np.zeros((len(C), 1))), ["unused"]
    return control.ss(*matrices, dt=True if dt is None else dt, inputs=inputs, outputs=outputs)
