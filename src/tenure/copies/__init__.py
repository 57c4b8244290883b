"""A ledger's sealed copies in the copy store. This package handles pages, and knows no SQL.

There are four kinds of copy. A *segment* holds the pages that some commits changed, and a
*snapshot* holds every page. A *merge* stands in for a run of segments. A *base* records which
history an epoch continues.

What is stored:

- store.py: the interface that a copy store implements.
- names.py, encoding.py: the names and the bytes of objects, as spec/format.md gives them.
- objects.py: reading and writing one tenant's objects.

Decisions, with no I/O:

- plan.py: timelines, and what to restore, keep and delete.
- merges.py: which segments to merge, and which merges a restore can use.

Writing, by the owner:

- log.py: the commits that wait to be stored, and the flush.
- snapshotter.py: snapshots, merges, and the deletion of old copies.

Reading:

- storage.py: finding a tenant's history, and checking it against the lease row.
- restore.py: building a ledger's file from that history.
- points.py: earlier states of a ledger, named by position or by time.
"""
