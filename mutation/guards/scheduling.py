"""Who waits for whom in a replica, and what an interrupted open, handoff or close leaves."""

from mutation.guard import Guard

EVICTION = "tests/router/test_eviction.py::test_"
HANDOFF = "tests/router/test_handoff.py::test_"
INTERRUPTED = "tests/router/test_interrupted_lifecycle.py::test_"

GUARDS = [
    Guard(
        "FairSemaphore.release takes no lock",
        "ROUTE-3",
        "FairSemaphore.release",
        "with self.lock:",
        "if True:",
        "tests/router/test_permits.py::test_a_release_cannot_miss_a_caller_who_is_about_to_queue",
    ),
    Guard(
        "an open evicts a tenant whose flush is stalled",
        "STALL-1",
        "Registry._evict",
        "filter(Handle.is_free_to_go, by_age)",
        "by_age",
        EVICTION + "a_tenant_whose_flush_is_stalled_is_passed_over",
    ),
    Guard(
        "idle handoffs queue behind stalled ones",
        "STALL-2",
        "Handle.handoff_key",
        "if self._in_flight or self.log.flushed < self.log.committed:",
        "if False:",
        HANDOFF + "handoffs_that_wait_for_the_copy_store_hold_up_no_idle_one[flush]",
    ),
    Guard(
        "an interrupted open renews its lease for ever",
        "STALL-3",
        "Epoch.__init__",
        "registry.defer(key, self._give_back)",
        "",
        INTERRUPTED + "an_interrupted_open_gives_its_lease_files_and_place_back",
    ),
    Guard(
        "nobody takes up a handoff that its caller has left",
        "STALL-3",
        "Handle._unfinished_handoff",
        "self.state is HANDING_OFF or is_untrusted",
        "is_untrusted",
        INTERRUPTED + "a_handoff_that_its_caller_has_left_goes_on_within_a_second",
    ),
    Guard(
        "a stopped ledger takes acknowledged commits with it",
        "LEDGER-2",
        "Handle._cancel_handoff",
        "if is_stopped and not may_lose_commits:",
        "if is_stopped:",
        HANDOFF + "an_open_hears_why_a_tampered_ledgers_commits_are_not_stored_yet",
    ),
]
