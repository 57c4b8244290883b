"""Signs that a statement was written for another database."""

import re

from tenure.importing.scanner import COMMENT, QUOTED, Statement

# The signs come early in a statement; the rest of a long one is rows.
_SAMPLE_CHARS = 1 << 13
_OPAQUE = re.compile(rf"(?P<comment>{COMMENT})|{QUOTED}|['\"`\[].*|/\*.*", re.DOTALL)
_FLAGS = re.IGNORECASE | re.MULTILINE | re.VERBOSE

# Looked for once a statement has failed, so a false match costs only a poorer message.
_SIGNS = {
    "MySQL": r"""
        \bAUTO_INCREMENT\b | \bENGINE\s*= | \bCHARSET\b | \bCHARACTER\s+SET\b | \bENUM\s*\(
        | \bON\s+DUPLICATE\s+KEY\b | \)\s*UNSIGNED\b | \A\#
        | \A(?:(?:UN)?LOCK\s+TABLES | DELIMITER | INSERT\s+IGNORE | START\s+TRANSACTION)\b
        | \ASET\s+(?:@|(?:NAMES|SQL_MODE|FOREIGN_KEY_CHECKS|TIME_ZONE)\b)
        | \A(?:USE|(?:CREATE|DROP)\s+DATABASE[\w\s]*?)\s*``""",
    "SQL Server": r"""
        ^[ \t]*GO\s*$ | \bIDENTITY\s*\( | \b(?:NON)?CLUSTERED\b | \bdbo\. | \(\s*MAX\s*\) | \bN''
        | \ASET\s+(?:ANSI_\w+|QUOTED_IDENTIFIER|NOCOUNT|IDENTITY_INSERT)\b | \AUSE\s*\[
        | \AIF\s+(?:NOT\s+)?(?:EXISTS|OBJECT_ID)\b""",
    "PostgreSQL": r"""
        \w::\w | ''::\w | \$\w*\$ | \bpg_catalog\b | \bpublic\. | \bOWNER\s+TO\b | \bnextval\b
        | \bFROM\s+stdin\b | \bAS\s+IDENTITY\b | \A\\[a-z] | \AALTER\s+TABLE\s+ONLY\b
        | \ASET\s+(?:\w+_timeout|client_\w+|search_path|standard_conforming_strings)\b
        | \ACREATE\s+(?:EXTENSION|SEQUENCE|TYPE)\b""",
    "Oracle": r"\bVARCHAR2\b | \bTO_DATE\s*\( | \bFROM\s+dual\b",
    "a database server": r"""
        \A(?:SET|USE|GRANT|TRUNCATE|COMMENT\s+ON)\s | \AALTER\s+TABLE\b[^;]*\bADD\s+CONSTRAINT\b
        | \A(?:CREATE|DROP)\s+(?:OR\s+REPLACE|DATABASE|SCHEMA|USER|FUNCTION|PROCEDURE)\b""",
}

# SQLite takes these for a column's type, and would fill the column with NULLs, not numbers.
_COUNTERS = {
    "MySQL": re.compile(r"\w\s+AUTO_INCREMENT\b", _FLAGS),
    "SQL Server": re.compile(r"[\w\]]\s+IDENTITY\s*\(", _FLAGS),
    "PostgreSQL": re.compile(r"""[(,]\s*(?:\w+|"")\s+(?:BIG|SMALL)?SERIAL\b""", _FLAGS),
}
_CREATE_TABLE = re.compile(r"CREATE\s+TABLE\b", re.IGNORECASE)
_MYSQL_DIRECTIVE = re.compile(r"^/\*M?!\d{5}", re.MULTILINE)


def dialect_of_failed(statement: Statement) -> str | None:
    """The database that a statement which SQLite refused was probably meant for."""
    code = _code_of(statement.sql)
    return next((name for name, signs in _SIGNS.items() if re.search(signs, code, _FLAGS)), None)


def dialect_of_misread(statement: Statement) -> str | None:
    """The same for a statement that SQLite would accept, and give another meaning."""
    if _MYSQL_DIRECTIVE.search(statement.comments):
        return "MySQL"
    if not _CREATE_TABLE.match(statement.sql):
        return None
    code = _code_of(statement.sql)
    return next((name for name, sign in _COUNTERS.items() if sign.search(code)), None)


def _code_of(sql: str) -> str:
    """The statement's start without comments, and with nothing between its quotes."""
    return _OPAQUE.sub(
        lambda found: "\n" if found["comment"] else found[0][0] + found[0][-1], sql[:_SAMPLE_CHARS]
    )
