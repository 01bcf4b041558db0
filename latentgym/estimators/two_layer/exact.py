"""The global optimum of the two-layer loss: reduced-rank regression."""

from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import compute_triangular_factor, solve_upper
from latentgym.core.validation import Array
from latentgym.identification import LaggedMoments


class Optimum(NamedTuple):
    """The best network at full width, strongest unit first. That of width h is its first h units."""

    encoder: Array
    decoder: Array
    losses: Array  # at widths 1, 2, ...


class Regression(NamedTuple):
    """Compressed rows of the past (newest sample first) and of the next outputs, in the user's units."""

    past: Array
    future: Array
    value_count: int

    def solve(self) -> Optimum:
        size = self.past.shape[1]
        explained = self.future[:size]
        _, singular_values, directions = np.linalg.svd(explained, full_matrices=size < explained.shape[1])
        directions *= np.sign(directions[np.arange(len(directions)), np.abs(directions).argmax(axis=1)])[:, None]
        encoder = solve_upper(self.past[:size], explained @ directions.T).T
        dropped = np.zeros(len(directions))
        dropped[: len(singular_values) - 1] = np.cumsum(singular_values[:0:-1] ** 2)[::-1]
        return Optimum(encoder, directions.T, (np.sum(self.future[size:] ** 2) + dropped) / self.value_count)

    def compute_loss(self, encoder: Array, decoder: Array) -> float:
        """Return the mean squared error over windows, outputs and steps ahead."""
        return float(np.sum((self.future - self.past @ encoder.T @ decoder.T) ** 2) / self.value_count)


def make_regression(
    moments: LaggedMoments, history: int, horizon: int, to_targets: Array, origin: Array | None
) -> Regression:
    """`to_targets` maps one sample (u, y) to its targets. Signals are less `origin` or, if None, less their means."""
    samples = moments.samples[1:] if origin is None else moments.samples - moments.constant[:, :, None] * origin
    past = samples[:, history - 1 :: -1].reshape(len(samples), -1)
    future = (samples[:, history : history + horizon] @ to_targets.T).reshape(len(samples), -1)
    R = compute_triangular_factor(np.concatenate((past, future), axis=1))
    return Regression(R[:, : past.shape[1]], R[:, past.shape[1] :], moments.count * future.shape[1])
