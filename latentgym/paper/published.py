"""The paper's three experiments: width search, state recovery and sample complexity."""

from typing import Any

import numpy as np
import pandas as pd

from latentgym.estimators.two_layer.estimator import TwoLayerAR, UntrainedAR
from latentgym.evaluation.accuracy import Accuracy
from latentgym.evaluation.metrics import compute_r_squared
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
    as_linear,
    make_paper_env,
    tabulate_medians,
)
from latentgym.reporting.plots import make_grid


def _measure_training_loss(trial: Trial) -> Scorer:
    return lambda network: {"loss": network.loss_, "hidden": network.hidden_}  # type: ignore[attr-defined]


def run_width_experiment(protocol: Protocol) -> Result:
    """The training loss for h = 1 to 10, and the width that our criterion picks."""
    recipe = {"reduction": "mean", "learning_rate": 0.01, "decay_every": 1}
    networks = {f"h={h}": protocol.make_network(h, **recipe) for h in range(1, 11)}  # type: ignore[arg-type]
    networks["chosen"] = TwoLayerAR(HISTORY, HORIZON, intercept=False)
    runs = protocol.sweep("random", networks, _measure_training_loss, seeds=10)
    losses = runs[runs["estimator"] != "chosen"].groupby("hidden")["loss"]
    chosen = runs.loc[runs["estimator"] == "chosen", "hidden"]
    column = f"latentgym ({protocol.solver})"
    table = pd.DataFrame({"published (Adam)": PUBLISHED_LOSS, column: losses.mean(), "std": losses.std()}).reset_index()

    figure, axes = make_grid(1, 2, width=4.5, height=3)
    for ax, rows in zip(axes[0], (table, table[1:]), strict=True):
        ax.plot(rows["hidden"], rows["published (Adam)"], "s--", color="grey", label="published (Adam)")
        ax.plot(rows["hidden"], rows[column], "o-", label=column)
        ax.set(xlabel="hidden units", ylabel="training loss")
    axes[0, 0].set_yscale("log")
    axes[0, 0].legend(frameon=False)
    picks = ", ".join(f"{h} on {count} of {len(chosen)}" for h, count in chosen.value_counts().items())
    return Result("Width search: mean training loss", table, figure, [f"The penalised likelihood picks h = {picks}."])


def _measure_recovery(trial: Trial) -> Scorer:
    test, held_out = PaperTest(trial, "ramp-sine"), Accuracy()(trial)

    def score(estimator: Any) -> dict[str, Any]:
        recovered, scores = test.recover_states(estimator), held_out(estimator)
        r2 = compute_r_squared(test.reference, recovered)
        return {"paper": r2.mean(), "held-out": scores["r2_mean"], "h": scores["state_size"], "r2": r2} | {
            "points": (test.reference[::4], recovered[::4])
        }

    return score


def run_recovery_experiment(protocol: Protocol) -> Result:
    """R² against the Kalman state, under the paper's test and under a held-out one."""
    rows, scatters, notes = [], {}, []
    for name in ("random", "umv", "ac6"):
        env = make_paper_env(name)
        m, n = as_linear(env).system.C.shape
        estimators: dict[str, Any] = {}
        for H in (1, 5):
            hidden = min(n, m * H) if protocol.solver == "exact" else n
            estimators[f"H={H}"] = protocol.make_network(hidden, horizon=H)
            estimators[f"untrained H={H}"] = UntrainedAR(HISTORY, H, hidden, intercept=False)
            if hidden < n:
                notes.append(
                    f"{name}, H=1: the loss determines only h = {hidden} of n = {n} units; the published row has h = n."
                )
        runs = protocol.sweep(
            env,
            estimators | BASELINES,
            _measure_recovery,
            seeds=10 if protocol.solver == "exact" else 5,
            feedback=False,
        )
        scores = runs.groupby("estimator", sort=False)[["h", "paper", "held-out"]].median()
        for label in ("H=1", "H=5", *BASELINES):
            own = runs[runs["estimator"] == label]
            row = {"env": name, "model": label, "h": scores.loc[label, "h"]}
            row["published"] = PUBLISHED_R2[name, int(label[-1])] if label not in BASELINES else np.nan
            for test in ("paper", "held-out"):
                row[f"latentgym, {test}"] = scores.loc[label, test]
                row[f"untrained, {test}"] = scores[test].get(f"untrained {label}", np.nan)
            rows.append(row)
            if label not in BASELINES:
                scatters[f"{name}, {label}"] = (
                    own["points"].iloc[0],
                    np.median(np.stack(own["r2"].tolist()), axis=0),
                )

    figure, axes = make_grid(len(scatters), 10, width=1.45, height=1.5)
    for line, (label, ((reference, recovered), r2)) in zip(axes, scatters.items(), strict=True):
        for state, ax in enumerate(line):
            if state < len(r2):
                ax.plot(reference[:, state], recovered[:, state], ".", markersize=2)
                ax.set_title(f"x{state + 1}: {r2[state]:.4f}", fontsize=9)
            ax.set(xticks=[], yticks=[], frame_on=state < len(r2))
        line[0].set_ylabel(label)
    figure.suptitle("Learned (vertical) against Kalman state under the paper's test, with each coordinate's median R²")
    return Result(f"State recovery ({protocol.solver}): mean R², median over seeds", pd.DataFrame(rows), figure, notes)


def _measure_state_error(trial: Trial) -> Scorer:
    test = PaperTest(trial, "ramp")
    return lambda estimator: {"error²": np.mean(np.sum((test.recover_states(estimator) - test.reference) ** 2, axis=1))}


def run_complexity_experiment(protocol: Protocol) -> Result:
    """The state error against the training length, for several histories."""
    networks = {f"L={history}": protocol.make_network(4, history) for history in (3, 5, 7, 10)}
    runs = protocol.sweep(
        "random",
        networks | BASELINES,
        _measure_state_error,
        seeds=5,
        steps=(200, 500, 1000, 2000, 5000, 10_000, 20_000),
    )
    table = tabulate_medians(runs, "steps", "error²")
    figure, axes = make_grid(1, 1, width=6, height=3.6)
    for label in table:
        axes[0, 0].loglog(table[label], "s--" if label in BASELINES else "o-", label=label)
    axes[0, 0].set(xlabel="training steps", ylabel="mean squared state error")
    axes[0, 0].legend(frameon=False, ncols=2)
    return Result(f"Sample complexity ({protocol.solver}): median squared state error", table.reset_index(), figure)
