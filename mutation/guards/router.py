"""The router and the handle: the steps of a commit, an open and a handoff."""

from mutation.guard import Guard

COMMIT = "tests/router/test_commit.py::test_"
OPEN = "tests/router/test_open.py::test_"
HANDOFF = "tests/router/test_handoff.py::test_"
SNAPSHOTS = "tests/router/test_snapshots.py::test_"
ASYNC = "tests/router/test_async.py::test_"
TRANSFER = "tests/router/test_transfer.py::test_"


GUARDS = [
    Guard(
        "no fence inside async work",
        "LEDGER-3",
        "AsyncCommitQueue._work_and_commit",
        "return _commit_result(",
        "commit.check_fence = lambda: None\nreturn _commit_result(",
        ASYNC + "work_that_outlasts_the_fence_is_not_applied",
    ),
    Guard(
        "no fence after a write",
        "COPY-3",
        "Commit.end",
        "if acknowledge and not self.is_inside_fence():",
        "if False:",
        COMMIT + "a_flush_that_outlasts_the_fence_is_not_acknowledged",
    ),
    Guard(
        "a read does not wait for the flush",
        "COPY-5",
        "Commit._note_what_it_saw",
        "log.committed",
        "log.committed * self._wrote",
        COMMIT + "a_transaction_that_saw_a_commit_waits_for_its_flush",
    ),
    Guard(
        "a transaction that raised does not wait for the flush",
        "COPY-5",
        "Commit.end",
        "if self.must_wait():",
        "if error is None and self.must_wait():",
        COMMIT + "a_transaction_that_saw_a_commit_waits_for_its_flush[raises]",
    ),
    Guard(
        "an unknown outcome passes for a refusal",
        "COPY-6",
        "Commit._raise_if_written",
        "raise OutcomeUnknownError(",
        "raise FencedError(",
        COMMIT + "a_frozen_owner_acknowledges_nothing_after_a_takeover",
    ),
    Guard(
        "a handoff admits new work",
        "ROUTE-4",
        "Handle.admit",
        "if self.state is not SERVING:",
        "if False:",
        HANDOFF + "a_handoff_refuses_new_work_and_waits_for_work_in_flight",
    ),
    Guard(
        "a tenant is dropped after a failed final flush",
        "ROUTE-4",
        "Handle._hand_off",
        "self._cancel_handoff(self._handoff)",
        "self._end()",
        HANDOFF + "a_tenant_whose_final_flush_fails_keeps_its_lease_and_serves",
    ),
    Guard(
        "an open tenant is not reused",
        "ROUTE-1",
        "Registry._add",
        "self._open[key] = entry",
        "pass",
        OPEN + "an_open_tenant_is_reused_with_no_store_call",
    ),
    Guard(
        "concurrent opens are not shared",
        "ROUTE-1",
        "Registry._claim",
        "return self._exclusive.setdefault(key, work)",
        "self._exclusive[key] = work\nreturn work",
        OPEN + "concurrent_opens_share_one_acquisition",
    ),
    Guard(
        "a drained router opens tenants",
        "ROUTE-6",
        "Registry.drain",
        "self._draining = True",
        "",
        HANDOFF + "drain_hands_off_several_at_a_time_and_takes_no_more",
    ),
    Guard(
        "close abandons instead of handing off",
        "ROUTE-6",
        "Registry.close",
        "Handle.release_or_abandon",
        "lambda handle, deadline: handle.abandon()",
        HANDOFF + "exit_straight_after_a_commit_flushes_before_it_releases",
    ),
    Guard(
        "close hides a failed handoff",
        "ROUTE-6",
        "Registry.drain",
        "raise failures[0]",
        "",
        HANDOFF + "drain_keeps_the_tenants_that_fail_and_close_abandons_them",
    ),
    Guard(
        "snapshots overlap",
        "ROUTE-8",
        "SnapshotScheduler.run_between",
        "self._lock.run(work, STORE_WAIT_S, partial(BusyError, _UNDER_WAY))",
        "work()",
        SNAPSHOTS + "snapshots_of_one_tenant_never_overlap",
    ),
    Guard(
        "a forked child closes its parent's connections",
        "ROUTE-11",
        "_leak_connections",
        "in _alive(_connections)",
        "in ()",
        "tests/processes/test_fork.py::test_a_child_that_drops_a_ledger_leaves_its_wal",
    ),
    Guard(
        "a live replica's folder is swept",
        "ROUTE-13",
        "_lock",
        "fcntl.flock(descriptor, mode | fcntl.LOCK_NB)",
        "",
        "tests/router/test_setup.py::test_dead_replicas_folders_are_swept_and_live_ones_are_left",
    ),
    Guard(
        "migrations run with foreign keys on",
        "ROUTE-15",
        "_KEYS_OFF",
        "PRAGMA foreign_keys = OFF",
        "PRAGMA foreign_keys = ON",
        "tests/router/test_migrations.py::test_rebuilding_a_table_keeps_its_childrens_rows",
    ),
]
