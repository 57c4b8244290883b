"""The main thread's calls to a driver run where no signal handler does."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from threading import current_thread, main_thread
from unittest.mock import Mock

import pytest

from tenure import Runtime, UsageError
from tenure.stores.concurrency import OffMainThread

pytestmark = pytest.mark.spec("STALL-3")


def test_the_main_threads_call_runs_on_a_worker_that_ends_at_the_close():
    calls = OffMainThread(1)

    worker = calls.run(current_thread)
    calls.close()

    worker.join(0.9)  # an idle worker would stay for a second
    assert (worker is main_thread(), worker.is_alive()) == (False, False)


def test_another_thread_makes_its_own_call():
    calls = OffMainThread(1)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: calls.run(current_thread) is current_thread()).result()


def test_the_caller_gets_its_error():
    with pytest.raises(ZeroDivisionError):
        OffMainThread(1).run(lambda: 1 / 0)


def test_a_call_may_outlast_any_other_wait_for_a_store(monkeypatch):
    monkeypatch.setattr("tenure.stores.concurrency.STORE_WAIT_S", 0)
    monkeypatch.setattr("tenure.waiting.Once.wait", lambda once, _: None)

    assert OffMainThread(1).run(lambda: threading.Event().wait(0.01) or "late") == "late"


def test_with_no_thread_to_be_had_it_runs_on_the_main_one(monkeypatch):
    monkeypatch.setattr(Runtime, "spawn", Mock(side_effect=RuntimeError))

    assert OffMainThread(1).run(current_thread) is main_thread()


def test_a_forked_child_is_refused_as_it_has_no_worker(monkeypatch):
    calls = OffMainThread(1)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="fork"):  # noqa: PT012
        patch.setattr(os, "getpid", lambda: 0)
        calls.run(int)
