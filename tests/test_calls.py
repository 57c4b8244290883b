"""Telling a signal handler's exception from a failure."""

import signal
import sys
import traceback
from functools import partial

import pytest

from tenure import BusyError, OutcomeUnknownError, StoreUnavailableError
from tenure.calls import (
    call_store,
    call_store_retrying,
    is_interrupt,
    outcome_unknown,
    suppress_failure,
)
from tests.interrupts import KINDS, as_handler

pytestmark = pytest.mark.spec("STALL-3")


def throw(error, *_):
    raise error


def caught(call, *arguments):
    try:
        call(*arguments)
    except BaseException as error:
        return error
    return None


class Worker:
    """Has a handler that is a method."""

    def on_signal(self, number, frame):
        raise TimeoutError


@pytest.mark.parametrize(
    "handler",
    [
        lambda number, frame: throw(TimeoutError()),
        lambda *_: 1 / 0,
        Worker().on_signal,
        partial(throw, OSError()),
        signal.default_int_handler,
    ],
)
def test_a_real_handlers_exception_is_known_whatever_its_signature(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        assert is_interrupt(caught(signal.raise_signal, signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_handler_is_known_behind_the_frames_that_cython_makes_up():
    def made_up(interrupted):
        frame = interrupted.pop()
        (lambda *_: 1 / 0)(0, frame)

    assert is_interrupt(caught(lambda: made_up([sys._getframe()])))


def test_the_same_type_is_a_failure_if_no_handler_raised_it():
    assert not is_interrupt(caught(throw, TimeoutError()))
    assert not is_interrupt(TimeoutError())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrapper", [None, ConnectionError, BusyError])
def test_an_interrupt_in_a_store_is_not_wrapped_or_retried_even_if_a_driver_wraps_it(kind, wrapper):
    error, tries, text = kind(), [], "hunter2"

    def driver():
        tries.append(1)
        try:
            as_handler(error)()
        except BaseException:
            if wrapper:
                raise wrapper(text) from None
            raise

    assert caught(call_store_retrying, driver) is error
    assert tries == [1]
    assert text not in "".join(traceback.format_exception(error))


def test_a_wrapper_that_has_the_interrupts_traceback_is_not_taken_for_it():
    def like_urllib3():
        try:
            as_handler(error)()
        except OSError as cause:
            raise ConnectionError().with_traceback(cause.__traceback__) from cause

    error = TimeoutError()
    assert caught(call_store, like_urllib3) is error


def test_a_store_that_fails_during_the_cleanup_after_an_interrupt_has_still_failed():
    try:
        as_handler(TimeoutError())()
    except TimeoutError:
        assert type(caught(call_store, throw, OSError())) is StoreUnavailableError


def test_only_a_failure_is_suppressed_or_called_an_unknown_outcome():
    def inside(block, call):
        with block:
            call()

    error = TimeoutError()
    fail, interrupt = partial(throw, TimeoutError()), as_handler(error)
    assert caught(inside, suppress_failure(OSError), fail) is None
    assert caught(inside, suppress_failure(OSError), interrupt) is error
    assert type(caught(inside, suppress_failure(KeyError), fail)) is TimeoutError
    assert type(caught(inside, outcome_unknown("look"), fail)) is OutcomeUnknownError
    assert caught(inside, outcome_unknown("look"), interrupt) is error
