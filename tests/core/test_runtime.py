import threading

from threadpoolctl import threadpool_info, threadpool_limits

from latentgym.core.runtime import limit_blas_threads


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
