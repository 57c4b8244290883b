"""Broken guards of reads, snapshots beside them and time limits, which the models must catch."""

from mutation.guard import Guard
from mutation.guards.simulation import STORIES

_PAIRS = "models/test_races.py::test_no_stop_in_a_call_breaks_a_promise"
_PINNED = "models/test_simulation.py::test_a_pinned_story_breaks_no_promise"
_STEPS = "models/test_steps.py::test_"


def _guard(name: str, requirement: str, function: str, old: str, new: str, check: str) -> Guard:
    return Guard(f"reads: {name}", requirement, function, old, new, check)


def _shown(story: str, name: str, function: str, old: str, new: str) -> Guard:
    """A guard of READ-3 whose story, in models/simulation/pinned.py, gets a diagram."""
    guard = _guard(name, "READ-3", function, old, new, f"{_PINNED}[{story}]")
    STORIES[guard.name] = story
    return guard


GUARDS = [
    _shown(
        "read_before_the_log_hears_of_a_commit",
        "a read does not wait for a pending commit's capture",
        "Read._start",
        "self._wait_for_capture()",
        "pass",
    ),
    _shown(
        "commit_before_the_first_query_of_a_read",
        "BEGIN alone is taken to fix a read's view",
        "ReadTransaction._enter",
        "self._hold_view()",
        'self._view = self._raw.db.cursor()\nself._raw.execute_internal("BEGIN")',
    ),
    _guard(
        "a commit is marked as pending only after COMMIT",
        "READ-3",
        "Ledger.commit",
        "self.is_pending = True\nself._run_commit(sql)",
        "self._run_commit(sql)\nself.is_pending = True",
        _PAIRS,
    ),
    _guard(
        "a read asks the log before its view is fixed",
        "READ-3",
        "Read._start",
        "transaction.start()",
        "self._wait_for_capture()\n"
        "self._newest_segment_seen = self.handle.log.committed\n"
        "return transaction.start()",
        _PAIRS,
    ),
    _guard(
        "a read does not wait for its flush",
        "READ-3",
        "Read._start",
        "log.committed",
        "log.flushed",
        f"{_STEPS}a_read_ends_only_once_what_it_saw_is_flushed",
    ),
    _guard(
        "a read keeps no view",
        "READ-1",
        "ReadTransaction._enter",
        "self._hold_view()",
        "self._view = self._raw.db.cursor()",
        f"{_STEPS}a_paused_read_holds_nobody_up_and_keeps_its_view",
    ),
    _guard(
        "a read is not fenced at its end",
        "READ-2",
        "Commit.end",
        "if acknowledge and",
        "if acknowledge and type(self) is Commit and",
        f"{_STEPS}a_read_is_fenced_after_its_wait",
    ),
    _guard(
        "an async read is not fenced at its end",
        "READ-2",
        "AsyncCommitQueue._end",
        "if error is None:",
        "if error is None and type(commit) is Commit:",
        f"{_STEPS}a_read_is_fenced_after_its_wait",
    ),
    _guard(
        "a strict read does not confirm",
        "READ-2",
        "Commit.unlock",
        "self._strict and",
        "self._strict and type(self) is Commit and",
        f"{_STEPS}a_strict_read_on_a_reader_finds_its_lease_lost",
    ),
    _guard(
        "a snapshot pins and cuts without the commit lock",
        "READ-6",
        "SnapshotScheduler._store",
        "with self._ledger.commit_lock:",
        "if True:",
        _PAIRS,
    ),
    _guard(
        "a snapshot ignores the WAL's frames",
        "READ-6",
        "Ledger.pin",
        "cache(self._search_of_wal())",
        "dict",
        f"{_STEPS}a_paused_read_holds_nobody_up_and_keeps_its_view",
    ),
    _guard(
        "a snapshot reads frames that came after its position",
        "READ-6",
        "Ledger.pin",
        "cache(self._search_of_wal())",
        "lambda: self._wal_offsets",
        _PAIRS,
    ),
    _guard(
        "a checkpoint runs beside a read",
        "READ-5",
        "ReaderPool.if_unused",
        "if self.permits.holders:",
        "if False:",
        f"{_STEPS}a_read_that_never_ends_cannot_grow_the_wal",
    ),
    _guard(
        "a deadline after the local commit is reported as a refusal",
        "TIME-3",
        "Commit._raise_if_written",
        "if self._wrote and",
        "if self._wrote and type(error) is not TimeLimitError and",
        f"{_STEPS}a_deadline_during_the_flush_is_an_unknown_outcome",
    ),
]
