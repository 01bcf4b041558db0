"""Conversions between discrete and continuous time, for inputs that are held over each sample."""

import numpy as np
from scipy.linalg import expm, logm

from latentgym.core.linalg import compute_eigenvalues, symmetrize
from latentgym.core.validation import Array
from latentgym.statespace.modes import find_driven_subspace


def convert_to_continuous(A: Array, B: Array, C: Array, dt: float) -> tuple[Array, Array, Array]:
    """Return the continuous A, B and C of the modes that the inputs drive, or of all if there are no inputs."""
    basis = find_driven_subspace(A, B) if B.any() else np.eye(len(A))
    A, B, (n, p) = basis.T @ A @ basis, basis.T @ B, (basis.shape[1], B.shape[1])
    poles = compute_eigenvalues(A)
    if len(negative := poles.real[(poles.imag == 0) & (poles.real <= 1e-14)]):
        raise ValueError(
            f"The pole {negative[0]:.4g} is not positive, so no continuous-time model of this order has it. It is "
            "faster than the sample time; fit a lower order, or use to_control()."
        )
    generator = np.real(logm(np.block([[A, B], [np.eye(p, n + p, n)]]))) / dt
    return generator[:n, :n], generator[:n, n:], C @ basis


def discretize(A: Array, B: Array, intensity: Array, dt: float) -> tuple[Array, Array, Array]:
    """Return the discrete A and B, and the covariance that white noise of that `intensity` adds in one sample.

    Van Loan's block exponential (1978) overflows on a stiff system, so it covers a short step that is then doubled.
    """
    (n, p), doublings = B.shape, int(np.log2(max(np.linalg.norm(A, 1) * dt, 1.0))) + 1
    block = expm(np.block([[-A, intensity], [0 * A, A.T]]) * dt / 2**doublings)
    transition, covariance = block[n:, n:].T, block[n:, n:].T @ block[:n, n:]
    for _ in range(doublings):
        transition, covariance = transition @ transition, covariance + transition @ covariance @ transition.T
    return transition, expm(np.block([[A, B], [np.zeros((p, n + p))]]) * dt)[:n, n:], symmetrize(covariance)
