"""The causal module of the `transformer` estimator. Importing this module imports PyTorch."""

import torch
from torch import nn


class CausalTransformer(nn.Module):
    """Pre-norm causal self-attention with learned position embeddings.

    Args:
        channel_count: the number of channels of each sample.
        width: the size of the hidden state, a multiple of `head_count`.
        context: the maximum sequence length.
        layer_count: the number of attention layers.
        head_count: the number of attention heads in each layer.
    """

    def __init__(
        self, channel_count: int, width: int, context: int, *, layer_count: int = 2, head_count: int = 4
    ) -> None:
        super().__init__()
        self.embedding = nn.Linear(channel_count, width)
        self.positions = nn.Parameter(0.1 * torch.randn(context, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width,
                head_count,
                dim_feedforward=2 * width,
                dropout=0.0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(layer_count)
        )

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        """Return the hidden states (batch, T, width) of `samples` (batch, T, channel_count)."""
        length = samples.shape[1]
        hidden: torch.Tensor = self.embedding(samples) + self.positions[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return hidden
