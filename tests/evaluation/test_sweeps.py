import joblib
import pandas as pd
import pytest
from distributed import Client

import latentgym as lg


def run_small_sweep(**options):
    runs = lg.sweep(["random"], ["ho-kalman", "learned-kalman"], steps=(500, 800), seeds=2, **options)
    return runs.drop(columns="fit_seconds")


def test_sweeps_give_the_same_numbers_on_any_workers():
    serial = run_small_sweep()
    assert len(serial) == 8
    pd.testing.assert_frame_equal(run_small_sweep(jobs=2), serial, check_exact=True)
    cluster = Client(n_workers=2, threads_per_worker=1, processes=True, dashboard_address=None, host="127.0.0.1")
    with cluster, joblib.parallel_config(backend="dask"):
        pd.testing.assert_frame_equal(run_small_sweep(jobs=2), serial, check_exact=True)
        assert sum(cluster.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 0


def test_an_interrupted_sweep_resumes(tmp_path, monkeypatch):
    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_small_sweep(cache=tmp_path, progress=interrupt)
    fit, fitted = lg.HoKalman.fit, []
    monkeypatch.setattr(lg.HoKalman, "fit", lambda self, data: fitted.append(len(data)) or fit(self, data))
    resumed = run_small_sweep(cache=tmp_path)
    assert fitted == [800]
    pd.testing.assert_frame_equal(resumed, run_small_sweep(), check_exact=True)
