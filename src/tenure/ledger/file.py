"""The live ledger's SQLite file: capturing each commit's pages, and holding it still for a copy.

SQLite runs in WAL mode, so a commit appends the pages that it changed to the write-ahead log, and
leaves the main file alone. Right after each commit, `Ledger` reads those pages back and hands them
to tenure's log. Applied in order, the captured pages give exactly the live ledger (LEDGER-1).

A *checkpoint* moves the WAL's pages into the main file, and empties the WAL. Only `Ledger` starts
one, so no page leaves the WAL before it is captured. It starts none beside a read (readers.py),
which may still need the old pages, so between two checkpoints the WAL only grows. For a snapshot,
`pin` holds checkpoints off too. It then reads each page from its newest frame in the WAL, or else
from the main file, while commits go on at the WAL's end (READ-6).

A reader sees a commit as soon as SQLite has made it, which is before the log has it. So each commit
is marked as *pending* until it is captured or has failed, and a read calls `wait_for_capture`
before it asks the log what it may have seen (READ-3).

All this holds only while nothing else writes the two files, so they are checked before each write
and checkpoint (LEDGER-2). If they have changed, or a commit may have missed the log, the ledger
*stops*: it refuses all further work, and the tenant must be opened again from its copies.
"""

import os
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from pathlib import Path

from tenure.errors import LimitError, TenantClosedError, UsageError
from tenure.forking import ForkSafeConnection
from tenure.ledger.changes import ChangeTracker
from tenure.ledger.raw_connection import RawConnection
from tenure.ledger.readers import DESCRIPTORS_PER_READER, ReaderPool
from tenure.ledger.session_state import StateSwitcher
from tenure.ledger.setup import NO_SETUP, ConnectionSetup
from tenure.ledger.wal import TamperedError, WatchedFile, find_pages, read_frames
from tenure.pages import Changes, Image
from tenure.runtime import Runtime
from tenure.waiting import FairSemaphore, with_cleanup

OLDEST_SQLITE = (3, 35)
# A commit that leaves the WAL larger than this is followed by a checkpoint, if nothing prevents it.
CHECKPOINT_BYTES = 4 << 20
# Past this size, the reads that prevent a checkpoint are ended (READ-5).
MAX_WAL_BYTES = 256 << 20
# The writer and tenure each open the main file and the WAL, and so does the first reader.
DESCRIPTORS_PER_LEDGER = 4 + DESCRIPTORS_PER_READER

_MAX_PAGE_BYTES = 1 << 16
_SPILL_TO_DISK = "PRAGMA temp_store = FILE"  # STALL-4
# SQLite allocates 20 pages at once for a new cache, unless that is too small for them. Starting it
# small, and then restoring its usual limit, saves 70 KB on a connection that reads little.
_GROW_CACHE_ON_DEMAND = (
    "PRAGMA cache_size = 2",
    "PRAGMA shrink_memory",
    "PRAGMA schema_version",
    "PRAGMA cache_size = -2000",
)
_NEVER_SPILL = "PRAGMA main.cache_spill = 2147483647"
_SPILL = "PRAGMA main.cache_spill = 1"
_WRITER_SETUP = (
    "PRAGMA synchronous = OFF",  # durability comes from the copies
    "PRAGMA journal_mode = WAL",
    "PRAGMA wal_autocheckpoint = 0",
    # Keep uncommitted pages out of the WAL. Before SQLite 3.50.2, such a spill and a ROLLBACK TO
    # can leave committed frames with no salt, which wal.py would take for tampering. OFF would keep
    # temporary tables in memory too, so this is a number of pages that no ledger reaches.
    _NEVER_SPILL,
    "PRAGMA secure_delete = ON",
    _SPILL_TO_DISK,
    "SELECT count(*) FROM sqlite_master",  # creates the WAL
    *_GROW_CACHE_ON_DEMAND,
)
_READER_SETUP = "PRAGMA query_only = ON", _SPILL_TO_DISK, *_GROW_CACHE_ON_DEMAND
_VACUUM = "VACUUM"
_PAGE_SIZE = "PRAGMA page_size"
_MAX_PAGES = "PRAGMA max_page_count = {}"
_FOREIGN_KEYS = "PRAGMA foreign_keys = {:d}"
_CHECKPOINT = "PRAGMA wal_checkpoint(PASSIVE)"
_EMPTY_WAL = "PRAGMA wal_checkpoint(TRUNCATE)"
_PLAIN = "PRAGMA journal_mode = DELETE"
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
# The low byte of SQLite's extended result code is its primary code.
_PRIMARY_CODE = 0xFF


class Ledger:
    """The live SQLite file of one open tenant. Its caller runs one transaction at a time.

    `reader_budget` has a permit for each reader after the first. With none, there is one reader.
    `checksum` is that of the file as it is given.
    """

    def __init__(
        self,
        path: Path,
        runtime: Runtime,
        max_bytes: int,
        foreign_keys: bool,
        setup: ConnectionSetup = NO_SETUP,
        reader_budget: FairSemaphore | None = None,
        checksum: int = 0,
    ) -> None:
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            raise UsageError(f"SQLite {sqlite3.sqlite_version} is too old; tenure needs 3.35")
        self._connect = partial(RawConnection, path, runtime, setup)
        self._set_foreign_keys = _FOREIGN_KEYS.format(foreign_keys)
        with path.open("a+b") as file:
            first_bytes = os.pread(file.fileno(), _MAX_PAGE_BYTES, 0)
        with ExitStack() as opened:
            self.raw = raw = opened.enter_context(closing(self._connect(read_only=False)))
            for sql in *_WRITER_SETUP, self._set_foreign_keys:
                raw.execute_internal(sql)
            [(self._page_size,)] = raw.execute_internal(_PAGE_SIZE)
            raw.execute_internal(_MAX_PAGES.format(max_bytes // self._page_size))
            self.writer = StateSwitcher(raw)
            self._main = opened.enter_context(closing(WatchedFile(path)))
            self._wal = opened.enter_context(closing(WatchedFile(Path(f"{path}-wal"))))
            self._wal_offsets: dict[int, int] = {}
            """Where the newest version of each page in the WAL lies."""
            first_page = first_bytes[: self._page_size]
            self._tracker = ChangeTracker(checksum, first_page, self._read_page)
            opened.pop_all()
        self.readers = ReaderPool(runtime, self._connect_reader, reader_budget)
        self.commit_lock = runtime.lock()
        """Held from a COMMIT until the log has its pages. Otherwise the two stand at one commit."""
        self.size_bytes = self._main.known.size
        self.on_untrusted: Callable[[], None] = lambda: None
        """Called if the ledger stops itself. It must not wait, as `raw.lock` may be held."""
        self.is_pending = False
        self._pinned = False

    # Commits.

    def commit(
        self, sql: str, take_pages: Callable[[Changes], None], may_write: bool = True
    ) -> None:
        """Run a statement that commits, and call `take_pages` with the pages it wrote, if any.

        If anything is raised before that call, the commit is never read or stored: either SQLite
        did not commit, or the ledger stops (LEDGER-12). Without `may_write` the files are checked
        only if the WAL's size shows a write after all.
        """
        with self.commit_lock:
            try:
                if may_write or self._wal.has_grown():
                    self._check_files()
                self.is_pending = True
                self._run_commit(sql)
                if not may_write and self._wal.has_grown():
                    may_write = True
                    self._main.check()
                wrote = may_write and self._capture(take_pages)
                self.is_pending = False
            except TamperedError:
                raise self.stop_as_untrusted() from None
            except BaseException:
                if self.is_pending:
                    # The live file may hold a commit that the log lacks, so nobody may read it.
                    self.stop_as_untrusted()
                raise
            if wrote and self._wal.known.size > CHECKPOINT_BYTES and not self._pinned:
                # The commit is already in the log, so a failed checkpoint must not fail it. If the
                # files are left in a bad state, the next commit's check finds that.
                with suppress(sqlite3.Error, TamperedError):
                    self.readers.if_unused(self._checkpoint)

    def vacuum(self, take_pages: Callable[[Changes], None]) -> None:
        """COPY-31: with no spill, SQLite would hold both the old and the new ledger in memory.

        A VACUUM has no savepoint, so its spill is harmless.
        """

        def spill_and_vacuum() -> None:
            self.raw.execute_internal(_SPILL)
            self.commit(_VACUUM, take_pages)

        with_cleanup(spill_and_vacuum, self._stop_spilling)

    def _stop_spilling(self) -> None:
        if not self.raw.stopped:
            self.raw.execute_internal(_NEVER_SPILL)

    def _run_commit(self, sql: str) -> None:
        try:
            self.raw.execute_internal(sql)
        except BaseException:
            # With no whole commit in the WAL, SQLite did not commit. Remove any frames that it
            # wrote, as on a full disk, so that the ledger can go on.
            if not read_frames(self._wal, self._wal.current_stamp().size):
                self._wal.truncate_to_known()
                self.is_pending = False
            raise

    def _capture(self, take_pages: Callable[[Changes], None]) -> bool:
        """Pass the WAL's new commit to `take_pages`. Return False if the commit wrote nothing."""
        stamp = self._wal.current_stamp()
        if stamp == self._wal.known:
            return False
        commit = read_frames(self._wal, stamp.size)
        if not commit:
            raise TamperedError
        page_count = self.size_bytes // self._page_size
        changes = self._tracker.follow(commit, page_count, self._read_page)
        # The pages go to the log before the WAL is marked as read. An exception, such as a signal
        # handler's, can come between the two. In this order the WAL then fails its next check, so
        # nothing more commits. In the other order the files would look sound while the log lacked a
        # commit, and only the `except` in `commit`, which can be interrupted too, would prevent a
        # gap.
        take_pages(changes)
        self._wal_offsets |= commit.offsets
        self.size_bytes = changes.page_size * changes.page_count
        self._wal.known = stamp
        return True

    def _read_page(self, number: int) -> bytes:
        """The page as of the last commit that was captured. It is zeros if it was never written."""
        size = self._page_size
        if frame := self._wal_offsets.get(number):
            return self._wal.read(size, frame)
        offset = (number - 1) * size
        return self._main.read(size, offset) if offset < self._main.known.size else bytes(size)

    # Reads.

    def _connect_reader(self) -> StateSwitcher:
        """Open a reader. It finds the files by name, so they must still be the writer's."""
        with ExitStack() as opened:
            try:
                self._check_same_files()
                raw = opened.enter_context(closing(self._connect(read_only=True)))
                for sql in *_READER_SETUP, self._set_foreign_keys:
                    raw.execute_internal(sql)
                reader = StateSwitcher(raw)
            except TamperedError:
                raise self.stop_as_untrusted() from None
            except sqlite3.Error as error:
                if self.raw.stopped:
                    raise self.stop_as_untrusted() from None
                raise LimitError(f"no reader can be opened; check `ulimit -n`: {error}") from error
            opened.pop_all()
        return reader

    def may_show_pending_commit(self) -> bool:
        """Whether a reader can see a commit by now that the log may not have."""
        # A commit that has written no frame yet cannot be seen. A VACUUM is in that state for long.
        return self.is_pending and self._wal.has_grown()

    def wait_for_capture(self) -> None:
        """READ-3: return once the log has every commit that a reader can see by now, or raise."""
        with self.commit_lock:
            if self.is_pending:
                raise self.stop_as_untrusted()

    # Snapshots and checkpoints.

    def pin(self) -> Image:
        """Return the ledger as of its last commit. No checkpoint runs until `unpin`."""
        with self.commit_lock:
            self._check_or_stop()
            self._pinned = True
            # The WAL only grows while it is pinned, so it is searched later, with no lock.
            read = partial(self._read_image, cache(self._search_of_wal()))
            page_count = self.size_bytes // self._page_size
            return Image(read, self._page_size, page_count, self._tracker.checksum)

    def _search_of_wal(self) -> Callable[[], dict[int, int]]:
        return partial(find_pages, self._wal, self._wal.known.size, self._page_size)

    def correct_checksum(self, difference: int) -> None:
        """COPY-27: a snapshot has found the checksum to be off by this much."""
        with self.commit_lock:
            self._tracker.checksum ^= difference
            with suppress(TamperedError):  # the next check of the files reports that
                self._wal_offsets = self._search_of_wal()()

    def unpin(self) -> None:
        self._pinned = False

    def is_wal_full(self) -> bool:
        """Whether the WAL is past its bound, and no snapshot needs it (LIMIT-46)."""
        return self._wal.known.size > MAX_WAL_BYTES and not self._pinned

    def empty_wal(self) -> None:
        """Checkpoint now, unless pinned. No transaction and no read may be under way."""
        with self.raw.lock, self.commit_lock:
            try:
                if not self._pinned:
                    self._checkpoint()
            except TamperedError:
                raise self.stop_as_untrusted() from None
            except sqlite3.Error as error:
                raise LimitError(f"the ledger cannot be checkpointed: {error}") from error

    # Stopping.

    def stop(self) -> None:
        """Interrupt a running query, and refuse all further work. This never waits."""
        self.raw.stopped = True
        self.readers.stop()

    def is_stopped(self) -> bool:
        return self.raw.stopped

    def stop_as_untrusted(self) -> TenantClosedError:
        """Stop, because the ledger can no longer be trusted. Returns the error to raise."""
        if not self.raw.stopped:
            self.stop()
            self.on_untrusted()
        return TenantClosedError(
            "the live ledger was closed, or something else changed its files; open the tenant again"
        )

    def close(self) -> None:
        self.stop()
        self.readers.close()
        self.raw.close()
        self._main.close()
        self._wal.close()

    def _read_image(self, search: Callable[[], dict[int, int]], length: int, offset: int) -> bytes:
        """Read whole pages of a pinned image, and make sure that the files have not changed."""
        size = self._page_size
        try:
            wal_offsets = search()
            # A page past the main file's end is in the WAL, or else was never written.
            in_main = max(0, min(length, self._main.known.size - offset))
            data = bytearray(self._main.read(in_main, offset).ljust(length, b"\0"))
            for start in range(0, length, size):
                if frame := wal_offsets.get((offset + start) // size + 1):
                    data[start : start + size] = self._wal.read(size, frame)
        except TamperedError:
            raise self.stop_as_untrusted() from None
        # Check after the read: if the ledger was closed meanwhile, its descriptor's number may have
        # been reused, and the data may be another file's.
        with self.commit_lock:
            self._check_or_stop()
        return bytes(data)

    def _checkpoint(self) -> None:
        """Move the WAL's pages into the main file, and empty the WAL."""
        self._check_files()
        try:
            self.raw.execute_internal(_CHECKPOINT)
        finally:
            self._main.known = self._main.current_stamp()
        # After a checkpoint SQLite writes the WAL from its start again, so the old end means
        # nothing. Expect an empty WAL from here on: if emptying it fails, so does the next check.
        self._wal_offsets = {}
        self._wal.known = self._wal.known._replace(size=0)
        self.raw.execute_internal(_EMPTY_WAL)
        stamp = self._wal.current_stamp()
        if stamp.size != self._wal.known.size or self._main.known.size != self.size_bytes:
            raise TamperedError
        self._wal.known = stamp

    def _check_or_stop(self) -> None:
        try:
            self._check_files()
        except TamperedError:
            raise self.stop_as_untrusted() from None

    def _check_same_files(self) -> None:
        """Raise if a file was removed or replaced. Unlike `_check_files`, commits may go on."""
        self._main.current_stamp()
        self._wal.current_stamp()

    def _check_files(self) -> None:
        """Raise if the ledger has stopped, or something else changed its files (LEDGER-2)."""
        if self.raw.stopped:
            raise TamperedError
        self._main.check()
        self._wal.check()


def is_out_of_room(error: sqlite3.Error) -> bool:
    """Whether the ledger has reached its size limit, or the disk is full or failing."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_OK) & _PRIMARY_CODE in _NO_ROOM


def leave_wal_mode(path: Path) -> None:
    """Turn a restored file into one that needs no WAL beside it."""
    with closing(ForkSafeConnection(path)) as db:
        db.execute(_PLAIN)
