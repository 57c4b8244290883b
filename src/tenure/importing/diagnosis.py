"""Explains what is wrong with a script's statement, and on which line (CLI-2, CLI-4).

SQLite's own message is often misleading, and may quote a row, which no error of tenure's may do.
So this looks for the usual causes: a truncated file, SQL written for another database, and
characters that came along when the SQL was pasted from a web page, a document or a terminal.
"""

import re
import sqlite3
from bisect import bisect_left

from tenure.errors import InvalidSourceError
from tenure.importing.scanner import COMMENT, ScriptStatement, error_at
from tenure.ledger.statements import QUOTED

_NAME = r"[\w .$-]{1,200}"
_NAME_TAKEN = rf"""(?:table|index|view|trigger)\ ['"`\[]?{_NAME}['"`\]]?\ already\ exists\Z
    | there\ is\ already\ an?\ (?:table|index)\ named\ {_NAME}\Z"""
# Many of SQLite's messages quote a token or a value. These hold at most names from the schema.
_SAFE_MESSAGES = re.compile(
    rf"""(?:UNIQUE|NOT\ NULL)\ constraint\ failed:\ {_NAME}(?:,{_NAME})*\Z
    | UNIQUE\ constraint\ failed:\ index\ '{_NAME}'\Z
    | (?:no\ such\ (?:table|index|view|trigger)|duplicate\ column\ name):\ {_NAME}\Z
    | {_NAME_TAKEN}
    | table\ "{_NAME}"\ has\ more\ than\ one\ primary\ key\Z
    | table\ {_NAME}\ may\ not\ be\ (?:modified|altered|dropped|indexed)\Z
    | (?:PRIMARY\ KEY\ missing\ on\ table|vtable\ constructor\ failed:)\ {_NAME}\Z
    | (?:unknown|missing)\ datatype\ for\ [\w.]+
    | cannot\ (?:INSERT\ into|UPDATE)\ generated\ column\ "{_NAME}"\Z
    | cannot\ modify\ {_NAME}\ because\ it\ is\ a\ view\Z
    | use\ DROP\ (?:TABLE|VIEW)\ to\ delete\ {_NAME}\Z
    | default\ value\ of\ column\ \[{_NAME}\]\ is\ not\ constant\Z
    | unknown\ column\ "{_NAME}"\ in\ foreign\ key\ definition\Z
    | number\ of\ columns\ in\ foreign\ key\ does\ not\ match
    | wrong\ number\ of\ arguments\ to\ function\ \w+
    | (?:subqueries|parameters|non-deterministic\ functions)\ prohibited\ in\ [A-Za-z ]+\Z
    | Cannot\ add\ a\ [A-Za-z -]+\Z | cannot\ drop\ (?:PRIMARY\ KEY|UNIQUE)\ column
    | AUTOINCREMENT\ (?:is\ only|not)\ allowed\ on\ [A-Za-z ]+\Z
    | ON\ CONFLICT\ clause\ does\ not\ match\ [A-Za-z ]+\Z | ambiguous\ column\ name
    | table\ {_NAME}\ has\ (?:no\ column\ named\ {_NAME}|\d+\ columns\ but\ \d+\ values.*)\Z
    | cannot\ store\ \w+\ value\ in\ \w+\ column\ {_NAME}\Z
    | cannot\ (?:start|commit|rollback|VACUUM)\ [a-z -]+\Z
    | \d+\ values\ for\ \d+\ columns | all\ VALUES\ must\ have\ the\ same\ number\ of\ terms
    | (?:CHECK|FOREIGN\ KEY)\ constraint\ failed | foreign\ key\ mismatch | datatype\ mismatch
    | no\ such\ (?:column|savepoint) | malformed\ (?:JSON|database\ schema)
    | string\ or\ blob\ too\ big | object\ name\ reserved\ for\ internal\ use
    | unknown\ database | integer\ overflow | Incorrect\ number\ of\ bindings""",
    re.VERBOSE,
)
MISSING_CODE = re.compile(
    r"(?:no such|unknown) (collation|function|module|tokenizer)(?: sequence)?: (\w{1,64})"
)
USE_SETUP = "give the router setup= or extensions=, or the command --setup or --extension"
# This finds a virtual table that is a row in the schema table, but that SQLite has not loaded.
_IS_UNLOADED = """SELECT 1 FROM sqlite_master
    WHERE type = 'table' AND rootpage = 0 AND 'no such table: ' || name = ?"""
_SYNTAX = re.compile(r'near ".*": syntax error|unrecognized token: .*|incomplete input', re.DOTALL)
_INCOMPLETE = re.compile(
    r"""incomplete input|unrecognized token: "[xX]?['"`\[].*\n"\Z""", re.DOTALL
)


def explain_failure(
    db: sqlite3.Connection, statement: ScriptStatement, error: sqlite3.Error
) -> InvalidSourceError:
    """The error to raise for a statement that SQLite refused. The surest causes come first."""
    message = str(error)
    is_syntax = _SYNTAX.fullmatch(message)
    if statement.sql.startswith("."):
        return error_at(
            statement.line, "a dot-command, which only the sqlite3 shell runs; remove it"
        )
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_CONSTRAINT_TRIGGER:
        return error_at(statement.line, "a trigger refused the statement")
    # SQLite parsed this statement, so any word that suggests another dialect is only a name.
    if isinstance(error, sqlite3.IntegrityError) or re.match(_NAME_TAKEN, message, re.VERBOSE):
        return error_at(statement.line, _safe_message(error))
    if pasted := _pasted_character_error(statement):
        return pasted
    if _INCOMPLETE.match(message) and not statement.terminated:
        return _truncated(statement)
    line = _line_of_syntax_error(db, statement, message) if is_syntax else statement.line
    if dialect := _dialect_of_failed(statement):
        return wrong_dialect(line, dialect)
    if is_syntax:
        return error_at(line, _syntax_cause(statement, line))
    if missing := MISSING_CODE.match(message):
        return error_at(
            line,
            f"SQLite has no {missing[1]} {missing[2]}; if it is the application's own, {USE_SETUP}",
        )
    if message == "no such column: Inf":
        return error_at(line, "Inf is how some dumps spell infinity; write 9e999 for that value")
    if message.startswith("no such table") and db.execute(_IS_UNLOADED, (message,)).fetchall():
        return error_at(
            line,
            "it uses a virtual table that the script only wrote into the schema, as Python's"
            " iterdump does; import the database file, or what sqlite3's .dump makes of it",
        )
    return error_at(line, _safe_message(error))


def _safe_message(error: sqlite3.Error) -> str:
    """SQLite's message if it is known to quote no row, and otherwise only the error's name."""
    if safe := _SAFE_MESSAGES.match(str(error)):
        return safe[0]
    name = getattr(error, "sqlite_errorname", type(error).__name__)
    return (
        f"the statement failed ({name}), and SQLite's message could quote a row;"
        " `sqlite3 -bail :memory: < FILE` shows it"
    )


def wrong_dialect(line: int, dialect: str) -> InvalidSourceError:
    return error_at(
        line, f"this looks like SQL for {dialect}; convert it to SQLite's dialect first"
    )


def _truncated(statement: ScriptStatement) -> InvalidSourceError:
    return error_at(
        statement.line,
        "the file ends inside the statement that starts here, so it is truncated or lacks a"
        " closing quote",
    )


def _syntax_cause(statement: ScriptStatement, line: int) -> str:
    if not statement.terminated and line == statement.line + statement.sql.rstrip().count("\n"):
        return "a syntax error in the last line, so the file may be truncated"
    if "\\'" in statement.sql:
        return "a syntax error, perhaps from \\' as MySQL escapes a quote; SQLite needs ''"
    return f"a syntax error, as SQLite {sqlite3.sqlite_version} reads SQL"


def _line_of_syntax_error(db: sqlite3.Connection, statement: ScriptStatement, message: str) -> int:
    """Find the line by bisection: the shortest start of the statement that gives the same error.

    SQLite knows the error's offset, but Python does not pass it on.
    """
    sql = statement.sql

    def fails_by_the_line_of(offset: int) -> bool:
        line_end = sql.find("\n", offset)
        try:
            db.execute("EXPLAIN " + (sql if line_end < 0 else sql[: line_end + 1])).close()
        except sqlite3.Error as error:
            return str(error) == message
        return False

    offset = bisect_left(range(len(sql)), True, key=fails_by_the_line_of)
    return statement.line + (sql.count("\n", 0, offset) if offset < len(sql) else 0)


# Only a statement's start is searched for another dialect, since the rest of a long one is rows.
_SAMPLE_CHARS = 1 << 13
_COMMENT_OR_QUOTED = re.compile(rf"(?P<comment>{COMMENT})|{QUOTED}|['\"`\[].*|/\*.*", re.DOTALL)
_FLAGS = re.IGNORECASE | re.MULTILINE | re.VERBOSE

# These are tried only on a statement that has failed, so a false match only worsens the message.
_DIALECT_SIGNS = {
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

# SQLite accepts these words as part of a column's type, but would not number the rows.
_AUTO_INCREMENTS = {
    "MySQL": re.compile(r"\w\s+AUTO_INCREMENT\b", _FLAGS),
    "SQL Server": re.compile(r"[\w\]]\s+IDENTITY\s*\(", _FLAGS),
    "PostgreSQL": re.compile(r"""[(,]\s*(?:\w+|"")\s+(?:BIG|SMALL)?SERIAL\b""", _FLAGS),
}
_CREATE_TABLE = re.compile(r"CREATE\s+TABLE\b", re.IGNORECASE)
_MYSQL_DIRECTIVE = re.compile(r"^/\*M?!\d{5}", re.MULTILINE)


def _dialect_of_failed(statement: ScriptStatement) -> str | None:
    """The database that a statement which SQLite refused was probably meant for."""
    code = _without_literals(statement.sql)
    return next(
        (name for name, signs in _DIALECT_SIGNS.items() if re.search(signs, code, _FLAGS)), None
    )


def dialect_of_misread(statement: ScriptStatement) -> str | None:
    """The database that a statement was meant for, if SQLite would accept it but misread it."""
    if _MYSQL_DIRECTIVE.search(statement.comments):
        return "MySQL"
    if not _CREATE_TABLE.match(statement.sql):
        return None
    code = _without_literals(statement.sql)
    return next((name for name, sign in _AUTO_INCREMENTS.items() if sign.search(code)), None)


def _without_literals(sql: str) -> str:
    """The statement's start without comments, and with nothing between its quotes."""
    return _COMMENT_OR_QUOTED.sub(
        lambda found: "\n" if found["comment"] else found[0][0] + found[0][-1], sql[:_SAMPLE_CHARS]
    )


# SQLite reads typographic spaces and quotes as letters. With such a space, `id INTEGER` is the name
# of one column that has no type.
_SPACES = r"\xa0\u2000-\u200b\u202f\u205f\u3000"
_QUOTES = r"\u2018\u2019\u201c\u201d"
_CONTROLS = r"\x01-\x08\x0b\x0e-\x1f\x7f"
_PASTED = _SPACES + _QUOTES + _CONTROLS
_DEFINITION = re.compile("CREATE|ALTER", re.IGNORECASE)
_FIRST_PASTED = re.compile(rf"""(?:{QUOTED}|{COMMENT}|[^'"`\[{_PASTED}])*+[{_PASTED}]""", re.DOTALL)


def check_definition(statement: ScriptStatement) -> None:
    """Refuse a CREATE or ALTER with a pasted character, which SQLite could put into a name."""
    if _DEFINITION.match(statement.sql) and (error := _pasted_character_error(statement)):
        raise error


def _pasted_character_error(statement: ScriptStatement) -> InvalidSourceError | None:
    """The error for the first pasted character outside quotes and comments, if there is one."""
    if not (found := _FIRST_PASTED.match(statement.sql)):
        return None
    return error_at(
        statement.line + found[0].count("\n"),
        f"U+{ord(found[0][-1]):04X} outside quotes, a typographic space or quote or a control"
        " character; replace it with a plain one, or remove it",
    )
