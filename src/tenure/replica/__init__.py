"""What lies behind `Router` and `Tenant`: one replica and the tenants that it has open.

Start with the three protocols:

- epoch.py: the open, from acquiring the lease to serving; also the import and the forget.
- commit.py: one transaction, from its start to its acknowledgement. read.py: a read beside it.
- handle.py: an open tenant's states, and the handoff.

The replica as a whole:

- replica.py: `Replica`, the internal API that `Router` and the operations call.
- registry.py: the table of open tenants, and eviction.
- services.py, settings.py: the stores, threads and settings that all tenants share.
- workdir.py: the local files.
- aio.py, batcher.py, crowd.py: asyncio callers' commits, shared flushes and other calls.

For each open tenant:

- transaction_lock.py: one transaction at a time.
- snapshots.py: when to store a snapshot or a merge.
- migrations.py: bringing the schema up to date during the open.
- compact.py: erasing every trace of deleted rows.
"""
