"""The quadratic program of the MPC: the shortest moves that keep linear predictions within bounds."""

from typing import Any, NamedTuple

import numpy as np
lazy import daqp

from latentgym.core.validation import Array

INFINITY = 1e30  # as DAQP takes it


class Rows(NamedTuple):
    """The constraints lower <= from_moves w + from_signal s + slack e <= upper, at the cost |w|² + |e|².

    Each row has an e of its own. A row whose `slack` is zero is hard.
    """

    from_moves: Array
    from_signal: Array
    lower: Array
    upper: Array
    slack: Array

    def compute_active_law(self) -> Array:
        """Return the matrix from the signal to the moves, while every row is held at a bound."""
        gram = self.from_moves @ self.from_moves.T + np.diag(self.slack**2)
        return np.asarray(-self.from_moves.T @ np.linalg.solve(gram, self.from_signal))


def make_rows(responses: Array, signal_size: int, bounds: Any, slack: Array | float = 0.0) -> Rows:
    """Return a row for each entry of `responses` (k, channels, moves + signal), with bounds and slack by channel."""
    flat = responses.reshape(-1, responses.shape[2])
    lower, upper, slack = (np.broadcast_to(each, responses.shape[:2]).ravel() for each in (*bounds, slack))
    return Rows(flat[:, :-signal_size], flat[:, -signal_size:], lower, upper, slack)


def select_rows(rows: Rows, indices: Any) -> Rows:
    """Return the rows at `indices`, or under a mask."""
    return Rows._make(part[indices] for part in rows)


def join_rows(*groups: Rows) -> Rows:
    """Return the rows of all `groups`, in their order."""
    return Rows._make(np.concatenate(parts) for parts in zip(*groups, strict=True))


class Projection:
    """Solves for the moves under `Rows`, from a warm start. The solver sees numbers near 1, whatever the units."""

    def __init__(self, rows: Rows) -> None:
        soft_indices = np.flatnonzero(rows.slack)
        matrix = np.pad(rows.from_moves, ((0, 0), (0, len(soft_indices))))
        self._move_count = rows.from_moves.shape[1]
        matrix[soft_indices, self._move_count + np.arange(len(soft_indices))] = rows.slack[soft_indices]
        self._norms = np.linalg.norm(matrix, axis=1)
        self._matrix = matrix / self._norms[:, None]
        # The margins are the distances to the lower bounds, and then to the upper ones. Each is positive within them.
        self._to_margins = np.vstack([rows.from_signal, -rows.from_signal]) / np.tile(self._norms, 2)[:, None]
        self._to_margins[:, -1] += np.append(-rows.lower / self._norms, rows.upper / self._norms).clip(max=INFINITY)
        self._solver: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_solver": None}

    def compute_margins(self, signal: Array, moves: Array | None = None) -> Array:
        """Return the margins (2 k,) under the first `moves`, or under none."""
        margins: Array = self._to_margins.dot(signal)
        if moves is not None:
            change = self._matrix[:, : len(moves)].dot(moves)
            margins += np.concatenate([change, -change])
        return margins

    def to_margins(self, distances: Array) -> Array:
        """Return the margins (2 k, j) that equal `distances` (k, j) in each row's own unit, on both of its sides."""
        return np.tile(distances / self._norms[:, None], (2, 1))

    def solve(self, margins: Array) -> Array | None:
        """Return the shortest further moves that leave no margin negative; None if there is none, or on failure."""
        scale = -margins.min()
        if not scale > 0:
            return None
        count = len(self._matrix)
        lower = margins[:count] / -scale
        upper = margins[count:] / scale
        if self._solver is None:
            size = self._matrix.shape[1]
            self._solver = daqp.Model()
            self._solver.setup(np.eye(size), np.zeros(size), self._matrix, upper, lower, np.zeros(count, dtype=np.intc))
        else:
            self._solver.update(bupper=upper, blower=lower)
        solution, _, status, _ = self._solver.solve()
        if status < 0:
            self._solver = None  # its active set would mislead the next warm start
            return None
        return np.asarray(scale * solution[: self._move_count])
