"""A model's filter as a batched, differentiable torch module."""

from typing import override

import numpy as np
import torch

from latentgym.statespace.delays import get_register_layout
lazy from latentgym.statespace.model import InnovationModel

CHUNK_VALUES = 64  # samples x states that one product covers
TRAINABLE_NAMES = ("A", "B", "C", "D", "K")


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

    def __init__(self, model: InnovationModel, *, trainable: bool) -> None:
        super().__init__()
        self._model = model
        for name in (*TRAINABLE_NAMES, "drift", "u_offset", "y_offset", "initial_mean"):
            source = model if name == "u_offset" else model.core  # the offset is per input, and B and D are per tap
            value = torch.tensor(getattr(source, name))
            if trainable and name in TRAINABLE_NAMES:
                self.register_parameter(name, torch.nn.Parameter(value))
            else:
                self.register_buffer(name, value)

    @override
    def forward(self, u: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        m, p = self._model.D.shape
        if y.ndim != 3 or y.shape[2] != m or u.shape != (*y.shape[:2], p) or not y.numel():
            raise ValueError(
                f"u and y must have shapes (batch, T, {p}) and (batch, T, {m}), not {u.shape} and {y.shape}."
            )
        u = u.to(self.A.dtype) - self.u_offset
        y = y.to(self.A.dtype) - self.y_offset
        if u.sum().isnan():
            raise ValueError("u holds NaN; the torch filter takes missing values only in y.")
        missing = None
        if y.sum().isnan():
            missing = y.isnan()
            y = y.masked_fill(missing, 0.0)
        gain_changes = self._plan_gain_changes(y.shape[1], missing)
        taps = self._model.taps
        if not taps.lags.any():
            return self._filter_core(u, y, gain_changes)
        core_states = self._filter_core(_delay_inputs(u, *taps), y, gain_changes)
        delay_states = _delay_inputs(u, *get_register_layout(taps))
        return torch.cat([core_states, delay_states], 2)

    def _filter_core(self, u: torch.Tensor, y: torch.Tensor, gain_changes: torch.Tensor) -> torch.Tensor:
        """Return the core's states under `x[t+1] = F x[t] + drive[t] + (K[t] - K) e[t]`, for deviations u and y."""
        varying_count = gain_changes.shape[1]
        F = self.A - self.K @ self.C
        drive = y @ self.K.T + u @ (self.B - self.K @ self.D).T + self.drift
        varying_drive, steady_drive = drive.split([varying_count, y.shape[1] - varying_count], 1)
        state_outputs = y[:, :varying_count] - u[:, :varying_count] @ self.D.T
        samples = zip(varying_drive.unbind(1), state_outputs.unbind(1), gain_changes.unbind(1), strict=True)
        state = self.initial_mean.expand(len(y), -1)
        states = []
        for sample_drive, state_output, gain_change in samples:
            states.append(state[:, None])
            innovation = state_output - state @ self.C.T
            state = state @ F.T + sample_drive + (gain_change * innovation[:, None]).sum(2)
        return torch.cat([*states, _propagate_states(F, steady_drive, state)], 1)

    def _plan_gain_changes(self, length: int, missing: torch.Tensor | None) -> torch.Tensor:
        """Return `K[t] - K` up to the last sample where it is not zero: (batch or 1, steps, n, m)."""
        model = self._model
        planner = model.filter_matrices.planner
        input_std = model.prepare_inputs(np.tile(model.u_offset, (length, 1)))[1]
        masks = np.zeros((1, length, len(model.C)), dtype=bool) if missing is None else missing.cpu().numpy()
        plans = [planner.plan_gains(planner.start.copy(), np.where(mask, np.nan, 0.0), input_std) for mask in masks]
        varying_count = max(plan.count_varying_rows() for plan in plans)
        gains = np.array([plan.matrices[plan.indices[:varying_count], : len(self.A)] for plan in plans])
        return self.A.new_tensor(gains - model.core.K)


def _delay_inputs(u: torch.Tensor, channels: np.ndarray, lags: np.ndarray) -> torch.Tensor:
    """Return (batch, T, k): each of the `channels` of `u`, later by its lag and zero before the start."""
    length = u.shape[1]
    pairs = zip(channels.tolist(), lags.tolist(), strict=True)
    columns = [torch.nn.functional.pad(u[:, :, channel], (lag, 0))[:, :length] for channel, lag in pairs]
    return torch.stack(columns, 2)


def _propagate_states(F: torch.Tensor, drive: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """Return the states (batch, T, n) of `x[t+1] = F x[t] + drive[t]`, from `start` (batch, n).

    One product covers the samples within a chunk. The first states of the chunks obey the same kind of recursion.
    """
    batch, length, n = drive.shape
    if length <= 1:
        return start[:, None][:, :length]
    size = max(CHUNK_VALUES // n, 2)
    power_list = [torch.eye(n, dtype=F.dtype, device=F.device)]
    for _ in range(size):
        power_list.append(power_list[-1] @ F.T)
    powers = torch.stack(power_list)  # transposed, as states are rows

    steps = torch.arange(size, device=F.device)
    lags = steps[None] - steps[:, None] - 1  # from the drive at a row to the state at a column
    blocks = torch.where((lags >= 0)[:, :, None, None], powers[lags.clamp(min=0)], 0.0)
    drive_to_states = blocks.transpose(1, 2).reshape(size * n, size * n)
    drive_to_next_start = powers[:-1].flip(0).reshape(size * n, n)
    start_to_states = powers[:-1].transpose(0, 1).reshape(n, size * n)

    chunks = torch.nn.functional.pad(drive, (0, 0, 0, -length % size)).reshape(batch, -1, size * n)
    starts = _propagate_states(power_list[-1].T, chunks @ drive_to_next_start, start)
    states = chunks @ drive_to_states + starts @ start_to_states
    return states.reshape(batch, -1, n)[:, :length]
