"""The gradient and the information matrix of a cost whose Jacobian is a sum of Kronecker products.

Along direction (a, b) of a group, prediction i of window r changes by the sum over the window's positions j of
effects[j, i, a] signals[j, b, r]. The information J J' follows from J itself, or from the Gram matrices of the two
factors. The second form does not grow with the outputs and the windows, but with the square of the positions.
"""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from latentgym.core.validation import Array


class JacobianFactors(NamedTuple):
    """The Jacobian along one group of a x b directions.

    Attributes:
        effects: (positions, m, a) on the last whitened prediction.
        signals: (positions, b, windows) that those effects multiply.
    """

    effects: Array
    signals: Array


class WindowSizes(NamedTuple):
    """What the work depends on.

    Attributes:
        positions, windows: as in `JacobianFactors`.
        outputs: m.
        directions: of all groups.
        signals: b, summed over the groups.
    """

    positions: int
    windows: int
    outputs: int
    directions: int
    signals: int

    @property
    def jacobian_work(self) -> float:
        """The multiplications to form J and J J'."""
        return self.directions * self.outputs * self.windows * (self.directions / 2 + self.positions)

    @property
    def gram_work(self) -> float:
        """The multiplications to form the factors' Gram matrices, and J J' from them."""
        return self.positions**2 * (self.directions**2 + self.signals**2 * self.windows)


def compute_gradient(groups: list[JacobianFactors], residuals: Array) -> Array:
    """Return -J r, (directions,), for the whitened `residuals` r (m, windows)."""
    blocks = [np.sum(signals @ residuals.T @ effects, axis=0).T for effects, signals in groups]
    return -np.concatenate([block.ravel() for block in blocks])


def compute_information(groups: list[JacobianFactors]) -> Array:
    """Return J J', (directions, directions), in the form that takes less work."""
    positions, outputs, _ = groups[0].effects.shape
    widths = [effects.shape[2] * signals.shape[1] for effects, signals in groups]
    signal_count = sum(group.signals.shape[1] for group in groups)
    sizes = WindowSizes(positions, groups[0].signals.shape[2], outputs, sum(widths), signal_count)
    if sizes.jacobian_work < sizes.gram_work:
        jacobian = np.concatenate([_compute_jacobian(group) for group in groups])
        return np.asarray(jacobian @ jacobian.T)

    stops = np.cumsum(widths)
    spans = [slice(stop - width, stop) for stop, width in zip(stops, widths, strict=True)]
    information = np.empty((sizes.directions, sizes.directions))
    for first, second in combinations_with_replacement(range(len(groups)), 2):
        block = _multiply_by_grams(groups[first], groups[second])
        information[spans[first], spans[second]] = block
        information[spans[second], spans[first]] = block.T
    return information


def _compute_jacobian(group: JacobianFactors) -> Array:
    """Return the group's rows of J, (a b, m windows)."""
    positions, m, a = group.effects.shape
    _, b, windows = group.signals.shape
    products = group.effects.reshape(positions, m * a).T.dot(group.signals.reshape(positions, b * windows))
    return np.asarray(products.reshape(m, a * b, windows).transpose(1, 0, 2).reshape(a * b, m * windows))


def _multiply_by_grams(first: JacobianFactors, second: JacobianFactors) -> Array:
    """Return the block (a b, c d) of J J' between two groups, without forming J."""
    effect_gram = np.tensordot(first.effects, second.effects, axes=(1, 1))  # (j, a, k, c)
    signal_gram = np.tensordot(first.signals, second.signals, axes=(2, 2))  # (j, b, k, d)
    products = np.tensordot(effect_gram, signal_gram, axes=((0, 2), (0, 2)))
    a, c, b, d = products.shape
    return products.transpose(0, 2, 1, 3).reshape(a * b, c * d)
