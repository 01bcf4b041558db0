"""Whatever the reader infers can be stated, and what it cannot infer is refused with the option that settles it."""

import tracemalloc

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io

import latentgym as lg

COUNT = 60
ROWS = np.arange(COUNT)
SIGNALS = pd.DataFrame({"u": ROWS // 7 % 3 - 1.5, "y": np.sin(ROWS).round(4)})
BODY = SIGNALS.set_axis(2 * ROWS).to_csv(header=False, lineterminator="\n")


@pytest.fixture
def read(tmp_path):
    def read_content(content, file_encoding="utf-8", **options):
        text = content if isinstance(content, str) else content.to_csv(index=False)
        (tmp_path / "log.csv").write_text(text, file_encoding)
        return lg.read(tmp_path / "log.csv", **options)

    return read_content


def assert_signals(run, dt):
    np.testing.assert_array_equal(np.hstack([run.u, run.y]), SIGNALS)
    assert run.dt == (dt and pytest.approx(dt, rel=1e-9))


@pytest.mark.parametrize("name", ["timestamp", "tempo", "Time (ticks)"])
def test_time_unit_settles_an_unknown_unit(read, name):
    with pytest.raises(ValueError, match="--time-unit"):
        read(f"{name},u,y\n{BODY}")
    assert_signals(read(f"{name},u,y\n{BODY}", time_unit="us"), 2e-6)


@pytest.mark.parametrize(
    ("time_format", "step"),
    [
        ("%d.%m.%Y %H:%M:%S:%f", "250ms"),
        ("%m/%d %H:%M:%S", "10min"),
        ("%Y-%m-%d_%H-%M-%S", "1s"),
        ("%a %b %d %H:%M:%S %Y", "1min"),
        ("%H%M%S", "7s"),
        ("%M:%S", "2s"),
    ],
)
def test_time_format_settles_timestamps_and_shows_their_gaps(read, time_format, step):
    stamps = pd.date_range("2025-12-31 23:58", periods=COUNT, freq=step).strftime(time_format)
    frame = SIGNALS.assign(Time=stamps)
    with pytest.raises(ValueError, match="--time-format"):
        read(frame)
    assert_signals(read(frame, time_format=time_format), pd.Timedelta(step).total_seconds())
    run = read(frame.drop(range(30, 40)), time_format=time_format)
    assert np.flatnonzero(np.isnan(run.y)).tolist() == list(range(30, 40))


def test_a_day_may_end_at_hour_24(read):
    run = read("Date/Time,y\n 01/01  23:00,1\n 01/01  24:00,2\n 01/02  01:00,3\n", time_format="%m/%d %H:%M")
    assert (len(run), run.dt) == (3, 3600)


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("zone", "start", "step"),
    [
        ("Europe/Berlin", "2026-03-28 22:00", "10min"),
        ("Europe/Berlin", "2026-10-24 22:00", "10min"),
        ("Europe/Berlin", "2026-10-24 12:00", "1h"),
        ("America/New_York", "2026-11-01 05:30", "1min"),  # all within the repeated hour
        ("Australia/Sydney", "2026-04-04 12:00", "15min"),
    ],
)
def test_timezone_settles_daylight_saving(read, zone, start, step, is_reversed, resample):
    stamps = pd.date_range(start, periods=COUNT, freq=step, tz="UTC").tz_convert(zone).tz_localize(None)
    frame = SIGNALS.assign(Time=stamps).iloc[:: -1 if is_reversed else 1]
    assert_signals(read(frame, timezone=zone, resample=resample), pd.Timedelta(step).total_seconds())
    expect = pytest.warns if "-03-" in start else pytest.raises
    with expect((UserWarning if "-03-" in start else ValueError), match="--timezone"):
        read(frame, resample=resample)


@pytest.mark.parametrize(
    "preamble",
    [
        "Time (ms),u,y\nNumber of values:,60,60\n",
        "Name,u,y\nSampleTime[ms],2,2\nPort,851,851\n\n",
        "Rate,500,500\nTime,u,y\nms,%,K\n",
    ],
)
def test_metadata_rows_are_not_samples(read, preamble):
    assert_signals(read(preamble + BODY), 0.002)


def test_an_empty_time_column_is_no_time(read):
    rows = SIGNALS.assign(x="")[["x", "u", "y"]].to_csv(header=False, index=False, sep="\t")
    assert_signals(read(f"Delta_X\t0.01\t0.01\nX_Value\tu\ty\tComment\n{rows}"), None)


def test_header_row_delimiter_and_encoding_can_be_stated(read):
    text = "t,u,y\n" * 250 + "時間 (s)^入力^出力\n" + BODY.replace(",", "^")
    options = {"header_row": 251, "delimiter": "^", "encoding": "shift_jis"}
    assert_signals(read(text, "shift_jis", inputs="入力", outputs="出力", **options), 2)
    assert_signals(read("t,a,b\n" + BODY, inputs=1, outputs=2, header_row=0, time_unit="s"), 2)


def test_a_long_file_with_unicode_minus_signs_is_utf_8(read):
    for padding in range(4):  # each moves the end of the inspected bytes within a character
        run = read(" " * padding + "u,y\n" + "\u22121,\u22122\n" * 8000)
        assert (run.u == -1).all() and (run.y == -2).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"time_unit": "fortnight"}, "time_unit must be one of"),
        ({"timezone": "UTC"}, "timezone .* does not apply"),
        ({"time_unit": "s", "time": False}, "time_unit .* does not apply"),
        ({"time_format": "%Y-%m-%d"}, "row 2.*cannot read '0'"),
        ({"encoding": "utf-9"}, "encoding='utf-9' is unknown"),
        ({"delimiter": ",,"}, "one character"),
        ({"header_row": -1}, "header_row"),
        ({"header_row": 500}, "no rows of numbers"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(read, options, cause):
    with pytest.raises(ValueError, match=cause):
        read("t,u,y\n" + BODY, **options)


def test_two_time_columns_must_agree(read):
    frame = SIGNALS.assign(time=2.0 * ROWS, stamp=pd.date_range("2026-01-01", periods=COUNT, freq="2ms"))
    with pytest.raises(ValueError, match=r"disagree.*--time"):
        read(frame)
    assert_signals(read(frame, time="stamp"), 0.002)


def test_a_scalar_sample_time_must_agree_with_the_time_vector(tmp_path):
    arrays = {"time": ROWS / 2, "u": SIGNALS["u"].to_numpy(), "y": SIGNALS["y"].to_numpy(), "dT": 12.0}
    scipy.io.savemat(tmp_path / "a.mat", arrays)
    assert_signals(lg.read(tmp_path / "a.mat"), 0.5)
    scipy.io.savemat(tmp_path / "a.mat", arrays | {"Ts": 3.0})
    with pytest.raises(ValueError, match=r"sample time of 3 s.*--dt"):
        lg.read(tmp_path / "a.mat")
    assert_signals(lg.read(tmp_path / "a.mat", dt=3), 3)


@pytest.mark.parametrize("shape", [(6, 200), (200, 6), (40, 30)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_time_vector_settles_the_axis(tmp_path, shape, is_transposed):
    y = np.random.default_rng(0).standard_normal(shape[::-1] if shape[1] == 200 else shape)
    arrays = {"t": np.arange(len(y)) / 10, "y": y.T if is_transposed else y, "other": np.ones((3, len(y)))}
    scipy.io.savemat(tmp_path / "a.mat", arrays | {"note": "text", "table": np.ones((500, 4))})
    np.testing.assert_array_equal(lg.read(tmp_path / "a.mat", outputs="y").y, y)


def test_cells_without_a_value_are_reported(tmp_path):
    book = openpyxl.Workbook()
    for row in [("t", "u", "y"), *zip(ROWS.tolist(), SIGNALS["u"], SIGNALS["y"], strict=True)]:
        book.active.append(row)
    book.active["C2"], book.active["C9"] = "#DIV/0!", "#N/A"
    book.save(tmp_path / "a.xlsx")
    with pytest.warns(UserWarning, match="'#DIV/0!' .*'#N/A'"):
        assert np.flatnonzero(np.isnan(lg.read(tmp_path / "a.xlsx").y)).tolist() == [0, 7]
    book.active["B5"] = "=B4*2"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match=r"row 5, column 'u'.*formula without a saved value"):
        lg.read(tmp_path / "a.xlsx")


def test_input_past_the_limit_is_refused_before_it_is_copied():
    huge = np.broadcast_to(np.int8(0), (600_000_000, 2))
    frame = pd.DataFrame(huge, columns=["u", "y"], copy=False)
    tracemalloc.start()
    for build in (lambda: lg.Trajectory(y=huge), lambda: lg.Trajectory(huge[:, 0], huge[:, 1]), lambda: lg.read(frame)):
        with pytest.raises(ValueError, match="past the limit"):
            build()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e8


def test_a_remark_in_the_first_rows_loses_none(read):
    events = pd.Series(["warm-up"] * 5).reindex(ROWS)
    assert_signals(read(SIGNALS.assign(event=events, t=ROWS / 2)[["event", "t", "u", "y"]]), 0.5)


def test_a_row_of_minima_is_not_a_unit(read):
    assert_signals(read("Time,u,y\nMin,0,0\nMax,9,9\n" + BODY), 2)


def test_of_two_time_columns_the_finer_one_or_the_one_that_an_option_fits_is_used(read):
    stamps = pd.date_range("2026-01-01", periods=COUNT, freq="min")
    assert_signals(read(SIGNALS.assign(stamp=stamps, runtime_h=(ROWS / 60).round(1))), 60)
    assert_signals(read(SIGNALS.assign(stamp=stamps, elapsed_s=60 * ROWS), timezone="UTC"), 60)
    assert_signals(read(SIGNALS.assign(timestamp=2000 * ROWS, elapsed_s=2 * ROWS), time_unit="ms"), 2)


@pytest.mark.parametrize("date_format", ["%Y%m%d", "%d.%m.%Y"])
def test_a_date_column_shows_an_outage_of_a_day(read, date_format):
    stamps = pd.date_range("2026-01-13", periods=COUNT, freq="h")
    frame = SIGNALS.assign(Date=stamps.strftime(date_format), Weekday=stamps.day_name(), Time=stamps.strftime("%X"))
    assert np.isnan(read(frame.drop(range(10, 35))).y).sum() == 25
