import numpy as np
import pandas as pd
import pytest
import scipy.signal

import latentgym as lg

NAN = np.nan


def resample(frame, dt=1.0):
    return lg.read(frame, "valve", "level", dt=dt, resample=True)


def test_inputs_are_held_and_outputs_never_invented():
    frame = pd.DataFrame({"t": [0, 0.9, 2.1, 2.9, 6], "valve": [1, NAN, 3, NAN, NAN], "level": [10, 11, 12, 13, 14]})
    run = resample(frame)
    np.testing.assert_array_equal(run.u[:, 0], [1, 1, 1, 3, 3, 3, 3])
    np.testing.assert_array_equal(run.y[:, 0], [10, 11, NAN, 13, NAN, NAN, 14])


def test_downsampling_averages_inputs_over_the_interval_that_they_act_on():
    u = np.random.default_rng(0).normal(size=4000)
    y = scipy.signal.lfilter([0, 0.01], [1, -0.99], u)
    run = resample(pd.DataFrame({"t": np.arange(4000) / 10, "valve": u, "level": y}))
    np.testing.assert_allclose(run.u[:, 0], u.reshape(-1, 10).mean(axis=1), atol=1e-4)
    np.testing.assert_allclose(run.y[1:, 0], y[1:-9].reshape(-1, 10).mean(axis=1), atol=1e-9)
    assert lg.LearnedKalman().fit(run).model_.to_control().dcgain() == pytest.approx(1, abs=0.03)


def test_later_samples_do_not_change_earlier_rows():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {"t": np.r_[0, rng.exponential(size=300).cumsum()]}
        | {name: rng.normal(size=301) for name in ("valve", "level")}
    )
    changed = frame.copy()
    changed.loc[frame["t"] > 100, ["valve", "level"]] += 5
    for dt in (0.5, 4):
        first, second, row = resample(frame, dt), resample(changed, dt), int(100 / dt)
        np.testing.assert_array_equal(first.y[: row + 1], second.y[: row + 1])
        np.testing.assert_allclose(first.u[:row], second.u[:row], atol=1e-4)


def test_a_bad_status_or_an_outage_ends_the_hold():
    frame = pd.DataFrame({"t": np.arange(60), "valve": np.arange(60).astype(object), "level": 1.0})
    frame.loc[5, "valve"], frame.loc[30:39, "valve"] = "Bad", None
    with pytest.warns(UserWarning, match="'Bad'"):
        assert np.flatnonzero(np.isnan(resample(frame).u)).tolist() == [5, *range(30, 40)]


VALVE = pd.DataFrame({"time": pd.date_range("2025-05-01", periods=30, freq="2s"), "value": np.arange(30.0)})
LEVEL = pd.DataFrame({"time": pd.date_range("2025-05-01 00:00:10", periods=10, freq="4s"), "value": np.arange(10.0)})
LAYOUTS = {
    "long": pd.concat([VALVE.assign(tag="valve"), LEVEL.assign(tag="level")]),
    "long by time": pd.concat([VALVE.assign(tag="valve"), LEVEL.assign(tag="level")]).sort_values("time"),
    "time first": pd.concat([VALVE, LEVEL], axis=1).set_axis(["Time", "valve", "Time", "level"], axis=1),
    "time last": pd.concat([VALVE, LEVEL], axis=1)
    .iloc[:, ::-1]
    .set_axis(["level", "level_time", "valve", "valve_time"], axis=1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_channels_with_their_own_times_are_aligned(tmp_path, layout):
    LAYOUTS[layout].to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(ValueError, match="--resample"):
        lg.read(tmp_path / "log.csv", "valve", "level")
    run = resample(tmp_path / "log.csv", 2)
    np.testing.assert_array_equal(run.u[:, 0], np.arange(5, 24))
    np.testing.assert_array_equal(run.y[::2, 0], np.arange(10))
    assert np.isnan(run.y[1::2]).all()


def test_interleaved_tags_are_not_one_channel():
    with pytest.raises(ValueError, match="mixes the tags"):
        lg.read(LAYOUTS["long by time"].reset_index(drop=True), outputs="value")


def test_a_tiny_dt_is_refused():
    with pytest.raises(ValueError, match="raise dt"):
        resample(LAYOUTS["long"], 1e-7)
