"""The paper's estimator, and its untrained floor."""

from dataclasses import fields
from typing import Self

import numpy as np
lazy import torch

from latentgym.core.limits import MAX_HISTORY, MAX_ORDER
from latentgym.core.linalg import solve_least_squares
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import Array, as_choice, as_size
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.ambiguity import describe_undecided_inputs
from latentgym.estimators.analysis import ModelEstimator
from latentgym.estimators.base import accept_runs
from latentgym.estimators.plant_summary import summarize_plant
from latentgym.estimators.summary import describe_delays
from latentgym.estimators.two_layer import adam
from latentgym.estimators.two_layer.exact import make_regression
from latentgym.estimators.two_layer.sizes import choose_sizes
from latentgym.estimators.two_layer.tracker import WindowTracker
from latentgym.identification import (
    FitOptions,
    ModelStructure,
    PreparedData,
    compute_lagged_moments,
    compute_predictor_hankel,
    fit_encoder_dynamics,
    prepare_data,
    select_structure,
)
from latentgym.statespace.window_filter import WindowFilter, get_paper_order


class TwoLayerAR(ModelEstimator):
    """Fits G2 G1 z[t] to the next outputs (y[t], ..., y[t+H-1]) by squared loss; G1 z[t] is the state.

    z[t] = (y[t-1], ..., y[t-L], u[t-1], ..., u[t-L]), less the operating point if the data have one.
    With `history` left out, each input is read after its dead time, `model_.input_delays`.
    If the data show feedthrough, the targets are y - D u, and `predict` adds D u[t] back.
    See Sattar et al., "Two-Layer Linear Auto-Regressive Models Estimate Latent States", ICML 2026.

    Args:
        history, horizon, hidden: L, H and h. Those left out are chosen from the data.
        solver: "exact" finds the global optimum; "adam" is the paper's training, and needs PyTorch.
        intercept: False gives the paper's network, with no bias.
        epochs, batch_size, learning_rate, weight_decay, seed: for Adam.
        rate_decay, decay_every: the rate is multiplied by the first, each time that many epochs pass.
        reduction: whether a batch's squared errors are a "sum" or a "mean".
        norm_bound: project each layer onto this Frobenius norm, in place of weight decay.

    After `fit`: `G1` (h, (m + p) L), `G2` (m H, h), `bias_` (m H,), `history_`, `horizon_`, `hidden_`,
    `loss_` (mean squared error), `losses_` (the optimal loss at widths 1 to m H), `model_` and `notes_`.
    """

    saved = (
        "G1_",
        "G2_",
        "bias_",
        "loss_",
        "losses_",
        "history_",
        "horizon_",
        "hidden_",
        "filter_",
        "model_",
        "notes_",
        "uncertainty_",
    )

    def __init__(
        self,
        history: int | None = None,
        horizon: int | None = None,
        hidden: int | None = None,
        solver: str = "exact",
        *,
        intercept: bool = True,
        epochs: int = 150,
        batch_size: int = 64,
        learning_rate: float = 0.05,
        rate_decay: float = 0.9,
        decay_every: int = 2,
        weight_decay: float = 1e-3,
        norm_bound: float | None = None,
        reduction: str = "sum",
        seed: int = 0,
    ) -> None:
        self.history = history
        self.horizon = horizon
        self.hidden = hidden
        self.solver = solver
        self.intercept = intercept
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.rate_decay = rate_decay
        self.decay_every = decay_every
        self.weight_decay = weight_decay
        self.norm_bound = norm_bound
        self.reduction = reduction
        self.seed = seed

    @property
    def G1(self) -> Array:
        return self.G1_

    @property
    def G2(self) -> Array:
        return self.G2_

    @limit_blas_threads
    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        runs, options = as_runs(data), self._validate_settings(len(as_runs(data)[0].output_names))
        training, structure = self._prepare_data(runs, options)
        dataset, transform = training.delayed_dataset, training.transform
        history, p, m = structure.history, len(transform.input_names), len(transform.output_names)
        # With feedthrough the targets are y - D u, as the network cannot see the current input.
        D = (
            compute_predictor_hankel(structure).feedthrough
            if structure.feedthrough.any()
            else np.zeros((dataset.m, dataset.p))
        )
        to_targets = transform.to_user[p:, dataset.p :] @ np.hstack([-D, np.eye(dataset.m)])
        origin, horizon, hidden = None if self.intercept else dataset.origin, self.horizon, self.hidden
        if horizon is None or hidden is None:
            horizon, hidden = choose_sizes(dataset, structure, to_targets, origin, horizon, hidden)
        dataset.require_windows(history + horizon, (history + 1) * (dataset.p + dataset.m) + 2)
        moments = structure.moments
        if moments.lags != history + horizon - 1:
            moments = compute_lagged_moments(dataset, history + horizon - 1)
        regression = make_regression(moments, history, horizon, to_targets, origin)
        encoder, decoder, losses = regression.solve()

        # `encoder` reads the dataset's standardised past, newest first; G1 reads the paper's z.
        order, newest_first = get_paper_order(history, p, m), np.eye(history)[::-1]
        G1 = encoder[:hidden] @ np.kron(newest_first, transform.from_user)[:, order]
        direct = -to_targets[:, : dataset.p] @ transform.from_user[: dataset.p, :p]
        G1, trained = self._train_weights(G1, decoder[:, :hidden], training, direct, (history, horizon, hidden))
        encoder = G1 @ np.kron(newest_first, transform.to_user)[order]
        G2 = solve_least_squares(regression.past @ encoder.T, regression.future)[0] if trained is None else trained

        center = transform.mean if structure.origin is None else np.zeros(p + m)
        means = transform.mean + (moments.samples[0] / moments.constant[0]) @ transform.to_user.T
        hidden_mean = G1 @ (means[:history] - center).ravel()[order]
        targets = means[history:, p:] - (means[history:, :p] - center[:p]) @ direct.T
        bias = (targets.ravel() - G2 @ hidden_mean) * self.intercept

        result = fit_encoder_dynamics(training, structure, encoder)

        self.G1_, self.G2_, self.bias_ = np.ascontiguousarray(G1), np.ascontiguousarray(G2), bias
        self.history_, self.horizon_, self.hidden_ = history, horizon, hidden
        self.loss_, self.losses_ = regression.compute_loss(encoder, G2), losses
        self._set_identification(result)
        self.filter_ = WindowFilter(
            np.ascontiguousarray(G1[:, np.argsort(order)]), center, np.column_stack([G2[:m], direct, bias[:m]]),
            self.model_.innovation_cov, self.model_.input_delays, self.model_.input_std, self.model_.input_correlation,
        )  # fmt: skip
        self.notes_ = [*describe_undecided_inputs(runs, options, training), *result.notes]
        return self

    def _validate_settings(self, output_count: int) -> FitOptions:
        as_choice(self.solver, "solver", ("exact", "adam"))
        horizon, hidden = as_size(self.horizon, "horizon", MAX_HISTORY), as_size(self.hidden, "hidden", MAX_ORDER)
        if hidden and horizon and hidden > output_count * horizon and self._needs_determined_units():
            raise ValueError(
                f"hidden={hidden} is more than outputs x horizon = {output_count * horizon}. The loss sees only "
                "that many targets, so it leaves further units undetermined. Lengthen the horizon, or use "
                'solver="adam", whose spare units keep what is left of their random start.'
            )
        # A given history defines z, so it leaves no dead time to choose.
        delays = None if self.history is None else 0
        return FitOptions(history=self.history, intercept=None if self.intercept else False, delays=delays)

    def _prepare_data(self, runs: list[Trajectory], options: FitOptions) -> tuple[PreparedData, ModelStructure]:
        """Return the data, and their one-step regression on the network's history."""
        data = prepare_data(runs, options, min_lags=(self.history or 0) + (self.horizon or 1) - 1)
        dataset, constraints = data.delayed_dataset, data.constraints
        min_history = -(-(self.hidden or 1) // dataset.m)
        return data, select_structure(dataset, constraints.feedthrough, constraints.origin, self.history, min_history)

    def _needs_determined_units(self) -> bool:
        return self.solver == "exact"

    def _train_weights(
        self, G1: Array, G2: Array, training: PreparedData, direct: Array, sizes: tuple[int, int, int]
    ) -> tuple[Array, Array | None]:
        """Return the weights to keep, given the optimal ones. None for G2 asks for the best one for that G1."""
        if self.solver == "exact":
            return G1, G2
        (history, horizon, hidden), (m, p), transform = sizes, direct.shape, training.transform
        signals = training.delayed_dataset.signals @ transform.to_user.T + (0.0 if self.intercept else transform.mean)
        targets = signals[:, p:] - signals[:, :p] @ direct.T
        config = adam.AdamConfig(**{field.name: getattr(self, field.name) for field in fields(adam.AdamConfig)})
        return adam.train_network(
            adam.Gather(signals, get_paper_order(history, p, m)),
            adam.Gather(targets[history:], np.arange(horizon * m)),
            training.delayed_dataset.find_window_starts(history + horizon), hidden, config, self.seed,
        )  # fmt: skip

    def online(self) -> WindowTracker:
        self.require_fit("filter_")
        return WindowTracker(self.filter_)

    @accept_runs
    def estimate(self, data: Trajectory) -> Array:
        return self._run_network(data)[0]

    @accept_runs
    def predict(self, data: Trajectory) -> Array:
        states, u = self._run_network(data)
        return self.filter_.compute_outputs(states, u)

    def _run_network(self, data: Trajectory) -> tuple[Array, Array]:
        self.require_fit("filter_")
        return self.filter_.run_network(*self.model_.select_signals(data))

    def to_torch(self) -> torch.nn.Sequential:
        """An `nn.Sequential` of two float64 linear layers, from z (..., (m + p) L) to the next outputs."""
        self.require_fit("filter_")
        order = get_paper_order(self.history_, self.filter_.input_count, len(self.filter_.readout))
        return adam.as_module(self.G1_, self.G2_, np.tile(self.filter_.center, self.history_)[order], self.bias_)

    def summary(self) -> str:
        """The sizes, and what the data cannot determine."""
        self.require_fit("filter_")
        sizes = f"history {self.history_}, horizon {self.horizon_}, {self.hidden_} hidden units"
        return "\n".join(
            [
                f"Two-layer network with {sizes}; training loss {self.loss_:.4g}.",
                *summarize_plant(self),
                *describe_delays(self.model_),
                *self.notes_,
            ]
        )


class UntrainedAR(TwoLayerAR):
    """The same network with G1 left at its random start, and only G2 fitted: the floor of a comparison.

    Smooth outputs make almost any mix of past samples look like the state, so a high R² means little
    until it beats this one.
    """

    def _needs_determined_units(self) -> bool:
        return False

    def _train_weights(
        self, G1: Array, G2: Array, training: PreparedData, direct: Array, sizes: tuple[int, int, int]
    ) -> tuple[Array, Array | None]:
        return adam.draw_kaiming_uniform(sizes[2], G1.shape[1], np.random.default_rng(self.seed)), None
