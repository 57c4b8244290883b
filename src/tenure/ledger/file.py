"""The live ledger's SQLite file: capturing each commit's pages, and holding it still for a copy.

SQLite runs in WAL mode, so a commit appends the pages that it changed to the write-ahead log, and
leaves the main file alone. Right after each commit, `Ledger` reads those pages back and hands them
to tenure's log. Applied in order, the captured pages give exactly the live ledger (LEDGER-1).

A *checkpoint* moves the WAL's pages into the main file. Only `Ledger` starts one, so no page leaves
the WAL before it is captured. For a snapshot, `pin` checkpoints and then holds off further
checkpoints. The main file then stands still, while commits go on into the WAL.

All this holds only while nothing else writes the two files, so they are checked before each commit
and checkpoint (LEDGER-2). If they have changed, or a commit may have missed the log, the ledger
*stops*: it refuses all further work, and the tenant must be opened again from its copies.
"""

import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from tenure.errors import LimitError, TenantClosedError, UsageError
from tenure.ledger.raw_connection import RawConnection
from tenure.ledger.session_state import StateSwitcher
from tenure.ledger.wal import TamperedError, WatchedFile, read_frames
from tenure.pages import Changes, Image
from tenure.runtime import Runtime

OLDEST_SQLITE = (3, 35)
# A commit that leaves the WAL larger than this is followed by a checkpoint.
CHECKPOINT_BYTES = 4 << 20
# File descriptors per open ledger: SQLite and tenure each open the main file and the WAL.
DESCRIPTORS_PER_LEDGER = 4

_SETUP = (
    "PRAGMA locking_mode = EXCLUSIVE",
    "PRAGMA synchronous = OFF",  # durability comes from the copies
    "PRAGMA journal_mode = WAL",
    "PRAGMA wal_autocheckpoint = 0",
    # Keep uncommitted pages out of the WAL. Before SQLite 3.50.2, such a spill and a ROLLBACK TO
    # can leave committed frames with no salt, which wal.py would take for tampering.
    "PRAGMA cache_spill = OFF",
    "PRAGMA secure_delete = ON",
    "PRAGMA temp_store = MEMORY",  # so that no row lies outside the private folder
    "SELECT count(*) FROM sqlite_master",  # creates the WAL
)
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
    """The live SQLite file of one open tenant. Its caller runs one transaction at a time."""

    def __init__(self, path: Path, runtime: Runtime, max_bytes: int, foreign_keys: bool) -> None:
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            raise UsageError(f"SQLite {sqlite3.sqlite_version} is too old; tenure needs 3.35")
        with ExitStack() as opened:
            self.raw = raw = RawConnection(path, runtime)
            opened.callback(raw.close)
            for sql in _SETUP:
                raw.execute_internal(sql)
            [(self._page_size,)] = raw.execute_internal(_PAGE_SIZE)
            raw.execute_internal(_MAX_PAGES.format(max_bytes // self._page_size))
            raw.execute_internal(_FOREIGN_KEYS.format(foreign_keys))
            self.switcher = StateSwitcher(raw)
            self._main = opened.enter_context(closing(WatchedFile(path)))
            self._wal = opened.enter_context(closing(WatchedFile(Path(f"{path}-wal"))))
            opened.pop_all()
        self.size_bytes = self._main.known.size
        self.on_untrusted: Callable[[], None] = lambda: None
        """Called if the ledger stops itself. It must not wait, as `raw.lock` may be held."""
        self._pinned = False

    def commit(self, sql: str, take_pages: Callable[[Changes], None]) -> None:
        """Run a statement that commits, and call `take_pages` with the pages it wrote, if any.

        If anything is raised before that call, the commit is never read or stored: either SQLite
        did not commit, or the ledger stops (LEDGER-12).
        """
        in_doubt = False
        try:
            self._check_files()
            in_doubt = True
            try:
                self.raw.execute_internal(sql)
            except BaseException:
                # With no whole commit in the WAL, SQLite did not commit. Remove any frames that it
                # wrote, as on a full disk, so that the ledger can go on.
                if not read_frames(self._wal, self._wal.current_stamp().size):
                    self._wal.truncate_to_known()
                    in_doubt = False
                raise
            wrote = self._capture(take_pages)
        except TamperedError:
            raise self.stop_as_untrusted() from None
        except BaseException:
            if in_doubt:
                # The live file may hold a commit that the log lacks, so nobody may read it again.
                self.stop_as_untrusted()
            raise
        if wrote and self._wal.known.size > CHECKPOINT_BYTES and not self._pinned:
            # The commit is already in the log, so a failed checkpoint must not fail it. If the
            # files are left in a bad state, the next commit's check finds that.
            with suppress(sqlite3.Error, TamperedError):
                self._checkpoint()

    def _capture(self, take_pages: Callable[[Changes], None]) -> bool:
        """Pass the WAL's new commit to `take_pages`. Return False if the commit wrote nothing."""
        stamp = self._wal.current_stamp()
        if stamp == self._wal.known:
            return False
        changes = read_frames(self._wal, stamp.size)
        if not changes:
            raise TamperedError
        # The pages go to the log before the WAL is marked as read. An exception, such as a signal
        # handler's, can come between the two. In this order the WAL then fails its next check, so
        # nothing more commits. In the other order the files would look sound while the log lacked a
        # commit, and only the `except` in `commit`, which can be interrupted too, would prevent a
        # gap.
        take_pages(changes)
        self._wal.known = stamp
        self.size_bytes = changes.page_size * changes.page_count
        return True

    def pin(self) -> Image:
        """Return the ledger as it is now. Commits may go on, but no checkpoint until `unpin`."""
        with self.raw.lock:
            try:
                self._checkpoint()
            except TamperedError:
                raise self.stop_as_untrusted() from None
            except sqlite3.Error as error:
                raise LimitError(f"the ledger cannot be checkpointed: {error}") from error
            self._pinned = True
        return Image(self._read, self._page_size, self.size_bytes // self._page_size)

    def unpin(self) -> None:
        self._pinned = False

    def stop(self) -> None:
        """Interrupt a running query, and refuse all further work. This never waits."""
        self.raw.stopped = True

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
        self.raw.close()
        self._main.close()
        self._wal.close()

    def _read(self, length: int, offset: int) -> bytes:
        """Read from the main file for a pinned image, and make sure that it has not changed."""
        try:
            data = self._main.read(length, offset)
            self._main.check()
        except TamperedError:
            raise self.stop_as_untrusted() from None
        # Check after the read: if the ledger was closed meanwhile, its descriptor's number may have
        # been reused, and the data may be another file's.
        if self.raw.stopped:
            raise self.stop_as_untrusted()
        return data

    def _checkpoint(self) -> None:
        """Move the WAL's pages into the main file, and empty the WAL."""
        self._check_files()
        try:
            self.raw.execute_internal(_CHECKPOINT)
        finally:
            self._main.known = self._main.current_stamp()
        # After a checkpoint SQLite writes the WAL from its start again, so the old end means
        # nothing. Expect an empty WAL from here on: if emptying it fails, so does the next check.
        self._wal.known = self._wal.known._replace(size=0)
        self.raw.execute_internal(_EMPTY_WAL)
        stamp = self._wal.current_stamp()
        if stamp.size != self._wal.known.size or self._main.known.size != self.size_bytes:
            raise TamperedError
        self._wal.known = stamp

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
    with closing(sqlite3.connect(path)) as db:
        db.execute(_PLAIN)
