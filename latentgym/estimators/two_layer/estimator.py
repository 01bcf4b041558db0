"""The paper's estimator, and its untrained baseline."""

from dataclasses import fields
from math import ceil
from typing import Self, override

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
from latentgym.estimators.two_layer.exact import Optimum
from latentgym.estimators.two_layer.problem import TrainingProblem, make_problem
from latentgym.estimators.two_layer.tracker import WindowTracker
from latentgym.identification import (
    FitOptions,
    ModelStructure,
    PreparedData,
    fit_encoder_dynamics,
    prepare_data,
    select_structure,
)
from latentgym.statespace.window_filter import get_paper_order


class TwoLayerAR(ModelEstimator):
    """A two-layer linear network that predicts the next outputs by squared loss. Its hidden layer is the state.

    ```text
    z[t] = (y[t-1], ..., y[t-L], u[t-1], ..., u[t-L])
    x[t] = G1 z[t]
    loss = mean |G2 x[t] + bias - (y[t], ..., y[t+H-1])|^2
    ```

    If the data have an operating point, it is subtracted from `z`. If they show feedthrough, the targets are `y - D u`,
    and `predict` adds `D u[t]` back. See Sattar et al., "Two-Layer Linear Auto-Regressive Models Estimate Latent
    States", ICML 2026.

    Args:
        history: L. If None, it is chosen from the data, and each input is read after its dead time,
            `model_.input_delays`.
        horizon: H; None chooses it from the data.
        hidden: h; None chooses it from the data. The exact solver requires h <= m H.
        solver: "exact" finds the global optimum. "adam" is the paper's training, and needs PyTorch.
        intercept: False gives the paper's network, which has no bias.
        epochs: the number of Adam's passes over the data.
        batch_size: the number of windows in each Adam step.
        learning_rate: Adam's initial learning rate.
        rate_decay: the factor by which the learning rate is multiplied every `decay_every` epochs.
        decay_every: the number of epochs between those decreases.
        weight_decay: Adam's L2 penalty.
        norm_bound: if given, Adam limits each layer to this Frobenius norm by projection, and uses no weight decay.
        reduction: whether the loss of a batch is the "sum" or the "mean" of its squared errors.
        seed: the seed of the initial weights and of the shuffling.

    Attributes:
        bias_: (m H,) the bias of the second layer.
        history_: L, as given or chosen.
        horizon_: H, as given or chosen.
        hidden_: h, as given or chosen.
        loss_: the mean squared error on the training data.
        losses_: (m H,) the optimal loss at widths 1 to m H.
        model_: the linear dynamics of the hidden state.
        notes_: warnings about the data and the model.

    Examples:
        >>> import latentgym as lg
        >>> run = lg.collect("random", steps=1000, seed=0)
        >>> network = lg.TwoLayerAR(history=10, horizon=5, hidden=4).fit(run)
        >>> network.estimate(run).shape
        (1000, 4)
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
        *,
        solver: str = "exact",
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
        """The first layer, (h, (m + p) L)."""
        return self.G1_

    @property
    def G2(self) -> Array:
        """The second layer, (m H, h)."""
        return self.G2_

    @override
    @limit_blas_threads
    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        runs = as_runs(data)
        options = self._validate_settings(len(runs[0].output_names))
        prepared, structure = self._prepare_data(runs, options)
        problem = make_problem(prepared, structure, horizon=self.horizon, hidden=self.hidden, intercept=self.intercept)
        optimum = problem.regression.solve()
        G1, G2 = self._train_weights(problem, optimum)
        encoder = problem.convert_to_encoder(G1)
        result = fit_encoder_dynamics(prepared, structure, encoder)

        self.G1_ = np.ascontiguousarray(G1)
        self.G2_ = np.ascontiguousarray(G2)
        self.bias_ = problem.compute_bias(G1, G2) if self.intercept else np.zeros(len(G2))
        self.history_ = problem.history
        self.horizon_ = problem.horizon
        self.hidden_ = problem.hidden
        self.loss_ = problem.regression.compute_loss(encoder, G2)
        self.losses_ = optimum.losses
        self._set_identification(result)
        self.filter_ = problem.make_filter(G1, G2, self.bias_, self.model_)
        self.notes_ = [*describe_undecided_inputs(runs, options, prepared), *result.notes]
        return self

    def _validate_settings(self, output_count: int) -> FitOptions:
        """Check the solver and the sizes, and return the options for preparing the data."""
        as_choice(self.solver, "solver", ("exact", "adam"))
        horizon = as_size(self.horizon, "horizon", MAX_HISTORY)
        hidden = as_size(self.hidden, "hidden", MAX_ORDER)
        if hidden and horizon and hidden > output_count * horizon and self._needs_determined_units():
            raise ValueError(
                f"hidden={hidden} is more than outputs x horizon = {output_count * horizon}. The loss sees only "
                "that many targets, so it leaves further units undetermined. Lengthen the horizon, or use "
                'solver="adam", whose extra units then depend on their random initial weights.'
            )
        # A given history defines z, so it leaves no dead time to choose.
        delays = None if self.history is None else 0
        return FitOptions(history=self.history, intercept=None if self.intercept else False, delays=delays)

    def _prepare_data(self, runs: list[Trajectory], options: FitOptions) -> tuple[PreparedData, ModelStructure]:
        """Return the data, and their one-step regression on the network's history."""
        min_lags = (self.history or 0) + (self.horizon or 1) - 1
        data = prepare_data(runs, options, min_lags=min_lags)
        dataset = data.delayed_dataset
        constraints = data.constraints
        min_history = ceil((self.hidden or 1) / dataset.m)
        structure = select_structure(dataset, constraints.feedthrough, constraints.origin, self.history, min_history)
        return data, structure

    def _needs_determined_units(self) -> bool:
        """Return whether the loss alone must determine every hidden unit."""
        return self.solver == "exact"

    def _train_weights(self, problem: TrainingProblem, optimum: Optimum) -> tuple[Array, Array]:
        """Return `G1` (h, (m + p) L) and `G2` (m H, h)."""
        if self.solver == "adam":
            return self._train_with_adam(problem)
        G1 = problem.convert_to_paper(optimum.encoder[: problem.hidden])
        G2 = optimum.decoder[:, : problem.hidden]
        return G1, G2

    def _train_with_adam(self, problem: TrainingProblem) -> tuple[Array, Array]:
        """Return `G1` and `G2` after the paper's training, on signals in the user's units."""
        config = adam.AdamConfig(**{field.name: getattr(self, field.name) for field in fields(adam.AdamConfig)})
        m, p = problem.feedthrough.shape
        dataset = problem.data.delayed_dataset
        transform = problem.data.transform
        signals = dataset.signals @ transform.to_user.T
        if not self.intercept:
            signals += transform.mean
        targets = signals[:, p:] - signals[:, :p] @ problem.feedthrough.T
        input_reader = adam.WindowReader(signals, problem.paper_order)
        target_reader = adam.WindowReader(targets[problem.history :], np.arange(problem.horizon * m))
        starts = dataset.find_window_starts(problem.history + problem.horizon)
        return adam.train_network(
            input_reader, target_reader, starts, hidden=problem.hidden, config=config, seed=self.seed
        )

    @override
    def online(self) -> WindowTracker:
        self.require_fit("filter_")
        return WindowTracker(self.filter_)

    @override
    @accept_runs
    def estimate(self, data: Trajectory) -> Array:
        return self._run_network(data)[0]

    @override
    @accept_runs
    def predict(self, data: Trajectory) -> Array:
        states, u = self._run_network(data)
        return self.filter_.compute_outputs(states, u)

    def _run_network(self, data: Trajectory) -> tuple[Array, Array]:
        """Return the predicted states (T, h) and the centered inputs (T, p)."""
        self.require_fit("filter_")
        return self.filter_.run_network(*self.model_.select_signals(data))

    def to_torch(self) -> torch.nn.Sequential:
        """Convert the network to a PyTorch module.

        Returns:
            Two float64 linear layers, from `z` (..., (m + p) L) to the next outputs (..., m H).

        Raises:
            ValueError: if the estimator is not fitted.
        """
        self.require_fit("filter_")
        order = get_paper_order(self.history_, self.filter_.input_count, len(self.filter_.readout))
        center = np.tile(self.filter_.center, self.history_)[order]
        return adam.make_module(self.G1_, self.G2_, center, self.bias_)

    @override
    def summary(self) -> str:
        self.require_fit("filter_")
        sizes = f"history {self.history_}, horizon {self.horizon_}, {self.hidden_} hidden units"
        title = f"Two-layer network with {sizes}; training loss {self.loss_:.4g}."
        return "\n".join([title, *summarize_plant(self), *describe_delays(self.model_), *self.notes_])


class UntrainedAR(TwoLayerAR):
    """A `TwoLayerAR` baseline in which `G1` keeps its random initial weights and only `G2` is fitted.

    With smooth outputs, almost any linear combination of past samples correlates with the state. So a high R² is
    evidence of learning only if it exceeds that of this baseline. The arguments and attributes are those of
    `TwoLayerAR`; `seed` determines `G1`.
    """

    @override
    def _needs_determined_units(self) -> bool:
        return False

    @override
    def _train_weights(self, problem: TrainingProblem, optimum: Optimum) -> tuple[Array, Array]:
        G1 = adam.draw_kaiming_uniform(problem.hidden, len(problem.paper_order), np.random.default_rng(self.seed))
        states = problem.regression.past @ problem.convert_to_encoder(G1).T
        G2 = solve_least_squares(states, problem.regression.future)[0]
        return G1, G2
