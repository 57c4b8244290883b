"""How the command fails: one line on stderr, and exit code 2 for a wrong call or else 1."""

import os
import signal
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import click

from tenure.cli.output import print_error
from tenure.errors import InvalidSourceError, LeaseHeldError, TenureError, UsageError
from tenure.importing.diagnosis import MISSING_CODE

EXIT_FAILED = 1
EXIT_USAGE = 2


class Failure(click.ClickException):
    """An error whose message is ready for the user. click prints it, and exits with its code."""

    def __init__(self, message: str, exit_code: int = EXIT_FAILED) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # type: ignore[misc, unused-ignore]

    def show(self, file: IO[Any] | None = None) -> None:
        print_error(f"tenure: {self.message}")


class FailureReportingGroup(click.Group):
    """A group of verbs in which every error, also one in the arguments, becomes a `Failure`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _errors_as_failures():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _errors_as_failures(), _unwinding_at_signals():
            return super().invoke(ctx)


class _SignalReceived(BaseException):
    """Unwinds the stack at SIGTERM or SIGHUP. No `except Exception` on the way can stop it."""


@contextmanager
def _unwinding_at_signals() -> Iterator[None]:
    """At SIGTERM or SIGHUP, run the verb's clean-up first, and then die of the signal.

    The clean-up removes local copies of ledgers and gives leases back (FILE-2).
    """

    def unwind(number: int, _frame: object) -> None:
        restore()  # so that a second signal ends the process at once
        raise _SignalReceived(number)

    def restore() -> None:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)

    caught = []
    with suppress(ValueError):  # only the main thread may set a handler
        for number in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) is signal.SIG_DFL:  # nohup's SIG_IGN must stay
                signal.signal(number, unwind)
                caught.append(number)
    try:
        yield
    except _SignalReceived as received:
        signal.raise_signal(*received.args)
        # A container's first process survives that signal, so it exits as after Ctrl-C.
        raise KeyboardInterrupt from None
    finally:
        restore()


@contextmanager
def _errors_as_failures() -> Iterator[None]:
    try:
        yield
    except (Failure, click.exceptions.Exit, click.exceptions.NoArgsIsHelpError):
        raise
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("TENURE_TRACEBACK"):
            raise
        if isinstance(error, OSError):
            _drop_unwritten_output()
        raise _as_failure(error) from error


def _as_failure(error: BaseException) -> Failure:
    match error:
        case click.UsageError():
            hint = f" (see `{error.ctx.command_path} --help`)" if error.ctx else ""
            return Failure(error.format_message().removesuffix(".") + hint, EXIT_USAGE)
        case click.ClickException():
            return Failure(error.format_message(), error.exit_code)
        case KeyboardInterrupt() | click.Abort():
            return Failure("interrupted; a change under way was made whole or not at all")
        case LeaseHeldError():
            return Failure(f"{error} (--wait)")
        # A file that cannot be imported is a failure of the work, and not a wrong call.
        case UsageError() if not isinstance(error, InvalidSourceError):
            return Failure(str(error), EXIT_USAGE)
        case TenureError() | sqlite3.Error():
            return Failure(with_remedy(str(error)))
        case BrokenPipeError():
            return Failure("the output was closed before its end")
        case OSError(strerror=str(cause)):
            return Failure(f"{error.filename}: {cause}" if error.filename else cause)
        case _:
            # The message of an unforeseen error could hold anything, even a key.
            return Failure(f"unexpected {type(error).__name__}; TENURE_TRACEBACK=1 shows where")


def with_remedy(message: str) -> str:
    """The message, with the options to pass if it says that SQLite lacks a function or the like."""
    if MISSING_CODE.search(message):
        return f"{message}; if it is the application's own, pass --setup or --extension"
    return message


def _drop_unwritten_output() -> None:
    """If stdout cannot be written, discard what is still buffered for it.

    Otherwise Python tries again on exit, prints an error of its own, and changes the exit code.
    """
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
