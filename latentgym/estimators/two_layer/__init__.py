"""The paper's two-layer linear autoregressive network."""
