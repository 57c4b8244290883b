"""Characters that come with SQL pasted from a web page, a document or a terminal."""

import re

from tenure.importing.scanner import COMMENT, QUOTED, Statement

# SQLite reads these as letters, so `id INTEGER` with such a space is one column with no type.
_SPACES = r"\xa0\u2000-\u200b\u202f\u205f\u3000"
_QUOTES = r"\u2018\u2019\u201c\u201d"
_CONTROLS = r"\x01-\x08\x0b\x0e-\x1f\x7f"
_STRAYS = _SPACES + _QUOTES + _CONTROLS
_FIRST_STRAY = re.compile(rf"""(?:{QUOTED}|{COMMENT}|[^'"`\[{_STRAYS}])*+[{_STRAYS}]""", re.DOTALL)


def find_stray(statement: Statement) -> tuple[int, str] | None:
    """The line of the first one outside quotes and comments, and what to say about it."""
    found = _FIRST_STRAY.match(statement.sql)
    if not found:
        return None
    return statement.line + found[0].count("\n"), (
        f"U+{ord(found[0][-1]):04X} outside quotes, a typographic space or quote or a control"
        " character; replace it with a plain one, or remove it"
    )
