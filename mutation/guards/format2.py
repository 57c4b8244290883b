"""Guards of differences, the checksum, packs, garbage and the archive, which tests catch."""

from mutation.guard import Guard

PACKS = "tests/copies/test_packs.py::test_"
ARCHIVE = "tests/copies/test_archive.py::test_"
CLAIM = "tests/copies/test_claim.py::test_"
EXPORT = "tests/copies/test_export.py::test_"
GARBAGE = "tests/copies/test_garbage.py::test_"
SNAPSHOTS = "tests/router/test_snapshots.py::test_"

GUARDS = [
    Guard(
        "an epoch's first segment holds page 1 only if its commit wrote it",
        "COPY-26",
        "ChangeTracker.follow",
        "if self._is_first:",
        "if False:",
        "tests/ledger/test_capture.py::"
        "test_a_fallback_past_a_snapshot_of_the_file_as_sqlite_opened_it_restores_exactly",
    ),
    Guard(
        "a page that SQLite never wrote is left out of the checksum",
        "COPY-27",
        "ChangeTracker.follow",
        "if number not in pages:",
        "if False:",
        "tests/ledger/test_capture.py::test_pages_that_sqlite_adds_and_never_writes_are_captured",
    ),
    Guard(
        "a snapshot does not check the capture",
        "COPY-27",
        "SealedObjects.put_snapshot",
        "if name == manifest and unexplained:",
        "if False:",
        SNAPSHOTS + "a_capture_that_misses_a_page_is_reported_and_healed_by_the_next_snapshot",
    ),
    Guard(
        "a restore does not check its file",
        "COPY-27",
        "_Writer._checked_checksum",
        "header.checksum not in (None, checksum)",
        "False",
        SNAPSHOTS + "a_later_change_of_a_missed_page_is_refused_and_a_recovery_stops_before_it",
    ),
    Guard(
        "a damaged pack refuses the open although its segments are there",
        "COPY-21",
        "restore",
        "if not any(copy.kind in (Kind.PACK, Kind.MERGE) for copy in listing):",
        "if True:",
        PACKS + "the_segments_of_a_damaged_pack_are_used_and_kept",
    ),
    Guard(
        "a pack that landed late adds to a pinned history",
        "COPY-21",
        "restore_steps",
        "sequence <= last[epoch] and",
        "",
        PACKS + "a_pack_that_lands_late_adds_nothing_to_a_pinned_history",
    ),
    Guard(
        "a pack's retry seals anew",
        "COPY-2",
        "Packer.store",
        "run.pack or self._sealed",
        "self._sealed",
        PACKS + "a_retry_sends_the_same_bytes",
    ),
    Guard(
        "a reader with no lease trusts its first listing",
        "COPY-30",
        "CopiesView.__init__",
        "self._list_twice()",
        "self.objects.listing()",
        EXPORT + "a_listing_that_missed_both_a_pack_and_its_segments_gets_that_pack",
    ),
    Guard(
        "a snapshot waits for its deletes",
        "COPY-28",
        "Collector.delete_later",
        "self._submit(objects, job, is_all=is_all)",
        "job()",
        SNAPSHOTS + "no_snapshot_or_handoff_waits_for_deletes_and_their_failure_is_reported",
    ),
    Guard(
        "later segments may be deleted before the first",
        "COPY-28",
        "in_stages",
        "span_of(copy).first == 1",
        "False",
        GARBAGE + "each_stage_leaves_nothing_that_looks_like_damage",
    ),
    Guard(
        "any archive passes for the tenant's",
        "COPY-29",
        "require_archive",
        "wanted == {_id_in(archive, ID_NAME)}",
        "True",
        ARCHIVE + "a_missing_or_wrong_one_is_refused_by_name",
    ),
    Guard(
        "a second deployment may use the archive",
        "COPY-29",
        "require_claim",
        "_token(copies, found)",
        "'any'",
        CLAIM + "another_deployment_stores_and_deletes_nothing_there",
    ),
    Guard(
        "the copy store that was moved from keeps its claim",
        "COPY-29",
        "move_claim",
        "token != _token(target, found)",
        "False",
        CLAIM + "after_a_move_the_old_copy_store_stores_and_deletes_nothing_there",
    ),
    Guard(
        "a snapshot sees the WAL as the capture did",
        "COPY-27",
        "Ledger.pin",
        "cache(self._search_of_wal())",
        "self._wal_offsets.copy().copy",
        SNAPSHOTS + "a_capture_that_misses_a_page_is_reported_and_healed_by_the_next_snapshot",
    ),
    Guard(
        "a swapped archive ends the only whole ledger",
        "COPY-29",
        "Handle._on_copying",
        "and not isinstance(error, WrongArchiveError)",
        "",
        ARCHIVE + "an_owner_whose_archive_is_swapped_stores_nothing_there_and_serves_on",
    ),
]
