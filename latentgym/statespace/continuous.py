"""Conversions between discrete and continuous time, for inputs that are held over each sample."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import expm, logm, schur, solve_sylvester
lazy from scipy.optimize import minimize_scalar

from latentgym.core.linalg import compute_eigenvalues, symmetrize
from latentgym.core.validation import Array
from latentgym.statespace.modes import find_driven_subspace

MAX_DELAY_POLE = 0.05  # a time constant of a third of a sample
MIN_DELAY_POLE = -0.3


class ContinuousPlant(NamedTuple):
    """dx/dt = A x + B u, y = C x + D u, where each input is `delays` (p,) samples late."""

    A: Array
    B: Array
    C: Array
    D: Array
    delays: Array


def convert_to_continuous(A: Array, B: Array, C: Array, D: Array, dt: float) -> ContinuousPlant:
    """Return the plant of the modes that the inputs drive, or of all if there are no inputs.

    Sampling turns a fraction of dead time into a pole near zero. So modes that pass within a sample become dead time
    again, and what that does not explain of their gain becomes feedthrough.

    Raises:
        ValueError: if a remaining pole is real and not positive.
    """
    basis = find_driven_subspace(A, B) if B.any() else np.eye(len(A))
    A, B, C, fast_gain, fast_count = _remove_fast_modes(basis.T @ A @ basis, basis.T @ B, C @ basis)
    n, p = B.shape
    poles = compute_eigenvalues(A)
    negative = poles.real[(poles.imag == 0) & (poles.real <= 1e-14)]
    if len(negative):
        raise ValueError(
            f"The pole {negative[0]:.4g} is not positive, so no continuous-time model of this order has it. It is "
            "faster than the sample time; fit a lower order, or use to_control()."
        )
    generator = np.real(logm(np.block([[A, B], [np.eye(p, n + p, n)]])))
    B = generator[:n, n:].copy()
    D = D + fast_gain
    delays = np.zeros(p)
    for channel in range(p if fast_count else 0):
        # The fast modes cancel what the slow ones would have done before the dead time has passed.
        def compute_remainder(delay: float, channel: int = channel) -> Array:
            return np.asarray(C @ expm(generator * delay)[:n, n + channel] + fast_gain[:, channel])

        delays[channel] = minimize_scalar(lambda delay: np.sum(compute_remainder(delay) ** 2), bounds=(0, fast_count)).x
        transition = expm(generator * delays[channel])[:n]
        B[:, channel] = transition[:, :n] @ B[:, channel]
        D[:, channel] += C @ transition[:, n + channel]
    return ContinuousPlant(generator[:n, :n] / dt, B / dt, C, D, delays)


def _remove_fast_modes(A: Array, B: Array, C: Array) -> tuple[Array, Array, Array, Array, int]:
    """Return A, B and C of the slow modes, and the steady-state gain (m, p) and the number of the others."""

    def is_slow(real: float, imaginary: float) -> bool:
        return real > MAX_DELAY_POLE or np.hypot(real, imaginary) > -MIN_DELAY_POLE

    T, basis, n = schur(A, sort=is_slow)
    if n in (0, len(A)):
        return A, B, C, np.zeros((len(C), B.shape[1])), 0
    B = basis.T @ B
    C = C @ basis
    coupling = solve_sylvester(T[:n, :n], -T[n:, n:], -T[:n, n:])  # makes T block diagonal
    fast_gain = (C[:, :n] @ coupling + C[:, n:]) @ np.linalg.solve(np.eye(len(A) - n) - T[n:, n:], B[n:])
    return T[:n, :n], B[:n] - coupling @ B[n:], C[:, :n], fast_gain, len(A) - n


def discretize(A: Array, B: Array, intensity: Array, dt: float) -> tuple[Array, Array, Array]:
    """Return the discrete A and B, and the covariance that white noise of that `intensity` adds in one sample.

    Van Loan's block exponential (1978) overflows on a stiff system, so it covers a short step that is then doubled.
    """
    n, p = B.shape
    doublings = int(np.log2(max(np.linalg.norm(A, 1) * dt, 1.0))) + 1
    block = expm(np.block([[-A, intensity], [np.zeros((n, n)), A.T]]) * dt / 2**doublings)
    transition = block[n:, n:].T
    covariance = transition @ block[:n, n:]
    for _ in range(doublings):
        covariance = covariance + transition @ covariance @ transition.T
        transition = transition @ transition
    held_input_transition = expm(np.block([[A, B], [np.zeros((p, n + p))]]) * dt)
    return transition, held_input_transition[:n, n:], symmetrize(covariance)
