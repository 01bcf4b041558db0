"""Which modes of a model the inputs drive."""

import numpy as np
from scipy.linalg import eig, null_space, orth

from latentgym.core.linalg import replace_zero_scales
from latentgym.core.validation import Array

REST_POINT = 1 + 1e-11  # z = 1, but off any pole of an undriven random walk
MAX_UNDRIVEN_COUPLING = 1e-8  # relative to each input's effect on all states


def find_undriven_modes(A: Array, B: Array) -> tuple[Array, Array]:
    """Return the poles (k,) that no column of `B` drives, and their left eigenvectors as rows (k, n)."""
    poles, left = eig(A, left=True, right=False)
    coupling = np.abs(left.conj().T @ (B / replace_zero_scales(np.linalg.norm(B, axis=0))))
    is_undriven = coupling.max(axis=1, initial=0) < MAX_UNDRIVEN_COUPLING
    return poles[is_undriven], left.conj().T[is_undriven]


def make_real_basis(rows: Array) -> Array:
    """Return orthonormal columns (n, k) that span complex `rows` (k, n), which include their conjugates."""
    return orth(np.vstack([rows.real, rows.imag]).T, 1e-13) if len(rows) else rows.real.T


def find_driven_subspace(A: Array, B: Array) -> Array:
    """Return orthonormal columns (n, k) that span the states which the inputs reach."""
    undriven = make_real_basis(find_undriven_modes(A, B)[1])
    return null_space(undriven.T) if undriven.size else np.eye(len(A))
