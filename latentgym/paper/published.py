"""The paper's three experiments: width search, state recovery and sample complexity."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from latentgym.core.validation import Array
from latentgym.estimators.two_layer.estimator import TwoLayerAR, UntrainedAR
from latentgym.evaluation.accuracy import Accuracy
from latentgym.evaluation.metrics import compute_mean_squared_norm, compute_r_squared
from latentgym.evaluation.trial import Scorer, Trial
from latentgym.paper.protocol import (
    BASELINES,
    HISTORY,
    HORIZON,
    PUBLISHED_LOSS,
    PUBLISHED_R2,
    PaperTest,
    Protocol,
    Result,
    as_linear_env,
    make_paper_env,
    tabulate_medians,
)
from latentgym.reporting.layout import make_grid

RECOVERY_HORIZONS = {"H=1": 1, "H=5": 5}
SCATTER_STRIDE = 4
MAX_STATES = 10  # of any plant in the recovery experiment


def _measure_training_loss(trial: Trial) -> Scorer:
    """Return the scorer that reads a network's training loss and width."""

    def score_network(network: Any) -> dict[str, Any]:
        return {"loss": network.loss_, "hidden": network.hidden_}

    return score_network


def run_width_experiment(protocol: Protocol) -> Result:
    """Measure the training loss for h = 1 to 10, and the width that the penalised likelihood selects."""
    settings: dict[str, Any] = {"reduction": "mean", "learning_rate": 0.01, "decay_every": 1}
    networks = {f"h={hidden}": protocol.make_network(hidden, **settings) for hidden in range(1, 11)}
    networks["chosen"] = TwoLayerAR(HISTORY, HORIZON, intercept=False)
    runs = protocol.run_sweep("random", networks, _measure_training_loss, seeds=10)
    losses = runs[runs["estimator"] != "chosen"].groupby("hidden")["loss"]
    column = f"latentgym ({protocol.solver})"
    table = pd.DataFrame({"published (Adam)": PUBLISHED_LOSS, column: losses.mean(), "std": losses.std()}).reset_index()

    figure, axes = make_grid(1, 2, width=4.5, height=3)
    for ax, rows in zip(axes[0], (table, table[1:]), strict=True):
        ax.plot(rows["hidden"], rows["published (Adam)"], "s--", color="grey", label="published (Adam)")
        ax.plot(rows["hidden"], rows[column], "o-", label=column)
        ax.set(xlabel="hidden units", ylabel="training loss")
    axes[0, 0].set_yscale("log")
    axes[0, 0].legend(frameon=False)

    widths = runs.loc[runs["estimator"] == "chosen", "hidden"]
    counts = ", ".join(f"{width} on {count} of {len(widths)}" for width, count in widths.value_counts().items())
    return Result("Width search: mean training loss", table, figure, [f"The penalised likelihood picks h = {counts}."])


class _Scatter(NamedTuple):
    """The Kalman and the recovered states (T, n) of the first seed, and each coordinate's median R² (n,)."""

    reference: Array
    recovered: Array
    r_squared: Array


def _measure_recovery(trial: Trial) -> Scorer:
    """Return the scorer of R² under the paper's test and under the held-out one."""
    test = PaperTest(trial, "ramp-sine")
    score_accuracy = Accuracy()(trial)

    def score_estimator(estimator: Any) -> dict[str, Any]:
        recovered = test.recover_states(estimator)
        r_squared = compute_r_squared(test.reference, recovered)
        held_out_scores = score_accuracy(estimator)
        return {
            "paper": r_squared.mean(),
            "held-out": held_out_scores["r2_mean"],
            "h": held_out_scores["state_size"],
            "r2": r_squared,
            "points": (test.reference[::SCATTER_STRIDE], recovered[::SCATTER_STRIDE]),
        }

    return score_estimator


def run_recovery_experiment(protocol: Protocol) -> Result:
    """Measure R² against the Kalman state, under the paper's test and under a held-out one."""
    is_exact = protocol.solver == "exact"
    rows = []
    scatters = {}
    notes = []
    for name in ("random", "umv", "ac6"):
        env = make_paper_env(name)
        m, n = as_linear_env(env).system.C.shape
        estimators: dict[str, Any] = {}
        for label, horizon in RECOVERY_HORIZONS.items():
            hidden = min(n, m * horizon) if is_exact else n
            estimators[label] = protocol.make_network(hidden, horizon=horizon)
            estimators[f"untrained {label}"] = UntrainedAR(HISTORY, horizon, hidden, intercept=False)
            if hidden < n:
                notes.append(
                    f"{name}, H=1: the loss determines only h = {hidden} of n = {n} units; the published row has h = n."
                )
        runs = protocol.run_sweep(
            env, estimators | BASELINES, _measure_recovery, seeds=10 if is_exact else 5, feedback=False
        )
        rows += _tabulate_recovery(name, runs)
        for label in RECOVERY_HORIZONS:
            scatters[f"{name}, {label}"] = _make_scatter(runs[runs["estimator"] == label])
    title = f"State recovery ({protocol.solver}): mean R², median over seeds"
    return Result(title, pd.DataFrame(rows), _plot_scatters(scatters), notes)


def _tabulate_recovery(env_name: str, runs: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a row per trained model, with the published R² and that of the untrained network of the same size."""
    medians = runs.groupby("estimator", sort=False)[["h", "paper", "held-out"]].median()
    rows = []
    for label in (*RECOVERY_HORIZONS, *BASELINES):
        row = {"env": env_name, "model": label, "h": medians.loc[label, "h"]}
        row["published"] = np.nan if label in BASELINES else PUBLISHED_R2[env_name, RECOVERY_HORIZONS[label]]
        for test in ("paper", "held-out"):
            row[f"latentgym, {test}"] = medians.loc[label, test]
            row[f"untrained, {test}"] = medians[test].get(f"untrained {label}", np.nan)
        rows.append(row)
    return rows


def _make_scatter(runs: pd.DataFrame) -> _Scatter:
    """Return the scatter data from the rows of one network."""
    reference, recovered = runs["points"].iloc[0]
    return _Scatter(reference, recovered, np.median(np.stack(runs["r2"].tolist()), axis=0))


def _plot_scatters(scatters: dict[str, _Scatter]) -> Figure:
    """Return a figure of recovered against Kalman states, with a row per network and a column per coordinate."""
    figure, axes = make_grid(len(scatters), MAX_STATES, width=1.45, height=1.5)
    for row_axes, (label, scatter) in zip(axes, scatters.items(), strict=True):
        for state, ax in enumerate(row_axes):
            has_state = state < len(scatter.r_squared)
            if has_state:
                ax.plot(scatter.reference[:, state], scatter.recovered[:, state], ".", markersize=2)
                ax.set_title(f"x{state + 1}: {scatter.r_squared[state]:.4f}", fontsize=9)
            ax.set(xticks=[], yticks=[], frame_on=has_state)
        row_axes[0].set_ylabel(label)
    figure.suptitle("Learned (vertical) against Kalman state under the paper's test, with each coordinate's median R²")
    return figure


def _measure_state_error(trial: Trial) -> Scorer:
    """Return the scorer of the mean squared state error under the paper's test."""
    test = PaperTest(trial, "ramp")
    return lambda estimator: {"error²": compute_mean_squared_norm(test.recover_states(estimator) - test.reference)}


def run_complexity_experiment(protocol: Protocol) -> Result:
    """Measure the state error against the training length, for several histories."""
    networks = {f"L={history}": protocol.make_network(4, history=history) for history in (3, 5, 7, 10)}
    lengths = (200, 500, 1000, 2000, 5000, 10_000, 20_000)
    runs = protocol.run_sweep("random", networks | BASELINES, _measure_state_error, seeds=5, steps=lengths)
    table = tabulate_medians(runs, "steps", "error²")
    figure, axes = make_grid(1, 1, width=6, height=3.6)
    for label in table:
        axes[0, 0].loglog(table[label], "s--" if label in BASELINES else "o-", label=label)
    axes[0, 0].set(xlabel="training steps", ylabel="mean squared state error")
    axes[0, 0].legend(frameon=False, ncols=2)
    return Result(f"Sample complexity ({protocol.solver}): median squared state error", table.reset_index(), figure)
