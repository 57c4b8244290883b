"""Flushing together is only a shortcut. The simulation has the guards of its confirm."""

from mutation.guard import Guard

CHECK = "tests/copies/test_shared_flush.py::test_"

GUARDS = [
    Guard(
        "a shared flush takes another's bytes for its own",
        "COPY-22",
        "upload_then_confirm",
        "if is_stored and ",
        "if ",
        CHECK + "other_bytes_under_the_name_do_not_count_as_stored",
    ),
    Guard(
        "a shared flush overlaps the log's own",
        "COPY-22",
        "Log.start_shared_flush",
        " and self._flushing.try_acquire(until)",
        "",
        CHECK + "a_segment_is_never_flushed_by_two_at_once",
    ),
    Guard(
        "a shared flush is waited for by callers whose own has failed",
        "COPY-22",
        "AsyncCommitQueue._wait_durable",
        " and log.can_share_flush()",
        "",
        "tests/router/test_flushing_alone.py::test_a_flush_that_cannot_be_shared_waits_for_no_batch",
    ),
    Guard(
        "a shared flush goes around a user's wrapper",
        "COPY-22",
        "Services.__init__",
        "isinstance(copies, BatchCopyStore)",
        "hasattr(copies, 'put_all')",
        "tests/router/test_batcher.py::test_a_wrapper_around_either_store_is_not_gone_around",
    ),
]
