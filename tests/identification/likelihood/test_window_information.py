import numpy as np
import pytest

from latentgym.identification.likelihood.window_information import (
    JacobianFactors,
    WindowSizes,
    compute_gradient,
    compute_information,
)

GROUP_SHAPES = [(3, 4), (5, 2), (1, 1)]


@pytest.mark.parametrize(("positions", "outputs", "uses_grams"), [(40, 1, False), (2, 12, True)])
def test_both_forms_match_the_explicit_jacobian(positions, outputs, uses_grams):
    rng = np.random.default_rng(0)
    groups = [
        JacobianFactors(rng.standard_normal((positions, outputs, a)), rng.standard_normal((positions, b, 30)))
        for a, b in GROUP_SHAPES
    ]
    sizes = WindowSizes(positions, windows=30, outputs=outputs, directions=23, signals=7)
    assert (sizes.gram_work < sizes.jacobian_work) == uses_grams
    jacobian = np.vstack([np.einsum("jia,jbr->abir", *group).reshape(-1, outputs * 30) for group in groups])
    residuals = rng.standard_normal((outputs, 30))
    np.testing.assert_allclose(compute_information(groups), jacobian @ jacobian.T, atol=1e-8)
    np.testing.assert_allclose(compute_gradient(groups, residuals), -jacobian @ residuals.ravel(), atol=1e-10)
