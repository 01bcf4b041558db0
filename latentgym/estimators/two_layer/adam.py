"""The paper's training with Adam, and the network as a PyTorch module."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
lazy import torch

from latentgym.core.recursion import view_windows
from latentgym.core.runtime import import_optional
from latentgym.core.validation import Array, Indices, as_choice, as_count, as_positive
lazy from latentgym.estimators.sequence.training import limit_torch_threads

BATCHES_PER_BLOCK = 256  # copied out of the signals at once, which is faster than one at a time


@dataclass(frozen=True)
class AdamConfig:
    """The validated training settings of `TwoLayerAR`, which documents them."""

    epochs: int
    batch_size: int
    learning_rate: float
    rate_decay: float
    decay_every: int
    weight_decay: float
    norm_bound: float | None
    reduction: str

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "decay_every"):
            as_count(getattr(self, name), name)
        for name in ("learning_rate", "rate_decay"):
            as_positive(getattr(self, name), name)
        as_positive(self.weight_decay, "weight_decay", zero_ok=True)
        if self.norm_bound is not None:
            as_positive(self.norm_bound, "norm_bound")
        as_choice(self.reduction, "reduction", ("sum", "mean"))


class WindowReader:
    """Reads the network's inputs or targets from windows of a signal, without storing every window.

    Args:
        signals: (T, channels).
        entries: the indices to read in a flattened window.
    """

    def __init__(self, signals: Array, entries: Indices) -> None:
        window_length = int(entries.max()) // signals.shape[1] + 1
        self._windows = view_windows(signals.astype(np.float32), window_length)
        self.entries = entries

    def iterate_batches(self, starts: Indices, batch_size: int) -> Iterator[torch.Tensor]:
        """Yield float32 batches (at most batch_size, entries) of the windows that begin at the rows `starts`."""
        block_size = batch_size * BATCHES_PER_BLOCK
        for offset in range(0, len(starts), block_size):
            windows = self._windows[starts[offset : offset + block_size]]
            yield from torch.from_numpy(windows.take(self.entries, axis=1)).split(batch_size)


def draw_kaiming_uniform(row_count: int, column_count: int, rng: np.random.Generator) -> Array:
    """Return random weights (row_count, column_count), uniform within ±sqrt(6 / column_count)."""
    return np.asarray(rng.uniform(-1, 1, (row_count, column_count)) * np.sqrt(6 / column_count))


class _Network:
    """The float32 layers `G1` and `G2` as views of one tensor, `weights`, so that one optimiser step updates both."""

    def __init__(self, G1: Array, G2: Array) -> None:
        self.weights = torch.tensor(np.concatenate([G1.ravel(), G2.ravel()]), dtype=torch.float32)
        self.weights.grad = torch.zeros_like(self.weights)
        self.G1 = self.weights[: G1.size].view(G1.shape)
        self.G2 = self.weights[G1.size :].view(G2.shape)
        self._G1_gradient = self.weights.grad[: G1.size].view(G1.shape)
        self._G2_gradient = self.weights.grad[G1.size :].view(G2.shape)
        self._G1_transposed = self.G1.T
        self._G2_transposed = self.G2.T

    def compute_gradient(self, z: torch.Tensor, targets: torch.Tensor, reduction: str) -> None:
        """Set `weights.grad` to the gradient of a batch's squared error. Autograd would cost more than these steps."""
        factor = 2.0 if reduction == "sum" else 2.0 / targets.numel()
        states = z @ self._G1_transposed
        # This is factor (states G2' - targets), in one call.
        output_gradient = torch.addmm(targets, states, self._G2_transposed, beta=-factor, alpha=factor)
        state_gradient = output_gradient @ self.G2
        torch.mm(output_gradient.T, states, out=self._G2_gradient)
        torch.mm(state_gradient.T, z, out=self._G1_gradient)

    def project_layers(self, norm_bound: float) -> None:
        """Scale down each layer whose Frobenius norm exceeds `norm_bound`."""
        for layer in (self.G1, self.G2):
            layer *= (norm_bound / layer.norm()).clamp(max=1.0)


def train_network(
    inputs: WindowReader, targets: WindowReader, starts: Indices, *, hidden: int, config: AdamConfig, seed: int
) -> tuple[Array, Array]:
    """Return `G1` (hidden, inputs) and `G2` (targets, hidden) after training with Adam in float32.

    Args:
        inputs: the reader of `z`.
        targets: the reader of the next outputs.
        starts: the first row of each training window.
        hidden: the number of hidden units.
        config: the training settings.
        seed: the seed of the initial weights and of the shuffling.

    Raises:
        ValueError: if the weights overflow.
    """
    import_optional("torch", "torch")
    rng = np.random.default_rng(seed)
    initial_G1 = draw_kaiming_uniform(hidden, len(inputs.entries), rng)
    initial_G2 = draw_kaiming_uniform(len(targets.entries), hidden, rng)
    network = _Network(initial_G1, initial_G2)
    weight_decay = config.weight_decay if config.norm_bound is None else 0.0
    optimizer = torch.optim.Adam([network.weights], lr=config.learning_rate, weight_decay=weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, config.decay_every, config.rate_decay)
    with limit_torch_threads():
        for _ in range(config.epochs):
            shuffled_starts = rng.permutation(starts)
            input_batches = inputs.iterate_batches(shuffled_starts, config.batch_size)
            target_batches = targets.iterate_batches(shuffled_starts, config.batch_size)
            for input_batch, target_batch in zip(input_batches, target_batches, strict=True):
                network.compute_gradient(input_batch, target_batch, config.reduction)
                optimizer.step()
                if config.norm_bound is not None:
                    network.project_layers(config.norm_bound)
            schedule.step()
    if not torch.isfinite(network.weights).all():
        raise ValueError('Adam overflowed float32 on these data; use solver="exact", or rescale them.')
    return network.G1.double().numpy(), network.G2.double().numpy()


def make_module(G1: Array, G2: Array, center: Array, bias: Array) -> torch.nn.Sequential:
    """Return two float64 `nn.Linear` layers that compute `G2 G1 (z - center) + bias`."""
    import_optional("torch", "torch")
    return torch.nn.Sequential(_make_layer(G1, -G1 @ center), _make_layer(G2, bias))


def _make_layer(weight: Array, bias: Array) -> torch.nn.Module:
    """Return a float64 `nn.Linear` layer with copies of `weight` and, unless it is zero, `bias`."""
    output_count, input_count = weight.shape
    layer = torch.nn.Linear(input_count, output_count, bias=False, device="meta")  # draws no random numbers
    layer.weight = torch.nn.Parameter(torch.tensor(weight))
    if bias.any():
        layer.bias = torch.nn.Parameter(torch.tensor(bias))
    return layer
