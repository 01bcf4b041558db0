import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import latentgym as lg

torch = pytest.importorskip("torch")
serialization = pytest.importorskip("latentgym.estimators.sequence.serialization")
nn = torch.nn

FIXTURES = Path(__file__).parents[2] / "fixtures"


class CustomNetwork(nn.Module):
    """Has a constructor argument that it does not store, a buffer, a function and None entries."""

    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList([None, nn.Linear(3, width, bias=False)])
        self.named_layers = nn.ModuleDict({"unused": None, "norm": nn.LayerNorm(width)})
        self.gains = nn.ParameterList([torch.randn(width)])
        self.register_buffer("offset", torch.randn(width))
        self.register_module("optional", None)
        self.activation = torch.tanh
        self._scale = 2.0

    def forward(self, samples):
        assert self.optional is None and self.named_layers["unused"] is None
        hidden = self.named_layers["norm"](self.layers[1](samples))
        return self._scale * self.activation(hidden * self.gains[0] + self.offset)


class ScaledGRU(nn.GRU):
    def __init__(self, scale):
        super().__init__(3, 4, batch_first=True)
        self.scale = scale

    def forward(self, samples):
        return self.scale * super().forward(samples)[0]


def make_repeated_activation():
    activation = nn.Tanh()
    return nn.Sequential(nn.Linear(3, 4), activation, nn.Linear(4, 4), activation)


def list_module_types(module):
    return [(name, type(child)) for name, child in module.named_modules(remove_duplicate=False)]


def run_module(module, samples):
    result = module.eval()(samples)
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize(
    "make_module",
    [
        lambda: nn.GRU(3, 4, bias=False, batch_first=True),
        lambda: nn.LSTM(3, 4, num_layers=2, proj_size=2, dropout=0.1),
        lambda: nn.RNN(3, 4, nonlinearity="relu"),
        lambda: nn.TransformerEncoderLayer(3, 1, 4, activation="gelu", batch_first=True),
        lambda: nn.Sequential(nn.Conv1d(5, 2, 2, padding=1, padding_mode="replicate"), nn.BatchNorm1d(2)),
        lambda: CustomNetwork(4),
        lambda: ScaledGRU(3.0),
        make_repeated_activation,
    ],
)
def test_a_restored_module_has_the_same_weights_and_outputs(make_module):
    module = make_module()
    samples = torch.randn(2, 5, 3)
    random_state = torch.get_rng_state()
    restored = serialization.restore_module(serialization.describe_module(module))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert list_module_types(restored) == list_module_types(module)
    torch.testing.assert_close(restored.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert torch.equal(run_module(restored, samples), run_module(module, samples))


def test_a_loaded_custom_estimator_predicts_and_refits_identically(tmp_path):
    run = lg.collect("random", 300, 0)
    module = nn.LSTM(run.u.shape[1] + run.y.shape[1], 4)
    estimator = lg.SequenceEstimator(module, context=4, iterations=3).fit(run)
    estimator.save(tmp_path / "model.npz")
    loaded = lg.load(tmp_path / "model.npz")
    np.testing.assert_array_equal(loaded.predict(run), estimator.predict(run))
    np.testing.assert_array_equal(loaded.fit(run).predict(run), estimator.predict(run))


@pytest.mark.parametrize("name", ["gru", "transformer", "sequential"])
def test_files_of_format_3_still_open_and_refit(name):
    run = lg.load(FIXTURES / "v1/trajectory.npz")
    expected = np.load(FIXTURES / "v3/sequence_predictions.npz")[name]
    estimator = lg.load(FIXTURES / f"v3/{name}.npz")
    np.testing.assert_allclose(estimator.predict(run[:20]), expected, rtol=1e-4, atol=1e-4)
    assert np.isfinite(estimator.fit(run).loss_)


def test_loading_and_saving_do_not_import_torch(tmp_path):
    code = "import sys, latentgym as lg; lg.load(sys.argv[1]).save(sys.argv[2]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, FIXTURES / "v3/sequential.npz", tmp_path / "copy.npz"], check=True)


@pytest.mark.parametrize("name", ["load", "save", "compile"])
def test_a_function_that_is_no_tensor_operation_is_rejected(name):
    description = serialization.describe_module(CustomNetwork(4))
    description["attributes"]["activation"] = {"torch": name}
    with pytest.raises(ValueError, match="not a tensor operation"):
        serialization.restore_module(description)


def test_an_unknown_class_is_not_imported():
    description = serialization.describe_module(nn.Tanh()) | {"class": "unknown_package.Network"}
    with pytest.raises(ValueError, match="import the module that defines it"):
        serialization.restore_module(description)


def test_an_attribute_that_needs_pickle_is_named():
    module = CustomNetwork(4)
    module.activation = lambda hidden: hidden
    with pytest.raises(ValueError, match="'activation' is a function"):
        serialization.describe_module(module)
