"""Runs the two-layer network over a sliding window."""

from dataclasses import dataclass

import numpy as np

from latentgym.core.linalg import compute_covariance_root, replace_zero_scales
from latentgym.core.recursion import iterate_chunks, view_windows
from latentgym.core.validation import Array, Indices
from latentgym.statespace.delays import shift_inputs
from latentgym.statespace.missing_inputs import impute_inputs


def get_paper_order(history: int, inputs: int, outputs: int) -> Indices:
    """Return the index of each entry of z = (y[t-1], ..., y[t-L], u[t-1], ..., u[t-L]) in the rows (u, y)[t-L:t]."""
    indices = np.arange(history * (inputs + outputs)).reshape(history, -1)[::-1]
    return np.concatenate([indices[:, inputs:].ravel(), indices[:, :inputs].ravel()])


@dataclass(frozen=True, eq=False)
class WindowFilter:
    """A filter whose state is a linear function of the last samples.

    ```text
    state = encoder @ (the last rows of (u, y) - center)
    yhat  = readout @ (state, u - center, 1)
    ```

    Before the first sample the window is at the center. A missing output is replaced by its prediction,
    corrected by the outputs that were seen; inputs are imputed and delayed as in `InnovationModel`.
    """

    encoder: Array  # (h, history (p + m)), oldest row first
    center: Array  # (p + m,)
    readout: Array  # (m, h + p + 1)
    innovation_cov: Array
    input_delays: Indices
    input_std: Array
    input_correlation: Array

    @property
    def input_count(self) -> int:
        """The number p of inputs."""
        return len(self.center) - len(self.readout)

    @property
    def history(self) -> int:
        """The number of samples in the window."""
        return int(self.encoder.shape[1] // len(self.center))

    def compute_outputs(self, states: Array, u: Array) -> Array:
        """Return the outputs (..., m) for `states` (..., h) and centered inputs `u` (..., p)."""
        h = len(self.encoder)
        return np.asarray(states @ self.readout[:, :h].T + u @ self.readout[:, h:-1].T + self.readout[:, -1])

    def impute_outputs(self, row: Array, state: Array) -> None:
        """Replace the missing outputs in a centered row (u, y)."""
        p = self.input_count
        y = row[p:]
        missing = np.isnan(y)
        expected = self.compute_outputs(state, row[:p]) - self.center[p:]
        if not missing.all():
            # The smallest unit noise that explains the observed innovations also predicts the missing ones.
            root = compute_covariance_root(self.innovation_cov)
            scale = replace_zero_scales(np.diag(self.innovation_cov)) ** 0.5
            observed_root = (root / scale[:, None])[~missing]
            observed_innovations = ((y - expected) / scale)[~missing]
            expected += root @ np.linalg.lstsq(observed_root, observed_innovations, rcond=1e-7)[0]
        y[missing] = expected[missing]

    def run_network(self, u: Array, y: Array) -> tuple[Array, Array]:
        """Return the predicted states (T, h), and the centered inputs as used."""
        p = self.input_count
        history = self.history
        rows = np.zeros((history + len(y), len(self.center)))
        deviations = shift_inputs(u - self.center[:p], self.input_delays)
        rows[history:, :p] = impute_inputs(deviations, self.input_std, self.input_correlation)[0]
        np.subtract(y, self.center[p:], out=rows[history:, p:])
        recent = view_windows(rows, history)
        if np.isnan(y).any():
            for t in np.flatnonzero(np.isnan(y).any(axis=1)):
                self.impute_outputs(rows[history + t], self.encoder @ recent[t])
        states = np.empty((len(y), len(self.encoder)))
        for part in iterate_chunks(len(y), recent.shape[1]):
            np.dot(recent[part].copy(), self.encoder.T, out=states[part])
        return states, rows[history:, :p]
