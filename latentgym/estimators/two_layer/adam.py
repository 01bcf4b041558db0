"""The paper's training, in PyTorch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import torch

from latentgym.core.recursion import view_windows
from latentgym.core.runtime import import_optional
from latentgym.core.validation import Array, as_choice, as_count, as_positive

_BATCHES_AT_ONCE = 256


@dataclass(frozen=True)
class AdamConfig:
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
        as_positive(1.0 if self.norm_bound is None else self.norm_bound, "norm_bound")
        as_choice(self.reduction, "reduction", ("sum", "mean"))


def draw_kaiming_uniform(rows: int, columns: int, rng: np.random.Generator) -> Array:
    return np.asarray(rng.uniform(-1, 1, (rows, columns)) * np.sqrt(6 / columns))


class Gather:
    """One side of the training pairs: the `entries` of the flattened `rows`, counted from a given row."""

    def __init__(self, rows: Array, entries: np.ndarray) -> None:
        self._windows = view_windows(rows.astype(np.float32), int(entries.max()) // rows.shape[1] + 1)
        self.entries = entries

    def take(self, starts: np.ndarray) -> np.ndarray:
        return np.asarray(self._windows[starts].take(self.entries, axis=1))


def train_network(
    inputs: Gather, targets: Gather, starts: np.ndarray, hidden: int, config: AdamConfig, seed: int
) -> tuple[Array, Array]:
    """G1 and G2 after Adam in float32. The gradients are written out: autograd would cost more than they do."""
    import_optional("torch", "torch")
    rng = np.random.default_rng(seed)
    first = (
        draw_kaiming_uniform(hidden, len(inputs.entries), rng),
        draw_kaiming_uniform(len(targets.entries), hidden, rng),
    )
    # Both layers live in one tensor, so the optimiser takes one step for the two.
    weights = torch.tensor(np.concatenate([layer.ravel() for layer in first]), dtype=torch.float32)
    weights.grad = torch.zeros_like(weights)
    (G1, G2), (gradient1, gradient2) = (
        (flat[: first[0].size].view(first[0].shape), flat[first[0].size :].view(first[1].shape))
        for flat in (weights, weights.grad)
    )
    decay = config.weight_decay if config.norm_bound is None else 0.0
    optimiser = torch.optim.Adam([weights], lr=config.learning_rate, weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, config.decay_every, config.rate_decay)
    block = config.batch_size * _BATCHES_AT_ONCE
    G1_T, G2_T = G1.T, G2.T

    def split_batches(rows: np.ndarray, side: Gather) -> Any:
        return torch.from_numpy(side.take(rows)).split(config.batch_size)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(config.epochs):
            for rows in np.split(rng.permutation(starts), range(block, len(starts), block)):
                for z, future in zip(split_batches(rows, inputs), split_batches(rows, targets), strict=True):
                    factor = 2.0 if config.reduction == "sum" else 2.0 / future.numel()
                    state = z @ G1_T
                    error = torch.addmm(future, state, G2_T, beta=-factor, alpha=factor)
                    torch.mm(error.T, state, out=gradient2)
                    torch.mm((error @ G2).T, z, out=gradient1)
                    optimiser.step()
                    if config.norm_bound is not None:
                        for layer in (G1, G2):
                            layer *= (config.norm_bound / layer.norm()).clamp(max=1.0)
            schedule.step()
    finally:
        torch.set_num_threads(threads)
    if not torch.isfinite(weights).all():
        raise ValueError('Adam overflowed float32 on these data; use solver="exact", or rescale them.')
    return G1.double().numpy(), G2.double().numpy()


def as_module(G1: Array, G2: Array, center: Array, bias: Array) -> torch.nn.Sequential:
    """The network as two float64 `nn.Linear` layers, with a bias only where one is needed."""
    import_optional("torch", "torch")
    layers = []
    for weight, offset in ((G1, -G1 @ center), (G2, bias)):
        layer = torch.nn.utils.skip_init(
            torch.nn.Linear, *weight.shape[::-1], bias=bool(offset.any()), dtype=torch.float64
        )
        layer.weight.data = torch.tensor(weight)
        if offset.any():
            layer.bias.data = torch.tensor(offset)
        layers.append(layer)
    return torch.nn.Sequential(*layers)
