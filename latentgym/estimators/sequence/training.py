"""Runs a causal module, and trains it on the paper's loss. Importing this module imports PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from latentgym.core.validation import Array, Indices

MAX_INFERENCE_SAMPLES = 2**17  # windows x context in one forward pass
MAX_GRADIENT_NORM = 1.0
WARM_UP_SHARE = 0.1  # of the iterations, during which the learning rate rises
CAUSALITY_TOLERANCE = 1e-5


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Use one torch thread, for repeatable results, and then restore the caller's thread count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def isolate_torch(seed: int) -> Iterator[None]:
    """Seed torch and use one thread, and then restore the caller's random state and thread count."""
    with limit_torch_threads(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def run_module(module: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    """Return the float32 hidden states (batch, T, h) of `windows` (batch, T, channels).

    As torch's recurrent layers do, `module` may return a tuple that starts with them, and may set `batch_first=False`.
    """
    is_time_first = getattr(module, "batch_first", True) is False
    dtype = next((parameter.dtype for parameter in module.parameters()), torch.float32)
    samples = windows.transpose(0, 1) if is_time_first else windows
    result = module(samples.to(dtype))
    hidden: torch.Tensor = result[0] if isinstance(result, tuple) else result
    if is_time_first:
        hidden = hidden.transpose(0, 1)
    if hidden.ndim != 3 or hidden.shape[:2] != windows.shape[:2]:
        raise ValueError(f"module must map {tuple(windows.shape)} to (batch, T, h), but gave {tuple(hidden.shape)}.")
    return hidden.float()


def compute_last_states(module: nn.Module, windows: Array) -> Array:
    """Return the float64 hidden state (count, h) at the end of each of `windows` (count, context, channels)."""
    batch_size = max(MAX_INFERENCE_SAMPLES // windows.shape[1], 1)
    states = []
    with torch.no_grad():
        for start in range(0, len(windows), batch_size):
            batch = torch.tensor(windows[start : start + batch_size], dtype=torch.float32)
            states.append(run_module(module, batch)[:, -1].numpy())
    return np.concatenate(states, dtype=float)


def require_causality(module: nn.Module, context: int, channel_count: int) -> None:
    """Raise ValueError unless the states in the first half of a window are independent of its second half."""
    shared_length = context // 2
    windows, changed_windows = torch.randn(2, 2, context, channel_count)
    changed_windows[:, :shared_length] = windows[:, :shared_length]
    module.eval()
    with torch.no_grad():
        try:
            states = run_module(module, windows)
            changed_states = run_module(module, changed_windows)
        except RuntimeError as error:
            raise ValueError(
                f"module must take (batch, T, {channel_count}), the inputs and then the outputs: {error}"
            ) from None
    if not torch.allclose(states[:, :shared_length], changed_states[:, :shared_length], atol=CAUSALITY_TOLERANCE):
        raise ValueError("module is not causal: its output at one step changes with later samples.")


def train_module(
    module: nn.Module,
    signals: Array,
    targets: Array,
    window_starts: Indices,
    *,
    context: int,
    iterations: int,
    batch_size: int,
    learning_rate: float,
) -> float:
    """Train `module` in place, with a linear head, and return the mean squared error of the last batch.

    Args:
        module: a causal module, which is left in evaluation mode.
        signals: (N, p + m) the standardised samples.
        targets: (N, horizon m) what the state after each row of `signals` must predict; NaN is excluded from the loss.
        window_starts: the rows at which a training window may start.
        context: the number of rows in a window.
        iterations: the number of Adam steps.
        batch_size: the number of windows in each step.
        learning_rate: the peak of the one-cycle schedule.

    Raises:
        ValueError: if the final loss is not finite.
    """
    signal_tensor = torch.tensor(signals, dtype=torch.float32)
    target_tensor = torch.tensor(targets, dtype=torch.float32)
    first_rows = torch.tensor(window_starts)
    row_offsets = torch.arange(context)
    with torch.no_grad():
        state_size = run_module(module, signal_tensor[None, :context]).shape[2]
    head = nn.Linear(state_size, targets.shape[1])
    parameters = [*module.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(parameters, learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, total_steps=iterations + 2, pct_start=WARM_UP_SHARE
    )
    module.train()
    for _ in range(iterations):
        window_indices = torch.randint(len(first_rows), (batch_size,))
        rows = first_rows[window_indices, None] + row_offsets
        predictions = head(run_module(module, signal_tensor[rows]))
        loss = _compute_loss(predictions, target_tensor[rows])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        schedule.step()
    module.eval()
    if not loss.isfinite():
        raise ValueError(f"Training diverged at learning_rate={learning_rate}; use a smaller one.")
    return float(loss.detach())


def _compute_loss(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the mean squared error of `predictions` (batch, context, horizon m). A NaN target has error 0."""
    errors = (predictions - targets.nan_to_num()).masked_fill(targets.isnan(), 0.0)
    burn_in = targets.shape[1] // 4  # the first states of a window depend on too few samples to predict well
    return errors[:, burn_in:].square().mean()
