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
def _multiply(left: Array, right: Array, product: Array) -> None:
    for i in range(product.shape[0]):
        for k in range(product.shape[1]):
            product[i, k] = 0.0
        for j in range(left.shape[1]):
            weight = left[i, j]
            for k in range(product.shape[1]):
                product[i, k] += weight * right[j, k]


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
    m, size = weighted.shape[1], len(matrix)
    n = size - m
    state_adjoint, covariance_adjoint = np.zeros(n), np.zeros((n, n))
    E, E_T, M, M_T = np.zeros((size, n)), np.zeros((n, size)), np.empty((size, n)), np.empty((n, size))
    joint, product = np.empty((size, size)), np.empty((size, n))
    cross, term = np.empty(matrix.shape), np.empty(matrix.shape)
    for j in range(n):
        E[j, j] = E_T[j, j] = 1.0
        for i in range(size):
            M[i, j] = M_T[j, i] = matrix[i, 1 + j]
    varying = False
    for t in range(len(indices) - 1, -1, -1):
        entry, weight = indices[t], 1.0 if scored[t] else 0.0
        for i in range(n):
            adjoints[t, i] = state_adjoint[i]
        for i in range(m):
            total = 0.0
            for j in range(n):
                E[n + i, j] = E_T[j, n + i] = -matrices[entry, j, i]
                total -= matrices[entry, j, i] * state_adjoint[j]
            adjoints[t, n + i] = total
        if entry:
            for i in range(0 if varying else n):
                for j in range(n):
                    covariance_adjoint[i, j] = 0.0
            _multiply(E, covariance_adjoint, product)
            _multiply(product, E_T, joint)
            for i in range(m):
                for j in range(size):
                    joint[j, n + i] += adjoints[t, j] * weighted[t, i]
                    joint[n + i, j] += adjoints[t, j] * weighted[t, i]
                for j in range(m):
                    total = -weighted[t, i] * weighted[t, j]
                    for k in range(m if with_log_det else 0):
                        total += matrices[entry, n + k, i] * matrices[entry, n + k, j]
                    joint[n + i, n + j] += weight * total
            _fill_cross_covariance(matrix, covariances[entry], input_std, t, cross)
            _multiply(joint, cross, term)
            for i in range(size):
                for j in range(matrix.shape[1]):
                    gradient[i, j] += term[i, j]
            _multiply(joint, M, product)
            _multiply(M_T, product, covariance_adjoint)
        varying = entry > 0 and not restarts[t]
        for i in range(m):
            adjoints[t, n + i] -= weight * weighted[t, i]
        for j in range(n):
            total = 0.0
            for i in range(0 if restarts[t] else size):
                total += M_T[j, i] * adjoints[t, i]
            state_adjoint[j] = total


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
    change = np.empty((n + m, k))
    for t in range(len(indices)):
        for i in range(n + m):
            for j in range(k):
                change[i, j] = left[i, j] * signals[t, j]
            for source in range(0 if restarts[t] else n):
                weight = dynamics[i, source]
                for j in range(k):
                    change[i, j] += weight * state[source, j]
        for i in range(n):
            for j in range(k):
                state[i, j] = change[i, j] + forcing[t, i, j] if len(forcing) else change[i, j]
        for i in range(m):
            for j in range(k):
                jacobian[t, i, j] = 0.0
        for source in range(m):
            for i in range(n):
                weight = matrices[indices[t], i, source]
                for j in range(k):
                    state[i, j] -= weight * change[n + source, j]
            for i in range(m):
                weight = matrices[indices[t], n + i, source]
                for j in range(k):
                    jacobian[t, i, j] += weight * change[n + source, j]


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
    m, size, k = residuals.shape[1], len(matrix), left.shape[1]
    n = size - m
    # `transform` takes (x+, y) to (the error of x+, the whitened innovation).
    transform, M, closed = np.zeros((size, size)), np.empty((size, n)), np.empty((size, n))
    cross, source = np.empty(matrix.shape), np.empty((size, k))
    first, second = np.empty((size, k)), np.empty((size, k))
    half, joint = np.empty((size, n, k)), np.empty((size, size, k))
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
                for s in range(n if propagates else 0):
                    weight = closed[j, s]
                    for d in range(k):
                        joint[i, j, d] += weight * half[i, s, d]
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
