"""The little that must be known of SQL text: where a statement ends, and what kind it is."""

import re
import sqlite3
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache

_GAP = r"(?:[\s\ufeff]|--[^\n]*+|/\*.*?(?:\*/|\Z))"
_NAME = r"""(?:\w++|"[^"]*+"|'[^']*+'|`[^`]*+`|\[[^\]]*+\])"""
_TAIL = rf"(?:{_GAP}++TRANSACTION\b(?:{_GAP}*+{_NAME})?)?(?:{_GAP}|;)*+\Z"
_FLAGS = re.IGNORECASE | re.DOTALL

# A semicolon, or something that may hide one.
_TOKEN = re.compile(r"""'[^']*+'?|"[^"]*+"?|`[^`]*+`?|\[[^\]]*+\]?|--[^\n]*+|/\*.*?(?:\*/|\Z)|;""",
                    re.DOTALL)  # fmt: skip


class Kind(Enum):
    EMPTY = auto()
    BEGIN = auto()
    COMMIT = auto()
    ROLLBACK = auto()
    SAVEPOINT = auto()
    VACUUM = auto()
    VACUUM_ELSEWHERE = auto()
    FOREIGN_KEYS = auto()
    RETURNING = auto()
    OTHER = auto()


_KINDS = tuple(
    (kind, re.compile(rf"(?:{_GAP}|;)*+{pattern}", _FLAGS))
    for kind, pattern in (
        (Kind.EMPTY, r"\Z"),
        (Kind.BEGIN, rf"BEGIN(?:{_GAP}++(?:DEFERRED|IMMEDIATE|EXCLUSIVE))?{_TAIL}"),
        (Kind.COMMIT, rf"(?:COMMIT|END){_TAIL}"),
        (Kind.ROLLBACK, rf"ROLLBACK{_TAIL}"),
        (Kind.SAVEPOINT, r"SAVEPOINT\b"),
        (Kind.VACUUM, rf"VACUUM(?:{_GAP}++main)?(?:{_GAP}|;)*+\Z"),
        (Kind.VACUUM_ELSEWHERE, r"VACUUM\b"),
        (Kind.FOREIGN_KEYS, rf"""PRAGMA{_GAP}*+(?:{_NAME}\.)?["'`\[]?foreign_keys\b"""),
        (Kind.RETURNING, r"(?:WITH|INSERT|REPLACE|UPDATE|DELETE)\b.*\bRETURNING\b"),
    )
)

_MAX_CACHED_CHARS = 4096


def kind_of(sql: str) -> Kind:
    """A statement's kind. Safety does not rest on it: the authorizer has the last word."""
    return _cached_kind(sql) if len(sql) < _MAX_CACHED_CHARS else _match_kind(sql)


def _match_kind(sql: str) -> Kind:
    return next((kind for kind, pattern in _KINDS if pattern.match(sql)), Kind.OTHER)


_cached_kind = lru_cache(maxsize=1024)(_match_kind)


def split(script: str) -> Iterator[str]:
    """A script's statements, which joined give the script. The last may be empty or unfinished."""
    start = 0
    for token in _TOKEN.finditer(script):
        # Only SQLite knows whether a semicolon ends the statement or lies in a trigger's body.
        if token[0] == ";" and sqlite3.complete_statement(script[start : token.end()]):
            yield script[start : token.end()]
            start = token.end()
    yield script[start:]
