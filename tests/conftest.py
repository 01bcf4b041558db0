from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from plants import make_random_env

import latentgym as lg
from latentgym.core import runtime
from latentgym.estimators.registry import get_plugins


@pytest.fixture(scope="session")
def system():
    return make_random_env().unwrapped.system


@pytest.fixture(scope="session")
def train():
    return lg.collect(make_random_env(), steps=5000, seed=0)


@pytest.fixture(scope="session")
def fresh():
    return lg.collect(make_random_env(), steps=2000, seed=1)


@pytest.fixture(scope="session")
def learned(train):
    return lg.LearnedKalman().fit(train)


@pytest.fixture(params=[lg.LearnedKalman, lg.HoKalman, lg.TwoLayerAR])
def learner(request):
    return request.param


@pytest.fixture(autouse=True)
def forget_registered_estimators():
    yield
    get_plugins.cache_clear()


@pytest.fixture(autouse=True)
def skip_what_needs_torch(monkeypatch):
    """An install without torch skips the tests that reach for it, or for ControlGym's code, which imports it."""
    if not find_spec("torch"):
        monkeypatch.setattr(runtime, "importlib", SimpleNamespace(import_module=pytest.importorskip))
