"""Why a statement failed and on which line, in words that quote no row."""

import re
import sqlite3
from bisect import bisect_left

from tenure.errors import InvalidSourceError
from tenure.importing.dialects import dialect_of_failed
from tenure.importing.scanner import Statement
from tenure.importing.strays import find_stray

_NAME = r"[\w .$-]{1,200}"
_TAKEN = rf"""(?:table|index|view|trigger)\ ['"`\[]?{_NAME}['"`\]]?\ already\ exists\Z
    | there\ is\ already\ an?\ (?:table|index)\ named\ {_NAME}\Z"""
# Many of SQLite's messages quote a token or a value. These hold at most names from the schema.
_QUOTABLE = re.compile(
    rf"""(?:UNIQUE|NOT\ NULL)\ constraint\ failed:\ {_NAME}(?:,{_NAME})*\Z
    | UNIQUE\ constraint\ failed:\ index\ '{_NAME}'\Z
    | (?:no\ such\ (?:table|index|view|trigger)|duplicate\ column\ name):\ {_NAME}\Z
    | {_TAKEN}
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
_MISSING_CODE = re.compile(
    r"(?:no such|unknown) (collation|function|module|tokenizer)(?: sequence)?: (\w{1,64})"
)
_IS_UNLOADED = """SELECT 1 FROM sqlite_master
    WHERE type = 'table' AND rootpage = 0 AND 'no such table: ' || name = ?"""
_SYNTAX = re.compile(r'near ".*": syntax error|unrecognized token: .*|incomplete input', re.DOTALL)
_CUT_SHORT = re.compile(r"""incomplete input|unrecognized token: "[xX]?['"`\[].*\n"\Z""", re.DOTALL)


def explain(
    db: sqlite3.Connection, statement: Statement, error: sqlite3.Error
) -> InvalidSourceError:
    complaint = str(error)
    is_syntax = _SYNTAX.fullmatch(complaint)
    if statement.sql.startswith("."):
        return at(statement.line, "a dot-command, which only the sqlite3 shell runs; remove it")
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_CONSTRAINT_TRIGGER:
        return at(statement.line, "a trigger refused the statement")
    # SQLite understood it, so what looks like another dialect is only a name.
    if isinstance(error, sqlite3.IntegrityError) or re.match(_TAKEN, complaint, re.VERBOSE):
        return at(statement.line, _sqlites_cause(error))
    if stray := find_stray(statement):
        return at(*stray)
    if _CUT_SHORT.match(complaint) and not statement.terminated:
        return _truncated(statement)
    line = _line_of(db, statement, complaint) if is_syntax else statement.line
    if dialect := dialect_of_failed(statement):
        return foreign(line, dialect)
    if is_syntax:
        return at(line, _syntax_cause(statement, line))
    if missing := _MISSING_CODE.match(complaint):
        return at(
            line,
            f"SQLite has no {missing[1]} {missing[2]}; if it is the application's own,"
            " import the database file instead",
        )
    if complaint == "no such column: Inf":
        return at(line, "Inf is how some dumps spell infinity; write 9e999 for that value")
    if complaint.startswith("no such table") and db.execute(_IS_UNLOADED, (complaint,)).fetchall():
        return at(
            line,
            "it uses a virtual table that the script only wrote into the schema, as Python's"
            " iterdump does; import the database file, or what sqlite3's .dump makes of it",
        )
    return at(line, _sqlites_cause(error))


def _sqlites_cause(error: sqlite3.Error) -> str:
    if quotable := _QUOTABLE.match(str(error)):
        return quotable[0]
    name = getattr(error, "sqlite_errorname", type(error).__name__)
    return (
        f"the statement failed ({name}), and SQLite's message could quote a row;"
        " `sqlite3 -bail :memory: < FILE` shows it"
    )


def at(line: int, cause: str) -> InvalidSourceError:
    return InvalidSourceError(f"line {line}: {cause}")


def foreign(line: int, dialect: str) -> InvalidSourceError:
    return at(line, f"this looks like SQL for {dialect}; convert it to SQLite's dialect first")


def _truncated(statement: Statement) -> InvalidSourceError:
    return at(
        statement.line,
        "the file ends inside the statement that starts here, so it is truncated or lacks a"
        " closing quote",
    )


def _syntax_cause(statement: Statement, line: int) -> str:
    if not statement.terminated and line == statement.line + statement.sql.rstrip().count("\n"):
        return "a syntax error in the last line, so the file may be truncated"
    if "\\'" in statement.sql:
        return "a syntax error, perhaps from \\' as MySQL escapes a quote; SQLite needs ''"
    return f"a syntax error, as SQLite {sqlite3.sqlite_version} reads SQL"


def _line_of(db: sqlite3.Connection, statement: Statement, complaint: str) -> int:
    """Python hides a syntax error's offset, so find the shortest start that has the same error."""
    sql = statement.sql

    def fails_by_the_line_of(offset: int) -> bool:
        line_end = sql.find("\n", offset)
        try:
            db.execute("EXPLAIN " + (sql if line_end < 0 else sql[: line_end + 1])).close()
        except sqlite3.Error as error:
            return str(error) == complaint
        return False

    offset = bisect_left(range(len(sql)), True, key=fails_by_the_line_of)
    return statement.line + (sql.count("\n", 0, offset) if offset < len(sql) else 0)
