"""A statement's result, first on SQLite's cursor and then, if it must outlive that, in memory."""

import sqlite3
from collections import deque
from typing import Any

from tenure.errors import LimitError

MAX_KEPT_ROWS = 100_000


class Rows:
    """While `cursor` is set, only its transaction may read it."""

    def __init__(self, cursor: sqlite3.Cursor | None = None) -> None:
        self.cursor = cursor
        self.description = cursor.description if cursor else None
        self.rowcount = cursor.rowcount if cursor else -1
        self.lastrowid = cursor.lastrowid if cursor else None
        self._kept: deque[Any] = deque()
        self._after: Exception | None = None

    def take(self, count: int | None) -> list[Any]:
        """Up to `count` rows, or all. Rows that were cut off are an error, never a silent end."""
        if self.cursor:
            return self.cursor.fetchall() if count is None else self.cursor.fetchmany(count)
        kept = self._kept
        if count is None or count > len(kept):
            if self._after:
                raise self._after
            count = len(kept)
        return [kept.popleft() for _ in range(count)]

    def keep_all(self) -> None:
        if self.cursor:
            self._kept.extend(self.cursor.fetchall())
            self.rowcount = self.cursor.rowcount
            self.cursor = None

    def keep_some(self) -> None:
        """Keep what a loop that commits as it goes has yet to read."""
        if self.cursor:
            self._kept.extend(self.cursor.fetchmany(MAX_KEPT_ROWS))
            if self.cursor.fetchone() is None:
                self.cursor = None
            self.cut_off(LimitError(_TOO_MANY))

    def cut_off(self, reason: Exception) -> None:
        cursor, self.cursor = self.cursor, None
        if cursor:
            self._after = reason
            cursor.close()


_TOO_MANY = f"a cursor keeps {MAX_KEPT_ROWS:,} unread rows across a commit; fetch them before it"
