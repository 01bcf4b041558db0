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
    """Return the largest modulus of an eigenvalue; 0 for an empty matrix."""
    return float(np.abs(compute_eigenvalues(matrix)).max(initial=0.0))


def is_within_radius(matrix: Array, radius: float) -> bool:
    """Return whether no eigenvalue lies outside `radius`. A small power usually proves that much sooner."""
    power = matrix / radius
    for _ in range(2 + min(len(matrix), 14)):  # further squarings would cost more than the eigenvalues
        squared_norm = np.vdot(power, power)
        if squared_norm < 0.5:
            return True
        if not squared_norm < 1e8:  # the next square would lose too many digits
            break
        power = power.dot(power)
    return compute_spectral_radius(matrix) <= radius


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


def compute_correlation(rows: Array) -> Array:
    """Return the correlation matrix (k, k) of `rows` (T, k) about zero. It is positive definite at any rank."""
    gram = rows.T @ rows
    gram += np.diag(1e-12 * gram.diagonal() + 1e-300)
    norms = np.sqrt(gram.diagonal())
    return np.asarray(gram / norms / norms[:, None])


def compute_signed_factors(matrix: Array) -> tuple[Array, Array]:
    """Return P (rank, n) and N (rank, n) with P'P - N'N equal to the symmetric `matrix`."""
    scale = replace_zero_scales(np.sqrt(np.abs(np.diag(matrix))))
    values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
    rows = (vectors * np.sqrt(np.abs(values))).T * scale
    return rows[values > 1e-15], rows[values < -1e-15]


@functools.cache
def _get_upper_mask(width: int) -> Array:
    """Return the mask (width, width) of the upper triangle."""
    return np.triu(np.ones((width, width), dtype=bool))


def compute_triangular_factor(rows: Array) -> Array:
    """Return the square upper-triangular R with R'R == rows'rows."""
    row_count, width = rows.shape
    if width == 0:
        return np.zeros((0, 0))
    if row_count < width:
        rows = np.vstack([rows, np.zeros((width - row_count, width))])
    is_small = width < 24 or (width < 100 and rows.size < 300_000)  # blocking pays only beyond the cache
    packed = lapack.dgeqrf(rows)[0] if is_small else lapack.dgeqrt(min(width // 3, 32), rows)[0]
    return np.where(_get_upper_mask(width), packed[:width], 0.0) if width < 256 else np.triu(packed[:width])


def compute_ridge_factor(rows: Array, ridge: float) -> Array:
    """Return `compute_triangular_factor` with noise of `ridge` times its norm in each column, so that R is regular."""
    row_count, width = rows.shape
    stacked = np.zeros((row_count + width, width), order="F")
    stacked[:row_count] = rows
    stacked[row_count:].flat[:: width + 1] = ridge * np.sqrt(np.vecdot(rows.T, rows.T)) + 1e-150
    return compute_triangular_factor(stacked)


def extend_triangular_factor(R: Array, rows: Array, *, is_triangular: bool = False) -> Array:
    """Return the factor of R stacked on `rows`, which may be a square triangular factor themselves."""
    if not len(rows):
        return R
    triangular_row_count = len(R) if is_triangular else 0
    block_size = min(len(R), 16)
    return np.asarray(lapack.dtpqrt(triangular_row_count, block_size, R, rows)[0])


def compute_cholesky(matrix: Array) -> Array:
    """Return the upper-triangular R with R'R == matrix. Only the upper triangle is read."""
    factor: Array
    factor, failed = lapack.dpotrf(matrix)
    if failed:
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    return factor


def invert_triangular(R: Array, *, lower: bool = False) -> Array:
    """Return the inverse of an upper-triangular `R`, or of a `lower` one."""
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


def solve_least_squares(regressors: Array, targets: Array, tolerance: float = 1e-14) -> tuple[Array, Array]:
    """Return the coefficients (targets, regressors) and the residual rows, in any units.

    Combinations of the unit regressors that are smaller than `tolerance` get no weight.
    """
    scale = replace_zero_scales(np.linalg.norm(regressors, axis=0))
    coefficients = np.linalg.lstsq(regressors / scale, targets, rcond=tolerance)[0].T / scale
    return coefficients, targets - regressors @ coefficients.T


def join_diagonal_blocks(*blocks: Array) -> Array:
    """Return the block-diagonal matrix of the 2-D `blocks`, many times faster than `scipy.linalg.block_diag`."""
    joined = np.zeros((sum(block.shape[0] for block in blocks), sum(block.shape[1] for block in blocks)))
    row = column = 0
    for block in blocks:
        joined[row : row + block.shape[0], column : column + block.shape[1]] = block
        row += block.shape[0]
        column += block.shape[1]
    return joined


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
