"""Broken guards of the protocol, to which the simulation of the whole system must object."""

from mutation.guard import Guard

_WALKS = "models/test_simulation.py::test_seeded_walks_break_no_promise"
_WALKS_TOGETHER = "models/test_races.py::test_a_batch_in_any_order_credits_the_right_tenants"

STORIES: dict[str, str] = {}
"""By guard, the story in models/simulation/pinned.py that goes wrong without it."""


def _guard(story: str, name: str, requirement: str, function: str, old: str, new: str) -> Guard:
    """The quick run's random walks must find it unaided. `story` only illustrates it."""
    walks = _WALKS_TOGETHER if requirement == "COPY-22" else _WALKS
    guard = Guard(f"simulation: {name}", requirement, function, old, new, walks)
    STORIES[guard.name] = story
    return guard


GUARDS = [
    _guard(
        "upload_after_a_takeover",
        "a flush does not confirm",
        "COPY-3",
        "SingleCalls.confirm",
        "segment.lease.confirm()",
        "",
    ),
    _guard(
        "takeover_before_an_upload_lands",
        "a flush confirms before it uploads",
        "COPY-3",
        "upload_then_confirm",
        "stored = calls.upload(pending)\nheld = calls.confirm(pending)",
        "held = calls.confirm(pending)\nstored = calls.upload(pending)",
    ),
    _guard(
        "shared_upload_after_a_takeover",
        "a shared flush does not confirm",
        "COPY-22",
        "BatchCalls.confirm",
        "confirm_together(self._leases, [segment.lease for segment in pending])",
        "[True] * len(pending)",
    ),
    _guard(
        "takeover_before_a_shared_upload_lands",
        "a shared flush confirms before it uploads",
        "COPY-22",
        "BatchCalls.flush",
        "for flushed in upload_then_confirm(self, pending):",
        "calls, held = BatchCalls(self._leases, self._copies), self.confirm(pending)\n"
        "calls.confirm = lambda _: held\n"
        "for flushed in upload_then_confirm(calls, pending):",
    ),
    _guard(
        "crash_right_after_the_first_write",
        "no renewal after the base",
        "COPY-8",
        "Epoch.write_base_renew_and_sweep",
        "self.lease.renew()",
        "",
    ),
    _guard(
        "late_import_beside_a_successor",
        "an open sweeps before its renewal",
        "COPY-14",
        "Epoch.write_base_renew_and_sweep",
        "self.lease.renew()",
        "storage.collector.sweep(start.sealed, start.listing, snapshotter.garbage(start.listing))\n"
        "self.lease.renew()",
    ),
    _guard(
        "snapshots_by_a_deposed_owner",
        "a prune does not confirm",
        "COPY-13",
        "Snapshotter.prune",
        "self._lease.confirm()",
        "",
    ),
    _guard(
        "slow_forget_beside_a_new_life",
        "forget deletes above its floor",
        "COPY-15",
        "forget_tenant",
        "plan.forgotten(objects.listing(), epoch.lease.epoch)",
        "objects.listing()",
    ),
    _guard(
        "open_after_half_a_forget",
        "an open ignores the floor",
        "COPY-15",
        "newest_base",
        "plan.base_to_continue(listing, row.floor)",
        "plan.base_to_continue(listing, 0)",
    ),
    _guard(
        "read_beside_an_upload",
        "a read does not wait for the flush",
        "COPY-5",
        "Commit.must_flush",
        "self._newest_segment_seen >",
        "self._wrote and self._newest_segment_seen >",
    ),
    _guard(
        "strict_read_by_a_deposed_owner",
        "a strict read does not confirm",
        "COPY-5",
        "Commit.unlock",
        "self._must_confirm = self._strict and not self._wrote",
        "self._must_confirm = False",
    ),
    _guard(
        "reported_segment_deleted",
        "no check against the watermark",
        "COPY-10",
        "Storage.find_history",
        "if plan.ends_before_watermark(head, row):",
        "if False:",
    ),
    _guard(
        "opener_deposed_before_its_listing",
        "damage is reported without a confirm",
        "COPY-12",
        "Epoch.confirming_before_errors",
        "self.lease.confirm()",
        "",
    ),
    _guard(
        "takeover_between_upload_and_confirm",
        "an unknown outcome is reported as a refusal",
        "COPY-6",
        "Commit._raise_if_written",
        "if self._wrote and",
        "if False and",
    ),
    _guard(
        "write_after_rpo_has_passed",
        "nothing waits for a flush that is rpo old",
        "COPY-7",
        "Log.is_overdue",
        "waiting[0].begun_at >= rpo",
        "waiting[0].begun_at >= rpo * 1000",
    ),
    _guard(
        "handoff_beside_an_upload",
        "a handoff does not flush",
        "ROUTE-4",
        "Handle._hand_off",
        "self.log.flush_all()",
        "pass",
    ),
    _guard(
        "newest_snapshot_damaged",
        "no fallback to an older snapshot",
        "COPY-9",
        "restore",
        "if snapshot == timeline.snapshots[0]:",
        "if True:",
    ),
    _guard(
        "read_by_an_owner_that_is_cut_off",
        "the fence never closes",
        "HOLD-2",
        "is_inside_fence",
        "rules.is_inside_fence( lease._runtime.monotonic(), lease._deadline )",
        "True",
    ),
]
