import numpy as np
import pytest
from scipy.signal import lfilter

from latentgym.identification.uncertainty.parameters import UNSEEN_EXCESS, compute_widening


@pytest.mark.parametrize("pole", [0.0, 0.9])
def test_the_widening_of_a_regression_has_its_closed_form(pole):
    """With regressor and errors both AR(1), the variance grows by (1 + pole^2) / (1 - pole^2)."""
    regressor, errors = lfilter(
        [np.sqrt(1 - pole**2)], [1, -pole], np.random.default_rng(0).standard_normal((2, 20_000))
    )
    jacobian = (regressor / np.linalg.norm(regressor))[:, None, None]
    widening = compute_widening(jacobian, errors[:, None], 20_000).item()
    assert widening**2 == pytest.approx((1 + pole**2) / (1 - pole**2), rel=0.15)


def test_one_slow_cycle_is_widened_even_under_white_residuals():
    regressor = np.sin(2 * np.pi * np.arange(1000) / 1000) / np.sqrt(500)
    errors = np.eye(1000, 1) * np.sqrt(1000) + 1e-9  # whose periodogram is exactly flat
    assert compute_widening(regressor[:, None, None], errors, 1000).item() ** 2 == pytest.approx(1 + UNSEEN_EXCESS)
