"""The global optimum of the two-layer loss: reduced-rank regression."""

from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import compute_triangular_factor, solve_upper
from latentgym.core.validation import Array
from latentgym.identification import LaggedMoments


class Optimum(NamedTuple):
    """The best network at full width, in order of decreasing singular value. That of width h is its first h units.

    Attributes:
        encoder: (m H, past size) the first layer.
        decoder: (m H, m H) the second layer, with orthonormal columns.
        losses: (m H,) the mean squared error at widths 1 to m H.
    """

    encoder: Array
    decoder: Array
    losses: Array


class Regression(NamedTuple):
    """The triangular factor of the training pairs, which gives the same squared errors as the pairs themselves.

    Attributes:
        past: (rows, past size) the columns of the standardised history, newest sample first.
        future: (rows, m H) the columns of the next outputs, in the user's units.
        value_count: the number of windows times m H.
    """

    past: Array
    future: Array
    value_count: int

    def solve(self) -> Optimum:
        """Return the optimum, which projects the least-squares prediction onto its principal directions."""
        past_size = self.past.shape[1]
        target_count = self.future.shape[1]
        explained = self.future[:past_size]
        residual = self.future[past_size:]
        _, singular_values, directions = np.linalg.svd(explained, full_matrices=past_size < target_count)
        # The sign of a singular vector is arbitrary, so its largest entry is made positive.
        largest_entries = directions[np.arange(len(directions)), np.abs(directions).argmax(axis=1)]
        directions *= np.sign(largest_entries)[:, None]
        encoder = solve_upper(self.past[:past_size], explained @ directions.T).T
        # At width h, the squared singular values after the first h add to the error.
        truncation_errors = np.zeros(len(directions))
        truncation_errors[: len(singular_values) - 1] = np.cumsum(singular_values[:0:-1] ** 2)[::-1]
        losses = (np.sum(residual**2) + truncation_errors) / self.value_count
        return Optimum(encoder, directions.T, losses)

    def compute_loss(self, encoder: Array, decoder: Array) -> float:
        """Return the mean squared error over windows, outputs and steps ahead."""
        errors = self.future - self.past @ encoder.T @ decoder.T
        return float(np.sum(errors**2) / self.value_count)


def make_regression(
    moments: LaggedMoments, history: int, horizon: int, to_targets: Array, origin: Array | None
) -> Regression:
    """Return the regression of `horizon` targets on the `history` samples before them.

    Args:
        moments: of windows with at least `history + horizon` samples.
        history: the number of past samples, L.
        horizon: the number of future samples, H.
        to_targets: (m, k) the map from a sample of the dataset's k channels to its targets.
        origin: (k,) the point to subtract from each sample; None subtracts the means.
    """
    # Without the factor's first row, which belongs to the constant, the other columns have zero mean.
    samples = moments.samples[1:] if origin is None else moments.samples - moments.constant[:, :, None] * origin
    row_count = len(samples)
    past = samples[:, history - 1 :: -1].reshape(row_count, -1)
    future = (samples[:, history : history + horizon] @ to_targets.T).reshape(row_count, -1)
    factor = compute_triangular_factor(np.concatenate((past, future), axis=1))
    past_size = past.shape[1]
    return Regression(factor[:, :past_size], factor[:, past_size:], moments.count * future.shape[1])
