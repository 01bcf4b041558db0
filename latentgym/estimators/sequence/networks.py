"""The causal modules behind `gru` and `transformer`. Importing this module imports PyTorch."""

import torch
from torch import nn


class CausalTransformer(nn.Module):
    """Pre-norm self-attention with learned positions: (batch, T, channels) to (batch, T, width)."""

    def __init__(self, channels: int, width: int, context: int, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Linear(channels, width)
        self.positions = nn.Parameter(0.1 * torch.randn(context, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        hidden: torch.Tensor = self.embedding(samples) + self.positions[: samples.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(samples.shape[1])
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return hidden
