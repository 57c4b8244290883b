"""A statement's result, first on SQLite's cursor and then, if it must outlive that, in memory."""

import sqlite3
from collections import deque
from itertools import islice
from typing import Any

from tenure.errors import LimitError

MAX_KEPT_ROWS = 100_000

_TOO_MANY = f"a cursor keeps {MAX_KEPT_ROWS:,} unread rows across a commit; fetch them before it"


class Rows:
    """While `cursor` is set, only its transaction may read it."""

    def __init__(self, cursor: sqlite3.Cursor | None = None) -> None:
        self.cursor = cursor
        self.description = cursor.description if cursor else None
        self.rowcount = -1
        self.lastrowid = cursor.lastrowid if cursor else None
        self._kept: deque[Any] = deque()
        self._after: Exception | None = None

    def take(self, count: int | None) -> list[Any]:
        """Up to `count` rows, or all. Rows that were cut off are an error, never a silent end."""
        if self.cursor:
            rows = list(islice(self.cursor, count))
            if len(rows) != count:
                self.cursor = None
            return rows
        kept = self._kept
        if count is None or count > len(kept):
            if self._after is not None:
                raise self._after
            count = len(kept)
        return [kept.popleft() for _ in range(count)]

    def keep_all(self) -> None:
        cursor, self.cursor = self.cursor, None
        if cursor:
            try:
                self._kept.extend(cursor)
                self.rowcount = cursor.rowcount
            finally:
                cursor.close()  # a traceback must not keep the statement open

    def keep_some(self) -> None:
        """Keep what a loop that commits as it goes has yet to read."""
        if self.cursor:
            try:
                self._kept.extend(islice(self.cursor, MAX_KEPT_ROWS))
                if self.cursor.fetchone():
                    raise LimitError(_TOO_MANY)
            except Exception as error:
                self.cut_off(error)  # it is the reader's, and no reason to refuse the commit
            self.cursor = None

    def cut_off(self, reason: Exception) -> None:
        cursor, self.cursor = self.cursor, None
        if cursor is not None:
            self._after = reason
            cursor.close()


NO_ROWS = Rows()
