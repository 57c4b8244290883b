"""Turns a commit's pages into what the log needs: the checksum, and what the pages replaced."""

from collections.abc import Callable

from tenure.ledger.wal import WalCommit
from tenure.pages import Changes, page_checksum

MAX_DIFFERENCE_BYTES = 256 << 10
"""A larger commit is stored as whole pages, so that it is not held in memory twice (COPY-31)."""

ReadPage = Callable[[int], bytes]


class ChangeTracker:
    """Keeps the live ledger's checksum up to date, from the changed pages alone (COPY-27).

    SQLite writes page 1 as it opens a file that is new or not in WAL mode, and no commit shows
    that. So `checksum` and `first_page` are the file's from before, and `read_page` reads it now.
    """

    def __init__(self, checksum: int, first_page: bytes, read_page: ReadPage) -> None:
        if first_page:
            checksum ^= page_checksum(first_page, 1)
        self.checksum = checksum ^ page_checksum(read_page(1), 1)
        self._is_first = True

    def follow(self, commit: WalCommit, old_count: int, read_old: ReadPage) -> Changes:
        """The changes of the next commit. The last two arguments give the ledger before it."""
        pages, count = commit.pages, commit.page_count
        # SQLite may add a page and never write it. The copies must get whatever the file has there.
        for number in range(old_count + 1, count + 1):
            if number not in pages:
                pages[number] = read_old(number)
        page_size = len(next(iter(pages.values())))
        is_small = len(pages) * page_size <= MAX_DIFFERENCE_BYTES
        checksum, previous = self.checksum, {}
        for number, page in pages.items():
            checksum ^= page_checksum(page, number)
            if number <= old_count:
                old = read_old(number)
                checksum ^= page_checksum(old, number)
                if is_small:
                    previous[number] = old
        for number in range(count + 1, old_count + 1):
            checksum ^= page_checksum(read_old(number), number)
        if self._is_first:
            # COPY-26: whole, so that the segment fits a page 1 from before or after the open.
            pages[1] = pages.get(1) or read_old(1)
            previous.pop(1, None)
            self._is_first = False
        self.checksum = checksum
        return Changes(pages, page_size, count, checksum, previous)
