import numpy as np
import pytest

from latentgym.evaluation.state_recovery import score_state_recovery


def test_only_the_nonlinear_probe_finds_a_product_and_neither_finds_noise():
    features, noise = np.random.default_rng(0).standard_normal((2, 3000, 2))
    assert score_state_recovery(features, features @ [[1.0], [2.0]]) == pytest.approx((1, 1), abs=0.01)
    assert score_state_recovery(features, features.prod(axis=1, keepdims=True)) == pytest.approx((0, 1), abs=0.05)
    assert max(score_state_recovery(features, noise)) < 0.01
