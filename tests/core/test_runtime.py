import os
import subprocess
import sys
import threading

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from latentgym.core.runtime import import_optional, limit_blas_threads


def get_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_overlapping_calls_restore_the_blas_thread_count():
    """The first call ends while the second still runs, so restoring in call order would leave the limit at 1."""
    first_started, second_started, counts = threading.Event(), threading.Event(), []

    @limit_blas_threads
    def run_first():
        first_started.set()
        second_started.wait(10)

    @limit_blas_threads
    def run_second():
        second_started.set()
        first.join(10)
        counts.append(min(get_thread_counts()))

    limit_blas_threads(lambda: None)()  # loads SciPy's BLAS
    with threadpool_limits(2, "blas"):
        before, first = get_thread_counts(), threading.Thread(target=run_first)
        first.start()
        first_started.wait(10)
        run_second()
        assert (counts, get_thread_counts()) == ([1], before)


def test_a_missing_extra_names_the_command_that_installs_it():
    with pytest.raises(ImportError, match=r"Install it with: pip install absent_package$"):
        import_optional("absent_package.part", "extra")


def test_compiling_logs_one_line_and_loading_from_the_cache_none(tmp_path):
    script = "import logging, latentgym as lg; logging.basicConfig(level='INFO'); lg.collect('random', 100)"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    counts = []
    for _ in range(2):
        result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True)
        counts.append(result.stderr.count(b"Compiling with numba"))
    assert counts == [1, 0]
