import numpy as np
import pytest

from latentgym.control.features import compute_feature_scale, count_features


@pytest.mark.parametrize("include_raw", [False, True])
def test_scale_has_one_entry_per_feature(learned, train, include_raw):
    scale = compute_feature_scale(learned, train, include_raw=include_raw)
    assert len(scale.mean) == count_features(learned.model_.order, 3, include_raw=include_raw)


def test_scale_pools_all_runs(learned, train):
    scale = compute_feature_scale(learned, [train[:100], train[100:]], include_raw=True)
    np.testing.assert_allclose(scale.mean[-3:], train.y.mean(axis=0))
    np.testing.assert_allclose(scale.scale[-3:], train.y.std(axis=0))
