"""Merges are only a shortcut."""

from mutation.guard import Guard

CHECK = "tests/copies/test_merges.py::test_"

GUARDS = [
    Guard(
        "a merge that ends past the timeline is taken",
        "COPY-21",
        "restore_steps",
        " and sequence <= last[epoch]",
        "",
        CHECK + "a_deposed_owners_merge_brings_in_nothing_that_came_late",
    ),
    Guard(
        "a damaged merge refuses the open",
        "COPY-21",
        "restore",
        "if not any(copy.kind is Kind.MERGE for copy in listing):",
        "if True:",
        CHECK + "a_damaged_merge_loses_nothing",
    ),
    Guard(
        "a merge leaves out the pages of an attempt that failed",
        "COPY-21",
        "Backlog.add_segments",
        "self._tail.pages.update(pages)",
        "self._tail = self._tail._replace(pages=pages)",
        "tests/router/test_snapshots.py::test_a_merge_that_failed_is_made_good_after_the_next_commit",
    ),
]
