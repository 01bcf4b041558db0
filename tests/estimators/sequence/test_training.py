import numpy as np
import pytest

torch = pytest.importorskip("torch")
training = pytest.importorskip("latentgym.estimators.sequence.training")


def test_last_states_of_a_time_first_layer_are_its_final_hidden_states(monkeypatch):
    monkeypatch.setattr(training, "MAX_INFERENCE_SAMPLES", 12)  # two windows in each batch
    module = torch.nn.GRU(3, 4)
    windows = np.random.default_rng(0).normal(size=(5, 6, 3))
    _, final_states = module(torch.tensor(windows, dtype=torch.float32).transpose(0, 1))
    np.testing.assert_allclose(training.compute_last_states(module, windows), final_states[0].detach(), atol=1e-6)


def test_a_bidirectional_layer_is_not_causal():
    with pytest.raises(ValueError, match="not causal"):
        training.require_causality(torch.nn.GRU(3, 4, bidirectional=True), 8, 3)


def test_isolate_torch_restores_the_random_state_and_the_thread_count():
    random_state = torch.get_rng_state()
    thread_count = torch.get_num_threads()
    with training.isolate_torch(5):
        assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(5)))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.get_num_threads() == thread_count
