"""The paper's open questions: the horizon, other noise, and larger plants."""

from typing import Any

import pandas as pd

from latentgym.evaluation.accuracy import Accuracy
from latentgym.evaluation.trial import Scorer, Trial
from latentgym.paper.protocol import BASELINES, Protocol, Result, make_paper_env, tabulate_medians
from latentgym.reporting.plots import add_legend, make_grid


def _measure_with_horizon(trial: Trial) -> Scorer:
    accuracy = Accuracy()(trial)
    return lambda estimator: accuracy(estimator) | {"horizon": getattr(estimator, "horizon_", None)}


def run_horizon_experiment(protocol: Protocol) -> Result:
    """A short horizon leaves states unseen, and a long one adds the noise of future inputs."""
    horizons, tables, notes = (2, 3, 5, 8, 13, 21), {}, []
    figure, axes = make_grid(1, 2, width=5, height=3.2)
    for ax, name in zip(axes[0], ("random", "umv"), strict=True):
        networks = {f"H={H}": protocol.make_network(4, horizon=H) for H in horizons} | {
            "automatic": protocol.make_network(4, horizon=None)
        }
        runs = protocol.sweep(make_paper_env(name), networks | BASELINES, _measure_with_horizon, seeds=5)
        errors = tables[name] = runs.groupby("estimator", sort=False)["excess_error"].median()
        fixed, picks = errors[: len(horizons)], runs.loc[runs["estimator"] == "automatic", "horizon"]
        notes.append(
            f"{name}: the automatic choice (H = {', '.join(f'{H:g}' for H in picks)}) has "
            f"{errors['automatic'] / fixed.min():.2f} times the error of the best, {fixed.idxmin()}."
        )
        ax.semilogy(horizons, fixed, "o-", label="fixed H")
        for number, label in enumerate(("automatic", *BASELINES), start=1):
            ax.axhline(errors[label], color=f"C{number}", linestyle="--", label=label)
        ax.set(title=name, xlabel="horizon H", ylabel="excess error")
    add_legend(figure, axes[0, 0])
    return Result("The horizon, at h = 4: median excess error", pd.DataFrame(tables).reset_index(), figure, notes)


def _plot_bars(table: pd.DataFrame, label: str) -> Any:
    figure, axes = make_grid(1, 1, width=6.5, height=3.2)
    table.plot.bar(ax=axes[0, 0], logy=True, rot=0, ylabel=label, xlabel="", legend=False)
    add_legend(figure, axes[0, 0])
    return figure


def run_noise_experiment(protocol: Protocol) -> Result:
    """Non-Gaussian noise of the same covariance, against the best linear filter."""
    envs = {name: make_paper_env("random", noise=name) for name in ("gaussian", "uniform", "rademacher", "student-t")}
    runs = protocol.sweep(envs, {"two-layer": protocol.make_network(4)} | BASELINES, Accuracy(), seeds=5)
    table = tabulate_medians(runs, "env", "excess_error").rename_axis("noise")
    return Result("Other noise: median excess error", table.reset_index(), _plot_bars(table, "excess error"))


def run_larger_experiment(protocol: Protocol) -> Result:
    """ControlGym plants of 30, 48 and 120 states, with every size chosen from the data."""
    envs = {name: make_paper_env(name) for name in ("je1", "lah", "cdp")}
    network = protocol.make_network(None, history=None, horizon=None)
    runs = protocol.sweep(envs, {"two-layer": network} | BASELINES, Accuracy(start_up=1000), seeds=2)
    table = runs.groupby(["env", "estimator"], sort=False)[["state_size", "error_ratio", "r2_mean"]].median()
    figure = _plot_bars(tabulate_medians(runs, "env", "excess_error"), "excess error")
    return Result("Larger plants: medians, with the one-step error relative to Kalman's", table.reset_index(), figure)
