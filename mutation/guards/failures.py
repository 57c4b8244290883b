"""Damage beside a live owner, failures that are not a store's, keys and local files."""

from mutation.guard import Guard

_WALKS = "models/test_simulation.py::test_walks_with_operators_break_no_promise"


def _guard(name: str, requirement: str, function: str, old: str, new: str, check: str) -> Guard:
    """`check` is `folder/module::test`, in tests/ and without the prefixes."""
    if check != _WALKS:
        check = "tests/{}/test_{}.py::test_{}".format(*check.replace("::", "/").split("/"))
    return Guard(name, requirement, function, old, new, check)


GUARDS = [
    _guard(
        "a failed download is not tried again",
        "COPY-23",
        "TenantObjects.get",
        "data = call_store_retrying(",
        "data = call_store(",
        "copies/damage::a_read_that_fails_once_is_tried_again",
    ),
    _guard(
        "a flush records only tenure's own errors",
        "COPY-24",
        "Log._flush_next",
        "except Exception as cause:",
        "except TenureError as cause:",
        "router/failures::a_flush_with_no_memory_is_an_unknown_outcome_and_is_retried",
    ),
    _guard(
        "an owner never heals",
        "COPY-25",
        "SnapshotScheduler.note_damage",
        "self._is_damaged = True",
        "pass",
        _WALKS,
    ),
    _guard(
        "a verb hands off before it looks for damage",
        "COPY-25",
        "Replica.run_alone",
        "self._check_copies_and_release, work",
        "Handle.release, work",
        "router/healing::a_refused_rollback_leaves_the_ledger_whole",
    ),
    _guard(
        "an owner believes a watermark that lags behind its flushes",
        "COPY-25",
        "with_own_flushes",
        "if is_own else row",
        "if False else row",
        "router/healing::an_owner_misses_a_last_segment_that_no_renewal_has_reported",
    ),
    _guard(
        "a callback's error passes for tenure's",
        "ROUTE-16",
        "user_progress",
        "raise _CallbackFailed(error) from None",
        "raise",
        "router/failures::a_progress_callbacks_error_is_its_own",
    ),
    _guard(
        "a crash ends a background task",
        "ROUTE-17",
        "run_and_report",
        "runtime.report_crash(error)",
        "raise",
        "router/failures::a_round_of_renewals_that_crashes_is_followed_by_the_next",
    ),
    _guard(
        "an async call waits for a thread that never started",
        "ROUTE-17",
        "ThreadCall.__init__",
        "submit_or_refuse(",
        "submit(",
        "router/batcher::with_no_thread_to_be_had_a_call_fails_at_once",
    ),
    _guard(
        "a failed release is reported as done",
        "ROUTE-18",
        "Handle._hand_off",
        '"release_failed"',
        '"released"',
        "router/failures::a_release_that_failed_is_not_reported_as_done",
    ),
    _guard(
        "a lost key is made anew",
        "FILE-1",
        "folder_keys",
        " and not holds_tenants():",
        ":",
        "router/setup::a_folder_that_holds_tenants_never_gets_a_fresh_key",
    ),
    _guard(
        "a signal ends the command at once",
        "FILE-2",
        "_unwinding_at_signals",
        "signal.signal(number, unwind)",
        "pass",
        "cli/process::a_signal_ends_the_command_only_once_its_local_copies_are_gone",
    ),
    _guard(
        "a removed workdir is not made again",
        "FILE-3",
        "Workdir.new_folder",
        "if not self._descriptor.is_at(self._path):",
        "if False:",
        "router/setup::a_cleaner_may_remove_an_idle_replicas_folder",
    ),
    _guard(
        "a removed lock file is still trusted",
        "FILE-3",
        "SqliteFile._lock_file",
        "if not self._lock.is_at(self._lock_path):",
        "if False:",
        "stores/sqlite_file::a_lock_file_that_a_cleaner_removed_is_made_again_and_heeded",
    ),
    _guard(
        "a read-only view trusts a read of moving files",
        "FILE-4",
        "ReadOnlyFile.read",
        "if self._stamps() == self._seen:",
        "if True:",
        "stores/read_only::a_read_during_which_the_store_changed_does_not_count",
    ),
    _guard(
        "root keeps what it makes in another's store",
        "FILE-5",
        "give_to_folder_owner",
        "if owner.st_uid:",
        "if False:",
        "processes/owners::what_root_makes_in_a_services_store_is_the_services",
    ),
]
