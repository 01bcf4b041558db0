"""The transfer function from one input to one output, and the changes of its structure that the search tries."""

from math import exp, log
from typing import NamedTuple

import numpy as np

from latentgym.core.validation import Array

MAX_POLE_COUNT = 3
MAX_FIRST_ORDER_RATE = 1.5  # the pole is then -0.5
MIN_NEW_TIME_CONSTANT = 1.2  # samples
MAX_NEW_RATE = 0.8
NEW_DELAY = 0.3  # samples


class Path(NamedTuple):
    """G(q) = q^(lead - delay) N(s) / F(s), where s = q - 1 keeps the coefficients of slow poles well conditioned.

    F is monic, and its other coefficients are positive, as those of any stable F are. N is linear in the output, so
    least squares gives it. The factor q^lead makes the response begin one sample after the delay at any order.

    Attributes:
        log_coefficients: of F, lowest power first; as many as it has poles.
        zero_count: the degree of N. If it equals that of F, the path has feedthrough.
        delay: in samples. Between whole numbers, the input is interpolated linearly.
        is_delay_fixed: whether `delay` is no parameter.
    """

    log_coefficients: tuple[float, ...]
    zero_count: int = 0
    delay: float = 0.0
    is_delay_fixed: bool = False

    @property
    def pole_count(self) -> int:
        """The degree of F."""
        return len(self.log_coefficients)

    @property
    def coefficients(self) -> Array:
        """Those of F, lowest power first, without the leading 1."""
        return np.exp(self.log_coefficients)

    @property
    def lead(self) -> int:
        """The relative degree of N / F, beyond 1."""
        return max(self.pole_count - self.zero_count - 1, 0)

    @property
    def has_feedthrough(self) -> bool:
        """Whether y[t] depends on u[t]."""
        return self.zero_count == self.pole_count

    @property
    def has_free_delay(self) -> bool:
        """Whether `delay` is a parameter. Whether a path has a delay at all is a choice of structure."""
        return self.delay > 0 and not self.is_delay_fixed

    @property
    def dead_time(self) -> float:
        """That of the continuous-time plant. Sampling adds half a sample to `delay` for each unit of `lead`."""
        return max(self.delay - self.lead / 2, 0.0)

    @property
    def parameter_count(self) -> int:
        """Those of F and N, and the delay if there is one."""
        return self.pole_count + self.zero_count + 1 + self.has_free_delay

    @property
    def is_stable(self) -> bool:
        """Whether all poles are inside the unit circle, by Routh's test on F at s = 2 w / (1 - w)."""
        match [exp(min(value, 10.0)) for value in self.log_coefficients]:
            case [a0]:
                return a0 < MAX_FIRST_ORDER_RATE
            case [a0, a1]:
                return a1 > a0 and a0 - 2 * a1 + 4 > 0
            case [a0, a1, a2]:
                c1 = 2 * a1 - 3 * a0
                c2 = 4 * a2 - 4 * a1 + 3 * a0
                c3 = 8 - 4 * a2 + 2 * a1 - a0
                return min(c1, c2, c3) > 0 and c1 * c2 > a0 * c3
        return True


class PathRules(NamedTuple):
    """What the constraints allow one path.

    Attributes:
        may_feed_through: whether y[t] may depend on u[t].
        dead_time: as the user gave it, or NaN.
    """

    may_feed_through: bool
    dead_time: float

    def adapt(self, path: Path) -> Path | None:
        """Return `path` with the given dead time, if there is one; None if its structure is not allowed."""
        if not 0 <= path.zero_count <= path.pole_count <= MAX_POLE_COUNT or not path.is_stable:
            return None
        if not np.isnan(self.dead_time):
            path = path._replace(delay=self.dead_time + path.lead / 2, is_delay_fixed=True)
        if path.has_feedthrough and (path.delay or not self.may_feed_through):
            return None
        return path


def make_first_order_path(time_constant: float, zero_count: int = 0, delay: float = 0.0) -> Path:
    """Return the path with the pole 1 - 1 / `time_constant`."""
    return Path((-log(time_constant),), zero_count, delay)


def list_neighbors(path: Path) -> list[Path]:
    """Return the paths with a pole or a zero more or less, or with the delay toggled. Some may not be allowed."""
    neighbors = [path._replace(zero_count=path.zero_count + change) for change in (1, -1)]
    neighbors.append(path._replace(delay=0.0 if path.delay else NEW_DELAY))
    if not path.pole_count:
        return neighbors
    roots = np.roots(np.append(1.0, path.coefficients[::-1]))
    fastest_rate = np.abs(roots).max()
    # A further lag stands for a part of the delay; a further pole with a zero begins by cancelling it.
    time_constant = max(min(0.2 / fastest_rate, path.delay), MIN_NEW_TIME_CONSTANT)
    neighbors.append(_build_path(np.append(roots, -1 / time_constant), path.zero_count, path.delay - time_constant + 1))
    new_root = -min(2 * fastest_rate, MAX_NEW_RATE)
    neighbors.append(_build_path(np.append(roots, new_root), path.zero_count + 1, path.delay))
    if path.pole_count == 1:  # a lag and a delay may stand for an underdamped pair
        absorbed_delay = min(path.delay, 3 / fastest_rate)
        frequency = min(1 / (0.7 / fastest_rate + 0.5 * absorbed_delay), MAX_NEW_RATE)
        pair = np.expm1(frequency * np.exp([2.1j, -2.1j]))  # at a damping ratio of 0.5
        neighbors.append(_build_path(pair, path.zero_count, path.delay - absorbed_delay))
    real_indices = np.flatnonzero(roots.imag == 0)
    if len(real_indices):
        by_rate = real_indices[np.argsort(roots.real[real_indices])]
        zero_count = max(path.zero_count - 1, 0)
        # The fastest lag turns into delay; the slowest may be cancelled by a zero, or follow a drift.
        delay = path.delay - 1 / roots.real[by_rate[0]] - (path.zero_count == 0)
        neighbors.append(_build_path(np.delete(roots, by_rate[0]), zero_count, delay))
        neighbors += [_build_path(np.delete(roots, index), zero_count, path.delay) for index in by_rate[[0, -1]]]
    if len(real_indices) == 1 < path.pole_count:
        neighbors.append(_build_path(roots[real_indices], max(path.zero_count - 2, 0), path.delay))
    return neighbors


def _build_path(roots: Array, zero_count: int, delay: float) -> Path:
    coefficients = np.atleast_1d(np.poly(roots)).real[:0:-1]
    return Path(tuple(np.log(np.abs(coefficients) + 1e-300).tolist()), zero_count, max(float(delay), 0.0))
