import pytest

import latentgym as lg
from latentgym.evaluation.specs import BASELINES, as_estimator_specs


def test_the_untrained_baseline_has_the_sizes_of_the_network():
    _, untrained, raw_history = as_estimator_specs(lg.TwoLayerAR(6, 3, 4), baselines=BASELINES)
    assert untrained.settings == {"history": 6, "horizon": 3, "hidden": 4}
    assert not untrained.is_learned and not raw_history.is_learned


@pytest.mark.parametrize(
    ("estimators", "settings", "message"),
    [
        (["ho-kalman", "ho-kalman"], None, "listed twice"),
        ("kalman", {"order": 2}, "setting 'order'"),
        ([], None, "at least one"),
        ([3], None, "not 3"),
    ],
)
def test_invalid_estimators_are_rejected(estimators, settings, message):
    with pytest.raises(ValueError, match=message):
        as_estimator_specs(estimators, settings)
