"""Derivatives of the time-varying filter: an exact gradient in reverse mode, and sensitivities in forward mode.

One step maps the state's mean x and excess covariance P, through the joint mean `mu` and covariance J of
(x[t+1], y[t]), with M = [A; C], N = [K root; root] and E = [I; -gain']::

    mu = system (1, x, u)                J = M P M' + N N' + the variance of imputed inputs
    v = y - mu_y                         a = J_yy^-1 v
    x+ = mu_x + J_xy a                   P+ = E' J E              cost = v'a + log det J_yy
"""

import numpy as np

from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Indices, Mask


@compile_kernel
def _add_product(left: Array, right: Array, product: Array) -> None:
    """Add `left @ right` to `product`."""
    depth = len(right)
    blocked = depth - depth % 4
    for i in range(product.shape[0]):
        for j in range(0, blocked, 4):  # four terms at a time share one load and one store of `product`
            w0, w1, w2, w3 = left[i, j], left[i, j + 1], left[i, j + 2], left[i, j + 3]
            for k in range(product.shape[1]):
                product[i, k] += w0 * right[j, k] + w1 * right[j + 1, k] + w2 * right[j + 2, k] + w3 * right[j + 3, k]
        for j in range(blocked, depth):
            weight = left[i, j]
            for k in range(product.shape[1]):
                product[i, k] += weight * right[j, k]


@compile_kernel
def _multiply(left: Array, right: Array, product: Array) -> None:
    """Fill `product` with `left @ right`."""
    for i in range(product.shape[0]):
        for k in range(product.shape[1]):
            product[i, k] = 0.0
    _add_product(left, right, product)


@compile_kernel
def _fill_cross_covariance(matrix: Array, covariance: Array, input_std: Array, t: int, cross: Array) -> None:
    """Fill `cross` with the covariance of (x[t+1], y[t]) and the signals (1, x, u, w) that `matrix` multiplies."""
    n, p = len(covariance), input_std.shape[1]
    for i in range(len(matrix)):
        for j in range(matrix.shape[1]):
            cross[i, j] = matrix[i, j] if j > n + p else 0.0
        for k in range(n):
            weight = matrix[i, 1 + k]
            for j in range(n):
                cross[i, 1 + j] += weight * covariance[k, j]
        for j in range(p if len(input_std) else 0):
            cross[i, 1 + n + j] = matrix[i, 1 + n + j] * input_std[t, j] * input_std[t, j]


@compile_kernel
def accumulate_gradient(
    matrix: Array,
    matrices: Array,
    covariances: Array,
    indices: Indices,
    restarts: Mask,
    scored: Mask,
    with_log_det: bool,
    input_std: Array,
    weighted: Array,
    adjoints: Array,
    gradient: Array,
) -> None:
    """Run the adjoint filter backwards, for half the cost of the `scored` rows. `weighted` (T, m) holds a.

    Fills `adjoints` (T, n + m) with the derivatives by mu. At rows with time-varying gains, adds to `gradient`
    the derivative by `matrix` that acts through J, which includes log det J_yy only `with_log_det`.
    """
    size, m = len(matrix), weighted.shape[1]
    n, p = size - m, input_std.shape[1]
    M_T = np.empty((n, size))
    for j in range(n):
        for i in range(size):
            M_T[j, i] = matrix[i, 1 + j]
    state_adjoint = np.zeros(n)
    covariance_adjoint = np.zeros((n, n))
    joint_adjoint = np.empty((size, size))
    joint_sum = np.zeros((size, size))
    projected = np.empty((n, size))
    projected_T = np.empty((size, n))
    dynamics_gradient_T = np.zeros((n, size))
    is_carried = False  # whether the next row's P is this row's P+
    for t in range(len(indices) - 1, -1, -1):
        entry = indices[t]
        weight = 1.0 if scored[t] else 0.0
        for i in range(n):
            adjoints[t, i] = state_adjoint[i]
        for i in range(m):
            total = 0.0
            for j in range(n):
                total -= matrices[entry, j, i] * state_adjoint[j]
            adjoints[t, n + i] = total

        if entry:
            # Through P+ = E' J E. An asymmetric rounding error would grow with the open-loop plant, so none is kept.
            for i in range(n):
                for j in range(n):
                    symmetric = (covariance_adjoint[i, j] + covariance_adjoint[j, i]) / 2
                    joint_adjoint[i, j] = symmetric if is_carried else 0.0
            for i in range(m):
                for j in range(n + i + 1):
                    total = 0.0
                    for k in range(n):
                        total -= joint_adjoint[j, k] * matrices[entry, k, i]
                    joint_adjoint[j, n + i] = joint_adjoint[n + i, j] = total
            # Through x+ and the cost.
            for i in range(m):
                for j in range(size):
                    joint_adjoint[j, n + i] += adjoints[t, j] * weighted[t, i]
                    joint_adjoint[n + i, j] += adjoints[t, j] * weighted[t, i]
                for j in range(m):
                    total = -weighted[t, i] * weighted[t, j]
                    for k in range(m if with_log_det else 0):
                        total += matrices[entry, n + k, i] * matrices[entry, n + k, j]
                    joint_adjoint[n + i, n + j] += weight * total
            # From J to M, P and the columns of the imputed inputs. N is constant, so its share waits for the sum.
            _multiply(M_T, joint_adjoint, projected)
            _add_product(covariances[entry], projected, dynamics_gradient_T)
            for i in range(size):
                for j in range(n):
                    projected_T[i, j] = projected[j, i]
                for j in range(size):
                    joint_sum[i, j] += joint_adjoint[i, j]
            _multiply(M_T, projected_T, covariance_adjoint)
            for j in range(p if len(input_std) else 0):
                variance = input_std[t, j] * input_std[t, j]
                for i in range(size if variance else 0):
                    for k in range(size):
                        gradient[i, 1 + n + j] += variance * joint_adjoint[i, k] * matrix[k, 1 + n + j]
        is_carried = entry > 0 and not restarts[t]

        for i in range(m):
            adjoints[t, n + i] -= weight * weighted[t, i]
        for j in range(n):
            total = 0.0
            for i in range(0 if restarts[t] else size):
                total += M_T[j, i] * adjoints[t, i]
            state_adjoint[j] = total

    for i in range(size):
        for j in range(n):
            gradient[i, 1 + j] += dynamics_gradient_T[j, i]
        for j in range(matrix.shape[1] - m, matrix.shape[1]):
            for k in range(size):
                gradient[i, j] += joint_sum[i, k] * matrix[k, j]


@compile_kernel
def propagate_sensitivities(
    dynamics: Array,
    matrices: Array,
    indices: Indices,
    restarts: Mask,
    left: Array,
    signals: Array,
    forcing: Array,
    state: Array,
    jacobian: Array,
) -> None:
    """Fill `jacobian` (T, m, k) with the whitened change of the predictions along k directions.

    Direction j adds `left[:, j] * signals[t, j]` to mu and, unless it has no rows, `forcing[t, :, j]` to x+.
    `dynamics` is M, and `state` (n, k) carries the change of x between calls.
    """
    n, k = state.shape
    m = len(dynamics) - n
    change = np.empty((n + m, k))  # of mu
    for t in range(len(indices)):
        for i in range(n + m):
            for j in range(k):
                change[i, j] = left[i, j] * signals[t, j]
        if not restarts[t]:
            _add_product(dynamics, state, change)
        # The first output's pass also initialises each row, which saves a pass.
        entry = indices[t]
        for i in range(n):
            weight = matrices[entry, i, 0]
            for j in range(k):
                state[i, j] = change[i, j] - weight * change[n, j]
            for output in range(1, m):
                weight = matrices[entry, i, output]
                for j in range(k):
                    state[i, j] -= weight * change[n + output, j]
            for j in range(k if len(forcing) else 0):
                state[i, j] += forcing[t, i, j]
        for i in range(m):
            weight = matrices[entry, n + i, 0]
            for j in range(k):
                jacobian[t, i, j] = weight * change[n, j]
            for output in range(1, m):
                weight = matrices[entry, n + i, output]
                for j in range(k if weight else 0):  # the whitening is triangular
                    jacobian[t, i, j] += weight * change[n + output, j]


@compile_kernel
def propagate_gain_sensitivities(
    matrix: Array,
    matrices: Array,
    covariances: Array,
    indices: Indices,
    restarts: Mask,
    input_std: Array,
    residuals: Array,
    left: Array,
    right: Array,
    covariance_change: Array,
    forcing: Array,
    variance_jacobian: Array,
) -> None:
    """Differentiate J along the k directions `left[:, j] right[:, j]'`. `residuals` (T, m) is the whitened v.

    Fills `forcing` (T, n, k) with the change of the gain times v, and `variance_jacobian` (T, m, m, k) with the
    whitened change of J_yy. `covariance_change` (n, n, k) carries the change of P between calls.
    """
    size, k = left.shape
    m = residuals.shape[1]
    n = size - m
    transform = np.zeros((size, size))  # from (x+, y) to (the error of x+, the whitened innovation)
    M = np.empty((size, n))
    closed = np.empty((size, n))  # transform @ M
    cross = np.empty(matrix.shape)
    source = np.empty((size, k))
    # Direction d changes the transformed J by the symmetrised outer product of column d of these two.
    first = np.empty((size, k))
    second = np.empty((size, k))
    half = np.empty((size, n, k))  # closed @ (the change of P)
    joint = np.empty((size, size, k))  # the change of the transformed J
    for j in range(n):
        transform[j, j] = 1.0
        for i in range(size):
            M[i, j] = matrix[i, 1 + j]
    for t in range(len(indices)):
        entry = indices[t]
        for i in range(size):
            for j in range(m):
                transform[i, n + j] = -matrices[entry, i, j] if i < n else matrices[entry, i, j]
        _fill_cross_covariance(matrix, covariances[entry], input_std, t, cross)
        _multiply(cross, right, source)
        _multiply(transform, source, first)
        _multiply(transform, left, second)
        _multiply(transform, M, closed)
        propagates = entry > 0 and not restarts[t]
        if propagates:
            _multiply(closed, covariance_change.reshape(n, n * k), half.reshape(size, n * k))
        for i in range(size):
            for j in range(size):
                for d in range(k):
                    joint[i, j, d] = first[i, d] * second[j, d] + second[i, d] * first[j, d]
            if propagates:
                _add_product(closed, half[i], joint[i])
        for i in range(n):
            for d in range(k):
                forcing[t, i, d] = 0.0
            for j in range(n):
                for d in range(k):
                    covariance_change[i, j, d] = joint[i, j, d]
            for j in range(m):
                for d in range(k):
                    forcing[t, i, d] += joint[i, n + j, d] * residuals[t, j]
        for i in range(m):
            for j in range(m):
                for d in range(k):
                    variance_jacobian[t, i, j, d] = joint[n + i, n + j, d]
