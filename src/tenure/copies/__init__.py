"""A ledger's sealed copies in the copy store. This package handles pages, and knows no SQL.

There are four kinds of copy. A *segment* holds what some commits changed, and a *snapshot* holds
every page. A *pack* replaces a run of segments. A *base* records which history an epoch continues.

What is stored:

- store.py: the interface that a copy store implements.
- archive.py: a second copy store, for packs and snapshots.
- names.py, encoding.py: the names and the bytes of objects, as spec/format.md gives them.
- objects.py, sealed.py: reading and writing one tenant's objects, as bytes and as pages.

Decisions, with no I/O:

- plan.py: timelines, and what to restore, keep and delete.
- steps.py: which objects a restore fetches.

Writing, by the owner:

- log.py: the commits that wait to be stored, and the flush.
- packs.py: packing the flushed segments.
- snapshotter.py: snapshots, and which old copies they make needless.
- garbage.py: deleting those.

Reading:

- storage.py: finding a tenant's history, and checking it against the lease row.
- restore.py: building a ledger's file from that history.
- points.py: earlier states of a ledger, named by position or by time.
"""
