"""Any causal torch module as an estimator, and the built-in GRU and transformer."""

import copy
from typing import Any, Self, override

import numpy as np
lazy import torch

from latentgym.core.limits import MAX_HISTORY
from latentgym.core.linalg import solve_least_squares
from latentgym.core.recursion import view_windows
from latentgym.core.runtime import import_optional, limit_blas_threads
from latentgym.core.validation import Array, Indices, as_count, as_positive
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.base import Estimator, accept_runs
from latentgym.estimators.sequence.tracker import SequenceTracker
from latentgym.identification import FitOptions, fill_ranges, fit_hidden_dynamics, prepare_data
from latentgym.statespace.missing_inputs import find_last_observed
lazy from latentgym.estimators.sequence import networks, serialization, training

MAX_HIDDEN = 1024
HEAD_COUNT = 4


class SequenceEstimator(Estimator):
    """Trains a causal torch module, with a linear head, to predict the next outputs by squared loss.

    ```text
    x[t] = the last hidden state of module(s[t-context], ..., s[t-1]),   s[t] = standardised (u[t], y[t])
    loss = mean |head(x[t]) - standardised (y[t], ..., y[t+horizon-1])|^2
    ```

    A missing sample is replaced by the last one observed. Fitting and running need the `torch` extra; `lg.load` does
    not. Import the class of a custom module before running a loaded estimator.

    Args:
        module: a `torch.nn.Module` from samples (batch, T, p + m), inputs first, to hidden states (batch, T, h). It may
            return a tuple that starts with them, as a recurrent layer does. `fit` trains a copy.
        horizon: the number of future samples in the loss.
        context: the number of past samples that determine a state.
        iterations: the number of Adam steps.
        batch_size: the number of windows in each step.
        learning_rate: the peak of the one-cycle schedule.
        seed: the seed of torch's random numbers during `fit`.

    Attributes:
        loss_: the mean squared error of the last batch, in standardised units.
        mean_: (p + m,) the mean of each channel.
        scale_: (p + m,) the standard deviation of each channel; 1 for a constant one.
        readout_: (m, h + 1) the least-squares map from `x[t]` to `y[t]`, with the intercept in its last column.
        model_: the linear dynamics of the hidden state, for closing a loop.

    Examples:
        >>> import torch
        >>> import latentgym as lg
        >>> run = lg.collect("random", steps=300, seed=0)
        >>> module = torch.nn.GRU(run.u.shape[1] + run.y.shape[1], 8, batch_first=True)
        >>> lg.SequenceEstimator(module, context=8, iterations=5).fit(run).estimate(run).shape
        (300, 8)
    """

    saved = ("network_", "mean_", "scale_", "readout_", "loss_", "model_")

    def __init__(
        self,
        module: Any,
        horizon: int = 5,
        *,
        context: int = 32,
        iterations: int = 1000,
        batch_size: int = 32,
        learning_rate: float = 0.01,
        seed: int = 0,
    ) -> None:
        self.module = module
        self.horizon = horizon
        self.context = context
        self.iterations = iterations
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    @property
    def module_(self) -> torch.nn.Module:
        """The trained module, in evaluation mode."""
        if "_module" not in vars(self):  # a loaded estimator imports PyTorch only here
            self.require_fit("readout_")
            import_optional("torch", "torch")
            self._module = serialization.restore_module(vars(self)["network_"]).eval()
        return self._module

    @property
    def network_(self) -> dict[str, Any]:
        """`module_` as the plain values and arrays that `save` writes."""
        return vars(self).get("network_") or serialization.describe_module(self.module_)

    @override
    @limit_blas_threads
    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        import_optional("torch", "torch")
        runs = as_runs(data)
        # The module reads the past itself, dead time included, and never sees the current input.
        prepared = prepare_data(runs, FitOptions(history=1, feedthrough=False, intercept=True, delays=0))
        context = as_count(self.context, "context", maximum=MAX_HISTORY)
        horizon = as_count(self.horizon, "horizon", maximum=MAX_HISTORY)
        self.mean_ = prepared.transform.mean
        self.scale_ = np.where(prepared.transform.scale > 0, prepared.transform.scale, 1.0)

        signals = np.vstack([self._standardize_signals(run.u, run.y) for run in runs])
        targets = np.vstack([self._make_targets(run.y, context, horizon) for run in runs])
        window_starts = _find_window_starts(runs, context)
        self._train_module(signals, targets, window_starts, context)

        states = training.compute_last_states(self._module, self._view_windows(signals)[window_starts])
        self.readout_ = _fit_readout(states, np.vstack([run.y for run in runs]))
        self.model_ = fit_hidden_dynamics(prepared, states, targets[window_starts + context - 1])
        return self

    @override
    def online(self) -> SequenceTracker:
        return SequenceTracker(self.module_, self.mean_, self.scale_, self.readout_, self.context)

    @override
    @accept_runs
    def estimate(self, data: Trajectory) -> Array:
        module = self.module_  # first, as it checks that the estimator is fitted
        u, y = self.model_.select_signals(data)
        windows = self._view_windows(self._standardize_signals(u, y))
        return training.compute_last_states(module, windows[:-1])

    @override
    @accept_runs
    def predict(self, data: Trajectory) -> Array:
        states = self.estimate(data)
        return np.asarray(states @ self.readout_[:, :-1].T + self.readout_[:, -1])

    @override
    def summary(self) -> str:
        self.require_fit("readout_")
        return f"{self!r}: training loss {self.loss_:.4g}; its hidden dynamics have order {self.model_.order}."

    @override
    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if "module" in settings and not isinstance(self.module, dict):
            settings["module"] = serialization.describe_module(self.module)
        return settings

    def __repr__(self) -> str:
        if type(self) is not SequenceEstimator:
            return super().__repr__()
        if isinstance(self.module, dict):
            return f"SequenceEstimator({self.module['class'].rpartition('.')[2]})"
        return f"SequenceEstimator({type(self.module).__name__})"

    def _make_module(self, channel_count: int) -> torch.nn.Module:
        """Return a new module to train, for samples of `channel_count` channels."""
        if isinstance(self.module, dict):  # the description that `settings` returns
            return serialization.restore_module(self.module)
        if not isinstance(self.module, torch.nn.Module):
            raise ValueError(f"module must be a torch.nn.Module, not {type(self.module).__name__}.")
        return copy.deepcopy(self.module)

    def _train_module(self, signals: Array, targets: Array, window_starts: Indices, context: int) -> None:
        """Train a new module, and set `module_` and `loss_`. The arguments are those of `training.train_module`."""
        iterations = as_count(self.iterations, "iterations")
        batch_size = as_count(self.batch_size, "batch_size")
        channel_count = signals.shape[1]
        with training.isolate_torch(as_count(self.seed, "seed", minimum=0)):
            module = self._make_module(channel_count)
            training.require_causality(module, context, channel_count)
            self.loss_ = training.train_module(
                module,
                signals,
                targets,
                window_starts,
                context=context,
                iterations=iterations,
                batch_size=batch_size,
                learning_rate=as_positive(self.learning_rate, "learning_rate"),
            )
        vars(self).pop("network_", None)  # a loaded description is now outdated
        self._module = module

    def _standardize_signals(self, u: Array, y: Array) -> Array:
        """Return (context + T, p + m): `context` rows at the mean, then the standardised samples with gaps filled."""
        standardized = (np.hstack([u, y]) - self.mean_) / self.scale_
        filled = find_last_observed(standardized)[0]
        return np.pad(filled, ((self.context, 0), (0, 0)))

    def _make_targets(self, y: Array, context: int, horizon: int) -> Array:
        """Return (context + T, horizon m) the outputs after each row of `_standardize_signals`; NaN outside the run."""
        output_count = y.shape[1]
        standardized = (y - self.mean_[-output_count:]) / self.scale_[-output_count:]
        padded = np.pad(standardized, ((context - 1, horizon), (0, 0)), constant_values=np.nan)
        return view_windows(padded, horizon)

    def _view_windows(self, signals: Array) -> Array:
        """Return all windows (N - context + 1, context, p + m) of `signals` (N, p + m)."""
        return view_windows(signals, self.context).reshape(-1, self.context, signals.shape[1])


class GRUEstimator(SequenceEstimator):
    """A `SequenceEstimator` with one GRU layer, registered as `gru`.

    Args:
        hidden: the size of the hidden state.
        horizon: the number of future samples in the loss.
        context: the number of past samples that determine a state.
        iterations: the number of Adam steps.
        batch_size: the number of windows in each step.
        learning_rate: the peak of the one-cycle schedule.
        seed: the seed of the initial weights and of the batches.
    """

    def __init__(
        self,
        hidden: int = 16,
        horizon: int = 5,
        *,
        context: int = 32,
        iterations: int = 1000,
        batch_size: int = 32,
        learning_rate: float = 0.01,
        seed: int = 0,
    ) -> None:
        super().__init__(
            None,
            horizon,
            context=context,
            iterations=iterations,
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
        )
        self.hidden = hidden

    @override
    def _make_module(self, channel_count: int) -> torch.nn.Module:
        hidden = as_count(self.hidden, "hidden", maximum=MAX_HIDDEN)
        return torch.nn.GRU(channel_count, hidden, batch_first=True)


class TransformerEstimator(GRUEstimator):
    """A `SequenceEstimator` with two causal attention layers, registered as `transformer`.

    The arguments are those of `GRUEstimator`. `hidden` must be a multiple of the 4 attention heads.
    """

    @override
    def _make_module(self, channel_count: int) -> torch.nn.Module:
        hidden = as_count(self.hidden, "hidden", maximum=MAX_HIDDEN)
        if hidden % HEAD_COUNT != 0:
            raise ValueError(f"hidden must be a multiple of the {HEAD_COUNT} attention heads, not {hidden}.")
        return networks.CausalTransformer(channel_count, hidden, self.context, head_count=HEAD_COUNT)


def _find_window_starts(runs: list[Trajectory], context: int) -> Indices:
    """Return the first row of the window before each sample, in the stacked results of `_standardize_signals`."""
    padded_lengths = np.array([context + len(run) for run in runs])
    run_stops = np.cumsum(padded_lengths)
    run_starts = run_stops - padded_lengths
    return np.flatnonzero(fill_ranges(int(run_stops[-1]), run_starts, run_stops - context))


def _fit_readout(states: Array, y: Array) -> Array:
    """Return (m, h + 1) the regression of each output in `y` (T, m), where observed, on `states` (T, h) and 1."""
    regressors = np.column_stack([states, np.ones(len(states))])
    rows = []
    for output in y.T:
        is_observed = ~np.isnan(output)
        rows.append(solve_least_squares(regressors[is_observed], output[is_observed])[0])
    return np.array(rows)
