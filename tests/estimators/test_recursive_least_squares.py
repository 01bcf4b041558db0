import numpy as np
import pytest

from latentgym.estimators.recursive_least_squares import update_factor


@pytest.mark.parametrize("forgetting", [1.0, 0.9])
@pytest.mark.parametrize("output_count", [1, 3])
def test_the_kernel_equals_the_normal_equations(forgetting, output_count):
    initial_rows, rows = np.random.default_rng(0).standard_normal((2, 40, 5 + output_count))
    factor = np.ascontiguousarray(np.linalg.qr(initial_rows, mode="r"))
    errors = np.empty((40, output_count))
    update_factor(factor, rows.copy(), forgetting, errors)

    gram = initial_rows.T @ initial_rows
    for row, error in zip(rows, errors, strict=True):
        weights = np.linalg.solve(gram[:5, :5], gram[:5, 5:])
        np.testing.assert_allclose(error, row[5:] - row[:5] @ weights, atol=1e-10)
        gram = forgetting * gram + np.outer(row, row)
    np.testing.assert_allclose(factor.T @ factor, gram, atol=1e-10)
    np.testing.assert_array_equal(factor, np.triu(factor))
