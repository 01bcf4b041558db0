import json
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from plants import LastOutput
from tapped_plants import make_data

import latentgym as lg
from latentgym.control.design import make_design
from latentgym.persistence.schema import SCHEMA

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", ["kalman", "learned-kalman", "two-layer-ar", "ho-kalman", "untrained"])
def test_estimators_round_trip_exactly(name, system, train, tmp_path):
    data = lg.Trajectory(train.u + 5, train.y + 273, dt=0.25, input_names=["Q1", "Q2"], output_names=["°C", "b", "c"])
    estimator = lg.make_estimator(name, system).fit(data)
    estimator.save(tmp_path / "model.npz")
    loaded = lg.load(tmp_path / "model.npz")
    assert (repr(loaded), loaded.summary()) == (repr(estimator), estimator.summary())
    np.testing.assert_equal(vars(replace(loaded.model_)), vars(replace(estimator.model_)))
    np.testing.assert_array_equal(loaded.predict(data), estimator.predict(data))


def test_trajectories_and_plugins_round_trip(train, tmp_path):
    train.save(tmp_path / "run")
    np.testing.assert_equal(vars(lg.load(tmp_path / "run")), vars(train))
    LastOutput().fit(train).save(tmp_path / "plugin.npz")
    assert lg.load(tmp_path / "plugin.npz").outputs_ == 3


@pytest.mark.parametrize("name", ["kalman", "learned-kalman", "two-layer-ar", "ho-kalman", "untrained"])
def test_files_of_format_1_still_open(name):
    run, expected = lg.load(FIXTURES / "v1/trajectory.npz"), np.load(FIXTURES / "v1/predictions.npz")[name]
    estimator = lg.load(FIXTURES / f"v1/{name}.npz")
    assert (run.output_names, run.dt, estimator.model_.dt) == (("T (°C)",), 0.5, 0.5)
    np.testing.assert_allclose(estimator.predict(run), expected, rtol=1e-10)
    assert estimator.summary()
    gaps = np.load(FIXTURES / "v1/predictions_with_gaps.npz")
    np.testing.assert_allclose(estimator.predict(lg.Trajectory(gaps["u"], gaps["y"])), gaps[name], rtol=1e-9)


def test_version_1_diagnostics_are_migrated_whole():
    diagnostics = lg.load(FIXTURES / "v1/learned-kalman.npz").diagnostics_
    assert (diagnostics.sample_count, diagnostics.max_lag, diagnostics.status) == (120, 17, "converged")
    assert diagnostics.residuals.whiteness_p_value == pytest.approx(0.5969, abs=1e-4)


def test_a_class_may_gain_a_saved_attribute(train, tmp_path, monkeypatch):
    LastOutput().fit(train).save(tmp_path / "plugin.npz")
    monkeypatch.setattr(LastOutput, "saved", ("outputs_", "added_"))
    assert lg.load(tmp_path / "plugin.npz").outputs_ == 3


def test_dict_keys_with_dots_keep_their_own_arrays(train, tmp_path):
    plugin = LastOutput().fit(train)
    plugin.outputs_ = {"a.b": np.zeros(2), "a": {"b": np.ones(2)}}
    plugin.save(tmp_path / "plugin.npz")
    np.testing.assert_equal(lg.load(tmp_path / "plugin.npz").outputs_, plugin.outputs_)


def test_the_schema_lists_every_field():
    for kind, names in SCHEMA.values():
        assert set(names.split()) == set(getattr(kind, "_fields", None) or [field.name for field in fields(kind)])


def test_loading_an_adam_fit_needs_no_torch(train, tmp_path):
    lg.TwoLayerAR(3, 2, 2, solver="adam", epochs=1).fit(train).save(tmp_path / "model.npz")
    script = "import sys, latentgym as lg; lg.load(sys.argv[1]).online(); assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "model.npz"]).returncode == 0


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "truncated"),
        (lambda path: path.write_text("hello"), "not an .npz"),
        (lambda path: np.savez(path, a=np.ones(3)), "not saved by latentgym"),
        (lambda path: np.savez(path, latentgym=np.array([{}], dtype=object)), "plain arrays"),
        (lambda path: np.savez(path, latentgym=json.dumps({"version": 99})), "newer"),
        (lambda path: np.savez(path, latentgym=np.load(path)["latentgym"]), "damaged"),
        (lambda path: np.savez(path, latentgym='{"version": 1, "content": ' + "[" * 10**6), "damaged"),
        (
            lambda path: np.savez(path, latentgym='{"version": 1, "content": ' + "[" * 5000 + "]" * 5000 + "}"),
            "damaged",
        ),
        (lambda path: np.savez(path, latentgym='{"version": 2, "content": {"type": "os", "dict": {}}}'), "damaged"),
        (lambda path: np.savez_compressed(path, latentgym="{}", a=np.zeros(10**7)), "unpacks to"),
        (lambda path: path.unlink(), "no file"),
    ],
)
def test_bad_files_get_a_clear_error(write, cause, learned, tmp_path):
    learned.save(tmp_path / "model.npz")
    write(tmp_path / "model.npz")
    with pytest.raises(ValueError, match=cause):
        lg.load(tmp_path / "model.npz")


def test_a_failed_write_leaves_the_old_file(learned, tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    path.write_text("old")

    def raise_disk_full(file, **arrays):
        file.write(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="disk full"):
        learned.save(path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def compute_earlier_actions(controller, measurements):
    """Formats 2 and 3 started from the model's initial state, and acted on a new load estimate one sample later.

    What differs beyond that is the load estimate's rate while the filter's gain settles.
    """
    design = controller.design
    gain = design.load_filter.gain * (np.arange(len(design.load_filter.gain)) < controller.model.core.order)[:, None]
    delayed = make_design(design.problem, design.regulator, design.load_filter._replace(gain=gain))
    controller._checked_design = controller._checked_design._replace(design=design._replace(action=delayed.action))
    controller._reinstall_design()
    controller.planned()
    controller._is_started = True
    return [controller.act(y) for y in measurements]


def test_files_of_format_2_still_open():
    run, expected = lg.load(FIXTURES / "v1/trajectory.npz"), np.load(FIXTURES / "v2/expected.npz")
    estimator, controller = (lg.load(FIXTURES / f"v2/{name}.npz") for name in ("learned-kalman", "mpc"))
    np.testing.assert_allclose(estimator.predict(run), expected["predictions"], rtol=1e-9)
    np.testing.assert_allclose(estimator.compute_dc_gain().std, expected["gain_std"], rtol=1e-6)
    np.testing.assert_allclose(compute_earlier_actions(controller, run.y[:20]), expected["actions"], atol=0.01)


def test_files_of_format_3_still_open():
    run, expected = lg.load(FIXTURES / "v1/trajectory.npz"), np.load(FIXTURES / "v3/expected.npz")
    names = "tracker", "adaptive-lqg", "learned-kalman"
    tracker, controller, estimator = (lg.load(FIXTURES / f"v3/{name}.npz") for name in names)
    states = [tracker.step(u, y) for u, y in zip(run.u[:20], run.y[:20], strict=True)]
    np.testing.assert_allclose(states, expected["states"], rtol=1e-6, atol=1e-9)
    # The excitation that it adds has another spectrum than when it was saved.
    np.testing.assert_allclose(compute_earlier_actions(controller, run.y[:20]), expected["actions"], atol=0.03)
    assert controller.tracker.sample_count > 0
    np.testing.assert_array_equal(estimator.uncertainty_.model_error.mean, expected["model_error"])
    assert len(tracker.alarms) == 1


def test_pair_options_candidates_and_dead_times_round_trip(tmp_path):
    options = {"delays": [[2, None], [None, 5]], "gain_signs": [[1, 0], [None, 1]]}
    data = make_data("missing path", 600)
    estimator = lg.LearnedKalman(**options).fit(data)
    estimator.save(tmp_path / "model.npz")
    loaded = lg.load(tmp_path / "model.npz")
    assert loaded.settings() == lg.LearnedKalman(**options).settings()
    assert len(loaded.candidates_) >= 3
    pd.testing.assert_frame_equal(loaded.candidates_, estimator.candidates_)
    np.testing.assert_array_equal(loaded.compute_dead_time(), estimator.compute_dead_time())
    np.testing.assert_array_equal(loaded.predict(data), estimator.predict(data))
    assert loaded.summary() == estimator.summary()


@pytest.mark.filterwarnings("ignore:This model has no uncertainty")
@pytest.mark.parametrize("version", [1, 2, 3])
def test_estimators_of_earlier_formats_have_a_summary_candidates_and_dead_times(version):
    estimator = lg.load(FIXTURES / f"v{version}/learned-kalman.npz")
    current = lg.load(FIXTURES / "v4/learned-kalman.npz")
    assert f"to {estimator.model_.output_names[0]}: gain" in estimator.summary()
    assert list(estimator.candidates_) == list(current.candidates_)
    dead_time = estimator.compute_dead_time()
    assert dead_time.mean.tolist() == [estimator.model_.input_delays.tolist()]
    assert np.isfinite(dead_time.std).all()


def test_files_of_format_4_still_open():
    expected = np.load(FIXTURES / "v4/expected.npz")
    run = lg.Trajectory(expected["u"], expected["y"])
    estimator, controller = (lg.load(FIXTURES / f"v4/{name}.npz") for name in ("learned-kalman", "mpc"))
    np.testing.assert_allclose(estimator.predict(run), expected["predictions"], rtol=1e-9)
    np.testing.assert_allclose(estimator.compute_dc_gain().std, expected["gain_std"], rtol=1e-6)
    np.testing.assert_allclose(estimator.compute_dead_time(), expected["dead_time"], rtol=1e-6)
    np.testing.assert_allclose([controller.act(y) for y in run.y[:20]], expected["actions"], rtol=1e-6)
    assert estimator.candidates_["method"].tolist() == expected["methods"].tolist()
    assert estimator.delays == [[None, 0], [None, None]]
    assert "box-jenkins" in estimator.summary()
