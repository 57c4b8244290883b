"""A signal handler may raise at any instant."""

from mutation.guard import Guard

STORES = "tests/stores/test_interrupts.py::test_"
WAITING = "tests/test_waiting.py::test_"
EMBEDDED = STORES + "an_embedded_store_is_left_unlocked_for_every_process"

GUARDS = [
    Guard(
        "the S3 SDK runs on the main thread",
        "STALL-3",
        "S3Client.call",
        "self._off_main_thread.run(self._slots.run, send_with_good_credentials)",
        "self._slots.run(send_with_good_credentials)",
        "tests/stores/test_s3_binding.py::test_no_signal_handler_can_run_inside_the_sdk",
    ),
    Guard(
        "a write commits after its collation has raised",
        "LEDGER-12",
        "WriteTransaction._execute",
        "self._raw.catcher.caught is not None",
        "False",
        "tests/ledger/test_exceptions.py::test_a_write_whose_collation_raised_never_commits",
    ),
    Guard(
        "SQL in a user function takes the exception of the write around it",
        "LEDGER-12",
        "Transaction.guarded",
        "keep=raw.running > 0",
        "keep=False",
        "tests/ledger/test_exceptions.py::test_sql_in_a_user_function_does_not_hide_that_a_collation_raised",
    ),
    Guard(
        "a table whose function raises passes for sound",
        "SETUP-1",
        "_check",
        "errors[-1] != _FUNCTION_RAISED",
        "True",
        "tests/operations/test_own_code.py::test_code_that_raises_fails_the_check_of_that_tenant",
    ),
    Guard(
        "an interrupted cleanup is not repeated",
        "STALL-3",
        "with_cleanup",
        "cleanup() raise",
        "raise",
        WAITING + "cleanup_follows_whatever_part_of_the_work_has_run",
    ),
    Guard(
        "an interrupt leaves the embedded store in its transaction",
        "STALL-3",
        "SqliteFile._transact",
        "with_cleanup(transact, self._writer.rollback)",
        "transact()",
        EMBEDDED,
    ),
    Guard(
        "an interrupt comes between the store's file lock and its cleanup",
        "STALL-3",
        "SqliteFile._exclusively",
        "with_cleanup(lock_and_work,",
        "self._lock_file(deadline) or with_cleanup(work,",
        EMBEDDED,
    ),
    Guard(
        "an interrupted leader's batch stays open",
        "STALL-3",
        "CallBatcher._join",
        "self._close(own)",
        "pass",
        STORES + "a_batch_whose_leader_is_interrupted_is_closed",
    ),
    Guard(
        "an interrupt that a driver has wrapped counts as the store's failure",
        "STALL-3",
        "_unwrapped",
        "each = each.__context__",
        "each = None",
        "tests/test_calls.py::test_an_interrupt_in_a_store_is_not_wrapped_or_retried_even_if_a_driver_wraps_it",
    ),
]
