"""Reads a SQL script: `read_text` decodes its bytes, and `read_statements` splits the text.

Both work piece by piece, so the time is linear in the script's size, and memory only has to hold
its longest statement. Line ends are never converted, because a string literal may contain them.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from tenure.errors import InvalidSourceError, LimitError
from tenure.ledger.statements import QUOTED, split

_CHUNK_BYTES = 1 << 16
MAX_STATEMENT_CHARS = 1 << 28

COMMENT = r"--[^\r\n]*+\r*+\n|/\*.*?\*/"

# White space, comments and byte order marks. Files that were joined have a mark in the middle.
_GAP = rf"(?:[ \t\n\f\r\ufeff]++|{COMMENT})*+"
_LEAD = re.compile(_GAP, re.DOTALL)
# This stops at a quote or comment that is not closed, or at a comment that ends in a lone CR.
_CLOSED = re.compile(rf"""(?:[^'"`\[/-]++|{QUOTED}|{COMMENT}|-(?=[^-])|/(?=[^*]))*+""", re.DOTALL)
_COMMENT_PAST_CR = re.compile(r"--[^\r\n]*+\r++[^\n]")

# The first bytes of files that people mistake for a script, and the advice for each.
_OTHER_FORMATS = (
    (rb"\x1f\x8b", "it is compressed with gzip; unpack it first"),
    (rb"PK\x03\x04", "it is a zip archive or a spreadsheet; import the SQL or database in it"),
    (rb"\x28\xb5\x2f\xfd", "it is compressed with zstd; unpack it first"),
    (rb"\xfd7zXZ\0", "it is compressed with xz; unpack it first"),
    (rb"BZh[1-9]", "it is compressed with bzip2; unpack it first"),
    (rb"7z\xbc\xaf", "it is a 7z archive; unpack it first"),
    (rb"(?s:.{257})ustar(?:\0|  \0)", "it is a tar archive; unpack it first"),
    (rb"PGDMP", "it is a PostgreSQL archive; convert it to SQLite first"),
    (rb"\x37\x7f\x06[\x82\x83]", "it is a database's -wal file; import the database beside it"),
    (rb"SQLite format 3", "it is a database file whose header is truncated or damaged"),
)
# A dump is UTF-8, except that it copies each value's bytes as they are. So it may be that no one
# encoding fits the whole file, and the advice must not be simply to convert it.
_NOT_DECODED = (
    "if the file is a dump, a value there holds other bytes: import the database file, which keeps"
    " them, or correct that value alone, as converting the whole file would garble other rows."
    " If an editor wrote it, save it from there as UTF-8"
)
_BINARY = "it is binary or encrypted, neither a SQLite database nor a script"
# One in ten random bytes is a control character. A script has far fewer, even in its literals.
_CONTROLS = re.compile(rb"[\0-\x08\x0e-\x1f]")
_MAX_CONTROLS_SHARE = 0.04


def error_at(line: int, cause: str) -> InvalidSourceError:
    return InvalidSourceError(f"line {line}: {cause}")


def read_text(file: BinaryIO) -> Iterator[str]:
    """Decode UTF-8, UTF-16 or UTF-32 in pieces. Other encodings would have to be guessed."""
    chunk = file.read(_CHUNK_BYTES)
    encoding = _encoding_of(chunk)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    while chunk:
        try:
            text = decoder.decode(chunk)
        except UnicodeDecodeError as error:
            if encoding == "UTF-8" and _looks_binary(chunk) and file.tell() <= _CHUNK_BYTES:
                raise InvalidSourceError(_BINARY) from None
            good = chunk.removesuffix(error.object[error.start :][-len(chunk) :])
            line += decoder.decode(good).count("\n")
            raise error_at(
                line, f"unknown encoding, as this is not {encoding}; {_NOT_DECODED}"
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise error_at(
                line, "a NUL byte, so the file is binary, damaged, or in mixed encodings"
            )
        line += text.count("\n")
        yield text
        chunk = file.read(_CHUNK_BYTES)
    unfinished, _ = decoder.getstate()
    if unfinished:
        raise error_at(
            line, f"the file ends inside a character, so it is truncated or not {encoding}"
        )


def _encoding_of(head: bytes) -> str:
    if not head:
        raise InvalidSourceError("it is empty")
    for pattern, cause in _OTHER_FORMATS:
        if re.match(pattern, head):
            raise InvalidSourceError(cause)
    # Like JSON, a script starts with a byte order mark or with an ASCII character. If this file
    # does not, it is binary data with a zero in its first bytes, and is refused when read as UTF-8.
    encoding = json.detect_encoding(head).upper().removesuffix("-SIG")
    return encoding if re.match("[\t-~\ufeff]|$", head[:8].decode(encoding, "replace")) else "UTF-8"


def _looks_binary(head: bytes) -> bool:
    return len(_CONTROLS.findall(head)) > len(head) * _MAX_CONTROLS_SHARE


class ScriptStatement(NamedTuple):
    """One statement of a script, with its place in the file for error messages."""

    comments: str  # all the text between the previous statement and this one
    sql: str
    line: int  # where `sql` starts
    terminated: bool  # only the last may lack its semicolon, and its `sql` may be empty


def read_statements(pieces: Iterable[str]) -> Iterator[ScriptStatement]:
    """Split text into statements. The last one is whatever follows the last semicolon."""
    pieces = iter(pieces)
    pending, line = "", 1
    # An unfinished statement is scanned again after each read. Doubling the text each time keeps
    # the total linear.
    while more := _read(pieces, min(len(pending), MAX_STATEMENT_CHARS - len(pending))):
        *finished, pending = split(pending + more)
        for text in finished:
            _check_line_ends(text, line)
            yield _statement(text, line, terminated=True)
            line += text.count("\n")
        _check_line_ends(pending, line)
        if len(pending) > MAX_STATEMENT_CHARS:
            raise LimitError(
                f"the statement after line {line} is over {MAX_STATEMENT_CHARS:,} characters;"
                " look for an unclosed quote, or import the database file"
            )
    # Some Windows tools end a file with Ctrl-Z. The newline closes a last `--` comment.
    text = pending.removesuffix("\x1a") + "\n"
    # SQLite accepts a `/*` that is never closed, but it means that the file was cut short.
    if text.startswith("/*", stop := _skip(_CLOSED, text)):
        raise error_at(line + text.count("\n", 0, stop), "the file is truncated, inside a comment")
    yield _statement(text, line, terminated=False)


def _check_line_ends(text: str, line: int) -> None:
    if "\r" in text and _COMMENT_PAST_CR.match(text, stop := _skip(_CLOSED, text)):
        raise error_at(
            line + text.count("\n", 0, stop),
            "a comment ends in a lone CR, so SQLite would skip what follows;"
            " save the file with LF or CRLF line ends",
        )


def _statement(text: str, line: int, *, terminated: bool) -> ScriptStatement:
    comments = text[: _skip(_LEAD, text)]
    return ScriptStatement(comments, text[len(comments) :], line + comments.count("\n"), terminated)


def _skip(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0


def _read(pieces: Iterator[str], more_than: int) -> str:
    """Join the next pieces, up to the first that takes their length past `more_than`."""
    taken, length = [], 0
    for piece in pieces:
        taken.append(piece)
        length += len(piece)
        if length > more_than:
            break
    return "".join(taken)
