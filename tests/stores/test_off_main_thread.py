"""The main thread's calls to a driver run where no signal handler does."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from threading import current_thread, main_thread
from unittest.mock import Mock

import pytest

from tenure import Runtime, UsageError
from tenure.stores.concurrency import OffMainThread
from tests.interrupts import as_handler
from tests.stores.waits import LIMIT_S

pytestmark = pytest.mark.spec("STALL-3")


def test_the_main_threads_call_runs_on_a_worker_that_ends_at_the_close(monkeypatch):
    monkeypatch.setattr("tenure.waiting._IDLE_S", 60)
    calls = OffMainThread()

    worker = calls.run(current_thread)
    calls.close()

    worker.join(LIMIT_S)
    assert (worker is main_thread(), worker.is_alive()) == (False, False)


def test_another_thread_makes_its_own_call():
    calls = OffMainThread()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: calls.run(current_thread) is current_thread()).result()


def test_the_caller_gets_its_error():
    with pytest.raises(ZeroDivisionError):
        OffMainThread().run(lambda: 1 / 0)


def test_with_no_thread_to_be_had_it_runs_on_the_main_one_at_once(monkeypatch):
    monkeypatch.setattr(Runtime, "spawn", Mock(side_effect=RuntimeError))
    monkeypatch.setattr("tenure.stores.concurrency._WORKER_START_S", 3600)

    assert OffMainThread().run(current_thread) is main_thread()


def test_if_its_worker_never_begins_it_runs_on_the_main_one(monkeypatch):
    monkeypatch.setattr(Runtime, "spawn", Mock())
    monkeypatch.setattr("tenure.stores.concurrency._WORKER_START_S", 0)

    assert OffMainThread().run(current_thread) is main_thread()


def test_a_call_that_its_caller_has_left_before_it_began_is_never_made(monkeypatch):
    calls, made = OffMainThread(), []
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):  # noqa: PT012
        patch.setattr(Runtime, "spawn", as_handler(TimeoutError()))
        calls.run(made.append, "left")

    calls.run(made.append, "next")

    assert (made, calls._pool._queued) == (["next"], {})


def test_a_call_that_its_caller_has_left_holds_up_no_other(monkeypatch):
    calls, has_begun, may_end = OffMainThread(), threading.Event(), threading.Event()

    def leave(*_):
        has_begun.wait(LIMIT_S)
        as_handler(TimeoutError())()

    with monkeypatch.context() as patch, pytest.raises(TimeoutError):  # noqa: PT012
        patch.setattr("tenure.waiting.Once.ends_within", leave)
        calls.run(lambda: (has_begun.set(), may_end.wait(LIMIT_S)))

    assert calls.run(current_thread) is not main_thread()
    may_end.set()


def test_a_forked_child_is_refused_as_it_has_no_worker(monkeypatch):
    calls = OffMainThread()
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="fork"):  # noqa: PT012
        patch.setattr(os, "getpid", lambda: 0)
        calls.run(int)
