"""What a user would write in place of each command: peer_scripts.py COMMAND LOG ROWS."""

import sys

import numpy as np
import pandas as pd
lazy from scipy.signal import dlsim
lazy from sippy_unipi import system_identification
lazy from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

command, log, rows = sys.argv[1:]
rng = np.random.default_rng(0)
A, B, C = rng.standard_normal((4, 4)) / 4, rng.standard_normal((4, 2)), rng.standard_normal((3, 4))
if command == "collect":
    signals = rng.standard_normal((int(rows), 9))
    y = dlsim((A, np.hstack([B, np.eye(4, 7)]), C, np.eye(3, 9, 6), 1), signals)[1]
    pd.DataFrame(np.hstack([signals[:, :2], y])).to_csv(f"{log}.peer", index=False)
    sys.exit()
u, y = np.split(pd.read_csv(log).to_numpy()[:, -5:], [2], axis=1)
if command == "fit":  # of at most 100,000 rows, as SIPPY holds the whole Hankel matrix
    found = system_identification(y[:100_000].T, u[:100_000].T, "MOESP", SS_fixed_order=4)
    np.savez(f"{log}.peer", A=found.A, B=found.B, C=found.C, K=found.K)
    sys.exit()
peer = KalmanFilter(3, 4, design=C, obs_cov=np.eye(3), transition=A, selection=np.eye(4), state_cov=np.eye(4))
peer.bind(y.copy())
peer["state_intercept"] = B @ u.T
peer.initialize_known(np.zeros(4), np.eye(4))
result = peer.filter()
if command == "predict":
    pd.DataFrame(np.vstack([result.forecasts, result.predicted_state[:, :-1]]).T).to_csv(f"{log}.peer", index=False)
else:
    print(result.forecasts_error.std(axis=1))
