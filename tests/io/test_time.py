import warnings

import numpy as np
import pandas as pd
import pytest

import latentgym as lg

COUNT = 150
SIGNALS = pd.DataFrame({"valve": np.arange(COUNT) // 7 % 3, "level": np.sin(np.arange(COUNT)).round(4)})


@pytest.fixture
def read(tmp_path):
    def read_with_times(name, times, rows=slice(None), **options):
        frame = pd.concat([pd.Series(times, name=name), SIGNALS], axis=1).iloc[rows]
        frame.to_csv(tmp_path / "log.csv", index=False)
        return lg.read(tmp_path / "log.csv", "valve", "level", **options)

    return read_with_times


def make_stamps(start, step, style):
    return pd.date_range(start, periods=COUNT, freq=step).strftime(style)


def assert_signals(run, dt):
    np.testing.assert_array_equal(np.hstack([run.u, run.y]), SIGNALS)
    assert run.dt == pytest.approx(dt, rel=1e-12)


ROWS = np.arange(COUNT)
SETTLED = {
    "30 Hz to 0.01 s": ("t", (ROWS / 30).round(2), 1 / 30),
    "75 Hz to 0.01 s": ("t", (ROWS / 75).round(2), 1 / 75),
    "4 Hz to whole seconds": ("Time", ROWS // 4, 0.25),
    "hours": ("Time [Hrs]", ROWS / 4, 900),
    "unit after a slash": ("time/ms", ROWS * 5, 0.005),
    "unit in the name": ("Elapsed_Minutes", ROWS * 3, 180),
    "unit after a word": ("Time in ms", ROWS * 2, 0.002),
    "unit in another language": ("tempo_ms", ROWS * 2, 0.002),
    "unit first": ("ms since start", ROWS * 2, 0.002),
    "unit in camel case": ("simTimeUs", ROWS * 250, 0.00025),
    "unit in odd case": ("Time (mS)", ROWS * 2, 0.002),
    "unit alone": ("Hour", ROWS / 4, 900),
    "unit in the cells": ("Time", [f"{row / 2} sec" for row in ROWS], 0.5),
    "unit that changes": ("Time", [f"{row * 20} ms" if row < 50 else f"{row / 50} s" for row in ROWS], 0.02),
    "zone name": ("When", make_stamps("2025-01-01", "1min", "%Y-%m-%d %H:%M:%S CET"), 60),
    "epoch seconds": ("time", 1.8e9 + ROWS / 10, 0.1),
    "epoch nanoseconds": ("timestamp_ns", 1_800_000_000_000_000_001 + ROWS * 1000, 1e-6),
    "minutes and seconds": ("Time [mm:ss]", make_stamps("2025-01-01 00:58", "3s", "%M:%S"), 3),
    "hours and minutes": ("Time (hh:mm)", make_stamps("2025-01-01 22:58", "2min", "%H:%M"), 120),
    "compact": ("Date", make_stamps("2025-12-31 20:00", "5min", "%Y%m%d%H%M%S"), 300),
    "year first": ("When", make_stamps("2025-01-02", "2h", "%y/%m/%d %H:%M"), 7200),
    "year last": ("When", make_stamps("2025-01-02", "2h", "%d.%m.%y %H:%M"), 7200),
    "month name": ("When", make_stamps("2025-01-30", "1h", "%b %d, %Y %I:%M:%S %p"), 3600),
    "bare midnight": ("When", make_stamps("2025-03-01", "1h", "%m/%d/%Y %H:%M").str.removesuffix(" 00:00"), 3600),
    "bare ISO midnight": ("When", make_stamps("2025-03-01", "1h", "%Y-%m-%d %H:%M").str.removesuffix(" 00:00"), 3600),
    "past midnight": ("Time", make_stamps("2025-01-01 23:55", "10s", "%H:%M:%S"), 10),
    "offset changes": ("When", pd.date_range("2025-10-26 01:00", periods=COUNT, freq="min", tz="CET"), 60),
}


@pytest.mark.parametrize("kind", SETTLED)
def test_time_that_the_file_settles(read, kind):
    name, times, dt = SETTLED[kind]
    assert_signals(read(name, times), dt)
    assert_signals(read(name, times, slice(None, None, -1)), dt)


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("Time (cycles)", ROWS * 4),
        ("Time (10 ms)", ROWS * 4),
        ("tempo", ROWS * 4),
        ("timestamp", 700_000_000 + ROWS * 4000),
        ("%time", ROWS * 10_000_000),
        ("time", 1_800_000_000_000 + ROWS * 100),
        ("Time (ms)", [f"{row} s" for row in ROWS]),
        ("Time", 45000 + ROWS / 1440),
        ("Date", 45000 + ROWS),
        ("Time", make_stamps("2025-01-01", "5s", "%M:%S")),
    ],
)
def test_an_unsettled_unit_needs_dt(read, name, times):
    with pytest.raises(ValueError, match="--dt"):
        read(name, times)
    assert_signals(read(name, times, dt=5), 5)


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (pd.date_range("2025-10-26 01:00", periods=COUNT, freq="min", tz="CET").tz_localize(None), "daylight saving"),
        (make_stamps("2025-01-01 10:00", "2s", "%H%M%S").astype(int), "hhmmss"),
        (np.random.default_rng(0).exponential(size=COUNT).cumsum(), "--resample"),
    ],
)
def test_refusals_name_their_cause(read, times, cause):
    with pytest.raises(ValueError, match=cause):
        read("Time", times)


def test_a_few_late_or_repeated_rows_are_placed_or_dropped(read):
    times = ROWS + np.where(ROWS == 50, 0.42, 0)
    with pytest.warns(UserWarning, match="2 rows are late or repeated. 1 of them"):
        assert_signals(read("Time", times, np.insert(ROWS, 20, 20)), 1)


@pytest.mark.parametrize("seed", range(150))
def test_the_true_grid_is_recovered_or_refused(seed):
    rng = np.random.default_rng(seed)
    dt, count = 1 / rng.choice([0.1, 0.5, 1, 3, 7, 12, 25, 30, 50, 60, 64, 80, 128, 360]), rng.integers(300, 3000)
    decimals, jitter = int(np.ceil(-np.log10(dt))) + rng.integers(3), rng.choice([0, 0.02, 0.1])
    samples = np.flatnonzero(rng.random(count) >= rng.choice([0, 0.01, 0.1]))
    times = (100 + dt * (samples + rng.uniform(-jitter, jitter, len(samples)))).round(decimals)
    try:
        with warnings.catch_warnings(action="error"):
            run = lg.read(pd.DataFrame({"time": times, "y": samples}))
    except ValueError, UserWarning:
        assert 10.0**-decimals > 0.3 * dt, "Only coarsely rounded times may be refused."
        return
    np.testing.assert_array_equal(np.flatnonzero(~np.isnan(run.y)), samples - samples[0])
    assert run.dt == pytest.approx(dt, rel=1e-9)


def test_an_index_keeps_its_sample_time_and_gaps():
    frame = SIGNALS.set_axis(pd.RangeIndex(0, 3 * COUNT, 3, name="Time"))
    assert_signals(lg.read(frame, "valve", "level"), 3)
    for source, dt in ((frame, 3), (SIGNALS, None)):
        run = lg.read(source.drop(source.index[[4, 90]]), "valve", "level")
        assert (np.flatnonzero(np.isnan(run.y)).tolist(), run.dt) == ([4, 90], dt)


def test_the_timer_of_another_column_is_not_the_clock():
    frame = pd.DataFrame({"Time(s)": ROWS, "Cycle": 1, "Step": ROWS // 20, "StepTime(s)": ROWS % 20}).join(SIGNALS)
    assert_signals(lg.read(frame, "valve", "level"), 1)


def test_an_hour_that_local_time_skips_in_spring_gets_a_warning(recwarn):
    stamps = pd.date_range("2026-03-29", periods=40, freq="10min", tz="Europe/Berlin")
    frame = pd.DataFrame({"u": np.arange(40.0), "y": np.arange(40.0)})
    assert len(lg.read(frame.assign(time=stamps))) == 40 and not recwarn
    assert len(lg.read(frame.assign(time=stamps.tz_localize(None) + pd.Timedelta("9h")))) == 46 and not recwarn
    with pytest.warns(UserWarning, match="Daylight saving time may have begun"):
        assert len(lg.read(frame.assign(time=stamps.tz_localize(None)))) == 46
