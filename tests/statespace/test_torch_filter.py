import numpy as np
import pytest
from reference_filter import PRIORS, make_test_model, make_test_signals, run_reference_filter

import latentgym as lg

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(("delays", "gap_share"), [(0, 0), ([3, 0], 0), (0, 0.1)])
def test_it_matches_estimate(learned, delays, gap_share):
    model, runs = learned.model_.with_input_delays(delays), lg.collect_episodes("random", 3, max_steps=400)
    for seed, run in enumerate(runs):
        run.y[np.random.default_rng(seed).random(run.y.shape) < gap_share] = np.nan
    u, y = (torch.tensor(np.stack([getattr(run, name) for run in runs])) for name in "uy")
    expected = [model.estimate(run) for run in runs]
    np.testing.assert_allclose(model.to_torch()(u, y), expected, atol=1e-8)
    np.testing.assert_allclose(model.to_torch().float()(u, y), expected, atol=1e-4 * np.abs(expected).max())


def test_gradients_match_finite_differences():
    module = lg.InnovationModel(0.9, 1, 1, 0.5, 0.8, initial_excess_cov=1.0).to_torch(trainable=True)
    names, signals = dict(module.named_parameters()), torch.randn(2, 1, 80, 1, dtype=torch.float64, requires_grad=True)

    def call(signals, *values):
        return torch.func.functional_call(module, dict(zip(names, values, strict=True)), tuple(signals))

    assert list(names) == list("ABCDK")
    assert torch.autograd.gradcheck(call, (signals, *names.values()), fast_mode=True)


def test_a_list_of_runs_gives_a_list(learned):
    runs = [lg.collect("random", length) for length in (30, 50)]
    np.testing.assert_array_equal(learned.predict(runs)[1], learned.predict(runs[1]))
    assert [len(states) for states in learned.estimate(runs)] == [30, 50]


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("gap_share", [0.0, 0.2])
def test_it_matches_the_reference(prior, gap_share):
    model = make_test_model(prior)
    signals = [make_test_signals(150, gap_share, seed) for seed in range(3)]
    expected = [run_reference_filter(model, u, y).states for u, y in signals]
    u, y = torch.tensor(np.stack(signals, axis=1))
    np.testing.assert_allclose(model.to_torch()(u, y), expected, atol=1e-7)
