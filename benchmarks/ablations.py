"""The scores of the default fit with one mechanism of `identification` disabled at a time.

    python benchmarks/ablations.py [--data DIRECTORY] [--count 8] [--first-seed 0] [mechanism ...]

The columns are explained in docs/benchmarks.md.
"""

import argparse
import warnings
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import joblib
import numpy as np
import pandas as pd
from measured import HORIZONS, score_record
from process_logs import TOLERANCE, compute_step_error
from process_plants import KINDS, draw_case

import latentgym as lg
from latentgym.envs.registry import CONTROLGYM_PLANTS
from latentgym.identification.comparison import _is_preferred
from latentgym.paper.protocol import make_paper_env

LARGE_PLANTS = ("cm3", "cm4", "cm5", "iss", "cdp", "dlr", "bdt2", "lah", "cbm", "rea")  # the last cannot be stabilised
SIMULATED_PLANTS = ("je1", "lah", "cdp")


def prefer_parametric_only(candidate, has_lowest_bic):
    return candidate.fit.method != "arx" and _is_preferred(candidate, has_lowest_bic)


MECHANISMS = {  # the name to replace, and what replaces it
    "none": ("comparison.BLOCK_COUNT", 10),
    "one-step limit": ("comparison.MAX_ONE_STEP_RATIO", np.inf),
    "values per parameter": ("comparison.MIN_VALUES_PER_PARAMETER", 0),
    "parametric preference": ("comparison._is_preferred", lambda each, _: each.fit.method == "arx"),
    "arx preference": ("comparison._is_preferred", prefer_parametric_only),
    "slow filter leads to step 2": ("selection.MAX_FAST_MEMORY", 3000),
    "detected dead time": ("data.preparation.detect_delays", lambda dataset, *_: np.zeros(dataset.p, dtype=int)),
    "outliers": ("data.outliers.MIN_OUTLIER_SCORE", np.inf),
    "start-up transient": ("data.outliers._measure_transient", lambda *_: 0),
    "undriven modes": ("state_space.method.decouple_disturbances", lambda objective, fit, limit: (fit, [])),
    "level shifts": ("box_jenkins.output._find_level_shifts", lambda *_: ()),
    "optional ramp and initial state": ("box_jenkins.output._select_nuisance", lambda *unchanged: unchanged),
    "start at rest": ("box_jenkins.output._compute_bic", lambda *_: 0.0),
    "harmonics": ("likelihood.harmonics.MIN_FAST_GROWTH", np.inf),
    "refined noise model": ("box_jenkins.method._refine_noise_model", lambda model, _: model),
}


def score_process_log(kind, seed):
    case = draw_case(kind, seed)
    return compute_step_error(
        case, lg.LearnedKalman().fit(case.data).model_.impulse_response(case.plant.settling_steps)
    )


def score_loop(name):
    return lg.compare_control(name, "learned-kalman", seeds=1, jobs=1).runs["cost_ratio"].iloc[-1]


def is_pendulum_balanced(seed):
    """Return whether LQG balances MuJoCo's InvertedPendulum, learned from the positions in gently excited falls."""
    env = gym.make("InvertedPendulum-v5")
    env = gym.wrappers.TransformObservation(env, lambda y: y[:2], gym.spaces.Box(-np.inf, np.inf, (2,)))
    estimator = lg.LearnedKalman().fit(lg.collect_episodes(env, 300, seed, scale=0.3))
    controller = lg.LQG(estimator, action_limit=env.action_space, from_zero=True)
    return len(lg.collect_episodes(env, 1, excitation=None, policy=controller)[0]) == env.spec.max_episode_steps


def score_simulation(name, seed, delay=0):
    """Return the one-step mean squared error over the true filter's, with the inputs logged `delay` samples early."""
    env = gym.make("latentgym/RandomLDS-v0", system_seed=seed) if name == "random" else make_paper_env(name)
    train, test = lg.collect(env, 10_000, seed), lg.collect(env, 3000, seed + 10**6)
    early_train, early_test = (lg.Trajectory(run.u[delay:], run.y[: len(run) - delay]) for run in (train, test))
    learned = lg.LearnedKalman().fit(early_train).predict(early_test)
    optimal = lg.Kalman(env.unwrapped.system).predict(test)[: len(early_test)]
    learned_error, optimal_error = (np.mean((each - early_test.y)[1000:] ** 2) for each in (learned, optimal))
    return learned_error / optimal_error


def score_mechanism(mechanism, options):
    """Return the row of scores without that mechanism."""
    name, replacement = MECHANISMS[mechanism]
    seeds = range(options.first_seed, options.first_seed + options.count)
    with patch(f"latentgym.identification.{name}", replacement), warnings.catch_warnings(action="ignore"):
        errors = np.array([score_process_log(kind, seed) for kind in KINDS for seed in seeds])
        costs = np.array([score_loop(plant) for plant in CONTROLGYM_PLANTS if plant not in LARGE_PLANTS])
        balanced_count = sum(map(is_pendulum_balanced, seeds))
        simulations = [score_simulation(plant, seed) for plant in SIMULATED_PLANTS for seed in seeds[:3]]
        simulations += [score_simulation("random", seed, delay=60) for seed in seeds]
        records = [score_record(path) for path in options.data.glob("records/*.npz")] if options.data else []
    ratios = np.array([[row[horizon] for horizon in HORIZONS] for row in records])
    return {
        "logs right, %": 100 * np.mean(errors <= TOLERANCE),
        "log error, %": 100 * np.exp(np.log(errors.clip(1e-3, 1)).mean()),
        "records": np.exp(np.log(ratios.clip(0.5)).mean()) if records else np.nan,
        "worst record": ratios[:, 0].max() if records else np.nan,
        "simulations": np.exp(np.log(simulations).mean()),
        f"loops, of {len(costs)}": np.sum(costs <= 1.02),
        f"pendulums, of {len(seeds)}": balanced_count,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mechanisms", nargs="*", default=list(MECHANISMS))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    rows = joblib.Parallel(2)(joblib.delayed(score_mechanism)(each, options) for each in options.mechanisms)
    print(pd.DataFrame(rows, options.mechanisms).rename_axis("disabled").to_string(float_format="{:.3f}".format))
