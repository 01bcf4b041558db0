import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import latentgym as lg

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example, and returns the decimal numbers that it printed."""

    def load_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name))
        return [float(number) for number in re.findall(r"-?\d+\.\d+", capsys.readouterr().out)]

    return load_example


def test_five_line_loop(run):
    alone, controlled = run("five_line_loop.py")
    assert controlled < alone / 10


def test_pendulum_velocity_is_recovered(run):
    assert run("pendulum.py")[0] > 0.99


def test_mpc_reaches_the_target_under_the_ceiling(run):
    highest, ceiling, settled, target = run("constrained_mpc.py")
    assert highest < ceiling + 0.01
    assert settled == pytest.approx(target, abs=0.02)


def test_stable_baselines_trains_on_every_view(run):
    pytest.importorskip("stable_baselines3")
    numbers = run("stable_baselines.py", "1", "1")
    assert all(value < 0 for value in numbers[:6])
    assert numbers[-1] > max(numbers[:6])  # the LQG beats policies this young


def test_an_installed_plugin_shows_up_in_compare(tmp_path):
    source, site = shutil.copytree(EXAMPLES / "plugin", tmp_path / "source"), tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-build-isolation", "--target", site, source],
        check=True,
    )
    command = [sys.executable, "-m", "latentgym", "compare", "--steps", "500", "--seeds", "1"]
    printed = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True).stdout
    assert re.search(r"^smoother +\d", printed, re.MULTILINE)
    lg.check_estimator(runpy.run_path(str(source / "latentgym_smoother.py"))["Smoother"]())


def test_training_on_the_vector_env_improves_the_return(run):
    pytest.importorskip("stable_baselines3")
    before, after = run("vector_training.py", "60000")
    assert after > 0.8 * before  # returns are negative


def test_the_inverted_pendulum_balances(capsys):
    pytest.importorskip("mujoco")
    runpy.run_path(str(EXAMPLES / "inverted_pendulum.py"))
    assert capsys.readouterr().out.count(str([1000] * 5)) == 2
