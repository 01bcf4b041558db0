"""The one Riccati routine, for the regulator and (transposed) the filter."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_discrete_are

from latentgym.core.linalg import compute_gramian, compute_spectral_radius, replace_zero_scales, symmetrize
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import Array

_REGULARISATION = 1e-10
MARGINAL_DISCOUNT = 1e-6


class NotStabilisableError(ValueError):
    """No gain makes the loop, or the filter, stable."""


class Riccati(NamedTuple):
    """The solution of X = A'XA + Q - gain' hessian gain.

    Attributes:
        cost: X, (n, n).
        gain: (p, n), which is hessian^-1 (B'XA + S').
        hessian: (p, p), which is B'XB + R.
    """

    cost: Array
    gain: Array
    hessian: Array


@limit_blas_threads
def solve_riccati(A: Array, B: Array, Q: Array, R: Array, S: Array) -> Riccati:
    """Return the stabilising gain that minimises the sum of x'Qx + u'Ru + 2x'Su under u = -gain x.

    Singular weights get 1e-10 of their size added, so that a stabilising solution exists wherever
    (A, B) can be stabilised. Doubling finds it, many times faster than a QZ decomposition; Newton
    steps repair the digits that doubling loses on a nearly singular R.
    """
    n, p = B.shape
    is_singular = _is_singular(np.vstack([np.hstack([Q, S]), np.hstack([S.T, R])]))
    size = _measure_state_weight(B, Q, R)
    if is_singular:
        Q = Q + _REGULARISATION * size * np.eye(n)
    # Each input is measured in the unit that costs 1 over one step.
    unit = np.sqrt(replace_zero_scales(np.diag(B.T @ Q @ B + R)))
    B = B / unit
    S = S / unit
    R = R / np.outer(unit, unit)
    if is_singular:
        R = R + _REGULARISATION * np.eye(p)

    def solve_with_slack(slack: float) -> Riccati:
        # Any stabilising gain starts Newton's method; a heavier regularisation is easier to solve for one.
        initial_cost = _solve_by_doubling(A, B, Q + slack * size * np.eye(n), R + slack * np.eye(p), S)
        return _refine_by_newton(A, B, Q, R, S, initial_cost)

    for method in (
        partial(solve_with_slack, 0.0),
        partial(solve_with_slack, 1e-6),
        partial(_solve_by_qz, A, B, Q, R, S),
    ):
        with suppress(np.linalg.LinAlgError, ValueError), np.errstate(all="ignore"):
            X, gain, hessian = method()
            return Riccati(X, gain / unit[:, None], hessian * np.outer(unit, unit))
    # An undamped mode that the gain cannot reach stays on the unit circle: a slight discount leaves it there.
    if 1 - MARGINAL_DISCOUNT / 2 < compute_spectral_radius(A) < 1 + MARGINAL_DISCOUNT / 100:
        X, gain, hessian = solve_riccati(A * (1 - MARGINAL_DISCOUNT), B, Q, R, S)
        return Riccati(X, gain / unit[:, None], hessian * np.outer(unit, unit))
    raise NotStabilisableError(
        "The system is impossible to stabilise: an eigenvalue of A on or outside the unit circle "
        f"(spectral radius {compute_spectral_radius(A):.6g}) is uncontrollable or unobservable."
    )


@limit_blas_threads
def solve_regulator(A: Array, B: Array, Q: Array, R: Array, S: Array) -> Riccati:
    """Return `solve_riccati` without regularisation wherever that gives a clearly stable loop.

    A learned basis can hold states a million times the others, and then no regularisation is small.
    """
    if not _is_singular(R):
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            # So few doublings fail on a mode that costs nothing and is left on the unit circle.
            return _refine_by_newton(A, B, Q, R, S, _solve_by_doubling(A, B, Q, R, S), doublings=28)
    return solve_riccati(A, B, Q, R, S)


def _measure_state_weight(B: Array, Q: Array, R: Array) -> float:
    """Return the norm of Q. If that is zero, return the cost of the input that moves the state by 1."""
    state_weight = float(np.linalg.norm(Q))
    if state_weight:
        return state_weight
    squared_input_gain = float(np.vdot(B, B)) or 1.0
    input_weight = float(np.linalg.norm(R)) or 1.0
    return 1 / squared_input_gain * input_weight


def _is_singular(weights: Array) -> bool:
    """Return whether `weights`, scaled to a unit diagonal, has an eigenvalue below 1e-9."""
    scale = np.sqrt(replace_zero_scales(np.diag(weights)))
    return bool(lapack.dpotrf(weights / np.outer(scale, scale) - 1e-9 * np.eye(len(scale)))[1])


def _solve_by_qz(A: Array, B: Array, Q: Array, R: Array, S: Array) -> Riccati:
    """Return SciPy's solution, for a loop whose powers lose all digits. Its gain can be unstable, so it is checked."""
    X = solve_discrete_are(A, B, symmetrize(Q), symmetrize(R), s=S)
    hessian = B.T @ X @ B + R
    gain = np.linalg.solve(hessian, B.T @ X @ A + S.T)
    if not compute_spectral_radius(A - B @ gain) < 1:
        raise np.linalg.LinAlgError("no stabilising gain")
    return Riccati(X, gain, hessian)


def _solve_by_doubling(A: Array, B: Array, Q: Array, R: Array, S: Array) -> Array:
    """Return X by structure-preserving doubling, whose pass k gives the optimal cost over 2^k steps."""
    n = len(A)
    solved = np.linalg.solve(R, np.hstack([S.T, B.T]))
    A = A - B @ solved[:, :n]  # without the cross term S
    G = B @ solved[:, n:]  # B R^-1 B'
    X = Q - S @ solved[:, :n]
    identity = np.eye(n)
    for _ in range(48):
        solved = lapack.dgesv(identity + G.dot(X), np.concatenate((A, G), axis=1))[2]
        moved = A.dot(solved)
        X = X + A.T.dot(X).dot(solved[:, :n])
        G = G + moved[:, n:].dot(A.T)
        A = moved[:, :n]
        if not np.vdot(A, A) > 1e-14:
            break
    return symmetrize(X)


def _refine_by_newton(A: Array, B: Array, Q: Array, R: Array, S: Array, X: Array, *, doublings: int = 48) -> Riccati:
    """Alternate the best gain for a cost and the exact cost of that gain, which also proves it stable."""
    best = None
    for _ in range(40):
        hessian = B.T @ X @ B + R
        gain = np.linalg.solve(hessian, B.T @ X @ A + S.T)
        try:
            cost = compute_gramian(A - B @ gain, Q - S @ gain - gain.T @ S.T + gain.T @ R @ gain, doublings)
        except np.linalg.LinAlgError:
            break
        if best is not None and np.trace(cost) >= np.trace(X):
            break  # costs only fall, until rounding takes over
        best = Riccati(cost, gain, B.T @ cost @ B + R)
        if (np.abs(np.diag(cost - X)) <= 1e-9 * np.diag(cost)).all():
            break
        X = cost
    if best is None:
        raise np.linalg.LinAlgError("no stabilising gain")
    return best
