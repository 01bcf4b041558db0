import importlib.metadata
import io
import json
import re
import sys

import numpy as np
import pandas as pd
import pytest
from plants import simulate_first_order

import latentgym as lg
from latentgym.cli.app import main

MARKUP_NAME = "=<b>$T^$</b>"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a directory that holds log.csv; returns its output, or raises SystemExit if it fails."""
    monkeypatch.chdir(tmp_path)
    u, y = simulate_first_order(600)
    pd.DataFrame({"Time": np.arange(600) / 2, "Q1": u + 5, "T1": y + 20, MARKUP_NAME: y[::-1]}).to_csv(
        "log.csv", index=False
    )

    def command(line):
        monkeypatch.setattr(sys, "argv", ["latentgym", *line.split()])
        try:
            main()
        except SystemExit as end:
            if end.code:
                raise
        return capsys.readouterr().out

    return command


def test_list(run):
    assert {"umv", "ac6", "random", "learned-kalman"} <= set(run("list").split())


def test_compare_writes_every_form(run, tmp_path):
    assert "untrained" in run("compare umv --steps 1000 --seeds 1 --json a.json --csv a.csv --plot --report a.html")
    saved, table = json.loads((tmp_path / "a.json").read_text())["table"], pd.read_csv("a.csv")
    assert [row["error_ratio"] for row in saved] == pytest.approx(table["error_ratio"].tolist())
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    printed = json.loads(run("compare --json --steps 500 --seeds 1 -e ho-kalman --order 2 --set outputs=2"))
    assert printed["table"][0]["state_size"] == 2


def test_fit_then_predict_by_name(run):
    printed = run("fit log.csv --inputs Q1 --outputs T1 -o model.npz")
    assert all(
        words in printed for words in ("prediction fit", "simulation fit", "repeat the last sample", "600 samples")
    )
    pd.read_csv("log.csv").iloc[:, ::-1].rename(columns=str.lower).to_csv("new.csv", index=False, sep=";")
    table = pd.read_csv(io.StringIO(run("predict model.npz new.csv")))
    assert list(table) == ["time", "T1_predicted", "x1"]
    assert np.std((table["T1_predicted"] - pd.read_csv("log.csv")["T1"])[20:]) < 0.012


def test_fit_takes_every_argument_of_learned_kalman(run):
    options = "--order 1 --history 3 --feedthrough-inputs Q1 --no-intercept --no-polish --no-remove-spikes"
    run(f"fit log.csv --inputs Q1 --outputs T1 -o model.npz {options}")
    assert (
        lg.load("model.npz").settings()
        == lg.LearnedKalman(1, 3, feedthrough=["Q1"], intercept=False, polish=False, remove_spikes=False).settings()
    )


def test_predict_refuses_another_sample_time(run):
    run("fit log.csv --inputs Q1 --outputs T1 -o model.npz")
    pd.read_csv("log.csv").eval("Time = Time * 2").to_csv("slow.csv", index=False)
    with pytest.raises(SystemExit, match="sample time"):
        run("predict model.npz slow.csv")


@pytest.mark.parametrize("command", ["fit", "compare"])
def test_reports_are_self_contained_and_keep_names_as_text(run, tmp_path, command):
    run(f"{command} log.csv --inputs Q1 --outputs T1,{MARKUP_NAME} --report report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("<img") == page.count('src="data:image/png') >= 4
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


@pytest.mark.parametrize("name", ["data.csv", "data.npz"])
def test_fit_reads_what_collect_writes(run, name):
    run(f"collect umv --steps 800 --seed 4 -o {name}")
    run(f"fit {name} -o model.npz")
    expected = lg.LearnedKalman().fit(lg.collect("umv", 800, seed=4))
    np.testing.assert_array_equal(lg.load("model.npz").model_.A, expected.model_.A)


def test_control_and_reproduce(run, tmp_path):
    assert run("control random --steps 1000 --seeds 1 --plot loop.svg").count("stable") >= 4
    assert "rho(F) = 0.5725" in run("reproduce truncation")
    assert {"loop.svg", "truncation.png", "truncation.csv"} <= {path.name for path in tmp_path.rglob("*")}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit log.csv --inputs Q1 --outputs T1 -o ./log.csv", "overwrite"),
        ("fit log.csv --inputs Q1 --outputs T1 -o a --report a", "overwrite"),
        ("compare log.csv --outputs T1 --csv log.csv", "overwrite"),
        ("predict m.npz log.csv -o log.csv", "overwrite"),
        ("fit log.csv --outputs T1 -o no/such/directory.npz", "existing directory"),
        ("fit log.csv", "--outputs"),
        ("fit nothing.csv --outputs T1", "no file"),
        ("fit log.csv --outputs T9", "no column 'T9'"),
        ("fit log.csv --inputs T1 --outputs T1", "twice"),
        ("fit log.csv --outputs T1 --order 100000", "limit"),
        ("fit log.csv --outputs T1 --hidden 3", "hidden"),
        ("fit log.csv --outputs T1 -e kalman", "true system"),
        ("predict log.csv log.csv", "not an .npz"),
        ("compare random -e ho-kalmann", "Did you mean 'ho-kalman'"),
        ("compare random --set colour=red", "colour"),
        ("compare random --seeds 0", "seeds"),
        ("control rea", "impossible to stabilise"),
        ("collect ac3 -o a.csv", "--feedback"),
        ("reproduce widht", "width"),
    ],
)
def test_bad_input_exits_with_its_cause_and_loses_nothing(run, tmp_path, line, cause):
    before = (tmp_path / "log.csv").read_bytes()
    with pytest.raises(SystemExit, match=cause):
        run(line)
    assert (tmp_path / "log.csv").read_bytes() == before


def test_commands_say_what_they_read(run, capsys, caplog):
    run("fit log.csv --inputs Q1 --outputs T1 --resample --dt 1")
    assert "log.csv: 300 rows, sample time 1 s (from resampling to dt); missing: Q1 0%, T1 0%" in caplog.text


def test_validate_smooth_and_export(run):
    run("fit log.csv --inputs Q1 --outputs T1 -o model.npz")
    assert "not refitted" in run("validate model.npz log.csv --horizons 1,5")
    log = pd.read_csv("log.csv")
    log.assign(T1=log["T1"].mask(log.index == 50)).to_csv("gap.csv", index=False)
    smoothed = pd.read_csv(io.StringIO(run("predict model.npz gap.csv --smooth")))
    assert smoothed["T1_smoothed"].to_numpy() == pytest.approx(log["T1"], abs=0.05)
    assert np.flatnonzero(smoothed["T1_std"]).tolist() == [50]
    assert "Wrote filter.c" in run("export model.npz -o filter.c")


def test_predict_serves_as_a_soft_sensor(run):
    run("fit log.csv --inputs Q1 --outputs T1 -o model.npz")
    log = pd.read_csv("log.csv")
    log.drop(columns="T1").to_csv("inputs.csv", index=False)
    predicted = pd.read_csv(io.StringIO(run("predict model.npz inputs.csv")))["T1_predicted"]
    assert predicted[20:].to_numpy() == pytest.approx(log["T1"][20:], abs=0.06)


def test_episodes_of_a_module_id_go_to_numbered_files(run):
    run("collect gymnasium.envs:Pendulum-v1 --episodes 2 -o run.csv")
    assert [len(each) for each in lg.read(["run-0.csv", "run-1.csv"])] == [200, 200]
    with pytest.raises(SystemExit, match="--dt: these apply to a log"):
        run("compare random --dt 2")


def test_the_report_leads_with_the_verdict_the_plant_and_the_candidates(run, tmp_path):
    run("fit log.csv --inputs Q1 --outputs T1 --report report.html")
    headings = re.findall(r"<h2>(.*?)</h2>", (tmp_path / "report.html").read_text("utf-8"))
    assert headings[:4] == ["Verdict on learned-kalman", "Plant, with 95% intervals", "Candidates", "Scores"]
    assert sum("frequency response" in heading for heading in headings) == 1


def test_a_model_that_loses_to_the_last_sample_in_the_table_is_not_trusted(run, tmp_path):
    """The input moves only in the first two thirds, so the noise model of those rows is wrong for the slow tail."""
    rng = np.random.default_rng(0)
    u = np.append(rng.standard_normal(2000), np.zeros(1000))
    y = np.roll(u, 1) + np.append(0.3 * rng.standard_normal(2000), np.cumsum(0.01 * rng.standard_normal(1000)))
    pd.DataFrame({"u1": u, "y1": y}).to_csv(tmp_path / "tail.csv", index=False)
    assert "Trust: NONE" in run("fit tail.csv --method state-space")


def test_predict_reports_a_fault(run):
    run("fit log.csv --inputs Q1 --outputs T1 -o model.npz")
    log = pd.read_csv("log.csv")
    log.assign(T1=log["T1"] + 0.1 * (log.index >= 400)).to_csv("faulty.csv", index=False)
    assert not pd.read_csv(io.StringIO(run("predict model.npz log.csv --monitor")))["alarm"].any()
    run("predict model.npz faulty.csv --monitor -o alarms.csv")
    assert 400 < pd.read_csv("alarms.csv")["alarm"].idxmax() < 420


def test_compare_online_passes_its_options_on(run, tmp_path):
    options = (
        "--initial-steps 300 --gain-change 0.5 --output-weight 2 --input-weight 3 --scale 2 --jobs 1 --cache cache"
    )
    printed = json.loads(run(f"compare-online --steps 900 --seeds 1 -e adaptive-kalman {options} --json"))
    expected = lg.compare_online(
        "random",
        "adaptive-kalman",
        900,
        1,
        initial_steps=300,
        gain_change=0.5,
        output_weight=2.0,
        input_weight=3.0,
        scale=2.0,
    ).table["control_regret"]
    assert printed["table"][0]["control_regret"] == pytest.approx(expected.iloc[0]) and any(
        (tmp_path / "cache").iterdir()
    )


def test_env_commands_pass_their_options_on(run, tmp_path):
    run("collect random --steps 50 --excitation prbs --scale 2 -o run.npz")
    assert np.abs(lg.load("run.npz").u) == pytest.approx(2**0.5)
    shared = "random --steps 500 --seeds 1 -e ho-kalman --jobs 1 --cache cache --json"
    printed = json.loads(run(f"compare {shared} --excitation chirp"))["table"][0]["excess_error"]
    assert printed == pytest.approx(
        lg.compare("random", "ho-kalman", 500, 1, excitation="chirp").table["excess_error"].iloc[0]
    )
    printed = json.loads(run(f"control {shared} --output-weight 2 --input-weight 3 --scale 2"))["table"][0]["cost"]
    assert printed == pytest.approx(
        lg.compare_control(
            "random", "ho-kalman", 500, 1, run_steps=None, output_weight=2.0, input_weight=3.0, scale=2.0
        )
        .table["cost"]
        .iloc[0]
    )
    run("reproduce truncation --solver adam --jobs 1 --cache cache")
    with pytest.raises(SystemExit, match="Unknown solver"):
        run("reproduce truncation --solver newton")
    assert len(list((tmp_path / "cache").iterdir())) >= 2


@pytest.mark.parametrize("command", ["fit", "compare", "predict model.npz", "validate model.npz"])
def test_log_commands_pass_their_reading_options_on(command, run):
    run("fit log.csv --inputs Q1 --outputs T1 -o model.npz")
    log = pd.read_csv("log.csv")[["Q1", "T1"]]
    log.assign(Time=log.index**2, Clock=log.index / 2).to_csv("clocks.csv", index=False)
    (log + 100).to_csv("marks.csv", index=False, sep="\t", float_format="%.3f", decimal=",")
    for name, option, cause in (
        ("clocks", "--time Clock --time-unit s", "irregular"),
        ("clocks", "--no-time", "irregular"),
        ("marks", "--decimal ,", "decimal"),
    ):
        with pytest.raises(SystemExit, match=cause):
            run(f"{command} {name}.csv --inputs Q1 --outputs T1")
        assert run(f"{command} {name}.csv --inputs Q1 --outputs T1 {option}")


def test_holdout_and_precision(run, tmp_path):
    for command in ("fit -o model.npz", "compare"):
        assert "first 300 samples" in run(f"{command} log.csv --inputs Q1 --outputs T1 --holdout 0.5")
    run("export model.npz -o filter.c --precision float")
    assert "double" not in (tmp_path / "filter.c").read_text()


@pytest.mark.parametrize("method", ["state-space", "box-jenkins", "arx"])
def test_fit_takes_a_method(run, method):
    assert method in run(f"fit log.csv --inputs Q1 --outputs T1 -o model.npz --method {method}")
    assert lg.load("model.npz").candidates_["method"].tolist() == [method]


@pytest.mark.parametrize(
    ("options", "delays", "gain_signs"),
    [
        ("--delays 0,2.5;?,None --gain-signs +,0;-1,?", [[0, 2.5], [None, None]], [[1, 0], [-1, None]]),
        ("--delays 0,? --gain-signs ?,0", [0, None], [None, 0]),
    ],
)
def test_fit_takes_a_table_or_one_row_of_delays_and_gain_signs(run, options, delays, gain_signs):
    log = pd.read_csv("log.csv")
    other_input, other_output = simulate_first_order(600, seed=1)
    log.assign(Q2=other_input, T2=other_output - log["T1"]).to_csv("pairs.csv", index=False)
    run(f"fit pairs.csv --inputs Q1,Q2 --outputs T1,T2 -o model.npz {options}")
    estimator = lg.load("model.npz")
    assert (estimator.delays, estimator.gain_signs) == (delays, gain_signs)
    gains = estimator.compute_dc_gain().mean
    assert gains[0].tolist() == [pytest.approx(2, abs=0.01), 0]


def test_compare_passes_the_method_and_the_pair_options_on(run):
    command = "compare log.csv --inputs Q1 --outputs T1 -e learned-kalman --json"
    sizes = [
        json.loads(run(f"{command} --order 1 {options}"))["table"][0]["state_size"]
        for options in ("--method arx --gain-signs +", "--method arx --delays 4")
    ]
    assert sizes == [1, 5]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--method arks", "method.*arx"),
        ("--delays long", "--delays takes a number.*'long'"),
        ("--delays +", "--delays takes a number"),
        ("--delays 1;", "--delays takes a number"),
        ("--delays -1", "delays must be from 0"),
        ("--delays 1,2", r"delays has shape \(2,\)"),
        ("--delays 1,2;3", "delays must have a row"),
        ("--gain-signs up", "--gain-signs takes .*'up'"),
        ("--gain-signs 2", "gain_signs must be 1, -1, 0"),
        ("--gain-signs +;-", r"gain_signs has shape \(2, 1\)"),
    ],
)
def test_a_bad_method_or_pair_option_exits_with_its_cause(run, option, cause):
    with pytest.raises(SystemExit, match=cause):
        run(f"fit log.csv --inputs Q1 --outputs T1 {option}")


def test_compare_reports_a_bad_pair_option(run):
    command = "compare log.csv --inputs Q1 --outputs T1"
    assert "learned-kalman: delays has shape (2,)" in run(f"{command} --delays 1,2")
    with pytest.raises(SystemExit, match="--gain-signs takes"):
        run(f"{command} --gain-signs up")


def test_the_version_is_that_of_the_package(run):
    assert run("--version").split() == ["latentgym", importlib.metadata.version("latentgym")]
