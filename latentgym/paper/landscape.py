"""Proposition 2: without weight decay, every local minimum of the loss is global, and every saddle is strict."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory
from latentgym.estimators.two_layer.estimator import TwoLayerAR
from latentgym.paper.protocol import Protocol, Result, make_paper_env, stack_lagged_signals
from latentgym.reporting.layout import make_grid
from latentgym.rollout.collector import collect

# The network is small, so that all of its critical points can be enumerated.
HISTORY = 3
HORIZON = 2
HIDDEN = 2
GRADIENT_STEPS = 8000
PLOT_STRIDE = 20


@dataclass(frozen=True)
class _QuadraticLoss:
    """The mean squared error of predicting k future outputs from d regressors, as a function of G2 G1 (k, d).

    Attributes:
        gram: The second moment of the regressors, (d, d).
        cross: The cross moment of the future outputs and the regressors, (k, d).
        constant: The loss of predicting zero.
    """

    gram: Array
    cross: Array
    constant: float

    def compute_value(self, product: Array) -> Any:
        """Return the loss of each `product` (..., k, d)."""
        return self.constant + np.sum((product @ self.gram - 2 * self.cross) * product, axis=(-2, -1))

    def compute_gradient(self, product: Array) -> Array:
        """Return the gradient with respect to each `product` (..., k, d)."""
        return np.asarray(2 * (product @ self.gram - self.cross))


def run_landscape_experiment(protocol: Protocol) -> Result:
    """Run gradient descent from random starts, and classify every critical point by its Hessian."""
    run = collect(make_paper_env("random", spectral_radius=0.8), 2000)
    loss = _make_loss(run)
    optimal_loss = TwoLayerAR(HISTORY, HORIZON, HIDDEN, intercept=False).fit(run).loss_
    start_count = 5 * (protocol.seeds or 10)
    relative_gaps = np.abs(_run_gradient_descent(loss, start_count) / optimal_loss - 1)

    points = _tabulate_critical_points(loss)
    saddles = points[~points["optimal"]]
    quantities = {
        "random starts": start_count,
        "worst relative gap to the exact optimum": relative_gaps[-1].max(),
        "other critical points": len(saddles),
        "largest gradient norm among them": saddles["gradient"].max(),
        "least negative lowest Hessian eigenvalue among them": saddles["eigenvalue"].max(),
        "lowest Hessian eigenvalue at the optimum": points.loc[points["optimal"], "eigenvalue"].item(),
    }
    table = pd.DataFrame(quantities.items(), columns=["quantity", "value"])

    figure, axes = make_grid(1, 1, width=5, height=3)
    plotted_steps = np.arange(0, GRADIENT_STEPS, PLOT_STRIDE)
    axes[0, 0].semilogy(plotted_steps, relative_gaps[plotted_steps].clip(1e-13), color="C0", alpha=0.3, linewidth=1)
    axes[0, 0].set(xlabel="gradient steps", ylabel="loss / exact optimum - 1")
    return Result("Proposition 2: the loss landscape", table, figure)


def _make_loss(run: Trajectory) -> _QuadraticLoss:
    """Return the network's training loss on `run`."""
    row_count = len(run) - HISTORY - HORIZON + 1
    regressors = stack_lagged_signals(run.u, run.y, HISTORY)[:row_count]
    future = np.hstack([run.y[HISTORY + lead :][:row_count] for lead in range(HORIZON)])
    return _QuadraticLoss(
        gram=regressors.T @ regressors / future.size,
        cross=future.T @ regressors / future.size,
        constant=float(np.mean(future**2)),
    )


def _run_gradient_descent(loss: _QuadraticLoss, start_count: int) -> Array:
    """Return the loss after each step from each random start, (GRADIENT_STEPS, start_count)."""
    target_count, regressor_count = loss.cross.shape
    rng = np.random.default_rng(0)
    G1 = 0.3 * rng.standard_normal((start_count, HIDDEN, regressor_count))
    G2 = 0.3 * rng.standard_normal((start_count, target_count, HIDDEN))
    learning_rate = 0.1 / np.linalg.norm(loss.gram, 2)
    losses = np.empty((GRADIENT_STEPS, start_count))
    for step in range(GRADIENT_STEPS):
        scaled_gradient = learning_rate * loss.compute_gradient(G2 @ G1)
        G1_step = G2.mT @ scaled_gradient
        G2_step = scaled_gradient @ G1.mT
        G1 -= G1_step
        G2 -= G2_step
        losses[step] = loss.compute_value(G2 @ G1)
    return losses


def _tabulate_critical_points(loss: _QuadraticLoss) -> pd.DataFrame:
    """Return a row per critical point: whether it is `optimal`, its `gradient` norm and lowest Hessian `eigenvalue`.

    Each critical point projects the least-squares fit onto a subset of its principal directions.
    """
    least_squares = np.linalg.solve(loss.gram, loss.cross.T).T
    _, eigenvectors = np.linalg.eigh(least_squares @ loss.cross.T)
    directions = eigenvectors[:, ::-1]  # by decreasing eigenvalue
    rows = []
    for rank in range(HIDDEN + 1):
        for subset in combinations(range(len(directions)), rank):
            G2 = np.pad(directions[:, list(subset)], ((0, 0), (0, HIDDEN - rank)))
            G1 = G2.T @ least_squares
            gradient = loss.compute_gradient(G2 @ G1)
            gradient_norm = np.hypot(np.linalg.norm(G2.T @ gradient), np.linalg.norm(gradient @ G1.T))
            lowest_eigenvalue = np.linalg.eigvalsh(_compute_hessian(G1, G2, loss.gram, gradient))[0]
            is_optimal = subset == tuple(range(HIDDEN))
            rows.append({"optimal": is_optimal, "gradient": gradient_norm, "eigenvalue": lowest_eigenvalue})
    return pd.DataFrame(rows)


def _compute_hessian(G1: Array, G2: Array, gram: Array, gradient: Array) -> Array:
    """Return the Hessian of the loss in the entries of G1 and then G2, given its `gradient` in the product G2 G1."""
    jacobian = np.hstack([np.kron(G2, np.eye(G1.shape[1])), np.kron(np.eye(len(G2)), G1.T)])
    hessian = 2 * jacobian.T @ np.kron(np.eye(len(G2)), gram) @ jacobian
    # The product is bilinear, so its own second derivative couples only G1 with G2.
    coupling = np.einsum("ij,ab->ajib", gradient, np.eye(len(G1))).reshape(G1.size, G2.size)
    hessian[: G1.size, G1.size :] += coupling
    hessian[G1.size :, : G1.size] += coupling.T
    return np.asarray(hessian)
