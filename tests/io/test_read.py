import numpy as np
import pandas as pd
import pytest
import scipy.io

import latentgym as lg
from latentgym.io.writing import write_csv, write_trajectory

FRAME = pd.DataFrame({"Time": np.arange(8) * 0.5, "Q1": np.arange(8) * 1.25 - 3, "T1": 1000.5 + np.arange(8) ** 2})
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8", **options):
        path = tmp_path / "log.csv"
        path.write_bytes(text.encode(encoding))
        return lg.read(path, **{"inputs": ["Q1"], "outputs": ["T1"]} | options)

    return read_text


def assert_clean(run, dt=0.5):
    np.testing.assert_array_equal(np.hstack([run.u, run.y]), FRAME[["Q1", "T1"]])
    assert run.dt == dt


SAVED_AS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": FRAME.to_string(index=False),
    "padded with tabs": CLEAN.replace(",", "\t").replace("\t1", "\t\t1", 3),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": "\n".join('"' + line.replace(";", '","') + '"' for line in EUROPEAN.split()),
    "thousands": EUROPEAN.replace(";10", ";1.0"),
    "windows lines": CLEAN.replace("\n", "\r\n"),
    "mac lines": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "case and spaces": " time , q 1,t1 \n" + BODY.replace(",", ", "),
    "empty rows": "\n" + CLEAN.replace("\n1.0", "\n\n,,\n1.0") + "\n\n",
    "title": 'Rig 3, "run 7\nRate,2,0\n\n' + CLEAN,
    "padded title": "Step test,,\n" + CLEAN,
    "units row": f"{HEADER}\ns,%,°C\n{BODY}",
    "units in names": "Time (s),Q1 [%],T1 (°C)\n" + BODY,
    "aligned units in names": "Time (s) Q1 [%] T1 (°C)\n" + BODY.replace(",", " "),
    "commented header": "# " + CLEAN.replace(",", " "),
    "trailing delimiter": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "index column": FRAME.to_csv(),
    "text column": FRAME.assign(note="ok, fine").to_csv(index=False),
    "unicode minus": CLEAN.replace("-", "\u2212"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(read, form):
    assert_clean(read(SAVED_AS[form]))


@pytest.mark.parametrize("form", ["title", "padded title", "units row", "empty rows", "decimal commas", "bom"])
def test_columns_by_position_find_the_same_header(read, form):
    run = read(SAVED_AS[form], inputs=[1], outputs=[2])
    assert_clean(run)
    assert run.output_names == ("T1",)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_encodings(read, encoding):
    run = read(SAVED_AS["units in names"], encoding, outputs=[2])
    assert_clean(run)
    assert run.output_names == ("T1 (°C)",)


@pytest.mark.parametrize(
    "text",
    [
        BODY,
        "\ufeff" + BODY,
        "A title\n" + BODY,
        "Rig:\t3\nnote\n" + BODY.replace(",", "\t"),
        "0,1,2\n" + BODY,
        BODY.replace(",", "  "),
    ],
)
def test_no_header(read, text):
    assert_clean(read(text, inputs=[1], outputs=[2], time_unit="s"))
    with pytest.warns(UserWarning, match="has no name.*--time-unit"):
        assert_clean(read(text, inputs=[1], outputs=[2]), dt=None)


def test_other_containers(tmp_path):
    arrays = {name: FRAME[name].to_numpy() for name in FRAME}
    np.savez(tmp_path / "a.npz", **arrays)
    scipy.io.savemat(tmp_path / "a.mat", arrays)
    FRAME.to_parquet(tmp_path / "a.parquet")
    FRAME.to_excel(tmp_path / "a.xlsx", index=False, startrow=2)
    runs = lg.read([FRAME, FRAME.set_index("Time"), *tmp_path.iterdir()], "Q1", "T1")
    assert len(runs) == 6
    for run in runs:
        assert_clean(run)


def test_an_array_name_selects_all_its_columns(tmp_path):
    scipy.io.savemat(
        tmp_path / "a.mat", {"u": FRAME[["Q1"]].to_numpy(), "y": FRAME[["T1", "Q1"]].to_numpy(), "Ts": 0.1}
    )
    run = lg.read(tmp_path / "a.mat", "u", "y")
    assert (run.output_names, run.dt) == (("y1", "y2"), 0.1)


def test_empty_cells_and_dropped_rows_are_gaps(read):
    run = read(CLEAN.replace("1001.5", "").replace("1.5,0.75,1009.5\n", ""))
    assert np.flatnonzero(np.isnan(run.y)).tolist() == [1, 3]
    assert np.flatnonzero(np.isnan(run.u)).tolist() == [3]
    assert (len(run), run.dt) == (8, 0.5)


def test_a_row_of_nan_is_a_gap_not_an_empty_row(read):
    with pytest.warns(UserWarning, match="empty rows, as after row 3, were skipped"):
        assert len(read("Q1,T1\n1,2\nNaN,NaN\n\n3,4\n")) == 3


@pytest.mark.parametrize(
    "style",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%SZ",
        "%d.%m.%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%Y/%m/%d,%H:%M:%S",
    ],
)
def test_timestamps_across_midnight(read, style):
    stamps = pd.date_range("2024-02-01 23:59", periods=8, freq="15s").strftime(style)
    rows = "".join(f"{stamp},{line.split(',', 1)[1]}\n" for stamp, line in zip(stamps, BODY.split(), strict=True))
    assert_clean(read(("Date," if "," in style else "") + f"When,Q1,T1\n{rows}"), dt=15.0)


def test_time_units_and_jitter(read):
    jittered = FRAME.assign(Time=FRAME["Time"] * 1000 + [0, 20, -15, 10, 0, 25, -5, 0])
    assert_clean(read(jittered.rename(columns={"Time": "time (ms)"}).to_csv(index=False)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("1004.5", "1O04.5"), r"row 4, column 'T1': '1O04.5' is not a number"),
        (CLEAN.replace("1004.5", "1004.5 degC"), "not a number"),
        (CLEAN.replace("1000.5", "l000.5"), r"row 2, column 'T1'"),
        (CLEAN.replace("1004.5", "inf"), "infinite"),
        (CLEAN.replace("\n1.0,", "\n0.2,"), "row 4.*backwards"),
        (CLEAN.replace("\n1.0,", "\n0.5,"), "repeats"),
        (CLEAN.replace("\n1.0,", "\n1.25,"), "irregular"),
        (CLEAN.replace("\n3.5,", "\n1e9,"), "pause"),
        (CLEAN.replace("1004.5", "1004,5"), "row 4.*more than 3 cells"),
        (CLEAN.replace(",", " ").replace(" 1004.5", ""), "row 4.*which is missing"),
        (CLEAN.replace("T1", "T2"), "no column 'T1'.*'T2'"),
        (CLEAN.replace("Time", "t1").replace("T1", "T 1"), "several columns"),
        ("Q1\tT1\n1,250\t2,500\n3,750\t1,000\n", "decimal"),
        ("Date,Q1,T1\n01/02/2024,1,2\n02/02/2024,1,2\n03/02/2024,1,2\n", "day or the month"),
        (CLEAN.replace("Time,", ""), "2 names stand above 3 columns"),
        (CLEAN.replace("\n0.0,", "\n#DIV/0!,"), "row 2.*not a number"),
        (HEADER, "no rows"),
        ("", "empty"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


def test_a_changing_rate_is_irregular():
    frame = pd.DataFrame({"time": np.cumsum([1.0] * 200 + [1.2] * 200), "y": 1.0})
    with pytest.raises(ValueError, match="rate changes"):
        lg.read(frame)
    assert lg.read(frame, time=False).dt is None


@pytest.mark.parametrize("name", ["run.csv", "run.npz"])
def test_written_runs_read_back_exactly(tmp_path, name):
    run = lg.collect("umv", 500)
    run.y[7], run.u[7] = np.nan, np.nan
    write_trajectory(run, tmp_path / name)
    back = lg.read(tmp_path / name)
    np.testing.assert_array_equal(np.hstack([back.u, back.y]), np.hstack([run.u, run.y]))
    assert (back.dt, back.output_names) == (run.dt, run.output_names)


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    write_csv(pd.DataFrame({"=1+1": [-1.5], "name": ["@cmd"]}), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().split() == ["'=1+1,name", "-1.5,'@cmd"]


def test_status_text_is_missing_with_one_message(read):
    text = CLEAN.replace("1000.5", "Bad").replace("1004.5", "Bad").replace("0.75", "Comm Fail")
    with pytest.warns(UserWarning, match=r"'Bad' \(2\), 'Comm Fail' \(1\)") as caught:
        run = read(text)
    assert len(caught) == 1
    assert np.flatnonzero(np.isnan(run.y)).tolist() == [0, 2]


def test_switch_states_are_numbers(read):
    assert read("Q1,T1\nON,1\noff,2\nTrue,3\n").u[:, 0].tolist() == [1, 0, 1]


def test_a_name_wins_over_a_position(read):
    assert_clean(read("x,2,1\ns,V,V\n" + BODY, inputs="2", outputs="1"))


def test_rows_may_omit_a_last_column_of_remarks(read):
    assert_clean(read((HEADER + ",Comment\n" + BODY.replace("1004.5", "1004.5,valve opened")).replace(",", "\t")))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_text(tmp_path, suffix):
    FRAME.to_csv(tmp_path / f"a.csv.{suffix}", index=False)
    assert_clean(lg.read(tmp_path / f"a.csv.{suffix}", "Q1", "T1"))


def test_structs_go_by_dotted_names(tmp_path):
    first = {name: FRAME[name].to_numpy() for name in FRAME}
    second = {"Q1": np.zeros(20), "T1": np.ones(20), "freq": np.arange(20) / 3, "Ts": 7.0}
    scipy.io.savemat(tmp_path / "a.mat", {"rig": {"first": first, "second": second}})
    assert_clean(lg.read(tmp_path / "a.mat", "rig.first.Q1", "first.T1"))
    assert lg.read(tmp_path / "a.mat", "second.Q1", "second.T1").dt == 7
    with pytest.raises(ValueError, match=r"ambiguous.*rig\.first\.Q1"):
        lg.read(tmp_path / "a.mat", "Q1", "T1")


def test_a_sheet_is_found_by_its_columns_or_named(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as writer:
        pd.DataFrame({"limit": range(9)}).to_excel(writer, sheet_name="settings")
        FRAME.to_excel(writer, sheet_name="run", index=False)
    assert_clean(lg.read(tmp_path / "a.xlsx", "Q1", "T1"))
    assert_clean(lg.read(tmp_path / "a.xlsx", 1, 2, sheet="run"))
    with pytest.raises(ValueError, match="--sheet"):
        lg.read(tmp_path / "a.xlsx", 1, 2)
    with pytest.raises(ValueError, match="sheet .* does not apply"):
        lg.read(FRAME, "Q1", "T1", sheet="run")
