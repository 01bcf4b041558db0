import numpy as np
import pytest

from latentgym.estimators.two_layer.exact import Regression


@pytest.mark.parametrize("past_size", [2, 6])
def test_each_width_attains_the_loss_of_the_truncated_svd(past_size):
    rows = np.random.default_rng(0).normal(size=(50, past_size + 4))
    past, future = np.hsplit(rows, [past_size])
    regression = Regression(*np.hsplit(np.linalg.qr(rows, mode="r"), [past_size]), future.size)
    optimum = regression.solve()
    left, singular_values, right = np.linalg.svd(past @ np.linalg.lstsq(past, future)[0], full_matrices=False)
    for width in range(1, 5):
        prediction = left[:, :width] * singular_values[:width] @ right[:width]
        expected = pytest.approx(np.mean((future - prediction) ** 2))
        assert optimum.losses[width - 1] == expected
        assert regression.compute_loss(optimum.encoder[:width], optimum.decoder[:, :width]) == expected
