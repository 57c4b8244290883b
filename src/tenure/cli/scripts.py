"""ORM-13: reading a folder of numbered SQL scripts."""

import re
from pathlib import Path
from typing import NamedTuple

from tenure.errors import InvalidSourceError
from tenure.importing.scanner import Statement, statements
from tenure.importing.strays import find_stray
from tenure.importing.text import read_text
from tenure.ledger.statements import Kind, kind_of

_NUMBER = re.compile(r"[Vv]?([0-9]+)")
_DEFINITION = re.compile("CREATE|ALTER", re.IGNORECASE)
_NOT_IN_A_TRANSACTION = {Kind.BEGIN, Kind.COMMIT, Kind.ROLLBACK, Kind.VACUUM, Kind.VACUUM_ELSEWHERE}


class Script(NamedTuple):
    name: str
    sql: str


def read_scripts(folder: Path) -> list[Script]:
    return [_read(path) for path in _in_order(folder)]


def _in_order(folder: Path) -> list[Path]:
    """A script's number becomes the ledger's `user_version`, so they must count up from 1."""
    scripts: dict[int, Path] = {}
    others: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        number = int(found[1]) if (found := _NUMBER.match(path.name)) else 0
        if path.name.startswith(".") or path.suffix.lower() != ".sql":
            others[number] = path
        elif not number:
            raise InvalidSourceError(f"the name of {path} must start with a number, from 1")
        elif (twin := scripts.setdefault(number, path)) is not path:
            raise InvalidSourceError(f"{twin} and {path} have the same number; renumber one")
    # An editor's backup has a script beside it. Any other numbered file was meant to run.
    for number in others.keys() - scripts.keys() - {0}:
        raise InvalidSourceError(f"{others[number]} has a number, but does not end in .sql")
    if not scripts:
        raise InvalidSourceError(f"{folder} holds no script; the first is named like 1_tables.sql")
    for expected, number in enumerate(sorted(scripts), 1):
        if number != expected:
            raise InvalidSourceError(f"script {expected} is missing before {scripts[number]}")
    return [scripts[number] for number in sorted(scripts)]


def _read(path: Path) -> Script:
    try:
        with path.open("rb") as file:
            return Script(path.name, "\n".join(map(_checked, statements(read_text(file)))))
    except InvalidSourceError as error:
        raise InvalidSourceError(f"{path}: {error}") from None


def _checked(statement: Statement) -> str:
    if kind_of(statement.sql) in _NOT_IN_A_TRANSACTION:
        raise InvalidSourceError(
            f"line {statement.line}: all scripts run in one transaction, so leave out BEGIN,"
            " COMMIT, ROLLBACK and VACUUM"
        )
    # SQLite would take a typographic space or quote for part of a name.
    if _DEFINITION.match(statement.sql) and (stray := find_stray(statement)):
        raise InvalidSourceError("line {}: {}".format(*stray))
    return statement.sql
