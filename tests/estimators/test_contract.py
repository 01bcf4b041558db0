import copy
import pickle

import numpy as np
import pytest
from plants import LastOutput

import latentgym as lg


@pytest.fixture(params=["kalman", "learned-kalman", "two-layer-ar", "ho-kalman", "untrained"])
def built_in(request, system):
    return lg.make_estimator(request.param, system)


def test_built_in_estimators_pass_the_checks(built_in):
    assert lg.check_estimator(built_in) is None


@pytest.mark.parametrize("estimator", [LastOutput(), lg.TwoLayerAR(4, 2, 3, solver="adam", epochs=2)])
def test_a_minimal_plugin_and_adam_pass_too(estimator):
    assert lg.check_estimator(estimator) is None


class Peeks(LastOutput):
    def predict(self, data):
        return np.nan_to_num(data.y)


class Disagrees(LastOutput):
    def estimate(self, data):
        return 2 * super().estimate(data)


class SharesItsTracker(LastOutput):
    def online(self):
        return vars(self).setdefault("tracker", super().online())


class ForgetsToReturn(LastOutput):
    def fit(self, data):
        super().fit(data)


@pytest.mark.parametrize(
    ("plugin", "rule"),
    [
        (Peeks, r"must not use y\[t\]"),
        (Disagrees, "agree"),
        (SharesItsTracker, "independent"),
        (ForgetsToReturn, "self"),
    ],
)
def test_the_checks_catch_broken_plugins(plugin, rule):
    with pytest.raises(ValueError, match=rule):
        lg.check_estimator(plugin())


@pytest.mark.parametrize("clone", [copy.deepcopy, copy.copy, lambda tracker: pickle.loads(pickle.dumps(tracker))])
def test_trackers_copy_mid_gap_and_keep_their_size(built_in, clone, train):
    tracker = built_in.fit(train).online()
    tracker.step(train.u[0], np.array([np.nan, 1.0, 2.0]))
    twin, size = clone(tracker), len(pickle.dumps(tracker))
    states = [tracker.step(u, y) for u, y in zip(train.u[:300], train.y, strict=False)]
    np.testing.assert_array_equal([twin.step(u, y) for u, y in zip(train.u[:300], train.y, strict=False)], states)
    assert len(pickle.dumps(tracker)) <= size


@pytest.mark.parametrize(
    ("u", "y"), [(np.zeros(1), np.zeros(3)), (np.zeros(2), 1.0), (np.zeros(2), np.array([np.inf, 0, 0]))]
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_bad_sample_is_refused_and_leaves_no_trace(built_in, u, y, train):
    tracker = built_in.fit(train).online()
    with pytest.raises(ValueError, match="value"):
        tracker.step(u, y)
    np.testing.assert_allclose(tracker.step(train.u[0], train.y[0]), built_in.estimate(train[:2])[1], atol=1e-12)


def test_only_a_factory_that_asks_gets_the_true_system(system):
    given = []
    lg.register_estimator("blind", lambda *arguments: given.append(arguments) or LastOutput())
    lg.register_estimator("sighted", lambda truth: given.append(truth) or LastOutput(), needs_system=True)
    lg.make_estimator("blind", system), lg.make_estimator("sighted", system)
    assert given == [(), system]


def test_a_misspelt_name_lists_the_valid_ones():
    with pytest.raises(ValueError, match="Valid names: kalman, learned-kalman, two-layer-ar, ho-kalman"):
        lg.make_estimator("ho-kalmann")


def test_a_plugin_may_annotate_with_types_that_it_never_imports():
    class Annotated(LastOutput):
        def __init__(self, rate: OnlyForTheTypeChecker = 0.5):  # noqa: F821
            self.rate = rate

    lg.register_estimator("annotated", Annotated)
    assert repr(lg.make_estimator("annotated", rate=0.1)) == "Annotated(rate=0.1)"


def test_a_constructor_must_name_its_arguments():
    class Collects(LastOutput):
        def __init__(self, **options):
            self.options = options

    with pytest.raises(lg.ContractError, match="must name each of its arguments"):
        lg.check_estimator(Collects(lag=3))
