"""Files and commands."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from timing import DIRECTORY, SEED, make_random_env

import latentgym as lg


def time_files():
    for rows in (1000, 1_000_000):
        run, path = lg.collect(make_random_env(), rows), DIRECTORY / f"{rows}.csv"
        frame = pd.DataFrame(np.hstack([run.u, run.y]), columns=[*run.input_names, *run.output_names])
        frame.assign(time=(np.arange(rows) / 60).round(3)).to_csv(path, index=False)
        yield (
            f"read, {rows:,} rows",
            lambda path=path: lg.read(path),
            {"pandas.read_csv": lambda path=path: pd.read_csv(path)},
        )
    frame.assign(time=np.cumsum(np.random.default_rng(SEED).uniform(0.05, 0.15, rows))).to_csv(path, index=False)

    def resample_in_pandas():
        table = pd.read_csv(path)
        table.set_index(pd.to_timedelta(table.pop("time"), unit="s")).resample("1s").mean()

    yield (
        "read and resample, 1,000,000 rows",
        partial(lg.read, path, dt=1.0, resample=True),
        {"pandas": resample_in_pandas},
    )
    subject, peer = DIRECTORY / "model.npz", DIRECTORY / "model.joblib"
    for name, content in (("model", lg.LearnedKalman().fit(run[:5000])), ("1,000,000 rows", run)):
        yield (
            f"save, {name}",
            lambda content=content: content.save(subject),
            {"joblib.dump": lambda content=content: joblib.dump(content, peer)},
        )
        yield f"load, {name}", lambda: lg.load(subject), {"joblib.load": lambda: joblib.load(peer)}


def make_command(*arguments):
    return lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def time_commands():
    """Each peer is the shortest script that does the same with other libraries, if there is one."""
    floor = {"import gymnasium, scipy.linalg": make_command("-c", "import gymnasium, scipy.linalg")}
    log, model, scripts = DIRECTORY / "log.csv", DIRECTORY / "model.npz", Path(__file__).with_name("peer_scripts.py")
    yield "import latentgym", make_command("-c", "import latentgym"), floor
    for line in ("--help", "compare random", "control random", "compare-online --seeds 1"):
        yield f"latentgym {line}", make_command("-m", "latentgym", *line.split()), floor
    for rows in (2000, 1_000_000):
        for name, arguments in {
            "collect": f"random --steps {rows} -o {log}",
            "fit": f"{log} -o {model}",
            "predict": f"{model} {log} -o {DIRECTORY / 'predictions.csv'}",
            "validate": f"{model} {log}",
        }.items():
            peer = {f"peer_scripts.py {name}": make_command(scripts, name, log, rows)}
            yield f"latentgym {name}, {rows:,} rows", make_command("-m", "latentgym", name, *arguments.split()), peer
    yield "latentgym export", make_command("-m", "latentgym", "export", model, "-o", DIRECTORY / "filter.c"), floor
