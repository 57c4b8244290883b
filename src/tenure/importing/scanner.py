"""From pieces of text to statements, in linear time and with one statement in memory."""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tenure.errors import InvalidSourceError, LimitError

MAX_STATEMENT_CHARS = 1 << 28

COMMENT = r"--[^\r\n]*+\r*+\n|/\*.*?\*/"
QUOTED = r"""'[^']*+'|"[^"]*+"|`[^`]*+`|\[[^\]]*+\]"""

_GAP = rf"(?:[ \t\n\f\r\ufeff]++|{COMMENT})*+"
_LEAD = re.compile(_GAP, re.DOTALL)
# Stops at a semicolon, or at the start of a quote or comment whose end has not been read yet.
_BODY = re.compile(rf"""(?:[^'"`\[;/-]++|{QUOTED}|{COMMENT}|-(?=[^-])|/(?=[^*]))*+""", re.DOTALL)
_TRIGGER_END = re.compile(rf"{_GAP}END{_GAP};", re.DOTALL | re.IGNORECASE)
_COMMENT_PAST_CR = re.compile(r"--[^\r\n]*+\r++[^\n]")
_DOS_END_OF_FILE = "\x1a"


class Statement(NamedTuple):
    comments: str  # all that lies between the previous statement and this one
    sql: str
    line: int  # where `sql` starts
    terminated: bool  # only the last may lack its semicolon, and its `sql` may be empty


def statements(pieces: Iterable[str]) -> Iterator[Statement]:
    pieces = iter(pieces)
    text, start, line = "", 0, 1
    while True:
        end, found = _find_end(text, start)
        if found:
            yield _statement(text, start, end, line, terminated=True)
            line += text.count("\n", start, end)
            start = end
            continue
        if _COMMENT_PAST_CR.match(text, end):
            line += text.count("\n", start, end)
            raise InvalidSourceError(
                f"line {line}: a comment ends in a lone CR, so SQLite would skip what follows;"
                " save the file with LF or CRLF line ends"
            )
        pending = len(text) - start
        if pending > MAX_STATEMENT_CHARS:
            raise LimitError(
                f"the statement after line {line} is over {MAX_STATEMENT_CHARS:,} characters;"
                " look for an unclosed quote, or import the database file"
            )
        # Doubling what is pending keeps the rescans of a long statement linear in sum.
        more = _read(pieces, min(pending, MAX_STATEMENT_CHARS - pending))
        if not more:
            break
        text, start = text[start:] + more, 0
    text = text[start:].removesuffix(_DOS_END_OF_FILE) + "\n"
    # SQLite lets the end of the input close a comment, but a script's author would not.
    stop, _ = _find_end(text, 0)
    if text.startswith("/*", stop):
        line += text.count("\n", 0, stop)
        raise InvalidSourceError(f"line {line}: the file is truncated, inside a comment")
    yield _statement(text, 0, len(text), line, terminated=False)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _find_end(text: str, start: int) -> tuple[int, bool]:
    """Where the statement at `start` ends, and True; or how far the scan got, and False."""
    at = start
    while text.startswith(";", stop := _skip(_BODY, text, at)):
        # SQLite knows whether this is a trigger, whose body holds semicolons. Asking it at each
        # of them would be quadratic.
        may_end = at == start or _TRIGGER_END.match(text, at)
        at = stop + 1
        if may_end and sqlite3.complete_statement(text[_skip(_LEAD, text, start) : at]):
            return at, True
    return stop, False


def _statement(text: str, start: int, end: int, line: int, *, terminated: bool) -> Statement:
    first = _skip(_LEAD, text, start)
    comments = text[start:first]
    return Statement(comments, text[first:end], line + comments.count("\n"), terminated)


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _read(pieces: Iterator[str], more_than: int) -> str:
    taken, length = [], 0
    for piece in pieces:
        taken.append(piece)
        length += len(piece)
        if length > more_than:
            break
    return "".join(taken)
