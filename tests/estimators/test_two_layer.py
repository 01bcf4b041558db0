import gymnasium as gym
import numpy as np
import pytest
from plants import compute_efficient_excess, compute_excess, make_random_env

import latentgym as lg


def make_pairs(runs, history, horizon):
    """Every complete (z, future outputs), built the slow and obvious way."""
    rows = [
        (
            np.r_[run.y[t - history : t][::-1].ravel(), run.u[t - history : t][::-1].ravel()],
            run.y[t : t + horizon].ravel(),
        )
        for run in runs
        for t in range(history, len(run) - horizon + 1)
    ]
    z, future = map(np.array, zip(*rows, strict=True))
    complete = ~np.isnan(np.hstack([z, future])).any(axis=1)
    return z[complete], future[complete]


def solve_reduced_rank(z, future):
    """The fitted values at each rank, from a plain QR decomposition of the whole matrix."""
    basis = np.linalg.qr(z)[0]
    fitted = basis @ (basis.T @ future)
    directions = np.linalg.svd(fitted, full_matrices=False)[2]
    return [fitted @ directions[:rank].T @ directions[:rank] for rank in range(1, future.shape[1] + 1)]


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("env_id", ["RandomLDS", "umv", "ac6"])
def test_exact_solver_is_reduced_rank_regression(env_id, intercept):
    run = lg.collect(gym.make(f"latentgym/{env_id}-v0"), 10_000)
    run.y[[50, 4000, 4003], 0] = np.nan
    runs = [run[:3000], run[3000:3020], run[3020:3025], run[3025:]]
    z, future = make_pairs(runs, 10, 5)
    network = lg.TwoLayerAR(10, 5, 4, intercept=intercept).fit(runs)
    optimal = solve_reduced_rank(z - intercept * z.mean(axis=0), future - intercept * future.mean(axis=0))
    losses = [np.mean((future - intercept * future.mean(axis=0) - each) ** 2) for each in optimal]
    np.testing.assert_allclose(network.losses_, losses, rtol=1e-6)
    assert network.loss_ == pytest.approx(losses[3], rel=1e-6)
    torch = pytest.importorskip("torch")
    actual = network.to_torch()(torch.tensor(z)).detach().numpy()
    assert np.mean((future - actual) ** 2) == pytest.approx(losses[3], rel=1e-6)


def test_the_state_is_g1_z(train, fresh):
    network = lg.TwoLayerAR(10, 5, 4, intercept=False).fit(train)
    z = make_pairs([fresh], 10, 1)[0]
    np.testing.assert_allclose(network.estimate(fresh)[10:], z @ network.G1.T, atol=1e-9)
    np.testing.assert_allclose(network.predict(fresh)[10:], z @ (network.G2 @ network.G1)[:3].T, atol=1e-9)


@pytest.mark.parametrize("intercept", [False, True])
def test_adam_approaches_the_exact_loss_from_above(intercept):
    data = lg.collect(make_random_env(spectral_radius=0.8), 2000)
    exact = lg.TwoLayerAR(5, 3, 4, intercept=intercept).fit(data)
    adam = lg.TwoLayerAR(5, 3, 4, solver="adam", intercept=intercept, epochs=40, learning_rate=0.02, decay_every=1).fit(
        data
    )
    assert exact.loss_ <= adam.loss_ < 1.01 * exact.loss_


def test_adam_takes_the_steps_of_autograd(train):
    data, recipe = train[:200], {"epochs": 5, "batch_size": 1000, "weight_decay": 0.5, "decay_every": 2}
    torch = pytest.importorskip("torch")
    start = lg.TwoLayerAR(3, 2, 2, solver="adam", intercept=False, epochs=1, learning_rate=1e-30).fit(data).to_torch()
    optimiser = torch.optim.Adam(start.parameters(), lr=0.05, weight_decay=0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 2, 0.9)
    z, future = map(torch.tensor, make_pairs([data], 3, 2))
    for _ in range(5):
        optimiser.zero_grad()
        ((start(z) - future) ** 2).sum().backward()
        optimiser.step()
        schedule.step()
    actual = lg.TwoLayerAR(3, 2, 2, solver="adam", intercept=False, **recipe).fit(data)
    np.testing.assert_allclose(actual.G1, start[0].weight.detach(), atol=1e-5)


def test_norm_bound_is_enforced_by_projection(train):
    network = lg.TwoLayerAR(5, 1, 4, solver="adam", epochs=2, norm_bound=0.7).fit(train)
    assert np.linalg.norm(network.G1) == pytest.approx(0.7, abs=0.01)
    assert max(np.linalg.norm(network.G1), np.linalg.norm(network.G2)) <= 0.7 + 1e-6


def test_exact_solver_refuses_undetermined_units(train):
    with pytest.raises(ValueError, match="outputs x horizon = 3"):
        lg.TwoLayerAR(10, 1, 4).fit(train)


def test_the_width_left_out_is_the_true_order():
    widths = [lg.TwoLayerAR(10, 5).fit(lg.collect("random", 10_000, seed)).hidden_ for seed in range(10)]
    assert widths.count(4) >= 9


@pytest.mark.parametrize("estimator", [lg.HoKalman(order=4), lg.TwoLayerAR(10, 2, 4)])
def test_baselines_are_real_filters_at_radius_one(estimator, train, fresh, system):
    model = estimator.fit(train).model_
    assert np.abs(model.poles[:2]) == pytest.approx([1, 1], abs=1e-3)
    assert compute_excess(model, system, fresh) < 5 * compute_efficient_excess(system, len(train))
