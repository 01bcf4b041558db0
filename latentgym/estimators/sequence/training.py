"""Trains a causal module on the paper's loss. Importing this module imports PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from latentgym.core.validation import Array, Indices

INFERENCE_VALUES = 2**17  # windows x context in one forward pass


@contextmanager
def isolate_torch(seed: int) -> Iterator[None]:
    """Seed torch and use one thread, for repeatable results, and then restore the caller's state."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(thread_count)


def run_module(module: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    """Return the hidden states (batch, T, h). A recurrent layer's tuple, and its time-first layout, are handled."""
    time_first = getattr(module, "batch_first", True) is False
    dtype = next((each.dtype for each in module.parameters()), torch.float32)
    result = module((windows.transpose(0, 1) if time_first else windows).to(dtype))
    hidden: torch.Tensor = result[0] if isinstance(result, tuple) else result
    hidden = hidden.transpose(0, 1) if time_first else hidden
    if hidden.ndim != 3 or hidden.shape[:2] != windows.shape[:2]:
        raise ValueError(f"module must map {tuple(windows.shape)} to (batch, T, h), but gave {tuple(hidden.shape)}.")
    return hidden.float()


def compute_last_states(module: nn.Module, windows: Array) -> Array:
    """Return the hidden state (count, h) at the end of each window (count, context, channels)."""
    size = max(INFERENCE_VALUES // windows.shape[1], 1)
    with torch.no_grad():
        batches = (
            torch.tensor(windows[start : start + size], dtype=torch.float32) for start in range(0, len(windows), size)
        )
        return np.concatenate([run_module(module, batch)[:, -1].numpy() for batch in batches])


def require_causality(module: nn.Module, context: int, channels: int) -> None:
    first, second = torch.randn(2, 2, context, channels)
    second[:, : context // 2] = first[:, : context // 2]
    with torch.no_grad():
        try:
            early = [run_module(module.eval(), each)[:, : context // 2] for each in (first, second)]
        except RuntimeError as error:
            raise ValueError(
                f"module must take (batch, T, {channels}), the inputs and then the outputs: {error}"
            ) from None
    if not torch.allclose(early[0], early[1], atol=1e-5):
        raise ValueError("module is not causal: its output at one step changes with later samples.")


def train_module(
    module: nn.Module,
    signals: Array,
    targets: Array,
    starts: Indices,
    context: int,
    iterations: int,
    batch_size: int,
    learning_rate: float,
) -> float:
    """Fit `module` and a linear head so that the state after row t gives `targets[t]`; return the final loss.

    A window of `context` rows of `signals` may begin at any of `starts`. NaN targets are left out.
    """
    inputs, futures = torch.tensor(signals, dtype=torch.float32), torch.tensor(targets, dtype=torch.float32)
    offsets, first_rows = torch.arange(context), torch.tensor(starts)
    with torch.no_grad():
        head = nn.Linear(run_module(module, inputs[None, :context]).shape[2], targets.shape[1])
    parameters = [*module.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(parameters, learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, total_steps=iterations + 2, pct_start=0.1)
    module.train()
    for _ in range(iterations):
        rows = first_rows[torch.randint(len(first_rows), (batch_size,)), None] + offsets
        # The first states of a window have seen too little to be held to the loss.
        errors = (head(run_module(module, inputs[rows])) - futures[rows].nan_to_num())[:, context // 4 :]
        loss = (errors * ~futures[rows][:, context // 4 :].isnan()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
    module.eval()
    if not loss.isfinite():
        raise ValueError(f"Training diverged at learning_rate={learning_rate}; use a smaller one.")
    return float(loss.detach())
