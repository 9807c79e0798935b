import threading

import pytest

from plait.core.jobs import share


def test_each_job_is_done_once_by_threads_that_then_end():
    together, done = threading.Barrier(3), []

    def work(job):
        together.wait(60)
        done.append((job, threading.current_thread()))

    share(work, range(9), 3)
    assert sorted(job for job, _ in done) == list(range(9))
    assert sorted(thread.is_alive() for thread in {own for _, own in done}) == [False, False, True]


@pytest.mark.parametrize("in_the_caller", [False, True])
def test_an_error_in_any_thread_is_raised_once_all_have_ended(in_the_caller):
    together, caller = threading.Barrier(2), threading.current_thread()

    def work(job):
        together.wait(60)
        if (threading.current_thread() is caller) == in_the_caller:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        share(work, range(2), 2)
    assert "plait-helper" not in [thread.name for thread in threading.enumerate()]


def test_the_caller_does_all_jobs_if_no_thread_starts(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = []
    share(done.append, "abc", 4)
    assert done == list("abc")
