"""Linear algebra for small matrices. LAPACK is called directly where NumPy's wrapper would dominate the time."""

import functools

import numpy as np
from scipy.linalg import lapack

from latentgym.core.validation import Array


def compute_eigenvalues(matrix: Array) -> Array:
    """Return the complex eigenvalues (n,)."""
    if not len(matrix):
        return np.zeros(0, dtype=complex)
    if not np.isfinite(matrix).all():
        raise np.linalg.LinAlgError("the matrix is not finite")
    real, imaginary = lapack.dgeev(matrix, compute_vl=0, compute_vr=0)[:2]
    values: Array = real + 1j * imaginary
    return values


def compute_spectral_radius(matrix: Array) -> float:
    return float(np.abs(compute_eigenvalues(matrix)).max(initial=0.0))


def replace_zero_scales(values: Array) -> Array:
    """Return scales that are safe to divide by: 1 wherever `values` is not positive."""
    return np.where(values > 0, values, 1.0)


def symmetrize(matrix: Array) -> Array:
    """Return the symmetric part. Cancellation in a product such as T P T' can leave it far from symmetric."""
    return np.asarray((matrix + matrix.T) / 2)


def compute_covariance_root(covariance: Array) -> Array:
    """Return a square `root` with root @ root.T == covariance, accurate in any units and at any rank."""
    deviation = np.sqrt(np.diag(covariance).clip(0))
    scale = replace_zero_scales(deviation)
    values, vectors = np.linalg.eigh(covariance / np.outer(scale, scale))
    # The symmetric root does not depend on the signs that LAPACK gives the vectors.
    root: Array = deviation[:, None] * (vectors * np.sqrt(np.where(values > 1e-15, values, 0.0))) @ vectors.T
    return root


def compute_signed_factors(matrix: Array) -> tuple[Array, Array]:
    """Return P (rank, n) and N (rank, n) with P'P - N'N equal to the symmetric `matrix`."""
    scale = replace_zero_scales(np.sqrt(np.abs(np.diag(matrix))))
    values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
    rows = (vectors * np.sqrt(np.abs(values))).T * scale
    return rows[values > 1e-15], rows[values < -1e-15]


@functools.cache
def _get_upper_mask(width: int) -> Array:
    return np.triu(np.ones((width, width), dtype=bool))


def compute_triangular_factor(rows: Array) -> Array:
    """Return the square upper-triangular R with R'R == rows'rows."""
    row_count, width = rows.shape
    if width == 0:
        return np.zeros((0, 0))
    if row_count < width:
        rows = np.vstack([rows, np.zeros((width - row_count, width))])
    packed = lapack.dgeqrf(rows)[0] if width < 24 else lapack.dgeqrt(min(width // 3, 32), rows)[0]
    return np.where(_get_upper_mask(width), packed[:width], 0.0) if width < 256 else np.triu(packed[:width])


def extend_triangular_factor(R: Array, rows: Array, *, is_triangular: bool = False) -> Array:
    """Return the factor of R stacked on `rows`, which may be a square triangular factor themselves."""
    return np.asarray(lapack.dtpqrt(len(R) * is_triangular, min(len(R), 16), R, rows)[0]) if len(rows) else R


def compute_cholesky(matrix: Array) -> Array:
    """Return the upper-triangular R with R'R == matrix. Only the upper triangle is read."""
    factor: Array
    factor, failed = lapack.dpotrf(matrix)
    if failed:
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    return factor


def invert_triangular(R: Array, *, lower: bool = False) -> Array:
    inverse: Array
    inverse, singular = lapack.dtrtri(R, lower=int(lower))
    if singular:
        raise np.linalg.LinAlgError("singular triangular factor")
    return inverse


def solve_upper(R: Array, right: Array, *, transposed: bool = False) -> Array:
    """Return R^-1 right, or R^-T right, for upper-triangular R."""
    if not len(R):
        return right
    solution: Array
    solution, singular = lapack.dtrtrs(R, right, trans=int(transposed))
    if singular:
        raise np.linalg.LinAlgError("singular triangular factor")
    return solution


def solve_least_squares(regressors: Array, targets: Array) -> tuple[Array, Array]:
    """Return the coefficients (targets, regressors) and the residual rows, in any units."""
    scale = replace_zero_scales(np.linalg.norm(regressors, axis=0))
    coefficients = np.linalg.lstsq(regressors / scale, targets, rcond=1e-14)[0].T / scale
    return coefficients, targets - regressors @ coefficients.T


def compute_observability(A: Array, C: Array, horizon: int) -> Array:
    """Return [C; C A; ...; C A^(horizon-1)] as blocks, of shape (horizon, m, n)."""
    blocks = np.empty((horizon, *C.shape))
    for k in range(horizon):
        blocks[k] = blocks[k - 1].dot(A) if k else C
    return blocks


def compute_gramian(F: Array, Q: Array, doublings: int = 48) -> Array:
    """Return the sum of F'^k Q F^k over k >= 0, by doubling. Raises LinAlgError unless F is stable."""
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(doublings):
            Q = Q + F.T.dot(Q).dot(F)
            F = F.dot(F)
            if np.vdot(F, F) < 1e-18:
                return symmetrize(Q)
    raise np.linalg.LinAlgError("the dynamics are not stable")
