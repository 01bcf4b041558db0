"""The paper's open question: do nonlinear sequence models also hold the Kalman state?"""

from typing import Any

from latentgym.estimators.sequence.estimator import GRUEstimator, TransformerEstimator
from latentgym.estimators.two_layer.estimator import UntrainedAR
from latentgym.evaluation.accuracy import Accuracy
from latentgym.paper.protocol import HISTORY, HORIZON, Protocol, Result, make_paper_env
from latentgym.reporting.layout import add_legend, make_grid

WIDTH = 16
SCORES = ["excess_error", "state_error", "reverse_r2"]


def run_sequence_experiment(protocol: Protocol) -> Result:
    """Probe the hidden layers of a GRU and a transformer for the Kalman state.

    Training is under feedback, because the open-loop outputs of ac6 exceed the precision of float32.
    """
    estimators: dict[str, Any] = {
        "gru": GRUEstimator(WIDTH),
        "transformer": TransformerEstimator(WIDTH),
        "LearnedKalman": "learned-kalman",
        "untrained gru": GRUEstimator(WIDTH, iterations=1, learning_rate=1e-12),
        "untrained linear": UntrainedAR(HISTORY, HORIZON, WIDTH),
        "raw history": "raw-history",
    }
    envs = {name: make_paper_env(name) for name in ("random", "umv", "ac6")}
    runs = protocol.run_sweep(envs, estimators, Accuracy(), seeds=3, feedback=True)
    figure, axes = make_grid(1, len(envs), width=3.8, height=3.4)
    for ax, (name, rows) in zip(axes[0], runs.groupby("env", sort=False), strict=True):
        for label, points in rows.groupby("estimator", sort=False):
            ax.semilogx(points["state_error"], points["reverse_r2"], "o", alpha=0.7, label=label)
        ax.set(title=name, xlabel="state_error", ylabel="reverse_r2", ylim=(-0.05, 1.05))
    add_legend(figure, axes[0, 0])
    table = runs.groupby(["env", "estimator"], sort=False)[SCORES].median().reset_index()
    note = "A hidden layer is the Kalman state if its state_error is near 0 and its reverse_r2 near 1."
    return Result(f"Sequence models of width {WIDTH}: medians over seeds", table, figure, [note])
