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
    cost: Array  # X, (n, n)
    gain: Array  # (p, n)
    hessian: Array  # B'XB + R, (p, p)


@limit_blas_threads
def solve_riccati(A: Array, B: Array, Q: Array, R: Array, S: Array) -> Riccati:
    """The stabilising gain that minimises the sum of x'Qx + u'Ru + 2x'Su under u = -gain x.

    Singular weights get 1e-10 of their size added, so that a stabilising solution exists wherever
    (A, B) can be stabilised. Doubling finds it, many times faster than a QZ decomposition; Newton
    steps repair the digits that doubling loses on a nearly singular R.
    """
    n, p = B.shape
    singular = _is_singular(np.vstack([np.hstack([Q, S]), np.hstack([S.T, R])]))
    size = float(np.linalg.norm(Q)) or 1 / (float(np.vdot(B, B)) or 1.0) * (float(np.linalg.norm(R)) or 1.0)
    if singular:
        Q = Q + _REGULARISATION * size * np.eye(n)
    unit = np.sqrt(replace_zero_scales(np.diag(B.T @ Q @ B + R)))
    B, S, R = B / unit, S / unit, R / np.outer(unit, unit) + singular * _REGULARISATION * np.eye(p)

    def solve_with_slack(slack: float) -> Riccati:
        # Any stabilising gain starts Newton's method; a heavier regularisation is easier to solve for one.
        return _refine_by_newton(
            A, B, Q, R, S, _solve_by_doubling(A, B, Q + slack * size * np.eye(n), R + slack * np.eye(p), S)
        )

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
    """`solve_riccati`, with the weights as they are wherever that gives a clearly stable loop.

    A learned basis can hold states a million times the others, and then no regularisation is small.
    """
    if not _is_singular(R):
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            # So few doublings fail on a mode that costs nothing and is left on the unit circle.
            return _refine_by_newton(A, B, Q, R, S, _solve_by_doubling(A, B, Q, R, S), doublings=28)
    return solve_riccati(A, B, Q, R, S)


def _is_singular(weights: Array) -> bool:
    scale = np.sqrt(replace_zero_scales(np.diag(weights)))
    return bool(lapack.dpotrf(weights / np.outer(scale, scale) - 1e-9 * np.eye(len(scale)))[1])


def _solve_by_qz(A: Array, B: Array, Q: Array, R: Array, S: Array) -> Riccati:
    """For a loop so far from normal that its powers lose all digits. SciPy's gain can be bad, so it is checked."""
    X = solve_discrete_are(A, B, symmetrize(Q), symmetrize(R), s=S)
    hessian = B.T @ X @ B + R
    gain = np.linalg.solve(hessian, B.T @ X @ A + S.T)
    if not compute_spectral_radius(A - B @ gain) < 1:
        raise np.linalg.LinAlgError("no stabilising gain")
    return Riccati(X, gain, hessian)


def _solve_by_doubling(A: Array, B: Array, Q: Array, R: Array, S: Array) -> Array:
    """Structure-preserving doubling: pass k gives the optimal cost over 2^k steps."""
    n = len(A)
    solved = np.linalg.solve(R, np.hstack([S.T, B.T]))
    A, G, X = A - B @ solved[:, :n], B @ solved[:, n:], Q - S @ solved[:, :n]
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


def _refine_by_newton(A: Array, B: Array, Q: Array, R: Array, S: Array, X: Array, doublings: int = 48) -> Riccati:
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
