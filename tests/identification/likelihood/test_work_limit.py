from types import SimpleNamespace

from latentgym.identification.likelihood import work_limit
from latentgym.identification.likelihood.work_limit import WorkLimit


def test_the_whole_limit_can_be_spent():
    limit = WorkLimit(10)
    assert [limit.try_spend(work) for work in (4, 6)] == [True, True]
    assert (limit.remaining, limit.is_reached) == (0, False)


def test_a_reached_limit_refuses_all_further_work():
    limit = WorkLimit(10)
    assert [limit.try_spend(work) for work in (4, 7, 1)] == [True, False, False]
    assert (limit.remaining, limit.is_reached) == (6, True)


def test_progress_is_logged_once_per_interval_and_time_does_not_end_the_search(monkeypatch, caplog):
    times = iter([0, 1, 6, 7, 3600])
    monkeypatch.setattr(work_limit, "time", SimpleNamespace(monotonic=lambda: next(times)))
    limit = WorkLimit(100)
    assert all(limit.try_spend(20) for _ in range(4))
    assert caplog.messages == [
        "latentgym: fitting for 6 s; 20% of the work limit is used.",
        "latentgym: fitting for 3600 s; 60% of the work limit is used.",
    ]
