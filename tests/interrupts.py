"""Raises a signal handler's exception at each point of a call in turn, with no signal.

CPython runs a handler as a function is entered or resumed, after a call into C, and at the end of
a loop's body. A profile function hears of the first two, and what it raises lands at that point.
tests/processes/test_signals.py has real signals, which reach the rest.
"""

import dis
import gc
import itertools
import sys

_RESUME = dis.opmap["RESUME"]


class TimeLimitExceededError(Exception):
    """Like Celery's `SoftTimeLimitExceeded`."""


KINDS = KeyboardInterrupt, TimeLimitExceededError, TimeoutError


class Interrupt:
    """Raises `error` at point `number` of a call. `where` then names that point."""

    def __init__(self, number, error):
        self.number = number
        self.error = error
        self.where = None
        self._left = number

    def run(self, call):
        """Make the call, and return what it raised. That keeps its frames alive, as a log may."""
        before, collects = sys.getprofile(), gc.isenabled()
        gc.disable()  # Python drops what is raised in a finalizer
        try:
            sys.setprofile(self._handle)
            call()
        except BaseException as error:
            return error
        finally:
            self._left = -1
            sys.setprofile(before)
            if collects:
                gc.enable()
        return None

    def _handle(self, frame, event, argument):
        """Like a handler, this is called with the frame that it interrupts."""
        if event == "call":
            # No handler runs as an exception is thrown into a generator, or at a RESUME that is
            # marked as following a `yield from` or an `await`.
            opcode, mark = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
            is_point = opcode == _RESUME and not mark & 2
        else:
            is_point = event == "c_return" and argument.__name__ != "__enter__"
        if is_point and frame.f_code is not Interrupt.run.__code__:
            self._left -= 1
            if self._left == -1:
                self.where = f"{frame.f_code.co_qualname}:{frame.f_lineno}"
                raise self.error


def as_handler(error):
    """A call that raises `error` the way a signal handler does."""

    def handle(number, frame):
        raise error

    return lambda *_: handle(0, sys._getframe())


def each_point(kind=TimeoutError):
    """Yields an `Interrupt` for each point, until one has found its call to have no such point."""
    for number in itertools.count():
        yield (interrupt := Interrupt(number, kind()))
        if interrupt.where is None:
            assert number, "the call was never interrupted"
            return


def arrives(interrupt, call):
    """Make the call, and check that it raised the interrupt itself, if that came."""
    raised = interrupt.run(call)
    if raised is not (interrupt.error if interrupt.where else None):
        raise AssertionError(
            f"{interrupt.error!r} at {interrupt.where} gave {raised!r}"
        ) from raised
