"""The embedded stores: leases and copies in SQLite files that many threads and processes share.

The two stores come first. Under each lies a `SqliteFile`, or a `ReadOnlyFile` if the file cannot be
written.

A file shrinks by SQLite's `auto_vacuum`: a commit that frees pages moves the file's last pages into
their place, and the next checkpoint cuts the end off (FILE-6). `reserve` explains how deletes work
on a full disk.
"""

from __future__ import annotations

import builtins
import fcntl
import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from tenure.calls import raise_if_interrupt, suppress_failure
from tenure.copies.store import BatchCopyStore
from tenure.disk import is_writable, make_file, make_folders
from tenure.errors import LeaseHeldError, StoreUnavailableError
from tenure.forking import ForkGuard, ForkSafeConnection, LockDescriptor
from tenure.lease.rules import LeaseRecord, has_expired
from tenure.lease.store import BatchLeaseStore, Decide, RuledLeaseStore
from tenure.runtime import Runtime
from tenure.stores.concurrency import CallBatcher
from tenure.stores.reserve import Reserve
from tenure.stores.rows import (
    COLUMNS,
    FORMAT,
    check_format,
    from_row,
    in_order,
    name_range,
    new_identity,
    to_row,
)
from tenure.waiting import FairLock, with_cleanup

T = TypeVar("T")

# The triggers refuse any change that the lease rules never make, whoever makes it (LEASE-8).
LEASE_SCHEMA = (
    """CREATE TABLE tenure_lease (
        name TEXT PRIMARY KEY,
        epoch INTEGER NOT NULL,
        owner TEXT,
        address TEXT,
        expires_ms INTEGER NOT NULL,
        floor INTEGER NOT NULL,
        watermark_epoch INTEGER NOT NULL,
        watermark_sequence INTEGER NOT NULL
    ) WITHOUT ROWID""",
    # REPLACE deletes a row without firing the delete trigger, so inserts are guarded too.
    """CREATE TRIGGER tenure_lease_insert BEFORE INSERT ON tenure_lease BEGIN
        SELECT RAISE(ABORT, 'tenure: a lease starts at epoch 1') WHERE NEW.epoch IS NOT 1;
        SELECT RAISE(ABORT, 'tenure: a lease is never replaced')
            WHERE EXISTS (SELECT 1 FROM tenure_lease WHERE name = NEW.name);
    END""",
    """CREATE TRIGGER tenure_lease_update BEFORE UPDATE ON tenure_lease BEGIN
        SELECT RAISE(ABORT, 'tenure: a lease is never renamed') WHERE NEW.name IS NOT OLD.name;
        SELECT RAISE(ABORT, 'tenure: an epoch never goes back or skips')
            WHERE NEW.epoch NOT IN (OLD.epoch, OLD.epoch + 1);
        SELECT RAISE(ABORT, 'tenure: an epoch has one owner')
            WHERE NEW.epoch = OLD.epoch AND NEW.owner NOT NULL AND NEW.owner IS NOT OLD.owner;
        SELECT RAISE(ABORT, 'tenure: the floor never falls') WHERE NEW.floor < OLD.floor;
        SELECT RAISE(ABORT, 'tenure: the watermark never falls')
            WHERE (NEW.watermark_epoch, NEW.watermark_sequence)
                < (OLD.watermark_epoch, OLD.watermark_sequence);
    END""",
    """CREATE TRIGGER tenure_lease_delete BEFORE DELETE ON tenure_lease BEGIN
        SELECT RAISE(ABORT, 'tenure: a lease is never deleted');
    END""",
)
COPY_SCHEMA = ("CREATE TABLE tenure_copy (name TEXT PRIMARY KEY, data BLOB NOT NULL)",)

_LEASES = "tenure_lease"
_READ_LEASE = f"SELECT {COLUMNS} FROM tenure_lease WHERE name = ?"
_READ_LEASES = f"SELECT {COLUMNS} FROM tenure_lease WHERE name IN ({{slots}})"
_LIST_LEASES = f"""SELECT {COLUMNS} FROM tenure_lease
    WHERE name >= max(?1, ?3) AND name < ?2 AND name != ?3 ORDER BY name LIMIT ?4"""
_INSERT_LEASE = f"INSERT INTO tenure_lease ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_UPDATE_LEASE = """UPDATE tenure_lease SET epoch = ?2, owner = ?3, address = ?4, expires_ms = ?5,
    floor = ?6, watermark_epoch = ?7, watermark_sequence = ?8 WHERE name = ?1"""

_COPIES = "tenure_copy"
_PUT = "INSERT INTO tenure_copy VALUES (?, ?) ON CONFLICT DO NOTHING"
_GET = "SELECT data FROM tenure_copy WHERE name = ?"
_LIST = "SELECT name FROM tenure_copy WHERE name >= ? AND name < ?"
_MEASURE = "SELECT total(length(data)) FROM tenure_copy WHERE name IN ({slots})"
_DELETE = "DELETE FROM tenure_copy WHERE name IN ({slots})"

MAX_DELETE_BYTES = 4 << 20
"""How much one transaction deletes. It writes about as much to the WAL, and puts wait for it."""
MAX_UNRESERVED_BYTES = 32 << 10
"""How much may be put between two looks at the reserve. To look at each put would slow commits."""


class SqliteLeaseStore(RuledLeaseStore, BatchLeaseStore):
    """Leases for the processes of one machine. Expiry is judged on that machine's clock."""

    def __init__(self, path: Path, runtime: Runtime) -> None:
        self._runtime = runtime
        self._file = open_file(path, _LEASES, LEASE_SCHEMA, runtime)

    def identity(self) -> str:
        return self._file.identity

    def now_ms(self) -> int:
        return self._runtime.wall_ms()

    def read(self, name: str) -> LeaseRecord:
        for _, record in map(from_row, self._file.read(_READ_LEASE, (name,))):
            return record
        return LeaseRecord()

    def read_all(self, names: Sequence[str]) -> Sequence[LeaseRecord]:
        return in_order(names, self._file.read(_with_slots(_READ_LEASES, names), names))

    def list(self, prefix: str, after: str, limit: int) -> builtins.list[tuple[str, LeaseRecord]]:
        rows = self._file.read(_LIST_LEASES, (*name_range(prefix), after, limit))
        return [from_row(row) for row in rows]

    def acquire(self, name: str, owner: str, address: str | None, ttl_ms: int) -> LeaseRecord:
        # Refuse a live lease after a plain read. Replicas that poll for it would otherwise keep
        # taking the write lock, which its owner needs to renew.
        record = self.read(name)
        if not has_expired(record, self.now_ms()):
            raise LeaseHeldError(record)
        return super().acquire(name, owner, address, ttl_ms)

    def transact(self, names: Sequence[str], decide: Decide) -> None:
        def work(db: sqlite3.Connection) -> None:
            rows = dict(from_row(row) for name in names for row in db.execute(_READ_LEASE, (name,)))
            for name, record in decide(rows, self.now_ms()).items():
                db.execute(_UPDATE_LEASE if name in rows else _INSERT_LEASE, to_row(name, record))

        self._file.write_even_if_full(work)

    def close(self) -> None:
        self._file.close()


class SqliteCopyStore(BatchCopyStore):
    """Copies in one file. Concurrent puts share a transaction, and so its fsync."""

    _unreserved_bytes = 0

    def __init__(self, path: Path, runtime: Runtime) -> None:
        self._runtime = runtime
        self._file = open_file(path, _COPIES, COPY_SCHEMA, runtime)
        self._puts = CallBatcher(runtime, self._put_batch)

    def put_if_absent(self, name: str, data: bytes) -> bool:
        return self._puts.call((name, data))

    def put_all(self, objects: Sequence[tuple[str, bytes]]) -> Sequence[bool]:
        return self._puts.call_all(objects)

    def _put_batch(self, objects: Sequence[tuple[str, bytes]]) -> Sequence[bool]:
        size_bytes = sum(len(name) + len(data) for name, data in objects)
        self._unreserved_bytes += size_bytes
        if self._unreserved_bytes > MAX_UNRESERVED_BYTES:
            self._file.reserve_for(size_bytes)
            self._unreserved_bytes = 0
        if len(objects) == 1:
            return [self._file.write_statement(_PUT, objects[0]) == 1]
        return self._file.write(lambda db: [db.execute(_PUT, o).rowcount == 1 for o in objects])

    def get(self, name: str) -> bytes | None:
        for (data,) in self._file.read(_GET, (name,)):
            return bytes(data)
        return None

    def list(self, prefix: str) -> builtins.list[str]:
        return [name for (name,) in self._file.read(_LIST, name_range(prefix))]

    def delete(self, name: str) -> None:
        self.delete_many([name])

    def delete_many(self, names: Sequence[str]) -> None:
        """Delete in one transaction, or half by half if the objects are too large for one."""
        [(size_bytes,)] = self._file.read(_with_slots(_MEASURE, names), names)
        half = len(names) // 2
        if half and size_bytes > MAX_DELETE_BYTES:
            self.delete_many(names[:half])
            self._runtime.sleep(_GIVE_WAY_S)
            self.delete_many(names[half:])
        else:
            self._file.erase(lambda db: db.execute(_with_slots(_DELETE, names), names))

    def close(self) -> None:
        self._file.close()


def _with_slots(sql: str, values: Sequence[object]) -> str:
    return sql.format(slots=",".join("?" * len(values)))


LOCK_TIMEOUT_S = 10.0
MAX_REBUILD_BYTES = 128 << 20
"""A file that holds more is not rebuilt, as all writers wait for that, and it is done in memory."""

_POLL_S = 0.0005
_GIVE_WAY_S = 2 * _POLL_S  # long enough for a process that polls for the lock to find it free
_USUAL_MODE = 0o644
_PRIVATE_MODE = 0o600
_SETUP = (
    "PRAGMA journal_mode = WAL",
    "PRAGMA synchronous = FULL",
    "PRAGMA fullfsync = ON",
    "PRAGMA secure_delete = ON",
    "PRAGMA journal_size_limit = 16777216",
)
# This takes effect only before a file's first page is written, or at a VACUUM.
_SHRINK_FROM_NOW = "PRAGMA auto_vacuum = FULL"
_CHECKPOINT = "PRAGMA wal_checkpoint(PASSIVE)"
_CHECKPOINT_AND_EMPTY = "PRAGMA wal_checkpoint(TRUNCATE)"
_REBUILD = f"{_SHRINK_FROM_NOW}; PRAGMA temp_store = MEMORY; VACUUM; {_CHECKPOINT_AND_EMPTY}"
_NO_WAITS = "PRAGMA busy_timeout = 0; "
_USUAL_WAITS = f"PRAGMA busy_timeout = {LOCK_TIMEOUT_S * 1000:.0f}"
_READ_USE = """SELECT auto_vacuum, (page_count - freelist_count) * page_size
    FROM pragma_auto_vacuum, pragma_page_count, pragma_freelist_count, pragma_page_size"""
_COUNT_PAGES = "PRAGMA page_count"
_READ_PAGE_SIZE = "PRAGMA page_size"
_NO_SHARED_INDEX = "PRAGMA locking_mode = EXCLUSIVE"
_BEGIN = "BEGIN IMMEDIATE"
_CREATE_META = "CREATE TABLE IF NOT EXISTS tenure_meta (name TEXT PRIMARY KEY, value TEXT NOT NULL)"
_FILL_META = "INSERT OR IGNORE INTO tenure_meta VALUES ('format', ?), ('id', ?)"
_READ_META = "SELECT value FROM tenure_meta WHERE name IN ('format', 'id') ORDER BY name"
_FIND = "SELECT 1 FROM sqlite_master WHERE name = ?"


def open_file(
    path: Path, table: str, schema: Sequence[str], runtime: Runtime
) -> SqliteFile | ReadOnlyFile:
    """Open the file, running `schema` if `table` is missing. An unwritable one is only read."""
    # The folder must be unwritable too. `ReadOnlyFile` takes no lock, so SQLite would take it for
    # the last connection and delete the WAL on closing, if it could.
    if os.path.isfile(path) and not any(map(is_writable, (path, path.parent))):
        return ReadOnlyFile(path, runtime)
    return SqliteFile(path, table, schema, runtime)


class SqliteFile:
    """A store's file, with one connection for writes and one for reads.

    A read therefore never waits for a write.
    """

    _page_bytes = 4096  # SQLite's default, until the file has been read

    def __init__(self, path: Path, table: str, schema: Sequence[str], runtime: Runtime) -> None:
        self._path = path
        self._lock_path = Path(f"{path}.lock")
        self._runtime = runtime
        self._fork_guard = ForkGuard()
        self._writing = FairLock(runtime)
        self._reading = runtime.lock()
        self._reserve = Reserve(path)
        self._resources = ExitStack()
        try:
            self._open(table, schema)
        except BaseException as error:
            self._resources.close()
            if isinstance(error, OSError | sqlite3.Error):
                raise _unavailable(self._path, error) from error
            raise

    def _open(self, table: str, schema: Sequence[str]) -> None:
        make_folders(self._path.parent)
        # We create the file, because SQLite gives the WAL and its index this file's owner and mode.
        make_file(self._path, _USUAL_MODE)
        self._lock = self._open_lock()
        self._resources.callback(lambda: self._lock.close())
        self._writer = self._connect()
        self._reader = self._connect()

        def create(db: sqlite3.Connection) -> str:
            db.execute(_CREATE_META)
            db.execute(_FILL_META, (FORMAT, new_identity()))
            [(version,), (identity,)] = db.execute(_READ_META)
            check_format(version)
            if not db.execute(_FIND, (table,)).fetchall():
                for sql in schema:
                    db.execute(sql)
            return str(identity)

        def set_up_and_create() -> str:
            if not self._path.stat().st_size:
                self._writer.execute(_SHRINK_FROM_NOW)
            for sql in _SETUP:
                self._writer.execute(sql).fetchall()
            [(self._page_bytes,)] = self._writer.execute(_READ_PAGE_SIZE)
            return self._transact(create)

        # Even a reader needs space, for the WAL's index.
        self.identity = self._with_room(set_up_and_create)

    def _open_lock(self) -> LockDescriptor:
        make_file(self._lock_path, _PRIVATE_MODE)
        return LockDescriptor(self._lock_path, os.O_RDWR)

    def _connect(self) -> sqlite3.Connection:
        db = ForkSafeConnection(self._path, timeout=LOCK_TIMEOUT_S, isolation_level=None)
        self._resources.callback(db.close)
        return db

    def read(self, sql: str, parameters: Sequence[object]) -> list[Any]:
        self._fork_guard.check()
        try:
            with self._reading:
                return self._reader.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise _unavailable(self._path, error) from error

    def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` as one durable transaction, with every other writer kept out."""
        return self._exclusively(partial(self._transact, work))

    def write_statement(self, sql: str, parameters: Sequence[object]) -> int:
        """`write` for one statement, which saves a BEGIN and a COMMIT. Counts the rows changed."""
        return self._exclusively(lambda: self._writer.execute(sql, parameters).rowcount)

    def reserve_for(self, more_bytes: int) -> None:
        """Make the reserve whole, for a file that is about to grow. Raises if the disk is full."""
        self._exclusively(partial(self._fit_reserve, more_bytes))

    def write_even_if_full(self, work: Callable[[sqlite3.Connection], object]) -> None:
        """`write`, for a change that the clearing of a full disk depends on (FILE-7)."""
        self._with_room(partial(self._transact, work))

    def erase(self, work: Callable[[sqlite3.Connection], object]) -> None:
        """`write_even_if_full`, and then give back the space that `work` has freed (FILE-6)."""

        def erase_and_shrink() -> None:
            self._transact(work)
            # A WAL that keeps its length makes commits faster, so it is emptied only in need.
            self._try(_CHECKPOINT_AND_EMPTY if self._reserve.is_needed() else _CHECKPOINT)
            [(shrinks, used_bytes)] = self._writer.execute(_READ_USE)
            if not shrinks and used_bytes <= min(MAX_REBUILD_BYTES, self._reserve.free_bytes() / 2):
                self._try(_REBUILD)

        self._with_room(erase_and_shrink)

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def transact() -> T:
            self._writer.execute(_BEGIN)
            result = work(self._writer)
            self._writer.commit()
            return result

        return with_cleanup(transact, self._writer.rollback)

    def _with_room(self, work: Callable[[], T]) -> T:
        """Run `work` exclusively, and lend it the reserve if the disk is nearly full."""

        def borrow_and_work() -> T:
            if self._reserve.is_needed():
                self._reserve.release()
                self._try(_CHECKPOINT)  # the WAL then starts over, in the space that it has
            return work()

        def put_back() -> None:
            with suppress_failure(OSError, sqlite3.Error):
                self._fit_reserve()

        return self._exclusively(partial(with_cleanup, borrow_and_work, put_back))

    def _fit_reserve(self, more_bytes: int = 0) -> None:
        [(pages,)] = self._writer.execute(_COUNT_PAGES)
        self._reserve.fit(pages * self._page_bytes + more_bytes)

    def _try(self, script: str) -> None:
        """Run SQL that only tidies the file, and whose failure therefore fails no call.

        It waits for no reader, such as a backup, because all writers would wait with it.
        """
        run = self._writer.executescript
        with suppress_failure(sqlite3.OperationalError):
            with_cleanup(partial(run, _NO_WAITS + script), partial(run, _USUAL_WAITS))

    def _exclusively(self, work: Callable[[], T]) -> T:
        """Run `work` with the writers of this process and of all others locked out.

        SQLite's own write lock is not enough. It is released before the checkpoint that follows a
        commit, and before SQLite 3.51.3 a write during that checkpoint can corrupt the file.
        """
        self._fork_guard.check()
        deadline = self._runtime.monotonic() + LOCK_TIMEOUT_S

        def lock_and_work() -> T:
            self._lock_file(deadline)
            return work()

        def with_file_lock() -> T:
            return with_cleanup(lock_and_work, lambda: fcntl.flock(self._lock, fcntl.LOCK_UN))

        try:
            return self._writing.run(with_file_lock, LOCK_TIMEOUT_S, self._locked)
        except (OSError, ValueError, sqlite3.Error) as error:
            raise _unavailable(self._path, error) from error

    def _lock_file(self, deadline: float) -> None:
        """Take the lock that processes share. It polls, because `flock` has no timeout."""
        # If a cleaner has removed the lock file, a lock on the old one keeps nobody out (FILE-3).
        if not self._lock.is_at(self._lock_path):
            stale, self._lock = self._lock, self._open_lock()
            stale.close()
        while True:
            try:
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if self._runtime.monotonic() >= deadline:
                    raise self._locked() from None
            self._runtime.sleep(_POLL_S)

    def close(self) -> None:
        self._fork_guard.check()

        def close_connections() -> None:
            with self._reading:
                self._resources.close()

        # Closing a connection under a running statement would crash the process.
        self._writing.run(close_connections, 2 * LOCK_TIMEOUT_S, self._locked)

    def _locked(self) -> StoreUnavailableError:
        return StoreUnavailableError(
            f"{self._path} has been locked for {LOCK_TIMEOUT_S:g} s;"
            " resume or end the process that is frozen in it"
        )


class ReadOnlyFile:
    """A store that can only be read, such as a mounted backup (FILE-4).

    SQLite can neither take locks there nor share its index of the WAL. The files may still be a
    view of a live store, so a read counts only if they did not change during it.
    """

    def __init__(self, path: Path, runtime: Runtime) -> None:
        self._path = path
        self._fork_guard = ForkGuard()
        self._reading = runtime.lock()
        self._db: sqlite3.Connection | None = None
        self._seen: list[object] = []
        [(version,), (self.identity,)] = self.read(_READ_META, ())
        check_format(version)

    def read(self, sql: str, parameters: Sequence[object]) -> list[Any]:
        self._fork_guard.check()
        try:
            with self._reading:
                rows = self._connection().execute(sql, parameters).fetchall()
                if self._stamps() == self._seen:
                    return rows
        except (OSError, sqlite3.Error) as error:
            raise _unavailable(self._path, error) from error
        raise _unavailable(self._path, "it is read-only here, and changed while it was read")

    def write(self, *_: object) -> NoReturn:
        raise _unavailable(self._path, "this user can only read it")

    write_statement = write_even_if_full = erase = reserve_for = write

    def close(self) -> None:
        with self._reading:
            if self._db:
                self._db.close()

    def _connection(self) -> sqlite3.Connection:
        """Return the connection, after reopening it if the files have changed."""
        stamps = self._stamps()
        if not self._db or stamps != self._seen:
            self.close()
            # `immutable` would ignore a WAL. If there is one, open without locks instead, and let
            # the pragma below keep the WAL's index in memory.
            options = "mode=ro&vfs=unix-none" if len(stamps) > 1 else "immutable=1"
            uri = f"{self._path.as_uri()}?{options}"
            self._db = ForkSafeConnection(uri, uri=True)
            self._db.execute(_NO_SHARED_INDEX)
            self._seen = stamps
        return self._db

    def _stamps(self) -> list[object]:
        """The inode, size and modification time of the file, and of its WAL if it has one."""
        files = (path.stat() for path in (self._path, Path(f"{self._path}-wal")) if path.exists())
        return [(file.st_ino, file.st_size, file.st_mtime_ns) for file in files]


def _unavailable(path: Path, cause: Exception | str) -> StoreUnavailableError:
    """The error to raise for `cause`, unless that is an interrupt, which is raised here."""
    if isinstance(cause, Exception):
        raise_if_interrupt(cause)
    return StoreUnavailableError(f"the store at {path} cannot be used: {cause}")
