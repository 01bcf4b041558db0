"""How often the default fit has the right step response on process-style logs, beside ARX and SLICOT.

    python benchmarks/process_logs.py [--count 20] [--first-seed 0] [--no-peers] [kind ...]

A case is right if every input-output step response, out to steady state, is within 10% of its largest value.
The peers get the log with sentinels removed, gaps filled and means subtracted. ARX chooses its history by AIC.
SLICOT gets the true order without delays, and the best of three block sizes in hindsight.
"LQG" and "MPC" are the shares of default set-point loops that settle within 2% on the true plant.
"""

import argparse
import time

import joblib
import numpy as np
import pandas as pd
import slicot
from peers import ARX
from process_loops import score_loop
from process_plants import KINDS, draw_case

import latentgym as lg

TOLERANCE = 0.1


def compute_step_error(case, impulse_response):
    expected = case.plant.compute_step_response() @ case.excited
    with np.errstate(all="ignore"):
        error = np.abs(np.cumsum(impulse_response, axis=0) @ case.excited - expected).max(axis=0)
    return np.nan_to_num((error / np.abs(expected).max(axis=0)).max(), nan=np.inf)


def clean_for_peers(data):
    u, y = pd.DataFrame(data.u).ffill().bfill(), pd.DataFrame(data.y)
    y = y.mask(y.abs() > 5000).interpolate(limit_direction="both")
    return lg.Trajectory((u - u.mean()).to_numpy(), (y - y.mean()).to_numpy())


def run_case(kind, seed, with_peers):
    case, start = draw_case(kind, seed), time.perf_counter()
    try:
        estimator, steps = lg.LearnedKalman().fit(case.data), case.plant.settling_steps
    except ValueError as error:
        return {"kind": kind, "seed": seed, "LearnedKalman": np.inf, "refusal": str(error)[:60]}
    row = {"kind": kind, "seed": seed, "seconds": time.perf_counter() - start}
    row["LearnedKalman"] = compute_step_error(case, estimator.model_.impulse_response(steps))
    row["verdict"] = estimator.compute_verdict().level
    for controller in (lg.LQG, lg.MPC):
        settles, diverges, warned = score_loop(case, estimator, controller)
        row[controller.__name__] = 100.0 * settles
        row["diverges"] = max(row.get("diverges", ""), diverges * ("warned" if warned else "without a warning"))
    if with_peers and isinstance(case.data, lg.Trajectory):  # they take one run
        data = clean_for_peers(case.data)
        with np.errstate(all="ignore"):
            row["ARX"] = compute_step_error(case, ARX(data, feedthrough=True).compute_impulse_response(steps))
            if slicot.is_available():
                order = sum(len(a) - 1 for output in case.plant.denominators for a in output)
                fits = slicot.run_moen4(data, order, [order + 1, 20, 40]).values()
                errors = [compute_step_error(case, model.impulse_response(steps)) for model, _ in fits]
                row["SLICOT"] = min(errors, default=np.inf)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    tasks = (joblib.delayed(run_case)(kind, seed, not options.no_peers) for kind in options.kinds for seed in seeds)
    runs = pd.DataFrame(joblib.Parallel(2)(tasks))
    errors = runs.filter(["LearnedKalman", "ARX", "SLICOT"])
    right = 100.0 * (errors <= TOLERANCE).where(errors.notna()).astype(float)
    table = right.groupby(runs["kind"], sort=False).mean().assign(seconds=runs.groupby("kind")["seconds"].median())
    table.loc["all"] = [*right.mean(), runs["seconds"].median()]
    others = runs[["LQG", "MPC"]]
    table = table.join(pd.concat([others.groupby(runs["kind"]).mean(), others.mean().to_frame("all").T]))
    print("Percent of cases within 10%", table.to_string(float_format="{:.1f}".format), sep="\n")
    print(
        "\nWrong:",
        runs[(runs["LearnedKalman"] > TOLERANCE) | (runs["LQG"] == 0) | (runs["MPC"] == 0)].to_string(
            index=False, float_format="{:.2f}".format
        ),
        sep="\n",
    )
    if not options.no_peers and not slicot.is_available():
        print(slicot.ABSENT)
