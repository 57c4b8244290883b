"""Subtle faults that the sweeps and walks of models/test_races.py must find."""

from mutation.guard import Guard


def _unlocked(function: str, requirement: str, lock: str = "self._lock") -> tuple[str, ...]:
    return f"{function} takes no lock", requirement, function, f"with {lock}:", "if True:"


_SWEEPS = [
    _unlocked("Log.append", "COPY-3"),
    _unlocked("FairSemaphore.try_acquire", "ROUTE-3", "self.lock"),
    (
        "a cancelled call keeps its place in flight",
        "ROUTE-10",
        "Handle.leave",
        "self._in_flight.discard(work)",
        "import asyncio, sys\n"
        "if not isinstance(sys.exception(), asyncio.CancelledError):\n"
        "    self._in_flight.discard(work)",
    ),
    (
        "a segment forgets the checksum of a commit that joined it",
        "COPY-27",
        "Log.append",
        "segment.changes = grown",
        "segment.changes = grown._replace(checksum=segment.changes.checksum)",
    ),
    (
        "a flush reports what is only committed",
        "COPY-10",
        "Log._mark_flushed",
        "report_stored(segment.sequence)",
        "report_stored(self.committed)",
    ),
    (
        "a snapshot is pinned after the commit lock",
        "OPS-2",
        "SnapshotScheduler._store",
        "log.flush(",
        "image = self._ledger.pin()\nlog.flush(",
    ),
    (
        "a segment is closed only after its upload",
        "COPY-3",
        "Log._flush_next",
        "[flushed] = upload_then_confirm(_SINGLE_CALLS, [self._seal(self._close_oldest())])",
        "calls = SingleCalls()\n"
        "calls.confirm = lambda sent: self._close_oldest() and SingleCalls().confirm(sent)\n"
        "[flushed] = upload_then_confirm(calls, [self._seal(self._unflushed[0])])",
    ),
    (
        "a read waits for nothing",
        "COPY-5",
        "Commit.must_flush",
        "self._newest_segment_seen >",
        "self._wrote and self._newest_segment_seen >",
    ),
    (
        "a waiter takes the flush before it for its own",
        "COPY-3",
        "Log.flush",
        "while self.flushed < through:",
        "if self.flushed < through:",
    ),
    (
        "a batch lets go of its logs before its confirm",
        "COPY-22",
        "BatchCalls.flush",
        "for flushed in upload_then_confirm(self, pending):",
        "calls = BatchCalls(self._leases, self._copies)\n"
        "calls.confirm = lambda sent: (until.close(), self.confirm(sent))[1]\n"
        "for flushed in upload_then_confirm(calls, pending):",
    ),
    (
        "a segment is sealed before it is closed",
        "COPY-3",
        "Log._flush_next",
        "try:",
        "self._seal(self._unflushed[0])\ntry:",
    ),
    (
        "a shared segment is sealed before it is closed",
        "COPY-22",
        "Log.start_shared_flush",
        "with self._lock:",
        "for first in list(self._unflushed)[:1]:\n    self._seal(first)\nwith self._lock:",
    ),
    (
        "a flush counts for all that is committed by its end",
        "COPY-3",
        "Log._mark_flushed",
        "self.flushed = segment.sequence",
        "self.flushed = self.committed",
    ),
    (
        "a segment counts as flushed during its confirm",
        "COPY-3",
        "SingleCalls.confirm",
        "segment.lease.confirm()",
        "log, (own, _) = segment.mark_flushed.func.__self__, segment.mark_flushed.args\n"
        "log.flushed = own.sequence\n"
        "segment.lease.confirm()",
    ),
    (
        "two callers flush at once",
        "COPY-4",
        "Log.flush",
        "self._flushing.run(flush_in_order, STORE_WAIT_S, earlier_flush_error)",
        "flush_in_order()",
    ),
    (
        "a transaction waits only for the segment under way",
        "COPY-5",
        "Commit._note_what_it_saw",
        "log.committed",
        "min(log.committed, log.flushed + 1)",
    ),
    (
        "the transaction lock is released before the rollback",
        "ROUTE-3",
        "Commit.unlock",
        "transaction.finish()",
        "self._release()\ntransaction.finish()",
    ),
    (
        "a strict read shares a confirm that is under way",
        "COPY-5",
        "Handle.confirm",
        "self.lease.confirm()",
        'job = getattr(self, "_confirming", None) or Once(self.services.runtime, '
        "self.lease.confirm)\n"
        "self._confirming = job\n"
        "job.run()\n"
        "job.wait()\n"
        "self._confirming = None\n"
        "job.result()",
    ),
    (
        "a strict read relies on the confirm of a writer's flush",
        "COPY-5",
        "Commit.wait_durable",
        "if self._must_confirm:",
        "elif self._must_confirm:",
    ),
    (
        "a strict read confirms only if nothing is unflushed",
        "COPY-5",
        "Commit.unlock",
        "and not self._wrote",
        "and self._newest_segment_seen <= self.handle.log.flushed",
    ),
    (
        "a snapshot is cut after the commit lock",
        "OPS-2",
        "SnapshotScheduler._store",
        "log.flush(",
        "boundary = boundary._replace(position=log.cut().position)\nlog.flush(",
    ),
    (
        "a snapshot is cut before the commit lock",
        "OPS-2",
        "SnapshotScheduler._store",
        "with self._ledger.commit_lock:\nimage = self._ledger.pin()\nboundary = log.cut()",
        "with self._ledger.commit_lock:\n    boundary = log.cut()\nimage = self._ledger.pin()",
    ),
    (
        "a commit joins the segment that a snapshot has cut",
        "OPS-2",
        "Log.cut",
        "self._growing = None",
        "",
    ),
    _unlocked("Handle.admit", "ROUTE-4", "self._mutex"),
    (
        "FairSemaphore.acquire takes no lock",
        "ROUTE-3",
        "FairSemaphore.acquire",
        "with self.lock:\nif (permit",
        "if True:\n    if (permit",
    ),
    (
        "CoalescingTask._run takes no lock",
        "COPY-7",
        "CoalescingTask._run",
        "finally:\nwith self._lock:",
        "finally:\n    if True:",
    ),
    (
        "a commit during a background flush is left unflushed",
        "COPY-7",
        "CoalescingTask._run",
        "self._requests -= served",
        "self._requests = 0",
    ),
]
_SLOW_SWEEPS = [
    (
        "a periodic snapshot overlaps a caller's",
        "ROUTE-8",
        "SnapshotScheduler._run_due_if_free",
        "self._lock.try_acquire(owner := object())",
        "owner := object()",
    ),
]
_RACES = [
    (
        "a release carries no new watermark",
        "COPY-10",
        "TenantLease.release",
        "self._watermark",
        "rules.Position(self.epoch, 0)",
    ),
    (
        "a holder's own calls take no lock",
        "HOLD-7",
        "TenantLease._one_at_a_time",
        "self._call_lock.run(call, STORE_WAIT_S, partial(StoreUnavailableError, why))",
        "call()",
    ),
    (
        "a round of renewals takes no lock",
        "HOLD-7",
        "renew_together",
        "lease._call_lock.try_acquire(owner)",
        "True",
    ),
    (
        "the fence counts from a renewal's reply",
        "HOLD-1",
        "_renew",
        "lease._deadline = deadline",
        "lease._deadline = lease._next_deadline()",
    ),
]
_LAGGING = [
    (
        "a handoff flushes before its drain only",
        "ROUTE-4",
        "Handle._hand_off",
        "if self.state is not ENDED and not drained.wait(time_left):\n"
        "if is_optional: raise _NotQuickError\n"
        'late = BusyError("work was still in flight after drain_timeout; the tenant is kept")\n'
        'self.emit("drain_timeout", late)\n'
        "raise late\n"
        "# With `rpo`, an ended handle may have taken acknowledged writes with it. The flush\n"
        "# of its closed log then raises, which is how the caller learns of the loss.\n"
        "if self.state is not ENDED or settings.rpo:",
        "if self.state is not ENDED:\n"
        "    self.log.flush_all()\n"
        "    if not drained.wait(time_left):\n"
        '        raise BusyError("work was still in flight")\n'
        "if self.state is ENDED and settings.rpo:",
    ),
    (
        "rpo counts from the newest unflushed segment",
        "COPY-7",
        "Log.is_overdue",
        "waiting[0]",
        "waiting[-1]",
    ),
    (
        "rpo counts from a segment's last commit",
        "COPY-7",
        "Log.append",
        "segment.time_ms = wall_ms",
        "segment.time_ms, segment.begun_at = wall_ms, self._runtime.monotonic()",
    ),
    (
        "a commit exactly rpo old is not waited for",
        "COPY-7",
        "Log.is_overdue",
        ">= rpo",
        "> (rpo or -1)",
    ),
    (
        "a strict write does not wait at rpo > 0",
        "COPY-7",
        "Commit.must_flush",
        "self._strict or",
        "self._must_confirm or",
    ),
]
_BATCHES = [
    (
        "a batch credits logs that took no part",
        "COPY-22",
        "BatchCalls.flush",
        "upload_then_confirm(self, pending)",
        "upload_then_confirm(self, [p._replace(lease=g._lease) for p, g in zip(pending, batch)])",
    ),
    (
        "a batch confirm credits the wrong tenant",
        "COPY-22",
        "upload_then_confirm",
        "stored, held, strict",
        "stored, reversed(held), strict",
    ),
    (
        "a batch confirm answers in the order of names",
        "COPY-22",
        "confirm_together",
        "rows = call_store(",
        "leases = sorted(leases, key=lambda lease: lease._name)\nrows = call_store(",
    ),
    (
        "one tenant's confirm counts for its whole batch",
        "COPY-22",
        "upload_then_confirm",
        "and is_held]",
        "and any(held)]",
    ),
    (
        "a batch confirms only its first tenant",
        "COPY-22",
        "upload_then_confirm",
        "and is_held]",
        "and held[0]]",
    ),
    (
        "a batch stores only its first segment",
        "COPY-22",
        "BatchCalls.upload",
        "put_all, parts)",
        "put_all, parts[:1]) * len(parts)",
    ),
    (
        "an async caller takes its batch's end for its flush",
        "COPY-22",
        "AsyncCommitQueue._wait_durable",
        "await _wait_uncancellable(shared.wait)",
        "await _wait_uncancellable(shared.wait)\nreturn",
    ),
    (
        "a batch renewal credits the wrong tenant",
        "HOLD-5",
        "_renew",
        "store.renew(renewals)",
        "store.renew(renewals)[::-1]",
    ),
    (
        "one tenant's renewal counts for its whole batch",
        "HOLD-5",
        "_renew",
        "if granted:",
        "if any(answer[2] for answer in answers):",
    ),
    (
        "one tenant's refusal ends its whole batch",
        "HOLD-5",
        "_renew",
        "if granted:",
        "if all(answer[2] for answer in answers):",
    ),
]
_AGEING = [
    ("a prune ignores retain", "COPY-13", "Snapshotter.prune", "self._retain_ms if", "0 if"),
    (
        "a prune keeps half of retain",
        "COPY-13",
        "Snapshotter.prune",
        "self._retain_ms if",
        "self._retain_ms // 2 if",
    ),
    (
        "an open ignores retain",
        "COPY-14",
        "Epoch.write_base_renew_and_sweep",
        "draft.time_ms, draft.retain_ms",
        "draft.time_ms, 0",
    ),
    (
        "a snapshot goes while the time after it is retained",
        "COPY-13",
        "trimmed",
        "is_past_retention(following.time_ms,",
        "is_past_retention(snapshots[index - 1].time_ms,",
    ),
    (
        "a prune ignores branches",
        "OPS-6",
        "garbage",
        ", *(branch.timeline for branch in history.branches)",
        "",
    ),
    (
        "a branch ages from its last snapshot",
        "OPS-6",
        "trimmed",
        "b.left_ms",
        "b.timeline.snapshots[-1].time_ms",
    ),
    (
        "a rollback drops earlier branches",
        "OPS-6",
        "Epoch.restart_from_file",
        "*branches, Branch(timeline, now_ms)",
        "Branch(timeline, now_ms),",
    ),
    (
        "an open drops branches",
        "OPS-6",
        "open_tenant",
        "write_base_renew_and_sweep(start, history,",
        "write_base_renew_and_sweep(start, HistoryTree(history.timeline),",
    ),
    (
        "an import keeps no branch",
        "COPY-18",
        "import_image",
        "if start.previous_base:",
        "if False:",
    ),
    (
        "an undo goes to the last snapshot",
        "OPS-6",
        "rollback",
        "points.end(base.history.timeline)",
        "base.history.timeline.snapshots[-1].position",
    ),
    (
        "a branch is kept for ever",
        "COPY-13",
        "trimmed",
        "if not is_past_retention(b.left_ms, now_ms, retain_ms)",
        "",
    ),
    (
        "a prune keeps twice retain",
        "COPY-13",
        "Snapshotter.prune",
        "self._retain_ms if",
        "self._retain_ms * 2 if",
    ),
    (
        "a segment is dated by its first commit",
        "OPS-3",
        "Log.append",
        "segment.time_ms = wall_ms",
        "",
    ),
    (
        "a time gives the flush after it",
        "OPS-3",
        "RestorePoints._position_at",
        "break",
        "return position",
    ),
]
_RECOVERIES = [
    (
        "recover takes any diagnosis for the right one",
        "OPS-9",
        "_require_accepted",
        "and not foretold:",
        "and not accept:",
    ),
    (
        "recover compares only what is saved",
        "OPS-9",
        "_require_accepted",
        "(accept.saved, accept.lost_through) == (found.saved, found.lost_through)",
        "accept.saved == found.saved",
    ),
    (
        "recover compares only where the loss ends",
        "OPS-9",
        "_require_accepted",
        "(accept.saved, accept.lost_through) == (found.saved, found.lost_through)",
        "accept.lost_through == found.lost_through",
    ),
    (
        "recover takes no diagnosis for consent",
        "OPS-9",
        "_require_accepted",
        "and not foretold:",
        "and accept and not foretold:",
    ),
    (
        "recover reports the diagnosis that it was given",
        "OPS-9",
        "_restart_from_salvage",
        "_require_accepted(diagnosis, accept)",
        "diagnosis = accept or diagnosis\n_require_accepted(diagnosis, accept)",
    ),
    (
        "recover checks the diagnosis before it has the lease",
        "OPS-9",
        "recover",
        "_catch_up(replica, key, report_epochs)",
        "look = partial(diagnose, router, organization, tenant_id)\n"
        "is_accepted = accept and look() == accept\n"
        "_catch_up(replica, key, report_epochs)\n"
        "with replica.new_epoch(key) as epoch:\n"
        "    given = look() if is_accepted else accept\n"
        "    return _restart_from_salvage(replica, epoch, problem, given, report)",
    ),
    (
        "a salvage stops one flush early",
        "OPS-8",
        "_restore_most",
        "bisect_left(positions, True, key=fails) - 1",
        "max(0, bisect_left(positions, True, key=fails) - 2)",
    ),
]

_BY_TEST = {
    "test_no_stop_in_a_call_breaks_a_promise": _SWEEPS,
    "test_no_stop_anywhere_breaks_a_promise": _SLOW_SWEEPS,
    "test_walks_break_no_promise[races]": _RACES,
    "test_walks_break_no_promise[rpo]": _LAGGING,
    "test_a_batch_in_any_order_credits_the_right_tenants": _BATCHES,
    "test_walks_break_no_promise[ageing]": _AGEING,
    "test_walks_break_no_promise[recoveries]": _RECOVERIES,
}
GUARDS = [
    Guard(f"races: {name}", *edit, f"models/test_races.py::{test}")
    for test, faults in _BY_TEST.items()
    for name, *edit in faults
]
