"""A model's filter as a batched, differentiable torch module."""

from typing import Any

import numpy as np
import torch

from latentgym.statespace.delays import get_register_layout

CHUNK_VALUES = 64  # samples x states that one product covers


class TorchFilter(torch.nn.Module):
    """(u, y), of shapes (batch, T, p) and (batch, T, m), to the predicted states (batch, T, n). NaN in y is missing.

    After the start and after a gap, the gain departs from `K` as that of the original model does; training leaves
    those departures as they are.
    """

    A: torch.Tensor
    B: torch.Tensor
    C: torch.Tensor
    D: torch.Tensor
    K: torch.Tensor
    drift: torch.Tensor
    u_offset: torch.Tensor
    y_offset: torch.Tensor
    initial_mean: torch.Tensor

    def __init__(self, model: Any, trainable: bool) -> None:
        """`model` is an `InnovationModel`, whose module imports this one."""
        super().__init__()
        self._model = model
        for name in ("A", "B", "C", "D", "K", "drift", "u_offset", "y_offset", "initial_mean"):
            source = model if name == "u_offset" else model.core  # the offset is per input, and B and D are per tap
            value = torch.tensor(getattr(source, name))
            if trainable and name.isupper():
                self.register_parameter(name, torch.nn.Parameter(value))
            else:
                self.register_buffer(name, value)

    def forward(self, u: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        m, p = self._model.D.shape
        taps = self._model.taps
        has_delays = taps.lags.any()
        if y.ndim != 3 or y.shape[2] != m or u.shape != (*y.shape[:2], p) or not y.numel():
            raise ValueError(
                f"u and y must have shapes (batch, T, {p}) and (batch, T, {m}), not {u.shape} and {y.shape}."
            )
        u, y = u.to(self.A.dtype) - self.u_offset, y.to(self.A.dtype) - self.y_offset
        if u.sum().isnan():
            raise ValueError("u holds NaN; the torch filter takes missing values only in y.")
        missing = y.isnan() if y.sum().isnan() else None
        y = y if missing is None else y.masked_fill(missing, 0.0)
        delayed = _delay(u, *taps) if has_delays else u
        departures = self._plan_departures(y.shape[1], missing)
        head = departures.shape[1]
        F, drive = self.A - self.K @ self.C, y @ self.K.T + delayed @ (self.B - self.K @ self.D).T + self.drift
        (first, rest), state = drive.split([head, y.shape[1] - head], 1), self.initial_mean.expand(len(y), -1)
        states, direct = [], y[:, :head] - delayed[:, :head] @ self.D.T
        for step, measured, departure in zip(first.unbind(1), direct.unbind(1), departures.unbind(1), strict=True):
            states.append(state[:, None])
            state = state @ F.T + step + (departure * (measured - state @ self.C.T)[:, None]).sum(2)
        result = torch.cat([*states, _propagate(F, rest, state)], 1)
        return torch.cat([result, _delay(u, *get_register_layout(taps))], 2) if has_delays else result

    def _plan_departures(self, length: int, missing: torch.Tensor | None) -> torch.Tensor:
        """Return gain - K up to the last sample where it is not zero: (batch or 1, steps, n, m)."""
        model, planner = self._model, self._model.filter_matrices.planner
        input_std = model.prepare_inputs(np.tile(model.u_offset, (length, 1)))[1]
        masks = np.zeros((1, length, len(model.C)), dtype=bool) if missing is None else missing.cpu().numpy()
        restarts = np.zeros(length, dtype=bool)
        plans = [
            planner.plan_gains(planner.start.copy(), np.where(mask, np.nan, 0.0), input_std, restarts) for mask in masks
        ]
        stop = max(np.flatnonzero(plan.indices).max(initial=-1) for plan in plans) + 1
        return self.A.new_tensor(
            np.array([plan.matrices[plan.indices[:stop], : len(self.A)] for plan in plans]) - model.core.K
        )


def _delay(u: torch.Tensor, channels: np.ndarray, lags: np.ndarray) -> torch.Tensor:
    pairs = zip(channels.tolist(), lags.tolist(), strict=True)
    return torch.stack(
        [torch.nn.functional.pad(u[:, :, channel], (lag, 0))[:, : u.shape[1]] for channel, lag in pairs], 2
    )


def _propagate(F: torch.Tensor, drive: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """Return x[0..T-1] of x[t+1] = F x[t] + drive[t]: one product within chunks, and the same recursion across them."""
    batch, length, n = drive.shape
    if length <= 1:
        return start[:, None][:, :length]
    size, powers = max(CHUNK_VALUES // n, 2), [torch.eye(n, dtype=F.dtype, device=F.device)]
    for _ in range(size):
        powers.append(powers[-1] @ F.T)
    stacked, steps = torch.stack(powers), torch.arange(size, device=F.device)
    lags = steps[None] - steps[:, None] - 1  # from the drive at a row to the state at a column
    within = (stacked[lags.clamp(min=0)] * (lags >= 0)[:, :, None, None]).transpose(1, 2).reshape(size * n, size * n)
    chunks = torch.nn.functional.pad(drive, (0, 0, 0, -length % size)).reshape(batch, -1, size * n)
    starts = _propagate(powers[-1].T, chunks @ stacked[:-1].flip(0).reshape(size * n, n), start)
    states = chunks @ within + starts @ stacked[:-1].transpose(0, 1).reshape(n, size * n)
    return states.reshape(batch, -1, n)[:, :length]
