"""Any causal torch module as an estimator, and the two that we ship."""

import copy
from typing import Any, Self

import numpy as np
lazy import torch

from latentgym.core.limits import MAX_HISTORY
from latentgym.core.linalg import solve_least_squares
from latentgym.core.recursion import view_windows
from latentgym.core.runtime import import_optional, limit_blas_threads
from latentgym.core.validation import Array, as_count, as_positive, as_vector
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.estimators.base import Estimator, Tracker, accept_runs
from latentgym.identification import FitOptions, fill_ranges, fit_hidden_dynamics, prepare_data
from latentgym.statespace.missing_inputs import find_last_observed
lazy from latentgym.estimators.sequence import networks, serialization, training


class SequenceEstimator(Estimator):
    """Trains a causal torch module, with a linear head, to predict the next `horizon` outputs by squared loss.

    The module maps standardised samples (batch, T, p + m), inputs first, to hidden states (batch, T, h); a
    recurrent layer's tuple is accepted. The estimator's state at t is the hidden state after the `context`
    samples before t. A missing sample is replaced by the last one observed. A copy of `module` is trained.

    After `fit`: `module_`, `loss_`, and `model_`, the linear dynamics of the hidden state, for closing a loop.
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

    def _make_module(self, channels: int) -> torch.nn.Module:
        if isinstance(self.module, dict):  # as `settings` saved it
            return serialization.restore_module(self.module)
        if not isinstance(self.module, torch.nn.Module):
            raise ValueError(f"module must be a torch.nn.Module, not {type(self.module).__name__}.")
        return copy.deepcopy(self.module)

    @limit_blas_threads
    def fit(self, data: Trajectory | list[Trajectory]) -> Self:
        import_optional("torch", "torch")
        runs = as_runs(data)
        # The module reads the past itself, dead time included, and never sees the current input.
        prepared = prepare_data(runs, FitOptions(history=1, feedthrough=False, intercept=True, delays=0))
        transform = prepared.transform
        context, horizon = (as_count(getattr(self, name), name, maximum=MAX_HISTORY) for name in ("context", "horizon"))
        settings = as_count(self.iterations, "iterations"), as_count(self.batch_size, "batch_size")
        self.mean_, self.scale_, p = (
            transform.mean,
            np.where(transform.scale > 0, transform.scale, 1.0),
            runs[0].u.shape[1],
        )
        # Each run is preceded by `context` rows at the mean, as when the estimator runs.
        signals = np.vstack([self._standardize(run.u, run.y) for run in runs])
        padded = [
            np.pad((run.y - self.mean_[p:]) / self.scale_[p:], ((context - 1, horizon), (0, 0)), constant_values=np.nan)
            for run in runs
        ]
        targets = np.vstack([view_windows(y, horizon) for y in padded])
        stops = np.cumsum([context + len(run) for run in runs])
        starts = np.flatnonzero(fill_ranges(len(signals), np.append(0, stops[:-1]), stops - context))
        with training.isolate_torch(as_count(self.seed, "seed", minimum=0)):
            module = self._make_module(len(self.mean_))
            training.require_causality(module, context, len(self.mean_))
            self.loss_ = training.train_module(
                module, signals, targets, starts, context, *settings, as_positive(self.learning_rate, "learning_rate")
            )
        vars(self).pop("network_", None)
        self._module = module
        states = training.compute_last_states(module, self._view_windows(signals)[starts]).astype(float)
        y = np.vstack([run.y for run in runs])
        self.readout_ = np.array(
            [
                solve_least_squares(np.column_stack([states, np.ones(len(y))])[observed], column[observed])[0]
                for column, observed in zip(y.T, ~np.isnan(y).T, strict=True)
            ]
        )
        self.model_ = fit_hidden_dynamics(prepared, states, targets[starts + context - 1])
        return self

    @property
    def module_(self) -> torch.nn.Module:
        """The trained module."""
        if "_module" not in vars(self):
            self.require_fit("readout_")
            import_optional("torch", "torch")
            self._module = serialization.restore_module(vars(self)["network_"]).eval()
        return self._module

    @property
    def network_(self) -> dict[str, Any]:
        """`module_` as plain values, which is how it is saved."""
        return vars(self).get("network_") or serialization.describe_module(self.module_)

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if not isinstance(settings.get("module", {}), dict):
            settings["module"] = serialization.describe_module(self.module)
        return settings

    def __repr__(self) -> str:
        if type(self) is not SequenceEstimator:
            return super().__repr__()
        name = self.module["class"].rpartition(".")[2] if isinstance(self.module, dict) else type(self.module).__name__
        return f"SequenceEstimator({name})"

    def _standardize(self, u: Array, y: Array) -> Array:
        return np.pad(
            find_last_observed((np.hstack([u, y]) - self.mean_) / self.scale_)[0], ((self.context, 0), (0, 0))
        )

    def _view_windows(self, signals: Array) -> Array:
        return view_windows(signals, self.context).reshape(-1, self.context, signals.shape[1])

    @accept_runs
    def estimate(self, data: Trajectory) -> Array:
        module = self.module_
        windows = self._view_windows(self._standardize(*self.model_.select_signals(data)))
        return training.compute_last_states(module, windows[:-1]).astype(float)

    @accept_runs
    def predict(self, data: Trajectory) -> Array:
        return np.asarray(self.estimate(data) @ self.readout_[:, :-1].T + self.readout_[:, -1])

    def online(self) -> SequenceTracker:
        return SequenceTracker(self.module_, self.mean_, self.scale_, self.readout_, self.context)

    def summary(self) -> str:
        self.require_fit("readout_")
        return f"{self!r}: training loss {self.loss_:.4g}; its hidden dynamics have order {self.model_.order}."


class SequenceTracker(Tracker):
    """Runs the module over a sliding window."""

    def __init__(self, module: torch.nn.Module, mean: Array, scale: Array, readout: Array, context: int) -> None:
        self._module, self._mean, self._scale, self._readout, self._context = module, mean, scale, readout, context
        self.reset()

    def reset(self) -> Array:
        self._window, self._y = np.zeros((self._context, len(self._mean))), np.full(len(self._readout), np.nan)
        return self._update_state()

    def observe(self, y: Any) -> Array:
        self._y = as_vector(y, "y", len(self._readout), missing_ok=True).copy()
        return np.asarray(np.nan_to_num(self._y - self._readout[:, :-1] @ self._state - self._readout[:, -1]))

    def advance(self, u: Any = None) -> Array:
        u = as_vector(u, "u", len(self._mean) - len(self._y), missing_ok=True)
        row = (np.concatenate([u, self._y]) - self._mean) / self._scale
        self._window = np.vstack([self._window[1:], np.where(np.isnan(row), self._window[-1], row)])
        self._y = np.full(len(self._y), np.nan)
        return self._update_state()

    def _update_state(self) -> Array:
        self._state: Array = training.compute_last_states(self._module, self._window[None])[0].astype(float)
        return np.array(self._state)


class GRUEstimator(SequenceEstimator):
    """One GRU layer of `hidden` units. See `SequenceEstimator` for the other arguments."""

    def __init__(
        self,
        hidden: int = 16,
        horizon: int = 5,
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

    def _make_module(self, channels: int) -> torch.nn.Module:
        return torch.nn.GRU(channels, as_count(self.hidden, "hidden", maximum=1024), batch_first=True)


class TransformerEstimator(GRUEstimator):
    """Two causal attention layers of width `hidden`, a multiple of 4. See `SequenceEstimator` for the rest."""

    def _make_module(self, channels: int) -> torch.nn.Module:
        if as_count(self.hidden, "hidden", maximum=1024) % 4:
            raise ValueError(f"hidden must be a multiple of the 4 attention heads, not {self.hidden}.")
        return networks.CausalTransformer(channels, self.hidden, self.context)
