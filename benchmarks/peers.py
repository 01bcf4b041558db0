"""Other libraries' identification methods, behind one interface and with fair settings."""

import contextlib
import io
import warnings

import numpy as np
import pandas as pd
from nfoursid.nfoursid import NFourSID
from scipy.linalg import solve_discrete_are
from sippy_unipi import system_identification

import latentgym as lg


def sippy(method, data, order):
    """With SIPPY's default horizons of 20, or more if the order needs them."""
    horizon = max(20, order + 1)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        found = system_identification(data.y.T, data.u.T, method, SS_fixed_order=int(order), SS_f=horizon, SS_p=horizon)
    return lg.InnovationModel(found.A, found.B, found.C, found.D, found.K)


def nfoursid(data, order):
    """With ten block rows, and the steady Kalman gain of the noise that it reports."""
    frame = pd.DataFrame(np.hstack([data.u, data.y]), columns=[*data.input_names, *data.output_names])
    method = NFourSID(frame, list(data.output_names), list(data.input_names), num_block_rows=max(10, order + 1))
    method.subspace_identification()
    found, noise = method.system_identification(rank=order)
    m, noise = data.y.shape[1], (noise + noise.T) / 2
    V, W, S = noise[:m, :m], noise[m:, m:], noise[m:, :m]
    P = solve_discrete_are(found.a.T, found.c.T, W, V, s=S)
    K = (found.a @ P @ found.c.T + S) @ np.linalg.inv(found.c @ P @ found.c.T + V)
    return lg.InnovationModel(found.a, found.b, found.c, found.d, K)


class ARX:
    """Least squares on the last samples, with the history chosen by AIC from 1 to 40."""

    def __init__(self, data, order=None, feedthrough=False):
        self.direct_count, (self.p, m) = data.u.shape[1] * feedthrough, (data.u.shape[1], data.y.shape[1])
        R = np.linalg.qr(np.hstack([self._stack_regressors(data, 40), data.y])[40:], mode="r")

        def compute_aic(history):
            residual = R[self.direct_count + history * (self.p + m) :, -m:]
            return (len(data) - 40) * np.linalg.slogdet(residual.T @ residual)[1] + 2 * history * (self.p + m) * m

        self.history = min(range(1, 41), key=compute_aic)
        used = self.direct_count + self.history * (self.p + m)
        self.weights = np.linalg.lstsq(R[:used, :used], R[:used, -m:], rcond=1e-13)[0]

    def _stack_regressors(self, data, history):
        rows = np.pad(np.hstack([data.u, data.y]), ((history, 0), (0, 0)))
        return np.hstack(
            [data.u[:, : self.direct_count], *(rows[history - lag : -lag] for lag in range(1, history + 1))]
        )

    def predict(self, data):
        return self._stack_regressors(data, self.history) @ self.weights

    def compute_impulse_response(self, steps):
        p, history = self.p, self.history
        signals = np.zeros((history + steps, p + self.weights.shape[1], p))
        signals[history, :p] = np.eye(p)
        for t in range(history, history + steps):
            past = signals[t - history : t][::-1].reshape(-1, p)
            signals[t, p:] = self.weights.T @ np.vstack([signals[t, : self.direct_count], past])
        return signals[history:, p:]


PEERS = {
    **{name: lambda data, order, name=name: sippy(name, data, order) for name in ("N4SID", "MOESP", "CVA", "PARSIM-K")},
    "nfoursid": nfoursid,
    "ARX": ARX,
}
